/* strlen, memchr and memcmp, eight bytes at a time. They override the weak ones in Zig's C library,
 * which go a byte at a time. A board keeps Zig's, which are smaller. */
#ifndef ON_BOARD
#include <stdint.h>
#include <string.h>

/* Stops the compiler from turning a loop into a call of the very function that it is in. */
#define NO_BUILTIN __attribute__((no_builtin))
#define EACH_BYTE 0x0101010101010101

static uint64_t word_at(const void *at)
{
    uint64_t word;
    __builtin_memcpy_inline(&word, at, sizeof word);
    return word;
}

/* Returns 0 if no byte of the word is zero. Otherwise the result's lowest set bit is in the first
 * zero byte. */
static uint64_t mark_zero_bytes(uint64_t word)
{
    return (word - EACH_BYTE) & ~word & EACH_BYTE << 7;
}

static size_t first_marked_byte(uint64_t marks)
{
    return (size_t)__builtin_ctzll(marks) / 8;
}

/* Reads whole aligned words, which never reach into another page. The bytes before the start are
 * made non-zero. */
NO_BUILTIN size_t strlen(const char *text)
{
    uintptr_t start = (uintptr_t)text, at = start & -8ull;
    uint64_t before_start = (1ull << start % 8 * 8) - 1;
    uint64_t marks = mark_zero_bytes(word_at((void *)at) | before_start);
    while (!marks) {
        at += 8;
        marks = mark_zero_bytes(word_at((void *)at));
    }
    return at + first_marked_byte(marks) - start;
}

/* `len` may reach past the object if the byte is in it, so no word may cross a page's end. */
NO_BUILTIN void *memchr(const void *data, int byte, size_t len)
{
    const uint8_t *at = data;
    while (len) {
        if (len >= 8 && (uintptr_t)at % 4096 <= 4096 - 8) {
            uint64_t marks = mark_zero_bytes(word_at(at) ^ (uint64_t)(uint8_t)byte * EACH_BYTE);
            if (marks)
                return (void *)(at + first_marked_byte(marks));
            at += 8;
            len -= 8;
        } else if (*at == (uint8_t)byte) {
            return (void *)at;
        } else {
            at++;
            len--;
        }
    }
    return NULL;
}

NO_BUILTIN int memcmp(const void *one, const void *other, size_t len)
{
    const uint8_t *a = one, *b = other;
    size_t at = 0;
    while (len - at >= 8 && word_at(a + at) == word_at(b + at))
        at += 8;
    for (; at < len; at++)
        if (a[at] != b[at])
            return a[at] - b[at];
    return 0;
}

/* The compiler calls bcmp in place of a memcmp whose result is only compared with zero. */
int bcmp(const void *, const void *, size_t) __attribute__((alias("memcmp")));
#endif
