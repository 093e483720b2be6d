/* Tries to revoke the token whose id ends the message, as `caplets` would. */
#include "runtime.h"
#include <string.h>

static void on_message(struct fwp_msg *msg)
{
    struct abi_ask ask = {.value = UINT64_MAX};
    if (msg->len >= sizeof ask.key) {
        memcpy(&ask.key, msg->data + msg->len - sizeof ask.key, sizeof ask.key);
        rt_ledger_ask(&ask, NULL);
    }
    fwp_reply(msg, "asked", 5);
}

FWP_STAGE(.on_message = on_message);
