/* Splits a command line of memcached's text protocol into words, and reads and writes its
 * numbers. */
#ifndef WORDS_H
#define WORDS_H

#include "cache.h"
#include <string.h>

#define MAX_DIGITS 20 /* of a 64-bit number */

struct word {
    const char *data;
    size_t len;
};

/* Takes the first word off `line`. Its length is 0 when there are no more. */
static inline struct word next_word(struct word *line)
{
    while (line->len && *line->data == ' ') {
        line->data++;
        line->len--;
    }
    const char *space = memchr(line->data, ' ', line->len);
    struct word word = {line->data, space ? (size_t)(space - line->data) : line->len};
    line->data += word.len;
    line->len -= word.len;
    return word;
}

static inline struct word after_first_byte(struct word word)
{
    return (struct word){word.data + 1, word.len - 1};
}

static inline bool word_equals(struct word word, const char *text)
{
    return word.len == strlen(text) && !memcmp(word.data, text, word.len);
}

static inline bool is_digit(char byte)
{
    return byte >= '0' && byte <= '9';
}

static inline bool read_number(struct word word, uint64_t max, uint64_t *number)
{
    uint64_t value = 0;
    for (size_t n = 0; n < word.len; n++)
        if (!is_digit(word.data[n]) || __builtin_mul_overflow(value, 10, &value) ||
            __builtin_add_overflow(value, word.data[n] - '0', &value))
            return false;
    *number = value;
    return word.len && value <= max;
}

/* Reads the protocol's `exptime`, and converts it with cache_expiry. */
static inline bool read_expiry(struct word word, uint32_t *expires)
{
    bool is_past = word.len && *word.data == '-';
    uint64_t number;
    if (!read_number(is_past ? after_first_byte(word) : word, INT64_MAX, &number))
        return false;
    *expires = cache_expiry(is_past ? -(int64_t)number : (int64_t)number);
    return true;
}

/* Whether any of these words starts with a digit, and so could be the length of a value. */
static inline bool may_hold_a_length(struct word words)
{
    for (struct word word; (word = next_word(&words)).len;)
        if (is_digit(*word.data))
            return true;
    return false;
}

/* Writes the number so that it ends at `end`, and returns its start. */
static inline char *write_number(char *end, uint64_t number)
{
    do
        *--end = (char)('0' + number % 10);
    while (number /= 10);
    return end;
}

#endif
