/* The state and the internal calls of the `route` stage, a reverse proxy. table.c reads the routes,
 * match.c chooses one, route.c has the hooks, headers.c rewrites heads, and forward.c runs a
 * request's exchange with its backend. */
#ifndef ROUTE_H
#define ROUTE_H

#include "../../http/client.h"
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

struct route {
    struct bytes hosts, methods; /* joined by spaces; empty for any */
    struct bytes path;           /* with %-escapes, and no final slash; empty for any */
    const char *backend;         /* or NULL, for a redirect */
    const char *host;            /* replaces the client's Host; or NULL */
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

/* headers.c */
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

/* h2/codec.c, which is compiled only with WITH_H2 */
extern const struct codec h2_codec;
void h2_codec_init(void);

#endif
