/* Changes one byte of each reply packet: the one that its setting or else the reply's text names.
 */
#include <inet.h>
#include <stdlib.h>

static void on_reply(struct fwp_msg *msg)
{
    const char *fixed = fwp_setting("offset");
    uint8_t *ip = msg->data, offset = fixed ? (uint8_t)atoi(fixed) : ip[msg->len - 1];
    if (offset)
        ip[offset] ^= 1;
    if (ip[0] >> 4 == 4) {
        inet_put16(ip + 10, 0);
        inet_put16(ip + 10, inet_checksum(inet_sum(0, ip, 20)));
    }
    fwp_forward(msg);
}

FWP_STAGE(.on_reply = on_reply);
