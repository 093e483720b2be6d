/* Carries sessions' cookies between the client and the host, which mints and verifies them. No
 * backend or later stage sees or sets such a cookie, except a login service, in the login header.
 */
#include "route.h"

/* build/stages/route_keys.py has these two as well. */
#define COOKIE_PREFIX "edgectl-session-" /* the backend's name follows */
#define LOGIN_HEADER "Edgectl-Session"
/* With this before its name, a browser takes a cookie only from this very host, over TLS. */
#define HOST_ONLY "__Host-"
/* The most that browsers allow. The host enforces the session's own lifetime. */
#define LOGIN_MAX_AGE_S (400 * 24 * 3600)

static char *put_cookie_name(char *to, const struct client *client)
{
    const struct route *route = client->route;
    to = put_text(to, client->is_tls ? HOST_ONLY COOKIE_PREFIX : COOKIE_PREFIX);
    return put_text(to, route->login_for ?: route->backend);
}

static bool is_cookie_value(struct bytes value)
{
    for (size_t n = 0; n < value.len; n++)
        if (!isalnum((uint8_t)value.data[n]))
            return false;
    return value.len <= ABI_MAX_COOKIE;
}

/* Browsers differ in how they split and compare cookies: one without a name, for example, comes
 * back as its bare value. So the prefix counts anywhere in a cookie, and in any case. */
static bool names_a_session(struct bytes cookie)
{
    size_t len = strlen(COOKIE_PREFIX);
    for (size_t at = 0; at + len <= cookie.len; at++)
        if ((cookie.data[at] | 32) == *COOKIE_PREFIX &&
            !strncasecmp(cookie.data + at, COOKIE_PREFIX, len))
            return true;
    return false;
}

/* Like put_bytes, for text that is being moved down within its own array. */
static char *move_bytes(char *to, struct bytes text)
{
    return (char *)memmove(to, text.data, text.len) + text.len;
}

/* Moves a header down within its own list of strings. */
static char *move_header(char *to, struct bytes name, struct bytes value)
{
    to = move_bytes(to, (struct bytes){name.data, name.len + 1});
    return move_bytes(to, (struct bytes){value.data, value.len + 1});
}

/* ---- Requests ---- */

/* Browsers send Sec-Fetch-Site only over TLS and to localhost, and Origin with every POST. */
static bool is_from_another_site(const struct head *head)
{
    struct bytes site = find_header(head->headers, "sec-fetch-site");
    if (site.data)
        return equals(site, "cross-site");
    struct bytes origin = find_header(head->headers, "origin");
    const char *scheme_end = origin.data ? strstr(origin.data, "://") : NULL;
    return origin.data &&
           !(scheme_end && equals_ignoring_case(head->host, scheme_end + strlen("://")));
}

struct refusal session_read(const struct client *client, const struct head *head,
                            struct bytes *cookie)
{
    char name[sizeof HOST_ONLY COOKIE_PREFIX + MAX_BACKEND_NAME];
    size_t len = (size_t)(put_cookie_name(name, client) - name);
    if (!find_cookie(head->headers, (struct bytes){name, len}, cookie))
        return (struct refusal){400, "the session's cookie is given twice, with different values"};
    /* A browser leaves the cookie out when another site's form posts here, yet it would take the
     * response's cookie. A new session would then put the user's own out of reach. */
    if (!cookie->data && !client->route->login_for && equals(head->method, "POST") &&
        is_from_another_site(head))
        return (struct refusal){403, "a POST from another site cannot begin a session"};
    if (!is_cookie_value(*cookie))
        cookie->len = 0;
    return (struct refusal){0};
}

/* Moves a Cookie header down, less the sessions' cookies, or drops it if it has no others. Each
 * cookie keeps the separator before it, so the header never grows. */
static char *move_other_cookies(char *to, struct bytes name, struct bytes cookies)
{
    char *start = to;
    char *first = to = move_bytes(to, (struct bytes){name.data, name.len + 1});
    for (const char *previous_end = cookies.data; cookies.len;) {
        struct bytes pair = take_cookie(&cookies);
        const char *from = to == first ? pair.data : previous_end;
        previous_end = pair.data + pair.len;
        if (pair.len && !names_a_session(pair))
            to = move_bytes(to, (struct bytes){from, (size_t)(previous_end - from)});
    }
    if (to == first)
        return start;
    *to = 0;
    return to + 1;
}

void session_hide(struct fwp_msg *msg, struct head *head)
{
    char *to = (char *)head->headers.data;
    for (struct bytes rest = head->headers; rest.len;) {
        struct bytes name = take_string(&rest);
        if (!rest.len) /* a name without a value, which only a hostile group could have sent */
            break;
        struct bytes value = take_string(&rest);
        if (equals_ignoring_case(name, "cookie") && names_a_session(value))
            to = move_other_cookies(to, name, value);
        else if (!is_like(name, LOGIN_HEADER))
            to = move_header(to, name, value);
    }
    size_t removed = (size_t)(head->body.data - to);
    if (!removed)
        return;
    move_bytes(to, head->body);
    head->start.strings_len -= (uint16_t)removed;
    memcpy(msg->data, &head->start, sizeof head->start);
    msg->len -= removed;
    head_read(msg, head);
}

char *put_login_header(char *to, const struct client *client)
{
    if (!client->key.len)
        return to;
    return put_string(put_string(to, bytes_of(LOGIN_HEADER)), text_in(&client->key));
}

/* ---- Responses ---- */

bool session_set_cookie(struct client *client, struct bytes cookie, uint32_t max_age_s)
{
    buffer_clear(&client->new_cookie);
    client->max_age_s = max_age_s;
    client->sets_cookie =
        is_cookie_value(cookie) && buffer_add(&client->new_cookie, cookie.data, cookie.len);
    return client->sets_cookie;
}

const char *session_read_login(struct client *client, struct bytes headers)
{
    while (headers.len) {
        struct bytes name = take_string(&headers), cookie = take_string(&headers);
        if (!equals_ignoring_case(name, LOGIN_HEADER))
            continue;
        if (client->sets_cookie || !is_cookie_value(cookie))
            return "its " LOGIN_HEADER " is given twice, or is not just a cookie from `bind`";
        if (!session_set_cookie(client, cookie, cookie.len ? LOGIN_MAX_AGE_S : 0))
            return client_error_text(CLIENT_NO_ROOM);
    }
    return NULL;
}

/* Removes the headers that `is_unwanted` picks, and returns the end of the rest. */
static char *remove_headers(char *to, char *end, bool (*is_unwanted)(struct bytes, struct bytes))
{
    for (struct bytes rest = {to, (size_t)(end - to)}; rest.len;) {
        struct bytes name = take_string(&rest);
        if (!rest.len)
            break;
        struct bytes value = take_string(&rest);
        if (!is_unwanted(name, value))
            to = move_header(to, name, value);
    }
    return to;
}

static bool could_set_session(struct bytes name, struct bytes value)
{
    if (is_like(name, "set-cookie") || is_like(name, "set-cookie2"))
        return names_a_session(value);
    return is_like(name, LOGIN_HEADER);
}

/* Besides Cache-Control, these are headers that some shared caches obey in its place. */
static bool controls_caching(struct bytes name, struct bytes value)
{
    (void)value;
    size_t len = strlen("cache-control");
    return (name.len >= len && !strcasecmp(name.data + name.len - len, "cache-control")) ||
           is_like(name, "surrogate-control") || is_like(name, "x-accel-expires");
}

char *session_guard(char *headers, char *end)
{
    return remove_headers(headers, end, could_set_session);
}

static char *put_pair(char *to, const char *name, const char *value)
{
    return put_string(put_string(to, bytes_of(name)), bytes_of(value));
}

static char *put_set_cookie(char *to, const struct client *client)
{
    to = put_cookie_name(put_string(to, bytes_of("Set-Cookie")), client);
    to = put_bytes(put_text(to, "="), text_in(&client->new_cookie));
    to = put_number(put_text(to, "; Path=/; Max-Age="), client->max_age_s, 10);
    to = put_text(to, "; HttpOnly; SameSite=Lax");
    return put_string(to, bytes_of(client->is_tls ? "; Secure" : ""));
}

char *session_rewrite(const struct client *client, char *headers, char *end)
{
    end = session_guard(headers, end);
    if (client->sets_cookie) {
        end = remove_headers(headers, end, controls_caching);
        end = put_pair(put_set_cookie(end, client), "Cache-Control", "private, no-store");
    }
    if (!client->route || client->route->key_source != KEY_FROM_SESSION)
        return end;
    /* The backend never sees the cookie, and so does not know that its response depends on it. */
    if (!find_header((struct bytes){headers, (size_t)(end - headers)}, "cache-control").data)
        end = put_pair(end, "Cache-Control", "private");
    return put_pair(end, "Vary", "Cookie");
}

/* `http` refuses a malformed head, so this leaves one as it is. */
static void guard_head(struct client *client, struct fwp_msg *msg)
{
    struct response_start start;
    if (msg->len < sizeof start)
        return;
    memcpy(&start, msg->data, sizeof start);
    if (start.status == 101)
        client->later_response = IN_WEBSOCKET;
    char *headers = (char *)msg->data + sizeof start;
    size_t len = start.headers_len, rest = msg->len - sizeof start;
    if (!len || len > rest || headers[len - 1])
        return;
    char *end = session_guard(headers, headers + len);
    if (end == headers + len)
        return;
    start.headers_len = (uint32_t)(end - headers);
    memcpy(msg->data, &start, sizeof start);
    end = move_bytes(end, (struct bytes){headers + len, rest - len});
    msg->len = (size_t)(end - (char *)msg->data);
}

void session_guard_reply(struct client *client, struct fwp_msg *msg)
{
    bool is_head = client->later_response == BEFORE_HEAD;
    if (client->later_response != IN_WEBSOCKET)
        client->later_response = msg->more ? AFTER_HEAD : BEFORE_HEAD;
    if (is_head)
        guard_head(client, msg);
}
