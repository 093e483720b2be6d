/* An HTTP client for the chain's backends, which `route` and fwp_fetch share.
 *
 * An "exchange" is a request and its response. It runs on a "link", which is a connection to a
 * backend that carries one exchange at a time and is kept for the next. Links are in the instance's
 * memory, so no instance can use another's. A "codec" is the protocol that a link speaks.
 *
 * A link to a chain:// backend is a "call". The host chooses its callee as it opens, by its key and
 * its client, so a call carries only requests that have the same two. */
#ifndef HTTP_CLIENT_H
#define HTTP_CLIENT_H

#include "buffer.h"
#include "text.h"
#include <fwp.h>

#define NO_BODY (-2)
#define UNKNOWN_LENGTH (-1)
#define MAX_RESPONSE_HEAD (32 << 10) /* bytes */
#define MAX_BACKEND_NAME 64

struct client_key {
    uint8_t kind;      /* an ABI_KEY_ */
    struct bytes text; /* a name, or a session's cookie */
};

struct client_request {
    const char *backend;
    struct client_key key; /* only for a chain:// backend */
    uint32_t client_conn;  /* the connection for which the request is made, or 0 */
    const struct codec *codec;
    struct bytes method, target, host;
    struct bytes headers; /* names and values, each ending in a zero; none that is hop-by-hop */
    int64_t length;       /* of the whole body; or NO_BODY or UNKNOWN_LENGTH */
    bool is_websocket;
};

/* The next piece of a response. */
struct client_response {
    bool has_head; /* the status, the length and the headers are set */
    bool may_have_trailers;
    uint16_t status;
    int64_t length;                 /* or UNKNOWN_LENGTH */
    struct bytes headers, trailers; /* as in a request */
    struct bytes body;
    bool more; /* false in the last piece, after which the exchange is over */
};

enum client_error {
    /* A kept link closed without a byte of answer. Most likely the backend had closed it just
     * before the request came, but it may also have failed in the middle. */
    CLIENT_STALE = 1,
    CLIENT_CLOSED,
    CLIENT_CUT_SHORT,
    CLIENT_MALFORMED,
    CLIENT_TIMED_OUT,
    CLIENT_NO_ROOM,
};

struct exchange;

/* These run from the event loop, and never during a call of the client. */
struct exchange_hooks {
    void (*on_response)(struct exchange *exchange, const struct client_response *response);
    void (*on_error)(struct exchange *exchange, enum client_error error); /* ends the exchange */
    void (*on_drain)(struct exchange *exchange); /* the link is no longer blocked */
    /* Only for a session's key: the client is to keep this cookie. Returns false if the heap is
     * full. */
    bool (*on_cookie)(struct exchange *exchange, struct bytes cookie, uint32_t max_age_s);
};

/* The owner sets every field but `link`, and may not move or free an exchange that is under way. */
struct exchange {
    const struct exchange_hooks *hooks;
    uint64_t timeout_ns;   /* for the backend's silence while it owes something; 0 for none */
    uint64_t deadline_ns;  /* the time by which it must be over; 0 for none */
    uint64_t keepalive_ns; /* how long its link is kept afterward */
    struct link *link;     /* NULL unless it is under way */
};

/* Sends the head, and the first `body`. Returns false if no link could be opened. With `is_retry`,
 * the link is a new one. */
bool exchange_start(struct exchange *exchange, const struct client_request *request,
                    struct bytes body, bool more, bool is_retry);
/* Sends more of the body, up to FWP_MAX_LEN bytes; or, after a 101, more through the tunnel. */
void exchange_send(struct exchange *exchange, struct bytes body, bool more);
bool exchange_is_blocked(struct exchange *exchange);
bool exchange_is_on_kept_link(const struct exchange *exchange);
void exchange_set_paused(struct exchange *exchange, bool is_paused); /* for the response */
void exchange_cancel(struct exchange *exchange); /* resets its link, and runs no hook */

const char *client_error_text(enum client_error error);
/* What follows the scheme in the URL of one of the chain's backends, or NULL if there is none such.
 */
const char *backend_host(const char *backend);
bool backend_is_tls(const char *backend);
bool backend_is_chain(const char *backend);

/* key.c. Why the text cannot be the name of a key, or NULL if it can. */
const char *key_problem(struct bytes name);

/* headers.c */
/* Whether a header is about one connection or its framing, and so is never passed on. */
bool is_hop_by_hop(struct bytes name);
/* Whether a request with this method may be sent again (RFC 9110 section 9.2.2). */
bool is_idempotent(struct bytes method);

/* ---- For codecs ---- */

struct link {
    struct link **list; /* of busy links, of idle calls, or of other idle links */
    struct link *previous, *next;
    const struct codec *codec;
    struct exchange *exchange; /* NULL while it is idle */
    uint32_t conn, stage;
    char backend[MAX_BACKEND_NAME];
    bool is_call;
    struct client_key key;   /* of a call; its text follows the codec's struct */
    struct fwp_peer client;  /* of a call */
    uint64_t retires_ns;     /* from then on it takes no new exchange; or NEVER */
    uint64_t due_ns;         /* of its exchange's timeout, or of its own close; or NEVER */
    enum client_error error; /* why it has been aborted, or 0 */
    bool was_kept;           /* it has carried an earlier exchange */
    bool has_heard;          /* the backend has sent something for this exchange */
    bool is_sent;            /* the link has been given all of the request */
    bool is_responding, has_length, is_paused;
};

struct codec {
    size_t link_size; /* of a struct that starts with a struct link, and starts zeroed */
    const char *alpn;
    /* Each of these two returns false if the heap is full. */
    bool (*start)(struct link *, const struct client_request *, struct bytes body, bool more);
    bool (*send)(struct link *, struct bytes body, bool more);
    void (*receive)(struct link *, uint8_t *data, size_t len);
    void (*on_end)(struct link *); /* the backend has half-closed */
    bool (*flush)(struct link *);  /* sends what it can, and returns whether it is blocked */
    void (*free)(struct link *);
};

extern const struct codec http1_codec;

/* Gives a piece of the response to the exchange. After the last, the link may be gone. */
void link_deliver(struct link *link, const struct client_response *response, bool is_reusable);
/* Ends the link's exchange, if it has one, with an error. The link is then gone. */
void link_fail(struct link *link, enum client_error error);
/* Aborts the link's connection. The exchange gets its error later, when the connection closes, so
 * this may be called from the timer, which runs as any stage, and during a call of the client. */
void link_fail_soon(struct link *link, enum client_error error);
/* Tells the exchange that the link has sent all that it held. */
void link_on_drain(struct link *link);
/* Sends bytes of any length to the backend. It may change them. */
void link_write(struct link *link, void *data, size_t len);

#endif
