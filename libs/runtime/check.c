/* Checks the form of a message before the runtime acts on it. A neighbouring group may have been
 * taken over, and the host looks at little more than the event of what it copies from one. */
#include "runtime.h"
#include <string.h>

/* Whether the bytes are whole entries: `skip` bytes, then a name and a value that end in zeros. */
static bool are_pairs(const char *at, size_t len, size_t skip)
{
    for (const char *end = at + len; at < end;) {
        at += skip;
        for (int string = 0; string < 2; string++) {
            const char *zero = memchr(at, 0, (size_t)(end - at));
            if (!zero)
                return false;
            at = zero + 1;
        }
    }
    return true;
}

static bool is_opening(const struct abi_header *header)
{
    const struct fwp_peer *peer = (const void *)(header + 1);
    if (!header->conn || rt_is_backend(header->conn) || header->direction != FWP_FORWARD)
        return false;
    if (header->len < sizeof *peer || header->len > sizeof *peer + MAX_FACTS)
        return false;
    /* Half a fact would take the first name that a stage of this group adds as its value. */
    return (peer->ip_version == 4 || peer->ip_version == 6) &&
           are_pairs((const char *)(peer + 1), header->len - sizeof *peer, 0);
}

bool rt_is_well_formed(const struct abi_header *header)
{
    switch (header->event) {
    case ABI_EVENT_OPEN:
        return is_opening(header);
    case ABI_EVENT_CREDIT:
        return header->len == sizeof(uint32_t);
    case ABI_EVENT_INIT:
    case ABI_EVENT_START:
        return !rt_started;
    case ABI_EVENT_SETTINGS:
        return header->len <= ABI_MAX_SETTINGS &&
               are_pairs((const char *)(header + 1), header->len, 1);
    case ABI_EVENT_LEDGER:
        return header->len == sizeof(struct abi_ask);
    case ABI_EVENT_DATA:
    case ABI_EVENT_END:
    case ABI_EVENT_CLOSE:
    case ABI_EVENT_TIMER:
        return true;
    default:
        return false;
    }
}
