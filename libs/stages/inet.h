/* IP headers and checksums, for the built-in stages that take packets. */
#ifndef INET_H
#define INET_H

#include <fwp.h>
#include <string.h>

/* IP protocol numbers. */
enum {
    INET_ICMP = 1,
    INET_TCP = 6,
    INET_UDP = 17,
    INET_ICMP6 = 58,
};

/* Header sizes, without options. */
enum {
    INET_V4_HEADER = 20,
    INET_V6_HEADER = 40,
    INET_MAX_HEADER = INET_V6_HEADER, /* the most that inet_write_header writes */
    INET_TCP_HEADER = 20,
    INET_UDP_HEADER = 8,
    INET_ICMP_HEADER = 8,
};

/* The IPv6 extension headers that inet_unwrap skips. */
enum {
    INET_HOP_BY_HOP = 0,
    INET_ROUTING = 43,
    INET_DESTINATION_OPTIONS = 60,
};

/* The types of ICMP and ICMPv6. */
enum {
    ICMP_ECHO_REPLY = 0,
    ICMP_UNREACHABLE = 3,
    ICMP_ECHO_REQUEST = 8,
    ICMP_TIME_EXCEEDED = 11,
    ICMP_PARAMETER_PROBLEM = 12,
    ICMP6_UNREACHABLE = 1,
    ICMP6_PACKET_TOO_BIG = 2,
    ICMP6_PARAMETER_PROBLEM = 4,
    ICMP6_ECHO_REQUEST = 128,
    ICMP6_ECHO_REPLY = 129,
};

#define INET_HOP_LIMIT 64

/* Read and write a 16-bit number in network byte order. */
static inline uint16_t inet_get16(const uint8_t *at)
{
    return (uint16_t)(at[0] << 8 | at[1]);
}

static inline void inet_put16(uint8_t *at, size_t value)
{
    at[0] = (uint8_t)(value >> 8);
    at[1] = (uint8_t)value;
}

/* Adds bytes to a running Internet checksum (RFC 1071), which inet_checksum finishes. Only the last
 * part of a sum may have an odd length. */
static inline uint32_t inet_sum(uint32_t sum, const uint8_t *data, size_t len)
{
    /* Wide words in the processor's own byte order give the same sum, once it is folded. */
    uint64_t wide = 0;
    size_t i = 0;
    for (uint32_t word; i + 4 <= len; i += 4) {
        memcpy(&word, data + i, 4);
        wide += word;
    }
    while (wide >> 16)
        wide = (wide & 0xffff) + (wide >> 16);
    uint16_t folded = (uint16_t)wide;
    sum += inet_get16((const uint8_t *)&folded);
    if (i + 2 <= len)
        sum += inet_get16(data + i);
    return len % 2 ? sum + ((uint32_t)data[len - 1] << 8) : sum;
}

static inline uint16_t inet_checksum(uint32_t sum)
{
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return (uint16_t)~sum;
}

/* The sum of the pseudo-header that the checksums of TCP, UDP and ICMPv6 cover. */
static inline uint32_t inet_pseudo_sum(const struct fwp_peer *peer, size_t len)
{
    size_t size = peer->ip_version == 4 ? 4 : 16;
    uint32_t sum = inet_sum(peer->protocol + (uint32_t)len, peer->address, size);
    return inet_sum(sum, peer->local_address, size);
}

/* Moves msg past its IP headers, and returns the protocol that they lead to, or -1. */
static inline int inet_unwrap(struct fwp_msg *msg)
{
    const uint8_t *ip = msg->data;
    if (msg->len < INET_V4_HEADER)
        return -1;
    bool v4 = ip[0] >> 4 == 4;
    size_t start = v4 ? (ip[0] & 15u) * 4 : INET_V6_HEADER;
    size_t end = v4 ? inet_get16(ip + 2) : (size_t)INET_V6_HEADER + inet_get16(ip + 4);
    uint8_t next = ip[v4 ? 9 : 6];
    while (!v4 &&
           (next == INET_HOP_BY_HOP || next == INET_ROUTING || next == INET_DESTINATION_OPTIONS) &&
           start + 8 <= msg->len) {
        next = ip[start];
        start += 8 + ip[start + 1] * 8u;
    }
    if (end > msg->len || start > end)
        return -1;
    msg->data += start;
    msg->len = end - start;
    return next;
}

/* Moves msg past its IP headers if they lead to at least eight bytes of this protocol. Otherwise
 * returns false, and leaves msg as it is. */
static inline bool inet_strip(struct fwp_msg *msg, uint8_t protocol)
{
    struct fwp_msg inner = *msg;
    if (inet_unwrap(&inner) != protocol || inner.len < 8)
        return false;
    *msg = inner;
    return true;
}

static inline size_t inet_header_size(const struct fwp_peer *peer)
{
    return peer->ip_version == 4 ? INET_V4_HEADER : INET_V6_HEADER;
}

static inline size_t inet_max_payload(const struct fwp_peer *peer)
{
    return peer->ip_version == 4 ? 65535 - INET_V4_HEADER : 65535;
}

/* Turns msg, a transport payload with room for an IP header before it, into a reply to peer. */
static inline void inet_write_header(struct fwp_msg *msg, const struct fwp_peer *peer)
{
    size_t size = inet_header_size(peer);
    uint8_t *ip = memset(msg->data - size, 0, size);
    if (peer->ip_version == 4) {
        ip[0] = 0x45; /* version 4, and five words of header */
        inet_put16(ip + 2, size + msg->len);
        ip[8] = INET_HOP_LIMIT;
        ip[9] = peer->protocol;
        memcpy(ip + 12, peer->local_address, 4);
        memcpy(ip + 16, peer->address, 4);
        inet_put16(ip + 10, inet_checksum(inet_sum(0, ip, size)));
    } else {
        ip[0] = 0x60; /* version 6 */
        inet_put16(ip + 4, msg->len);
        ip[6] = peer->protocol;
        ip[7] = INET_HOP_LIMIT;
        memcpy(ip + 8, peer->local_address, 16);
        memcpy(ip + 24, peer->address, 16);
    }
    msg->data = ip;
    msg->len += size;
    msg->direction = FWP_REPLY;
}

#endif
