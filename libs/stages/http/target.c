/* A request's target (RFC 9112 section 3.2) and its host (RFC 9110 section 7.2). */
#include "http.h"
#include <ctype.h>

bool merges_slashes;

/* RFC 3986's unreserved characters and sub-delimiters, and the % of an escape. */
static bool is_name_char(uint8_t c)
{
    return isalnum(c) || c == '.' || c == '-' || (c && strchr("_~!$&'()*+,;=%", c));
}

bool host_is_valid(struct bytes host)
{
    const char *at = host.data, *end = at + host.len;
    if (at < end && *at == '[') {
        for (at++; at < end && (*at == ':' || is_name_char((uint8_t)*at));)
            at++;
        if (at == end || *at++ != ']' || at - host.data < 4)
            return false;
    } else {
        for (char before = '.'; at < end && is_name_char((uint8_t)*at); before = *at++)
            if (*at == '.' && before == '.')
                return false;
        if (at == host.data)
            return false;
    }
    if (at < end && *at == ':')
        for (at++; at < end && isdigit((uint8_t)*at);)
            at++;
    return at == end;
}

struct bytes target_take_host(struct bytes *target)
{
    size_t scheme = *target->data == '/'                        ? 0
                    : !strncasecmp(target->data, "http://", 7)  ? 7
                    : !strncasecmp(target->data, "https://", 8) ? 8
                                                                : 0;
    if (!scheme)
        return (struct bytes){0};
    struct bytes host = {target->data + scheme, 0};
    while (scheme + host.len < target->len && !strchr("/?#", host.data[host.len]))
        host.len++;
    *target = (struct bytes){host.data + host.len, target->len - scheme - host.len};
    return host;
}

static int hex_value(char digit)
{
    return isdigit((uint8_t)digit) ? digit - '0' : (digit | 32) - 'a' + 10;
}

/* The path so far is from `path` to `end`, and its last segment is whole. Removes that segment if
 * it is `.`, and with the one before it if it is `..`. Returns the new end, which is then after a
 * slash; or NULL if the path would leave the root. */
static char *remove_dot_segment(char *path, char *end)
{
    if (end[-1] != '.')
        return end;
    if (end[-2] == '/')
        return end - 1;
    if (end[-2] != '.' || end[-3] != '/')
        return end;
    if ((end -= 3) == path)
        return NULL;
    while (end[-1] != '/')
        end--;
    return end;
}

/* Escapes are decoded first, or `%2e%2e%2f` would reach a handler as `../`. */
char *target_put(char *to, struct bytes target)
{
    const char *at = target.data, *end = at + target.len;
    char *path = to;
    *to++ = '/';
    for (at += at < end && *at == '/'; at < end && *at != '?' && *at != '#'; at++) {
        char c = *at;
        if (c == '%') {
            if (end - at < 3 || !isxdigit((uint8_t)at[1]) || !isxdigit((uint8_t)at[2]))
                return NULL;
            if (!(c = (char)(hex_value(at[1]) << 4 | hex_value(at[2]))))
                return NULL;
            at += 2;
        }
        if (c == '/') {
            char *before = to;
            if (!(to = remove_dot_segment(path, to)))
                return NULL;
            if (to != before || (merges_slashes && to[-1] == '/'))
                continue;
        }
        *to++ = c;
    }
    if (!(to = remove_dot_segment(path, to)))
        return NULL;
    *to++ = 0;
    for (at += at < end && *at == '?'; at < end && *at != '#';)
        *to++ = *at++;
    *to++ = 0;
    return to;
}
