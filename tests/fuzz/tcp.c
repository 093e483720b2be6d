/* The input is a byte that picks the IP version, then one connection's packets. Before each are a
 * byte for the timer ticks that pass, and a byte for its length. What the client sends is echoed
 * many times over, to fill segments and windows. */
#include "fake.h"

#define ECHOES 64

const char *const *const settings = NULL;

static struct blob echo;
static size_t echoed;

static void send_echo(void)
{
    while (echoed < echo.len && !fake.paused[FWP_REPLY] && !fake.closed) {
        size_t len = echo.len - echoed < FWP_MAX_LEN ? echo.len - echoed : FWP_MAX_LEN;
        echoed += fake_deliver(FWP_STREAM, FWP_REPLY, echo.data + echoed, len);
    }
}

void on_sent(struct fwp_msg *msg)
{
    if (msg->direction == FWP_REPLY) {
        struct blob segment = check_packet(msg);
        assert(msg->len <= fake.peer.mtu && segment.len >= (segment.data[12] >> 4) * 4u);
        return;
    }
    for (int n = 0; n < ECHOES; n++)
        blob_add(&echo, msg->data, msg->len);
    send_echo();
}

static void tick(unsigned count)
{
    for (; count && fake.timer_set; count--) {
        fake.timer_set = false;
        fwp_stage_on_timer();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    if (!len)
        return 0;
    fake_open(*data & 2 ? 6 : 4, 6);
    for (size_t at = 1; at + 2 <= len && at + 2 + data[at + 1] <= len; at += 2 + data[at + 1]) {
        tick(data[at]);
        if (fake.closed)
            break;
        fake_deliver(FWP_PACKET, FWP_FORWARD, data + at + 2, data[at + 1]);
        send_echo();
        if (fake.ended[FWP_FORWARD] && echoed == echo.len && !fake.closed) {
            fake.ended[FWP_FORWARD] = false;
            fwp_stage_on_end(CLIENT, FWP_REPLY);
        }
    }
    fake_close();
    tick(1); /* or the stage would think that its timer is still set */
    free(echo.data);
    echo = (struct blob){0};
    echoed = 0;
    return 0;
}
