/* Sits before `udp`, and changes one byte of each reply: the one that the reply's text names. */
#include <inet.h>

static void on_reply(struct fwp_msg *msg)
{
    uint8_t *ip = msg->data, offset = ip[msg->len - 1];
    if (offset)
        ip[offset] ^= 1;
    if (ip[0] >> 4 == 4) {
        inet_put16(ip + 10, 0);
        inet_put16(ip + 10, inet_checksum(inet_sum(0, ip, 20)));
    }
    fwp_forward(msg);
}

FWP_STAGE(.on_reply = on_reply);
