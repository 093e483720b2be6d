/* The `ping` stage: answers ICMP and ICMPv6 echo requests, by turning the request into the reply in
 * place. It passes every other packet on. */
#include "../inet.h"

static void on_message(struct fwp_msg *msg)
{
    const struct fwp_peer *peer = fwp_peer(msg->conn);
    bool v4 = peer->ip_version == 4;
    struct fwp_msg echo = *msg;
    /* The reply's IP header is written over the request's, and so needs that much room. */
    if (!inet_strip(&echo, v4 ? INET_ICMP : INET_ICMP6) ||
        echo.data[0] != (v4 ? ICMP_ECHO_REQUEST : ICMP6_ECHO_REQUEST) ||
        (size_t)(echo.data - msg->data) < inet_header_size(peer)) {
        fwp_forward(msg);
        return;
    }
    echo.data[0] = v4 ? ICMP_ECHO_REPLY : ICMP6_ECHO_REPLY;
    inet_put16(echo.data + 2, 0); /* the checksum */
    uint32_t sum = v4 ? 0 : inet_pseudo_sum(peer, echo.len);
    inet_put16(echo.data + 2, inet_checksum(inet_sum(sum, echo.data, echo.len)));
    inet_write_header(&echo, peer);
    fwp_forward(&echo);
}

FWP_STAGE(.on_message = on_message);
