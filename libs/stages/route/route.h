/* The state and the internal calls of the `route` stage, a reverse proxy. table.c reads the routes,
 * match.c chooses one, route.c has the hooks, headers.c rewrites heads, and forward.c runs a
 * request's exchange with its backend. keys.c finds the key of a request to a `per-key` chain, and
 * sessions.c sets and guards the cookies of sessions. */
#ifndef ROUTE_H
#define ROUTE_H

#include "../../http/client.h"
#include "../../runtime/abi.h"
#include "../../runtime/request.h"

#ifndef WITH_H2
#define WITH_H2 0
#endif

/* What a route does to the headers of a request, or of a response. */
struct header_changes {
    struct buffer set;   /* names and values, each ending in a zero */
    struct bytes remove; /* names, joined by spaces. It has those of `set` too. */
};

enum protocol {
    PROTOCOL_AUTO, /* HTTP/2 for gRPC, and otherwise HTTP/1.1 */
    PROTOCOL_HTTP1,
    PROTOCOL_H2,
};

enum key_source {
    KEY_ABSENT,
    KEY_FROM_SEGMENT,
    KEY_FROM_HEADER,
    KEY_FROM_COOKIE,
    KEY_FROM_SESSION,
};

struct route {
    struct bytes hosts, methods; /* joined by spaces; empty for any */
    struct bytes path;           /* with %-escapes, and no final slash; empty for any */
    const char *backend;         /* or NULL, for a redirect */
    const char *host;            /* replaces the client's Host; or NULL */
    enum key_source key_source;
    unsigned key_segment;  /* the first is 1 */
    const char *key_name;  /* of the header or the cookie */
    const char *login_for; /* the backend whose sessions this route's backend may bind; or NULL */
    bool strips_prefix;
    enum protocol protocol;
    uint64_t timeout_ns;
    const char *redirect;
    int status;
    struct header_changes request, response;
};

extern struct table {
    struct route *routes;
    size_t count;
    uint64_t keepalive_ns;
    bool has_sessions; /* some route's key is a session */
} table;

/* The part of a request that `route` reads. It points into the request's message. */
struct head {
    struct request_start start;
    struct bytes method, target, id, host, headers, body;
};

/* What becomes of the rest of a connection's current request. */
enum handling {
    BETWEEN_REQUESTS,
    FORWARDING, /* to a backend */
    PASSING,    /* to the next stage */
    DISCARDING,
};

/* How far the later stages have got with their response. */
enum later_response {
    BEFORE_HEAD,
    AFTER_HEAD,
    IN_WEBSOCKET,
};

/* Why a request is not forwarded. A status of 0 means that it is. */
struct refusal {
    int status;
    const char *reason;
};

/* The context of a client's connection. */
struct client {
    struct exchange exchange;
    uint32_t conn;
    enum handling handling;
    bool is_trusted;
    char address[46];

    const struct route *route;
    char id[REQUEST_ID_LEN + 1];
    int64_t body_left; /* of the request's announced length, or negative */
    bool has_responded, has_trailers, is_tunnel;
    /* While forwarding, a copy of a request that may be sent again. While passing, a request that
     * is being put together. */
    struct buffer request;
    /* The request's key; or, on a route with `login_for`, its session's cookie. */
    struct buffer key;

    /* These are used only if the table has sessions. */
    bool is_tls;
    bool sets_cookie; /* the response is to set `new_cookie`, which may be empty */
    struct buffer new_cookie;
    uint32_t max_age_s;
    enum later_response later_response;
};

/* table.c */
void table_init(void);
bool is_trusted_proxy(const struct fwp_peer *peer);

/* match.c */
bool has_dot_segment(struct bytes target);
/* The first route that fits, or NULL. */
const struct route *route_for(const struct head *head);
/* What follows the route's path in the target, less the slash between them. `had_slash` says
 * whether there was such a slash: `/api/` has one after `/api`, and `/api?a` has none. */
struct bytes target_after(const struct route *route, struct bytes target, bool *had_slash);
/* Decodes a segment of the target's path, of which the first is 1, into `to`. That has room for
 * `*len` bytes, and a longer segment is cut short. */
struct refusal target_segment(struct bytes target, unsigned number, char *to, size_t *len);

/* keys.c */
/* Sets `client->key`, for a request that fits `client->route`. */
struct refusal key_read(struct client *client, const struct head *head);
struct client_key key_of(const struct client *client);
/* Takes the first of a Cookie header's `name=value` pairs. */
struct bytes take_cookie(struct bytes *cookies);
/* Sets `value`, whose data stays NULL without such a cookie. Returns false if two differ. */
bool find_cookie(struct bytes headers, struct bytes name, struct bytes *value);

/* sessions.c */
#define MAX_SESSION_HEADERS (ABI_MAX_COOKIE + 256) /* bytes that are added to a head */
/* Finds the cookie of the route's session, which is empty if the request has no usable one. */
struct refusal session_read(const struct client *client, const struct head *head,
                            struct bytes *cookie);
/* Removes all sessions' cookies and the login header from a request's message. */
void session_hide(struct fwp_msg *msg, struct head *head);
char *put_login_header(char *to, const struct client *client);
bool session_set_cookie(struct client *client, struct bytes cookie, uint32_t max_age_s);
/* Takes note of the login header in a login service's response. Returns what is wrong, or NULL. */
const char *session_read_login(struct client *client, struct bytes headers);
/* Removes what could set a session's cookie from a response's headers, and returns their new end.
 */
char *session_guard(char *headers, char *end);
/* Does that, and then adds the cookie and the caching headers that the client's route needs. */
char *session_rewrite(const struct client *client, char *headers, char *end);
/* Does session_guard for a later stage's reply. */
void session_guard_reply(struct client *client, struct fwp_msg *msg);

/* headers.c */
/* Whether a backend could take the header's name for this word, which is in lower case. */
bool is_like(struct bytes name, const char *word);
/* The value of the first header of this name. Its data is NULL if there is none. */
struct bytes find_header(struct bytes headers, const char *name);
/* Returns false if the message is malformed, which only a hostile group could have sent. */
bool head_read(const struct fwp_msg *msg, struct head *head);
/* Whether a backend would read the head as this stage does. Every head from `http` passes,
 * unless another stage has changed it. `more` says that another part of the request follows. */
bool head_is_sendable(const struct head *head, bool more);
size_t request_headers_room(const struct route *route, const struct head *head);
/* Writes the headers for the backend, as strings, and returns their end. */
char *put_request_headers(char *to, const struct client *client, const struct head *head);
/* Sends the start of a response, with the route's changes to its headers. */
int respond(const struct client *client, struct response_start start, struct bytes headers,
            struct bytes body, bool more);

/* forward.c */
void forward_start(struct client *client, const struct fwp_msg *msg, const struct head *head);
void forward_body(struct client *client, struct bytes body, bool more);
void forward_refuse(struct client *client, int status, const char *text);

static inline struct bytes text_in(const struct buffer *buffer)
{
    return (struct bytes){(const char *)buffer->data, buffer->len};
}

/* h2/codec.c, which is compiled only with WITH_H2 */
extern const struct codec h2_codec;
void h2_codec_init(void);

#endif
