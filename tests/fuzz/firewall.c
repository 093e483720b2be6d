/* The input is a byte that picks the connection's IP version and protocol, then packets, each after
 * its length. They alternate in direction, starting from the client. No rule accepts those from the
 * uplink, so none may pass before one of the client's has. */
#include "fake.h"

#define ACCEPT_OUT "01010000ff0000000000ffff0000ffff" ZEROS ZEROS
#define ZEROS "00000000000000000000000000000000"

const char *const *const settings = FWP_PAIRS("rules", ACCEPT_OUT, "default", "drop");

static bool is_open;

void on_sent(struct fwp_msg *msg)
{
    is_open |= msg->direction == FWP_FORWARD;
    assert(is_open && msg->data[0] >> 4 == fake.peer.ip_version);
}

void fwp_drop(const struct fwp_msg *msg)
{
    (void)msg;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    if (!len)
        return 0;
    is_open = false;
    fake_open(*data & 2 ? 6 : 4, (uint8_t[]){6, 17, 1, 58}[*data >> 6]);
    fake.peer =
        (struct fwp_peer){.ip_version = fake.peer.ip_version, .protocol = fake.peer.protocol};
    for (size_t at = 1, n = 0; at < len && at + 1 + data[at] <= len; at += 1u + data[at])
        fake_deliver(FWP_PACKET, n++ % 2, data + at + 1, data[at]);
    fake_close();
    return 0;
}
