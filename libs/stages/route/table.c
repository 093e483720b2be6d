/* Reads the routes from the settings, as build/stages/route.py has written them. */
#include "route.h"
#include <arpa/inet.h>
#include <stdio.h>

struct table table;

static struct prefix {
    uint8_t ip_version, bits, address[16];
} *trusted;
static size_t trusted_count;

/* A setting whose name has a `%zu` for the route's number, and may have a second. */
static const char *setting(const char *format, size_t route, size_t second)
{
    char name[64];
    snprintf(name, sizeof name, format, route, second);
    return fwp_setting(name);
}

static struct bytes text_setting(const char *format, size_t route)
{
    return bytes_of(setting(format, route, 0) ?: "");
}

static _Noreturn void fail_for_memory(void)
{
    fwp_fail("`memory` is too small for the routes");
}

/* A secret is often a file that ends in a line break. */
static struct bytes without_line_end(struct bytes text)
{
    while (text.len && (text.data[text.len - 1] == '\n' || text.data[text.len - 1] == '\r'))
        text.len--;
    return text;
}

static void read_headers(struct buffer *to, size_t route, const char *names, const char *values)
{
    const char *name;
    for (size_t n = 0; (name = setting(names, route, n)); n++) {
        /* The trial init of a build has no secrets. */
        struct bytes value = trimmed(without_line_end(bytes_of(setting(values, route, n) ?: "")));
        if (!is_header_value(value))
            fwp_fail("the secret for the header %s has a line break or a control character", name);
        if (!buffer_add(to, name, strlen(name) + 1) || !buffer_add(to, value.data, value.len) ||
            !buffer_add(to, "", 1))
            fail_for_memory();
    }
}

static void read_key(struct route *route, size_t n)
{
    const char *header = setting("%zu.key.header", n, 0), *cookie = setting("%zu.key.cookie", n, 0);
    route->key_segment = (unsigned)strtoull(text_setting("%zu.key.segment", n).data, NULL, 10);
    route->key_name = header ?: cookie;
    if (route->key_segment)
        route->key_source = KEY_FROM_SEGMENT;
    else if (route->key_name)
        route->key_source = header ? KEY_FROM_HEADER : KEY_FROM_COOKIE;
    else if (setting("%zu.key", n, 0))
        route->key_source = KEY_FROM_SESSION;
    table.has_sessions |= route->key_source == KEY_FROM_SESSION;
}

static void read_route(struct route *route, size_t n)
{
    struct bytes protocol = text_setting("%zu.protocol", n);
    *route = (struct route){
        .hosts = text_setting("%zu.hosts", n),
        .methods = text_setting("%zu.methods", n),
        .path = text_setting("%zu.path", n),
        .backend = setting("%zu.backend", n, 0),
        .host = setting("%zu.host", n, 0),
        .login_for = setting("%zu.login_for", n, 0),
        .strips_prefix = setting("%zu.strips_prefix", n, 0),
        .protocol = equals(protocol, "h2")      ? PROTOCOL_H2
                    : equals(protocol, "http1") ? PROTOCOL_HTTP1
                                                : PROTOCOL_AUTO,
        .timeout_ns = strtoull(text_setting("%zu.timeout", n).data, NULL, 10),
        .redirect = setting("%zu.redirect", n, 0),
        .status = (int)strtoull(text_setting("%zu.status", n).data, NULL, 10),
        .request.remove = text_setting("%zu.request.remove", n),
        .response.remove = text_setting("%zu.response.remove", n),
    };
    read_key(route, n);
    read_headers(&route->request.set, n, "%zu.request.%zu.name", "%zu.request.%zu.value");
    read_headers(&route->response.set, n, "%zu.response.%zu.name", "%zu.response.%zu.value");
}

static void read_trusted_proxies(void)
{
    while (setting("trusted.%zu.address", trusted_count, 0))
        trusted_count++;
    if (trusted_count && !(trusted = calloc(trusted_count, sizeof *trusted)))
        fail_for_memory();
    for (size_t n = 0; n < trusted_count; n++) {
        const char *address = setting("trusted.%zu.address", n, 0);
        trusted[n].ip_version = strchr(address, ':') ? 6 : 4;
        trusted[n].bits = (uint8_t)strtoull(setting("trusted.%zu.bits", n, 0), NULL, 10);
        inet_pton(trusted[n].ip_version == 6 ? AF_INET6 : AF_INET, address, trusted[n].address);
    }
}

void table_init(void)
{
    table.keepalive_ns = strtoull(fwp_setting("keepalive_timeout"), NULL, 10);
    table.count = strtoull(fwp_setting("count"), NULL, 10);
    if (!(table.routes = calloc(table.count, sizeof *table.routes)))
        fail_for_memory();
    for (size_t n = 0; n < table.count; n++)
        read_route(&table.routes[n], n);
    read_trusted_proxies();
}

bool is_trusted_proxy(const struct fwp_peer *peer)
{
    for (size_t n = 0; n < trusted_count; n++) {
        const struct prefix *prefix = &trusted[n];
        size_t whole = prefix->bits / 8, extra = prefix->bits % 8;
        if (prefix->ip_version == peer->ip_version &&
            !memcmp(prefix->address, peer->address, whole) &&
            (!extra || !((prefix->address[whole] ^ peer->address[whole]) >> (8 - extra))))
            return true;
    }
    return false;
}
