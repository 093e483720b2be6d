/* The input is a byte that picks the connection's IP version, then a packet. It is echoed. */
#include "fake.h"

const char *const *const settings = NULL;

static struct blob payload;

void on_sent(struct fwp_msg *msg)
{
    if (msg->direction == FWP_FORWARD) {
        payload = (struct blob){msg->data, msg->len};
        fake_deliver(FWP_DATAGRAM, FWP_REPLY, msg->data, msg->len);
        return;
    }
    struct blob udp = check_packet(msg);
    assert(udp.data[4] * 256u + udp.data[5] == udp.len && (udp.data[6] || udp.data[7]));
    assert(blob_equals(payload, (struct blob){udp.data + 8, udp.len - 8}));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    struct blob input = inflate(data, len);
    if (input.len && input.len <= FWP_MAX_LEN) {
        fake_open(*data & 2 ? 6 : 4, 17);
        fake_deliver(FWP_PACKET, FWP_FORWARD, input.data + 1, input.len - 1);
    }
    free(input.data);
    return 0;
}
