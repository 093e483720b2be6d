/* Reads and writes the pieces of text that HTTP is made of. */
#ifndef HTTP_TEXT_H
#define HTTP_TEXT_H

#include "../rust/guest.h"
#include <ctype.h>
#include <string.h>
#include <strings.h>

#define MAX_LENGTH_DIGITS 18 /* so that a Content-Length cannot overflow */

static inline struct bytes bytes_of(const char *text)
{
    return (struct bytes){text, strlen(text)};
}

static inline bool same(struct bytes one, struct bytes other)
{
    return one.len == other.len && (!one.len || !memcmp(one.data, other.data, one.len));
}

static inline bool same_ignoring_case(struct bytes one, struct bytes other)
{
    return one.len == other.len && (!one.len || !strncasecmp(one.data, other.data, one.len));
}

static inline bool equals_ignoring_case(struct bytes text, const char *word)
{
    return same_ignoring_case(text, bytes_of(word));
}

static inline bool equals(struct bytes text, const char *word)
{
    return text.len == strlen(word) && !memcmp(text.data, word, text.len);
}

static inline bool is_blank(char c)
{
    return c == ' ' || c == '\t';
}

static inline struct bytes trimmed(struct bytes text)
{
    while (text.len && is_blank(*text.data))
        text = (struct bytes){text.data + 1, text.len - 1};
    while (text.len && is_blank(text.data[text.len - 1]))
        text.len--;
    return text;
}

/* Whether a list such as `keep-alive, Upgrade` has the word, in any case. */
static inline bool list_contains(struct bytes list, struct bytes word)
{
    for (size_t at = 0, len; at < list.len; at += len + 1) {
        const char *item = list.data + at;
        for (len = 0; at + len < list.len && item[len] != ',' && !is_blank(item[len]);)
            len++;
        if (same_ignoring_case((struct bytes){item, len}, word))
            return true;
    }
    return false;
}

/* Whether the text can be a method or a header's name (RFC 9110 section 5.6.2). */
static inline bool is_token(struct bytes text)
{
    for (size_t n = 0; n < text.len; n++) {
        uint8_t c = (uint8_t)text.data[n];
        if (!isalpha(c) && !isdigit(c) && c != '-' && !(c && strchr("!#$%&'*+.^_`|~", c)))
            return false;
    }
    return text.len;
}

/* Whether the text can be a header's value: whether it has no control character but the tab. */
static inline bool is_header_value(struct bytes text)
{
    bool is_bad = false;
    for (size_t n = 0; n < text.len; n++)
        is_bad |= ((uint8_t)text.data[n] < ' ' && text.data[n] != '\t') || text.data[n] == 0x7f;
    return !is_bad;
}

/* The value of a Content-Length, or -1 if it is not valid. */
static inline int64_t parse_length(struct bytes value)
{
    int64_t length = 0;
    if (!value.len || value.len > MAX_LENGTH_DIGITS)
        return -1;
    for (size_t n = 0; n < value.len; n++) {
        if (!isdigit((uint8_t)value.data[n]))
            return -1;
        length = length * 10 + (value.data[n] - '0');
    }
    return length;
}

static inline int hex_value(char digit)
{
    return isdigit((uint8_t)digit) ? digit - '0' : (digit | 32) - 'a' + 10;
}

/* Takes the first of some strings that each end in a zero. Past the last, it gives "". */
static inline struct bytes take_string(struct bytes *strings)
{
    if (!strings->len)
        return bytes_of("");
    struct bytes first = bytes_of(strings->data);
    *strings = (struct bytes){first.data + first.len + 1, strings->len - first.len - 1};
    return first;
}

/* Every put_ function returns the end of what it wrote. */
static inline char *put_bytes(char *to, struct bytes text)
{
    return text.len ? (char *)memcpy(to, text.data, text.len) + text.len : to;
}

static inline char *put_text(char *to, const char *text)
{
    return put_bytes(to, bytes_of(text));
}

/* Writes the text and a zero. */
static inline char *put_string(char *to, struct bytes text)
{
    to = put_bytes(to, text);
    *to = 0;
    return to + 1;
}

static inline char *put_number(char *to, uint64_t number, unsigned base)
{
    char digits[20], *first = digits + sizeof digits;
    do
        *--first = "0123456789abcdef"[number % base];
    while (number /= base);
    return put_bytes(to, (struct bytes){first, (size_t)(digits + sizeof digits - first)});
}

/* Writes a header's line of HTTP/1.1. */
static inline char *put_header(char *to, struct bytes name, struct bytes value)
{
    return put_text(put_bytes(put_text(put_bytes(to, name), ": "), value), "\r\n");
}

#endif
