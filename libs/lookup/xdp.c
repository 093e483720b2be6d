/* The XDP program of an AF_XDP port, which redirects frames to the workers' sockets. It takes only
 * the simple cases. A frame that it passes reaches the host's own stack, and also the port's packet
 * socket, which handles the rest. */
#include "bpf.h"

/* The kernel's numbers. */
enum {
    XDP_PASS = 2,
    MAP_HASH = 1,
    MAP_ARRAY = 2,
    MAP_XSKMAP = 17,
    HELPER_REDIRECT_MAP = 51,
};

enum {
    ETHERTYPE_IPV4 = 0x0800,
    ETHERTYPE_IPV6 = 0x86dd,
    ETHERTYPE_VLAN = 0x8100,
    ETHERTYPE_OUTER_VLAN = 0x88a8,
    IPV4_WITHOUT_OPTIONS = 0x45, /* the header's first byte */
    IPV4_FRAGMENT_BITS = 0x3fff,
};

/* The port's settings, which the host writes. */
struct port {
    uint32_t mac_start;
    uint16_t mac_end;
    uint8_t has_uplink;
    uint8_t longest_frame; /* in units of 16 bytes; 0 for no limit */
};

/* A destination that a chain listens on. The port is in network byte order. */
struct claim {
    edge_address address;
    uint16_t port;
    uint8_t protocol, unused;
};

EDGE_MAP_(MAP_ARRAY, port, uint32_t, struct port, 1, "", "");
EDGE_MAP_(MAP_HASH, claims, struct claim, uint8_t, 65536, "", "");
EDGE_MAP_(MAP_XSKMAP, sockets, uint32_t, uint32_t, 256, "", "");

/* Whether a chain listens on the frame's destination. `at` is the EtherType, or a VLAN tag. */
EDGE_INLINE_ bool is_claimed(const uint8_t *at, const uint8_t *end)
{
#pragma unroll
    for (int n = 0; n < 2; n++)
        if (at + 6 <= end &&
            (edge_get16(at) == ETHERTYPE_VLAN || edge_get16(at) == ETHERTYPE_OUTER_VLAN))
            at += 4;
    const uint8_t *ip = at + 2;
    struct claim claim;
    if (ip + 24 <= end && edge_get16(at) == ETHERTYPE_IPV4 && ip[0] == IPV4_WITHOUT_OPTIONS &&
        !(edge_get16(ip + 6) & IPV4_FRAGMENT_BITS))
        claim = (struct claim){edge_address4_(ip + 16), *(const uint16_t *)(ip + 22), ip[9], 0};
    else if (ip + 44 <= end && edge_get16(at) == ETHERTYPE_IPV6)
        claim = (struct claim){edge_address6_(ip + 24), *(const uint16_t *)(ip + 42), ip[6], 0};
    else
        return false;
    return edge_find(claims, &claim);
}

EDGE_PROGRAM_ int filter(struct xdp_md *context)
{
    const uint8_t *data = (void *)(uintptr_t)context->data,
                  *end = (void *)(uintptr_t)context->data_end;
    const struct port *settings = edge_find(port, &(uint32_t){0});
    if (!settings || data + 14 > end || data[0] & 1) /* that bit marks a multicast address */
        return XDP_PASS;
    /* A longer frame is a run of segments (GRO or GSO). It may not fit an AF_XDP buffer, and only
     * the packet socket is told its segment size. */
    size_t longest = settings->longest_frame * 16u;
    if (longest && data + longest < end)
        return XDP_PASS;
    bool is_to_us = *(const uint32_t *)data == settings->mac_start &&
                    *(const uint16_t *)(data + 4) == settings->mac_end;
    /* A frame for another MAC address is taken only by a port with an uplink to forward to. */
    if (is_to_us ? !is_claimed(data + 12, end) : !settings->has_uplink)
        return XDP_PASS;
    int (*redirect)(void *map, uint64_t key, uint64_t otherwise) = (void *)HELPER_REDIRECT_MAP;
    return redirect(&sockets, context->rx_queue_index, XDP_PASS);
}
