/* The input is a byte that picks the connection's IP version, then a packet. */
#include "fake.h"

const char *const *const settings = NULL;

static struct blob packet;

void on_sent(struct fwp_msg *msg)
{
    if (msg->direction == FWP_FORWARD)
        assert(blob_equals(packet, (struct blob){msg->data, msg->len}));
    else
        assert(msg->len <= packet.len &&
               *check_packet(msg).data == (fake.peer.ip_version == 4 ? 0 : 129));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    struct blob input = inflate(data, len);
    if (input.len && input.len <= FWP_MAX_LEN) {
        packet = (struct blob){input.data + 1, input.len - 1};
        *data & 2 ? fake_open(6, 58) : fake_open(4, 1);
        fake_deliver(FWP_PACKET, FWP_FORWARD, packet.data, packet.len);
    }
    free(input.data);
    return 0;
}
