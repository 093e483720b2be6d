/* What a token's program sees. It is one C function, which returns nonzero to let a request pass:
 *
 *     #include <caplet.h>
 *     int allow(const struct caplet *request) { return request->body_len < 8; }
 *
 * It has no globals, string literals or calls, 256 bytes of stack and 4,096 steps. Reading past the
 * body, like any other fault, refuses the request. */
#ifndef CAPLET_H
#define CAPLET_H

#include <stdint.h>

struct caplet {
    uint64_t time;       /* seconds since 1970, UTC */
    uint8_t address[16]; /* the client's; IPv4 is in the first four bytes */
    uint32_t ip_version;
    uint32_t body_len;
    char procedure[64]; /* padded with zeros */
    uint8_t body[];
};

#endif
