/* Rewrites the headers of a request for its backend, and those of a response for its client. */
#include "route.h"

#define MAX_OWN_HEADERS 400 /* bytes that this file adds, besides a host and a prefix */
#define CERTIFICATE_HASH_LEN 64

bool head_read(const struct fwp_msg *msg, struct head *head)
{
    head->start = rt_request_start(msg);
    if (!head->start.strings_len)
        return false;
    struct bytes rest = {(const char *)msg->data + sizeof head->start, head->start.strings_len};
    head->body = (struct bytes){rest.data + rest.len, msg->len - sizeof head->start - rest.len};
    head->method = take_string(&rest);
    take_string(&rest); /* the decoded path */
    head->target = take_string(&rest);
    head->id = take_string(&rest);
    head->headers = rest;
    head->host = bytes_of(fwp_header(msg, "Host") ?: "");
    return head->method.len && head->target.len && head->id.len == REQUEST_ID_LEN;
}

bool head_is_sendable(const struct head *head, bool more)
{
    struct bytes target = head->target;
    bool is_bad = *target.data != '/' && !equals(target, "*");
    for (size_t n = 0; n < target.len; n++)
        is_bad |= (uint8_t)target.data[n] <= ' ' || target.data[n] == '#';
    for (struct bytes rest = head->headers; rest.len && !is_bad;)
        is_bad = !is_token(take_string(&rest)) || !is_header_value(take_string(&rest));
    if (head->start.flags & REQUEST_IS_WEBSOCKET)
        is_bad |= more || head->body.len;
    return !is_bad && is_token(head->method) && is_token(head->id);
}

/* A character of a header's name, as a backend may read it. WSGI cannot tell `_` from `-`, nor PHP
 * `.` from those, and some CGI servers take every mark for the same. */
static char folded(char c)
{
    return isalnum((uint8_t)c) ? (char)tolower((uint8_t)c) : '-';
}

static bool has_odd_mark(struct bytes name)
{
    for (size_t n = 0; n < name.len; n++)
        if (name.data[n] != '-' && folded(name.data[n]) == '-')
            return true;
    return false;
}

static bool starts_like(struct bytes name, struct bytes word)
{
    if (name.len < word.len)
        return false;
    for (size_t n = 0; n < word.len; n++)
        if (folded(name.data[n]) != folded(word.data[n]))
            return false;
    return true;
}

bool is_like(struct bytes name, const char *word)
{
    return name.len == strlen(word) && starts_like(name, bytes_of(word));
}

static bool is_removed(const struct header_changes *changes, struct bytes name)
{
    struct bytes list = changes->remove;
    for (size_t at = 0, len; at < list.len; at += len + 1) {
        len = strcspn(list.data + at, " ");
        if (len == name.len && starts_like(name, (struct bytes){list.data + at, len}))
            return true;
    }
    return false;
}

/* Whether a proxy uses this header to tell a backend who the client is. */
static bool is_from_a_proxy(struct bytes name)
{
    return starts_like(name, bytes_of("x-forwarded-")) || is_like(name, "forwarded") ||
           is_like(name, "x-real-ip") || is_like(name, "x-request-id");
}

/* Whether a backend could take the header for one that frames the request or names a proxy. */
static bool is_misleading(struct bytes name)
{
    return is_like(name, "content-length") || is_like(name, "transfer-encoding") ||
           is_like(name, "proxy");
}

static bool is_named_by_connection(struct bytes headers, struct bytes name)
{
    while (headers.len) {
        struct bytes other = take_string(&headers), value = take_string(&headers);
        if (equals_ignoring_case(other, "connection") && list_contains(value, name))
            return true;
    }
    return false;
}

struct bytes find_header(struct bytes headers, const char *name)
{
    while (headers.len) {
        struct bytes other = take_string(&headers), value = take_string(&headers);
        if (equals_ignoring_case(other, name))
            return value;
    }
    return (struct bytes){0};
}

/* Whether Connection names any header, besides giving its usual options. */
static bool has_named_headers(struct bytes headers)
{
    while (headers.len) {
        struct bytes name = take_string(&headers), value = take_string(&headers);
        if (equals_ignoring_case(name, "connection") && !equals_ignoring_case(value, "keep-alive"))
            return true;
    }
    return false;
}

static char *put_clients_headers(char *to, const struct client *client, struct bytes headers)
{
    bool has_named = has_named_headers(headers);
    for (struct bytes rest = headers; rest.len;) {
        struct bytes name = take_string(&rest), value = take_string(&rest);
        if (!name.len || is_hop_by_hop(name) || is_misleading(name) ||
            equals_ignoring_case(name, "host") || equals_ignoring_case(name, "expect") ||
            is_removed(&client->route->request, name) ||
            (has_named && is_named_by_connection(headers, name)))
            continue;
        /* A name such as X_Forwarded_Proto is dropped even from a trusted proxy, which may have
         * passed it on from its client without recognising it. */
        if (is_from_a_proxy(name) &&
            (!client->is_trusted || has_odd_mark(name) || is_like(name, "x-forwarded-for")))
            continue;
        to = put_string(put_string(to, name), value);
    }
    return to;
}

/* A trusted proxy's list of addresses goes before the proxy's own. */
static char *put_forwarded_for(char *to, const struct client *client, struct bytes headers)
{
    if (is_removed(&client->route->request, bytes_of("X-Forwarded-For")))
        return to;
    to = put_string(to, bytes_of("X-Forwarded-For"));
    while (client->is_trusted && headers.len) {
        struct bytes name = take_string(&headers), value = take_string(&headers);
        if (value.len && equals_ignoring_case(name, "x-forwarded-for"))
            to = put_text(put_bytes(to, value), ", ");
    }
    return put_string(to, bytes_of(client->address));
}

/* Writes a header of this stage's own, unless a trusted proxy's or the route's takes its place. */
static char *put_own(char *to, const struct client *client, struct bytes kept, const char *name,
                     struct bytes value)
{
    if (!value.len || is_removed(&client->route->request, bytes_of(name)) ||
        (client->is_trusted && find_header(kept, name).data))
        return to;
    return put_string(put_string(to, bytes_of(name)), value);
}

size_t request_headers_room(const struct route *route, const struct head *head)
{
    return head->headers.len + head->host.len + route->path.len + route->request.set.len +
           MAX_OWN_HEADERS + (route->login_for ? MAX_SESSION_HEADERS : 0);
}

char *put_request_headers(char *to, const struct client *client, const struct head *head)
{
    const struct route *route = client->route;
    struct bytes kept = {to, (size_t)(put_clients_headers(to, client, head->headers) - to)};
    bool is_tls = head->start.flags & REQUEST_IS_TLS;
    to = put_forwarded_for(to + kept.len, client, head->headers);
    to = put_own(to, client, kept, "X-Forwarded-Proto", bytes_of(is_tls ? "https" : "http"));
    to = put_own(to, client, kept, "X-Forwarded-Host", head->host);
    if (route->strips_prefix)
        to = put_own(to, client, kept, "X-Forwarded-Prefix", route->path);
    to = put_own(to, client, kept, "X-Request-Id", head->id);

    const char *hash = fwp_fact(client->conn, "client_certificate");
    if (hash && strlen(hash) == CERTIFICATE_HASH_LEN) {
        char text[sizeof "Hash=" + CERTIFICATE_HASH_LEN];
        put_string(put_text(text, "Hash="), bytes_of(hash));
        to = put_own(to, client, kept, "X-Forwarded-Client-Cert", bytes_of(text));
    }
    if (route->login_for)
        to = put_login_header(to, client);
    return put_bytes(to, text_in(&route->request.set));
}

int respond(const struct client *client, struct response_start start, struct bytes headers,
            struct bytes body, bool more)
{
    static const struct header_changes none;
    const struct header_changes *changes = client->route ? &client->route->response : &none;
    char data[sizeof start + headers.len + changes->set.len + MAX_SESSION_HEADERS + body.len];
    char *first = data + sizeof start, *to = first;
    if (!changes->remove.len)
        to = put_bytes(to, headers);
    while (changes->remove.len && headers.len) {
        struct bytes name = take_string(&headers), value = take_string(&headers);
        if (!is_removed(changes, name))
            to = put_string(put_string(to, name), value);
    }
    to = put_bytes(to, text_in(&changes->set));
    if (table.has_sessions)
        to = session_rewrite(client, first, to);
    start.headers_len = (uint32_t)(to - first);
    if (client->handling != BETWEEN_REQUESTS)
        start.flags |= RESPONSE_IS_EARLY;
    memcpy(data, &start, sizeof start);

    /* The body goes in a message of its own if the two do not fit together. */
    bool fits = (size_t)(to - data) + body.len <= FWP_MAX_LEN;
    if (fits)
        to = put_bytes(to, body);
    struct fwp_msg msg = {(uint8_t *)data, (size_t)(to - data), client->conn,
                          .direction = FWP_REPLY, .more = more || !fits};
    int result = fwp_forward(&msg);
    return result || fits ? result : fwp_respond_part(client->conn, body.data, body.len, more);
}
