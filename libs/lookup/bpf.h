/* What lookup plugins (edge_lookup.h) and the AF_XDP filter (xdp.c) have in common: maps, helpers
 * and the kernel's XDP context. Names that end in an underscore are private. */
#ifndef EDGE_BPF_H
#define EDGE_BPF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EDGE_INLINE_ static inline __attribute__((always_inline, unused))
#define EDGE_PROGRAM_ __attribute__((section("xdp"), used))

struct xdp_md {
    uint32_t data, data_end, data_meta, ingress_ifindex, rx_queue_index;
};

/* A map's definition, which the host reads from the "maps" section. `kind` is one of the kernel's
 * BPF_MAP_TYPE_ numbers, and the types' names tell `edgectl plugin` how to read and show
 * entries. */
struct edge_map_ {
    uint32_t kind, key_size, value_size, max_entries;
    char key_type[64], value_type[64];
};

#define EDGE_MAP_(kind, name, key, value, entries, key_type, value_type)                           \
    typedef key name##_key_;                                                                       \
    typedef value name##_value_;                                                                   \
    __attribute__((section("maps"), used)) struct edge_map_ name = {                               \
        kind, sizeof(key), sizeof(value), entries, key_type, value_type}

/* Calls eBPF helper 1, bpf_map_lookup_elem, with the map's own types. */
#define edge_find(map, key) (((map##_value_ * (*)(void *, const map##_key_ *))1)(&map, key))

EDGE_INLINE_ uint16_t edge_get16(const uint8_t *at)
{
    return __builtin_bswap16(*(const uint16_t *)at);
}

/* IPv4 is held as ::ffff:a.b.c.d. */
typedef union {
    uint8_t bytes[16];
    uint32_t words[4];
} edge_address;

EDGE_INLINE_ edge_address edge_address4_(const uint8_t *at)
{
    return (edge_address){.words = {0, 0, 0xffff0000, *(const uint32_t *)at}};
}

EDGE_INLINE_ edge_address edge_address6_(const uint8_t *at)
{
    return *(const edge_address *)at;
}

#endif
