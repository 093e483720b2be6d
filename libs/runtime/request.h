/* How FWP_REQUEST messages are laid out, for the `http` stage and the calls in fwp.h.
 *
 * A request's message holds the length of its strings, in 16 little-endian bits; the strings; and
 * the body. The strings are the method, path and query, and then each header's name and value, each
 * ending in a zero. A long request takes several messages, and each repeats the strings.
 */
#ifndef REQUEST_H
#define REQUEST_H

#include <stdbool.h>
#include <stdint.h>

/* Begins a response's first message. The headers follow, as in a request, and then the body. */
struct response_start {
    int64_t length; /* -1 if unknown */
    uint16_t status;
    uint16_t is_early; /* the stage answered before it had the request's last part */
    uint32_t headers_len;
};

/* Whether the last request that a stage of this group got on the connection had `more` set, which
 * means that another part of it follows. */
bool rt_is_mid_request(uint32_t conn);

#endif
