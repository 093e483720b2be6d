/* The `udp` stage: takes the IP and UDP headers off the client's packets, and puts them on
 * replies. */
#include "../inet.h"

/* TCP packets pass through unchanged, for a `tcp` stage beside this one. */
static bool is_tcp(const struct fwp_msg *msg)
{
    return fwp_peer(msg->conn)->protocol == INET_TCP;
}

/* The gateway has verified the checksum, and has reassembled any fragments. */
static void on_message(struct fwp_msg *msg)
{
    if (is_tcp(msg)) {
        fwp_forward(msg);
        return;
    }
    if (!inet_strip(msg, INET_UDP))
        return;
    size_t len = inet_get16(msg->data + 4);
    if (len < INET_UDP_HEADER || len > msg->len)
        return;
    msg->data += INET_UDP_HEADER;
    msg->len = len - INET_UDP_HEADER;
    fwp_forward(msg);
}

static void on_reply(struct fwp_msg *msg)
{
    if (is_tcp(msg)) {
        fwp_forward(msg);
        return;
    }
    const struct fwp_peer *peer = fwp_peer(msg->conn);
    size_t len = INET_UDP_HEADER + msg->len;
#ifndef ON_BOARD /* where no message is that long, and formatting would take most of the image */
    if (len > inet_max_payload(peer)) {
        fwp_log("dropped a reply of %zu bytes, which is too long for a datagram", msg->len);
        return;
    }
#endif
    uint8_t packet[INET_MAX_HEADER + len], *udp = packet + INET_MAX_HEADER;
    inet_put16(udp, peer->local_port);
    inet_put16(udp + 2, peer->port);
    inet_put16(udp + 4, len);
    inet_put16(udp + 6, 0);
    memcpy(udp + INET_UDP_HEADER, msg->data, msg->len);
    uint16_t checksum = inet_checksum(inet_sum(inet_pseudo_sum(peer, len), udp, len));
    inet_put16(udp + 6, checksum ? checksum : 0xffff); /* 0 would mean "none" */
    msg->data = udp;
    msg->len = len;
    inet_write_header(msg, peer);
    fwp_forward(msg);
}

FWP_STAGE(.on_message = on_message, .on_reply = on_reply);
