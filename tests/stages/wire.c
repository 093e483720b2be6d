/* Sends on a microVM's link behind the runtime's back. */
#include "../platform/link/link.h"
#include "command.h"

/* The other platforms have none. */
#pragma weak wire_send

static void on_message(struct fwp_msg *msg)
{
    static struct datagram datagram;
    while (is(msg, "flood"))
        wire_send(&datagram, 64);
    if (is(msg, "slot")) {
        datagram.link = (struct abi_link){ABI_LINK_LAST, .first_slot = 1 << 31};
        wire_send(&datagram, sizeof datagram);
    }
    count(msg);
}

FWP_STAGE(.on_message = on_message);
