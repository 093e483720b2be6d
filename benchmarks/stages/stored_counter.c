/* Like keyed_counter.c, but an instance reads its count from the key's storage once, and writes
 * each new count there before its reply leaves. */
#include <fwp.h>
#include <stdio.h>
#include <string.h>

static unsigned count;
static bool is_loaded;

static void increment(uint32_t conn)
{
    count++;
    if (fwp_storage_put("count", &count, sizeof count) != FWP_OK)
        fwp_fail("cannot write the count");
    char text[16];
    int len = snprintf(text, sizeof text, "%u\n", count);
    fwp_respond(conn, 200, FWP_PAIRS("Content-Type", "text/plain"), text, len);
#ifdef EXIT_AFTER_REPLY /* so that filling a store leaves no crowd of idle instances */
    fwp_exit();
#endif
}

static void on_count(void *conn, int result, const void *value, size_t len)
{
    if (!is_loaded && result == FWP_OK && len == sizeof count)
        memcpy(&count, value, len);
    is_loaded = true;
    increment((uintptr_t)conn);
}

static void on_message(struct fwp_msg *msg)
{
    if (is_loaded)
        increment(msg->conn);
    else if (fwp_storage_get("count", on_count, (void *)(uintptr_t)msg->conn) != FWP_OK)
        fwp_fail("cannot read the count");
}

FWP_STAGE(.on_message = on_message);
