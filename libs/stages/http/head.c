/* Checks a request's head, and turns it into "strings": the method, path, query and headers, as
 * runtime/request.h lays them out. To prevent request smuggling, it refuses any request whose end
 * two servers might find in different places. */
#include "http.h"
#include <ctype.h>

#define MAX_LENGTH_DIGITS 18 /* so that a Content-Length cannot overflow */

static bool is_separator(char c)
{
    return c == ',' || c == ' ' || c == '\t';
}

static bool list_contains(struct bytes text, const char *word)
{
    for (size_t at = 0, len; at < text.len; at += len + 1) {
        for (len = 0; at + len < text.len && !is_separator(text.data[at + len]);)
            len++;
        if (equals_ignoring_case((struct bytes){text.data + at, len}, word))
            return true;
    }
    return false;
}

/* Reads the headers that say where the body ends and whether the connection stays open. Returns 0,
 * or the status with which to refuse the request. */
static int read_framing(struct connection *connection, const struct httparse_head *head)
{
    unsigned lengths = 0, encodings = 0, hosts = 0;
    bool asks_to_close = false, asks_to_stay = !connection->is_http_1_0;
    connection->left = 0;
    connection->wants_continue = false;
    for (size_t n = 0; n < head->count; n++) {
        struct bytes name = head->headers[n].name, value = head->headers[n].value;
        if (equals_ignoring_case(name, "content-length")) {
            if (lengths++ || !value.len || value.len > MAX_LENGTH_DIGITS)
                return 400;
            for (size_t i = 0; i < value.len; i++) {
                if (!isdigit((uint8_t)value.data[i]))
                    return 400;
                connection->left = connection->left * 10 + (uint64_t)(value.data[i] - '0');
            }
        } else if (equals_ignoring_case(name, "transfer-encoding")) {
            if (encodings++ || connection->is_http_1_0)
                return 400;
            if (!equals_ignoring_case(value, "chunked"))
                return 501;
        } else if (equals_ignoring_case(name, "connection")) {
            asks_to_close |= list_contains(value, "close");
            asks_to_stay |= list_contains(value, "keep-alive");
        } else if (equals_ignoring_case(name, "expect") && !connection->is_http_1_0) {
            connection->wants_continue = equals_ignoring_case(value, "100-continue");
            if (!connection->wants_continue)
                return 417;
        } else if (equals_ignoring_case(name, "host")) {
            if (hosts++ || !host_is_valid(value))
                return 400;
        }
    }
    if ((lengths && encodings) || (!hosts && !connection->is_http_1_0))
        return 400;
    connection->keeps_alive = asks_to_stay && !asks_to_close;
    connection->reading = encodings ? CHUNK_LINE : BODY;
    return 0;
}

/* Writes the text and a zero. Like every put_ function, it returns the end of what it wrote. */
static char *put_string(char *to, struct bytes text)
{
    memcpy(to, text.data, text.len);
    to[text.len] = 0;
    return to + text.len + 1;
}

/* Whether a header is `Range` or starts with `If-`. Repeats of these are joined, because fwp_header
 * gives only the first header of a name, and a stage must not act on half of a condition. */
static bool is_condition(struct bytes name)
{
    if ((*name.data | 32) == 'i') /* in either case */
        return name.len > 3 && !strncasecmp(name.data, "if-", 3);
    return equals_ignoring_case(name, "range");
}

/* Appends the values of later headers with the name of header `n`, and removes those. */
static char *join_repeats(char *to, struct httparse_head *head, size_t n)
{
    struct bytes name = head->headers[n].name;
    while (++n < head->count) {
        struct bytes *other = &head->headers[n].name;
        if (other->len == name.len && !strncasecmp(other->data, name.data, name.len)) {
            to[-1] = ','; /* over the zero that ended the value so far */
            *to++ = ' ';
            to = put_string(to, head->headers[n].value);
            other->len = 0;
        }
    }
    return to;
}

/* Writes the headers. The host of an absolute target, if there is one, replaces any `Host`
 * header. */
static char *put_headers(char *to, struct httparse_head *head, struct bytes host)
{
    if (host.data)
        to = put_string(put_string(to, (struct bytes){"Host", 4}), host);
    for (size_t n = 0; n < head->count; n++) {
        struct bytes name = head->headers[n].name;
        if (!name.len || (host.data && equals_ignoring_case(name, "host")))
            continue;
        to = put_string(put_string(to, name), head->headers[n].value);
        if (is_condition(name))
            to = join_repeats(to, head, n);
    }
    return to;
}

/* Writes the method, path, query and headers. Returns NULL if the target is not valid. */
static char *put_request(char *to, struct httparse_head *head)
{
    struct bytes target = head->target, host = target_take_host(&target);
    to = put_string(to, head->method);
    if (equals_ignoring_case(head->target, "*") && equals_ignoring_case(head->method, "OPTIONS"))
        to = put_string(put_string(to, target), (struct bytes){"", 0});
    else if (host.data ? host_is_valid(host) : *target.data == '/')
        to = target_put(to, target);
    else
        return NULL;
    return to ? put_headers(to, head, host) : NULL;
}

/* Handles a head that httparse has refused, in case the cause is its version, since httparse knows
 * only 1.0 and 1.1. A later 1.x is parsed again as 1.1 (RFC 9110 section 2.5). */
static int parse_other_version(struct connection *connection, const uint8_t *text, size_t len)
{
    const uint8_t *end = memchr(text, '\r', len);
    /* The request line must end in the nine bytes " HTTP/M.m". */
    if (!end || end - text < 9 || memcmp(end - 9, " HTTP/", 6) || !isdigit(end[-3]) ||
        end[-2] != '.' || !isdigit(end[-1]))
        return 400;
    if (end[-3] != '1')
        return 505;
    if (end[-1] <= '1')
        return 400;
    uint8_t copy[len];
    memcpy(copy, text, len);
    copy[end - 1 - text] = '1';
    return head_parse(connection, copy, len);
}

int head_parse(struct connection *connection, const uint8_t *text, size_t len)
{
    struct httparse_head head;
    int status = httparse_head((struct bytes){(const char *)text, len}, &head);
    if (status)
        return status == 400 ? parse_other_version(connection, text, len) : status;
    connection->is_http_1_0 = head.minor_version == 0;
    connection->is_head = head.method.len == 4 && !memcmp(head.method.data, "HEAD", 4);
    if (equals_ignoring_case(head.method, "CONNECT"))
        return 501;
    status = read_framing(connection, &head);
    if (status)
        return status;

    /* A 16-bit length, and then the strings, which are never longer than the head. */
    char strings[2 + len];
    char *to = put_request(strings + 2, &head);
    if (!to)
        return 400;
    connection->strings_len = (size_t)(to - strings);
    strings[0] = (char)(connection->strings_len - 2);
    strings[1] = (char)((connection->strings_len - 2) >> 8);
    return buffer_add(connection, &connection->request, strings, connection->strings_len) ? 0 : 500;
}
