/* Adds one to notebook.c's counter for each request that it passes on. */
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>

static void on_count(void *context, int result, const void *value, size_t len)
{
    char text[24];
    (void)context;
    len = (size_t)snprintf(text, sizeof text, "%ld", (result == FWP_OK ? atol(value) : 0) + 1);
    fwp_storage_put("count", text, len);
}

static void on_message(struct fwp_msg *msg)
{
    fwp_storage_get("count", on_count, NULL);
    fwp_forward(msg);
}

FWP_STAGE(.on_message = on_message);
