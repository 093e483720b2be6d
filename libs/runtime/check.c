/* Checks the form of a control message before entry.c acts on it. An attacker may have taken over a
 * neighbouring group, and when the host copies a message from one group to another, it checks
 * little but the event. */
#include "runtime.h"
#include <string.h>

/* Whether the bytes are whole entries, each of which is `prefix_len` bytes and then a name and a
 * value that end in zeros. A setting's prefix is its stage's index. A fact, which is a string that
 * a stage attaches to a connection, has no prefix. */
static bool are_pairs(const char *at, size_t len, size_t prefix_len)
{
    for (const char *end = at + len; at < end;) {
        at += prefix_len;
        for (int string = 0; string < 2; string++) {
            const char *zero = memchr(at, 0, (size_t)(end - at));
            if (!zero)
                return false;
            at = zero + 1;
        }
    }
    return true;
}

static bool is_valid_open(const struct abi_header *header)
{
    const struct fwp_peer *peer = (const void *)(header + 1);
    if (!header->conn || rt_is_backend(header->conn) || header->direction != FWP_FORWARD)
        return false;
    if (header->len < sizeof *peer || header->len > sizeof *peer + MAX_FACTS)
        return false;
#ifndef ON_BOARD
    if (glue_storage && peer->protocol != PROTOCOL_TCP) /* only a stream can wait at a gate */
        return false;
#endif
    /* A fact without a value would take as its value the first name that this group adds. */
    return (peer->ip_version == 4 || peer->ip_version == 6) &&
           are_pairs((const char *)(peer + 1), header->len - sizeof *peer, 0);
}

bool rt_is_well_formed(const struct abi_header *header)
{
    switch (header->event) {
    case ABI_EVENT_OPEN:
        return is_valid_open(header);
    case ABI_EVENT_CREDIT:
        return header->len == sizeof(uint32_t);
    case ABI_EVENT_INIT:
    case ABI_EVENT_START:
        return !rt_started;
    case ABI_EVENT_SETTINGS:
        return header->len <= ABI_MAX_SETTINGS &&
               are_pairs((const char *)(header + 1), header->len, 1);
    case ABI_EVENT_KEY:
        return !rt_started && header->kind <= ABI_KEY_ACCOUNT && header->len <= ABI_MAX_KEY;
    case ABI_EVENT_COOKIE:
        return rt_is_backend(header->conn) && header->len > sizeof(uint32_t) &&
               header->len <= sizeof(uint32_t) + ABI_MAX_COOKIE;
    case ABI_EVENT_IDLE:
        return rt_started;
    case ABI_EVENT_CALL: /* only the host can send it */
    case ABI_EVENT_DATA:
    case ABI_EVENT_END:
    case ABI_EVENT_CLOSE:
    case ABI_EVENT_TIMER:
        return true;
    default:
        return false;
    }
}
