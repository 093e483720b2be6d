/* Finds the key of a request to a `per-key` chain: in its path, a header or a cookie. */
#include "route.h"

/* Notes another value of a header or a cookie. Returns false if it differs from an earlier one,
 * since the stage and its backend might then each believe a different one. */
static bool agrees(struct bytes *found, struct bytes value)
{
    if (found->data && !same(*found, value))
        return false;
    *found = value;
    return true;
}

static bool find_only_header(struct bytes headers, const char *wanted, struct bytes *found)
{
    while (headers.len) {
        struct bytes name = take_string(&headers), value = take_string(&headers);
        if (equals_ignoring_case(name, wanted) && !agrees(found, value))
            return false;
    }
    return true;
}

/* Takes the text before the first `mark`, and the mark. Without a mark, it takes all. */
static struct bytes take_until(struct bytes *text, char mark)
{
    const char *found = memchr(text->data, mark, text->len);
    struct bytes first = {text->data, found ? (size_t)(found - text->data) : text->len};
    size_t taken = found ? first.len + 1 : first.len;
    *text = (struct bytes){text->data + taken, text->len - taken};
    return first;
}

struct bytes take_cookie(struct bytes *cookies)
{
    return trimmed(take_until(cookies, ';'));
}

bool find_cookie(struct bytes headers, struct bytes name, struct bytes *value)
{
    while (headers.len) {
        struct bytes header = take_string(&headers), cookies = take_string(&headers);
        if (!equals_ignoring_case(header, "cookie"))
            continue;
        while (cookies.len) {
            struct bytes pair = take_cookie(&cookies);
            if (same(trimmed(take_until(&pair, '=')), name) && !agrees(value, trimmed(pair)))
                return false;
        }
    }
    return true;
}

/* Finds a key that is a name. `segment` has room for one byte more than the longest. */
static struct refusal find_name(const struct route *route, const struct head *head, char *segment,
                                struct bytes *name)
{
    if (route->key_source == KEY_FROM_SEGMENT) {
        *name = (struct bytes){segment, ABI_MAX_KEY + 1};
        struct refusal refusal =
            target_segment(head->target, route->key_segment, segment, &name->len);
        if (refusal.status)
            return refusal;
    } else if (route->key_source == KEY_FROM_HEADER) {
        if (!find_only_header(head->headers, route->key_name, name))
            return (struct refusal){400, "the key's header is given twice, with different values"};
        if (!name->data)
            return (struct refusal){400, "the key's header is missing"};
    } else {
        if (!find_cookie(head->headers, bytes_of(route->key_name), name))
            return (struct refusal){400, "the key's cookie is given twice, with different values"};
        if (!name->data)
            return (struct refusal){400, "the key's cookie is missing"};
    }
    const char *problem = key_problem(*name);
    return (struct refusal){problem ? 400 : 0, problem};
}

struct refusal key_read(struct client *client, const struct head *head)
{
    const struct route *route = client->route;
    char segment[ABI_MAX_KEY + 1];
    struct bytes key = {0};
    struct refusal refusal = {0};
    buffer_clear(&client->key);
    if (route->key_source == KEY_FROM_SESSION || route->login_for)
        refusal = session_read(client, head, &key);
    else if (route->key_source != KEY_ABSENT)
        refusal = find_name(route, head, segment, &key);
    if (!refusal.status && !buffer_add(&client->key, key.data, key.len))
        return (struct refusal){502, client_error_text(CLIENT_NO_ROOM)};
    return refusal;
}

struct client_key key_of(const struct client *client)
{
    enum key_source source = client->route->key_source;
    if (source == KEY_ABSENT)
        return (struct client_key){.kind = ABI_KEY_NONE};
    uint8_t kind = source == KEY_FROM_SESSION ? ABI_KEY_SESSION : ABI_KEY_NAME;
    return (struct client_key){kind, text_in(&client->key)};
}
