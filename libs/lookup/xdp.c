/* The filter of an AF_XDP port. It takes only plain cases: whatever it passes reaches the host's
 * own stack, and also the port's packet socket. */
#include "bpf.h"

enum {
    XDP_PASS = 2
};

struct port {
    uint32_t mac_start;
    uint16_t mac_end;
    uint8_t has_uplink;
    uint8_t longest_frame; /* in units of 16 bytes; 0 for no limit */
};

struct claim {
    edge_address address;
    uint16_t port;
    uint8_t protocol, unused;
};

EDGE_MAP_(2, port, uint32_t, struct port, 1, "", "");
EDGE_MAP_(1, claims, struct claim, uint8_t, 65536, "", "");
EDGE_MAP_(17, sockets, uint32_t, uint32_t, 256, "", "");

EDGE_INLINE_ bool is_claimed(const uint8_t *at, const uint8_t *end)
{
#pragma unroll
    for (int n = 0; n < 2; n++)
        if (at + 6 <= end && (edge_get16(at) == 0x8100 || edge_get16(at) == 0x88a8))
            at += 4;
    const uint8_t *ip = at + 2;
    struct claim claim;
    if (ip + 24 <= end && edge_get16(at) == 0x800 && ip[0] == 0x45 &&
        !(edge_get16(ip + 6) & 0x3fff))
        claim = (struct claim){edge_address4_(ip + 16), *(const uint16_t *)(ip + 22), ip[9], 0};
    else if (ip + 44 <= end && edge_get16(at) == 0x86dd)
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
    if (!settings || data + 14 > end || data[0] & 1)
        return XDP_PASS;
    /* A longer frame is a run of segments, which may not fit a buffer, and whose segment size only
     * the packet socket is told. */
    size_t longest = settings->longest_frame * 16u;
    if (longest && data + longest < end)
        return XDP_PASS;
    bool is_to_us = *(const uint32_t *)data == settings->mac_start &&
                    *(const uint16_t *)(data + 4) == settings->mac_end;
    if (is_to_us ? !is_claimed(data + 12, end) : !settings->has_uplink)
        return XDP_PASS;
    int (*redirect)(void *map, uint64_t key, uint64_t otherwise) = (void *)51;
    return redirect(&sockets, context->rx_queue_index, XDP_PASS);
}
