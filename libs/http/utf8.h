/* Checks UTF-8, which may come in pieces. */
#ifndef HTTP_UTF8_H
#define HTTP_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Where a check of UTF-8 has got to: how many more bytes the character has, and the next one's
 * range. */
struct utf8 {
    uint8_t left, low, high;
};

/* Returns false at a byte that no UTF-8 has there (RFC 3629 section 4). */
static inline bool utf8_continue(struct utf8 *state, const uint8_t *data, size_t len)
{
    for (size_t n = 0; n < len; n++) {
        uint8_t byte = data[n];
        if (state->left) {
            if (byte < state->low || byte > state->high)
                return false;
            *state = (struct utf8){state->left - 1, 0x80, 0xbf};
        } else if (byte >= 0x80) {
            if (byte < 0xc2 || byte > 0xf4)
                return false;
            state->left = 1 + (byte >= 0xe0) + (byte >= 0xf0);
            state->low = byte == 0xe0 ? 0xa0 : byte == 0xf0 ? 0x90 : 0x80;
            state->high = byte == 0xed ? 0x9f : byte == 0xf4 ? 0x8f : 0xbf;
        }
    }
    return true;
}

#endif
