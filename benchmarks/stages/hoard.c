/* Fills `mebibytes` of memory for a client's first datagram, and answers each with "ok". */
#include <fwp.h>
#include <stdlib.h>
#include <string.h>

static void *volatile hoard;

static void on_message(struct fwp_msg *msg)
{
    size_t size = strtoul(fwp_setting("mebibytes"), NULL, 10) << 20;
    if (!hoard)
        hoard = memset(malloc(size), 1, size);
    fwp_reply(msg, "ok", 2);
}

FWP_STAGE(.on_message = on_message);
