/* Stands in for lwIP's IP layer, as wire.h describes: wire_input feeds lwIP, and lwIP sends through
 * ip4_output_if.
 *
 * lwIP never sees a real address or port. A connection's number serves as the client's IPv4
 * address, so the address of a segment that lwIP sends can be passed to fwp_peer and
 * fwp_context. */
#include "wire.h"
#include "../inet.h"
#include <lwip/ip.h>

enum {
    MIN_MTU = 552,
    CODE_FRAGMENTATION_NEEDED = 4, /* of ICMP_UNREACHABLE */
};

/* What lwIP's own IP layer would define. */
struct ip_globals ip_data;
const ip_addr_t ip_addr_any;
/* lwIP's one interface. Its address is made up: any will do but 0, which means "no address". */
static struct netif interface = {.ip_addr = {1}};
struct netif *netif_default = &interface;

struct netif *netif_get_by_index(u8_t index)
{
    (void)index;
    return &interface;
}

u8_t ip4_addr_isbroadcast_u32(u32_t address, const struct netif *netif)
{
    (void)address, (void)netif;
    return 0;
}

struct netif *ip4_route(const ip4_addr_t *destination)
{
    (void)destination;
    return &interface;
}

void tcp_timer_needed(void)
{
}

/* The host's SYN cookie, while lwIP is processing a SYN that the host has already answered;
 * otherwise NULL. lwIP must adopt the cookie as its initial sequence number, and its own SYN-ACK is
 * not sent. */
static const uint32_t *cookie;

uint32_t wire_initial_sequence_number(void)
{
    uint32_t number;
    fwp_random(&number, sizeof number);
    return cookie ? lwip_ntohl(*cookie) : number;
}

uint16_t wire_mss(const struct fwp_peer *peer, size_t mtu)
{
    size_t mss = LWIP_MAX(mtu, MIN_MTU) - inet_header_size(peer) - INET_TCP_HEADER;
    return (uint16_t)LWIP_MIN(mss, TCP_MSS);
}

/* Path MTU discovery: lowers the connection's MSS for a "too big" error that quotes a sequence
 * number in flight, and retransmits. The gateway has checked the addresses and ports that the error
 * quotes. */
static void handle_icmp_error(struct connection *connection, const struct fwp_msg *icmp, bool v4)
{
    bool is_too_big =
        v4 ? icmp->data[0] == ICMP_UNREACHABLE && icmp->data[1] == CODE_FRAGMENTATION_NEEDED
           : icmp->data[0] == ICMP6_PACKET_TOO_BIG;
    /* The quoted sequence number follows the quoted IP header and the two ports. */
    size_t at = INET_ICMP_HEADER + (v4 ? INET_V4_HEADER : INET_V6_HEADER) + 4;
    struct tcp_pcb *pcb = connection->pcb;
    uint32_t number;
    if (!is_too_big || !pcb || icmp->len < at + sizeof number)
        return;
    memcpy(&number, icmp->data + at, sizeof number);
    /* Bytes 6 and 7 of the error are the path's MTU: ICMP's field, or the low half of ICMPv6's. */
    uint16_t mss = wire_mss(fwp_peer(connection->conn), inet_get16(icmp->data + 6));
    if (mss >= connection->mss || !TCP_SEQ_BETWEEN(lwip_ntohl(number), pcb->lastack, pcb->snd_nxt))
        return;
    connection->mss = mss;
    if (tcp_rexmit_rto_prepare(pcb) == ERR_OK)
        tcp_output(pcb);
}

void wire_input(struct connection *connection, struct fwp_msg *msg)
{
    bool v4 = fwp_peer(connection->conn)->ip_version == 4;
    if (inet_strip(msg, v4 ? INET_ICMP : INET_ICMP6))
        return handle_icmp_error(connection, msg, v4);
    if (!inet_strip(msg, INET_TCP) || msg->len < INET_TCP_HEADER || msg->len > UINT16_MAX)
        return;
    /* A copy, because lwIP keeps what comes out of order. */
    struct pbuf *segment = pbuf_alloc(PBUF_RAW, (u16_t)msg->len, PBUF_RAM);
    if (!segment)
        return;
    uint8_t *header = memcpy(segment->payload, msg->data, msg->len);
    inet_put16(header, WIRE_PORT);
    inet_put16(header + 2, WIRE_PORT);
    ip_data.current_netif = ip_data.current_input_netif = &interface;
    ip_data.current_iphdr_src.addr = connection->conn;
    ip_data.current_iphdr_dest = interface.ip_addr;
    uint32_t acknowledgement; /* where the host puts its cookie; see ABI_EVENT_DATA */
    /* On a SYN, `more` says that the TCP header's acknowledgement field, at byte 8, holds a cookie.
     * memcpy returns its destination, so `cookie` then points to the copy. */
    cookie = msg->more ? memcpy(&acknowledgement, header + 8, sizeof acknowledgement) : NULL;
    tcp_input(segment, &interface);
    cookie = NULL;
}

/* lwIP calls this to send a segment. It puts in the real ports, the checksum and the IP header, and
 * splits a segment that is larger than the path's MSS. */
err_t ip4_output_if(struct pbuf *segment, const ip4_addr_t *source, const ip4_addr_t *destination,
                    u8_t ttl, u8_t tos, u8_t protocol, struct netif *netif)
{
    (void)source, (void)ttl, (void)tos, (void)protocol, (void)netif;
    const struct fwp_peer *peer = fwp_peer(destination->addr);
    const struct connection *connection = fwp_context(destination->addr);
    if (!connection || cookie)
        return ERR_OK;
    const struct tcp_hdr *original = segment->payload;
    size_t header_len = TCPH_HDRLEN_BYTES(original), at = header_len;
    do {
        size_t part =
            LWIP_MIN(segment->tot_len - at, connection->mss + INET_TCP_HEADER - header_len);
        size_t len = header_len + part;
        _Alignas(4) uint8_t packet[INET_MAX_HEADER + len];
        uint8_t *bytes = memcpy(packet + INET_MAX_HEADER, original, header_len);
        pbuf_copy_partial(segment, bytes + header_len, (u16_t)part, (u16_t)at);
        struct tcp_hdr *header = (void *)bytes;
        header->src = lwip_htons(peer->local_port);
        header->dest = lwip_htons(peer->port);
        header->seqno = lwip_htonl(lwip_ntohl(original->seqno) + (u32_t)(at - header_len));
        at += part;
        if (at < segment->tot_len)
            TCPH_UNSET_FLAG(header, TCP_FIN | TCP_PSH);
        if (TCPH_FLAGS(header) & TCP_SYN) /* whose first option is the MSS */
            inet_put16(bytes + INET_TCP_HEADER + 2, connection->mss);
        header->chksum = 0;
        header->chksum =
            lwip_htons(inet_checksum(inet_sum(inet_pseudo_sum(peer, len), bytes, len)));
        struct fwp_msg msg = {.data = bytes, .len = len, .conn = connection->conn};
        inet_write_header(&msg, peer);
        /* fwp_forward sends in the message's own direction. inet_write_header has made that
         * FWP_REPLY, so the packet goes to the client. */
        if (fwp_forward(&msg) == FWP_FULL)
            return ERR_MEM;
    } while (at < segment->tot_len);
    return ERR_OK;
}
