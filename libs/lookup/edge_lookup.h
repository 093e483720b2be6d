/* The whole interface of a lookup plugin: one function that says where a packet goes.
 *
 *     EDGE_LOOKUP(packet, client)
 *     {
 *         return packet->remote_port == 23 ? EDGE_DROP : EDGE_BY_RULES;
 *     }
 *
 * A plugin is compiled to eBPF, and a verifier must prove that it stays within its memory and that
 * it ends. So check each read of `data` against `data_end`, check what edge_find returns, and give
 * each loop a constant bound.
 */
#ifndef EDGE_LOOKUP_H
#define EDGE_LOOKUP_H

#include "bpf.h"

/* ---- The verdict ----
 * A plugin returns one of the values below, or CHAIN_name for one of the host's chains.
 * CHAIN_tenant_name also works, and any `-` or `.` in a name becomes `_`. The verdict and the
 * client's key hold for the rest of the flow in this direction. The plugin is asked again only
 * after `edgectl plugin` loads a plugin or changes a map entry that the verdict looked up, or if
 * the host had to forget the flow to make room for newer flows (see docs/switch.md). */

typedef uint32_t edge_verdict;

#define EDGE_BY_RULES 0 /* the chain whose `listen` or `match` fits; if none, pass */
#define EDGE_PASS 1     /* on to the other link, or to the host's own stack */
#define EDGE_DROP 2
#define EDGE_BROADCAST 3 /* to all ports of a VALE switch that has no uplink; elsewhere, pass */

#define EDGE_EVERY_PACKET 0x40000000 /* add this to be asked about the flow's next packet too */

/* ---- The packet ---- */

typedef struct {
    uint8_t bytes[6];
} edge_mac;

struct edge_packet {
    const uint8_t *data, *data_end; /* the Ethernet frame's first 256 bytes */
    uint32_t len;                   /* of the whole frame */
    /* The addresses and ports below name the flow's two ends, not the packet's source and
     * destination. So they are the same in both directions, and for an ICMP error about the
     * flow. */
    edge_address client, remote;
    uint16_t client_port, remote_port; /* of TCP and UDP, in host byte order */
    uint16_t vlans[2];                 /* the outer and the inner, or 0 */
    edge_mac client_mac;
    uint8_t ip_version; /* 4 or 6; 0 for anything else, and for the link's own control traffic */
    uint8_t protocol;
    bool from_uplink;
};

/* ---- The client ----
 * Packets with the same chain and key meet the same instance, unless they are from different
 * subscribers or only one is from a subscriber. Without a key, the chain's `instance` decides. Give
 * a key no padding, and the same value in both directions. */

#define EDGE_KEY_SIZE 40

struct edge_client {
    uint64_t key[EDGE_KEY_SIZE / 8];
    bool has_key;
};

#define edge_set_key(client, value)                                                                \
    do {                                                                                           \
        __auto_type key_ = (value);                                                                \
        _Static_assert(sizeof key_ <= EDGE_KEY_SIZE, "a key may have 40 bytes");                   \
        *(client) = (struct edge_client){.has_key = true};                                         \
        __builtin_memcpy((client)->key, &key_, sizeof key_);                                       \
    } while (0)

/* ---- Maps ----
 * edge_find(map, &key) gives a pointer to the value, or NULL. A plugin may change a value,
 * atomically with __sync_fetch_and_add; only `edgectl plugin` adds and removes keys. That command
 * reads and shows integers and the types of this file in their usual notation, and any other type
 * as hexadecimal bytes. */

typedef struct {
    uint32_t length; /* 128, to look an address up */
    edge_address address;
} edge_prefix;

/* A verdict with a number of the operator's choice, written CHAIN:NUMBER. */
typedef struct {
    edge_verdict verdict;
    uint32_t number;
} edge_target;

#define EDGE_HASH(name, key, value, entries) EDGE_MAP_(1, name, key, value, entries, #key, #value)
#define EDGE_ARRAY(name, value, entries)                                                           \
    EDGE_MAP_(2, name, uint32_t, value, entries, "uint32_t", #value)
#define EDGE_PREFIXES(name, value, entries)                                                        \
    EDGE_MAP_(11, name, edge_prefix, value, entries, "edge_prefix", #value)

#define edge_now_ns() (((uint64_t (*)(void))5)())

/* The rest of this file is private. The host puts this struct before the frame, as XDP's metadata,
 * and reads the client's key back from it. */
struct edge_meta_ {
    uint64_t key[EDGE_KEY_SIZE / 8];
    uint8_t has_key, from_uplink, ip_version, protocol;
    uint32_t len;
    edge_address client, remote;
    uint16_t client_port, remote_port, vlans[2];
    edge_mac client_mac;
    uint16_t unused;
};

#define EDGE_LOOKUP(packet, client)                                                                \
    EDGE_INLINE_ edge_verdict edge_lookup_(const struct edge_packet *, struct edge_client *);      \
    EDGE_PROGRAM_ edge_verdict edge_main_(struct xdp_md *context)                                  \
    {                                                                                              \
        return edge_enter_(context, edge_lookup_);                                                 \
    }                                                                                              \
    EDGE_INLINE_ edge_verdict edge_lookup_(const struct edge_packet *packet                        \
                                           __attribute__((unused)),                                \
                                           struct edge_client *client __attribute__((unused)))

EDGE_INLINE_ edge_verdict edge_enter_(struct xdp_md *context,
                                      edge_verdict lookup(const struct edge_packet *,
                                                          struct edge_client *))
{
    struct edge_meta_ *meta = (void *)(uintptr_t)context->data_meta;
    const uint8_t *data = (void *)(uintptr_t)context->data,
                  *end = (void *)(uintptr_t)context->data_end;
    if ((const uint8_t *)(meta + 1) > data || data + 14 > end)
        return EDGE_DROP;
    struct edge_packet packet = {data,
                                 end,
                                 meta->len,
                                 meta->client,
                                 meta->remote,
                                 meta->client_port,
                                 meta->remote_port,
                                 {meta->vlans[0], meta->vlans[1]},
                                 meta->client_mac,
                                 meta->ip_version,
                                 meta->protocol,
                                 meta->from_uplink};
    struct edge_client client = {0};
    edge_verdict verdict = lookup(&packet, &client);
    __builtin_memcpy(meta->key, client.key, EDGE_KEY_SIZE);
    meta->has_key = client.has_key;
    return verdict;
}

#endif
