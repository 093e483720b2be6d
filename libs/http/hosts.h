/* Matches a request's Host header against the `host` setting of a route or a `static` stage. */
#ifndef HTTP_HOSTS_H
#define HTTP_HOSTS_H

#include "text.h"

/* Takes the first of some words that are joined by spaces. */
static inline struct bytes take_word(struct bytes *words)
{
    const char *space = memchr(words->data, ' ', words->len);
    struct bytes word = {words->data, space ? (size_t)(space - words->data) : words->len};
    size_t used = word.len + !!space;
    *words = (struct bytes){words->data + used, words->len - used};
    return word;
}

/* The name in a Host header, without its port and any final dot. */
static inline struct bytes host_name_in(struct bytes host)
{
    size_t len = host.len;
    while (len && isdigit((uint8_t)host.data[len - 1]))
        len--;
    if (len && host.data[len - 1] == ':')
        host.len = len - 1;
    if (host.len && host.data[host.len - 1] == '.')
        host.len--;
    return host;
}

/* Whether a name is among `hosts`, which are joined by spaces. In `*.example.com`, the star stands
 * for one label. */
static inline bool has_host(struct bytes hosts, struct bytes name)
{
    const char *dot = name.len ? memchr(name.data, '.', name.len) : NULL;
    struct bytes domain = {dot, dot ? name.len - (size_t)(dot - name.data) : 0};
    while (hosts.len) {
        struct bytes host = take_word(&hosts);
        if (*host.data == '*'
                ? same_ignoring_case((struct bytes){host.data + 1, host.len - 1}, domain)
                : same_ignoring_case(host, name))
            return true;
    }
    return false;
}

#endif
