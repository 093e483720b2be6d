/* The whole interface between a stage and edgectl. FWP stands for "featherweight process", the
 * EdgeOS paper's name for a small sandbox that serves one client and is then reset for the next.
 *
 * A stage is a set of event handlers. Each runs to its end, and there are no threads. Globals and
 * the heap belong to one instance: they start as on_init left them, and are wiped when it ends.
 *
 * Stages in one group call each other directly, so a send may run the other stages' handlers, and
 * through them this stage's own, before it returns.
 *
 * This header is for both C and C++. An exception that leaves a handler is a crash.
 *
 * Structures may gain members at their ends, so fill them in by name. Names that start with fwp_ or
 * FWP_ are reserved.
 */
#ifndef FWP_H
#define FWP_H

#include "fwp_private.h"
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Messages ---- */

#define FWP_MAX_LEN 66000 /* bytes in one message; a board refuses over 1500 */

enum fwp_kind {
    FWP_PACKET = 1, /* a whole IPv4 or IPv6 packet, from its IP header on */
    FWP_DATAGRAM,   /* the payload of one datagram */
    FWP_STREAM,     /* the next bytes of a stream */
    FWP_REQUEST,    /* a request or a response; see "HTTP" below for its bytes */
};

enum fwp_direction {
    FWP_FORWARD, /* away from the client, toward the last stage */
    FWP_REPLY,   /* toward the client */
};

/* A message lives until its handler returns, and is dropped unless the handler passes it on. The
 * handler may change the bytes, and may point data and len elsewhere. data may be unaligned, and
 * has no terminating zero. */
struct fwp_msg {
    uint8_t *data;
    size_t len;
    uint32_t conn;     /* the connection that it belongs to; never 0 */
    uint8_t kind;      /* enum fwp_kind */
    uint8_t direction; /* enum fwp_direction */
    bool more;         /* of a request or response: another part follows. Pass it on as it is. */
};

/* The result of every call that returns an int. A send is all or nothing. If a packet or a datagram
 * goes to a stage of the same group, the result is that of the last send which the receiving stage
 * made. */
enum fwp_result {
    FWP_OK = 0,
    FWP_FULL = -1,    /* no room now; after a send or a close, on_drain follows */
    FWP_TOO_BIG = -2, /* longer than FWP_MAX_LEN, or than the protocol allows */
    /* the connection is not open, has ended in that direction, or is not a stream and the call
     * needs one */
    FWP_NO_CONN = -3,
    FWP_INVALID = -4,   /* an argument is not allowed; fwp_fetch and storage log which */
    FWP_NOT_FOUND = -5, /* the store has no such name */
    FWP_FAILED = -6,    /* the host could not read or write the store */
};

/* Send msg on its connection and in its direction, without a copy: the next stage may change its
 * bytes. The stage may have changed msg, or filled it in itself. Its kind is ignored. */
int fwp_forward(struct fwp_msg *msg);

/* Count msg as refused, in `edgectl status`. Call it instead of passing msg on. */
void fwp_drop(const struct fwp_msg *msg);

/* Send a copy of these bytes on msg's connection, back the way that msg came. */
int fwp_reply(const struct fwp_msg *msg, const void *data, size_t len);

/* Send a copy of these bytes on any open connection, in either direction, as from a timer. */
int fwp_send(uint32_t conn, enum fwp_direction direction, const void *data, size_t len);

/* ---- Connections ----
 * A connection is one flow of the client: for TCP and UDP a pair of addresses and ports, for ping a
 * pair of addresses and an identifier. It opens with its first packet.
 *
 * In a middlebox that packet may come from either side. What the last stage forwards goes to the
 * uplink, and what comes from there is a reply. A packet leaves only on its own connection. */

struct fwp_peer {
    uint8_t address[16];       /* the client's; IPv4 is in the first four bytes */
    uint8_t local_address[16]; /* the client's destination; in a middlebox, the remote end */
    uint16_t port, local_port; /* in host byte order */
    uint16_t mtu;              /* of the link, with --interface; or 0 */
    uint8_t ip_version;        /* 4 or 6 */
    uint8_t protocol;          /* IP protocol number */
};

/* The addresses and ports of conn, or NULL if it is not open. Valid until on_close returns. */
const struct fwp_peer *fwp_peer(uint32_t conn);

/* Each stage may keep one pointer with each connection. It starts as NULL. */
int fwp_set_context(uint32_t conn, void *context);
void *fwp_context(uint32_t conn);

/* Add to what `edgectl flows` shows. Each call costs as much as a send, so count in bulk. */
int fwp_count(uint32_t conn, enum fwp_direction direction, uint64_t messages, uint64_t bytes);

/* End a connection after what was already sent, and take no more from it. on_close follows in every
 * stage; for a stream, once the other end has closed too. */
int fwp_close(uint32_t conn);

/* Reset a stream now, dropping what has not left. For any other connection, this is fwp_close. */
int fwp_abort(uint32_t conn);

/* Names and values in turn, up to the first NULL: FWP_PAIRS("Content-Type", "text/plain"). In
 * C++ the list lasts only until the end of its statement. */
#define FWP_PAIRS(...) FWP_PAIRS_(__VA_ARGS__)

/* Call fwp_hold_open in on_open to hide the connection from the later stages, until fwp_open or
 * this stage's first send to them. fwp_open can add facts, which are named strings that the later
 * stages read with fwp_fact: pass FWP_PAIRS or NULL. Only a stream has facts, of up to 600 bytes in
 * all. */
void fwp_hold_open(void);
int fwp_open(uint32_t conn, const char *const *facts);

/* A fact that an earlier stage added, such as `tls`'s "server_name"; or NULL. */
const char *fwp_fact(uint32_t conn, const char *name);

/* ---- Streams and requests ----
 * These are never lost. What the next stage cannot take yet waits on the heap. If a stage's handler
 * leaves something waiting, the stage gets no more input from that side until the wait is over
 * (backpressure). So a stage that only reacts need not look at results; FWP_FULL comes only when
 * 192 KiB are waiting. */

/* Whether data that this stage sent in that direction is waiting. If so, on_drain follows. */
bool fwp_is_blocked(uint32_t conn, enum fwp_direction direction);

/* Stop taking the messages that travel in that direction, and start again. */
int fwp_pause(uint32_t conn, enum fwp_direction direction);
int fwp_resume(uint32_t conn, enum fwp_direction direction);

/* Pause, and have msg delivered again, first, after fwp_resume. Call this from msg's handler,
 * having moved msg's data and len past the bytes that were used. */
int fwp_keep(const struct fwp_msg *msg);

/* Half-close: send no more in that direction. The next stage's on_end follows. */
int fwp_end(uint32_t conn, enum fwp_direction direction);

/* Open a stream to one of the chain's `backends`, by its name, for this stage alone. The stage may
 * send on it with FWP_FORWARD at once. The stream has no on_open and no peer's addresses; the
 * backend's answers go to on_reply, and a failure is an on_close. Returns the connection, or 0 if
 * no more fit. Do not call this in on_init. */
uint32_t fwp_connect(const char *backend);

/* ---- Keys ----
 * A `per-key` chain has an instance for each key, which other chains reach as a chain:// backend.
 */

#define FWP_MAX_KEY 256 /* bytes */

enum fwp_key_kind {
    FWP_KEY_NONE,    /* the chain is not `per-key`, or this is on_init */
    FWP_KEY_NAME,    /* public: whoever knows the name can reach the instance */
    FWP_KEY_SESSION, /* the text is a hash of the client's cookie, in 64 hexadecimal digits */
    FWP_KEY_ACCOUNT, /* reached by the sessions that a login service has bound to it */
};

struct fwp_key {
    enum fwp_key_kind kind;
    const char *text; /* UTF-8, or "" for no key; valid for the life of the instance */
};

/* The instance's key, from on_start on. A name may be any text that a client has sent. */
struct fwp_key fwp_key(void);

/* fwp_connect to a chain:// backend's instance for the key `name`: 1 to FWP_MAX_KEY bytes of UTF-8,
 * without control characters. Any other name is a failure, whose cause the host logs. NULL, like
 * fwp_connect, passes on this instance's own key. A backend that is not `per-key` ignores the key.
 */
uint32_t fwp_connect_key(const char *backend, const char *name);

/* ---- Storage ----
 * With `storage` in chain.yaml, each key has a private store: a sorted map from names to values,
 * which outlives instances, deploys and crashes. It is for the chain's last group that has a stage
 * of your own. A call from another group, without `storage`, or in on_init is a crash.
 *
 * Writes take effect at once for this instance, and are committed after their handler returns, all
 * together or not at all. Whatever the group sends after a write waits until that is on disk. So a
 * stage may put and then reply, and never acknowledges what a crash could lose.
 *
 * A callback runs once, after the calling handler has returned, if the call's result was FWP_OK.
 * While a read or a commit is under way, the stages that use storage get no other event. So nothing
 * comes between a get and a put in its callback, and on_start can load state before any message.
 *
 * A name that is empty gets FWP_INVALID, and a name or value that is too long FWP_TOO_BIG. FWP_FULL
 * from a call means that the heap is full, and no on_drain follows. */

#define FWP_MAX_NAME 1100   /* bytes */
#define FWP_MAX_VALUE 61440 /* bytes */

/* Read a value, as it is when on_value runs. The result is FWP_OK, FWP_NOT_FOUND or FWP_FAILED. The
 * value is aligned for any type, is followed by a zero, and lives until on_value returns. Without
 * FWP_OK, it is NULL. */
int fwp_storage_get(const char *name,
                    void (*on_value)(void *context, int result, const void *value, size_t len),
                    void *context);

/* These copy their arguments. After FWP_FULL from either, the whole commit fails with FWP_FULL. */
int fwp_storage_put(const char *name, const void *value, size_t len);
int fwp_storage_delete(const char *name);

/* Learn how the commit of the writes so far ends: FWP_OK, FWP_FULL if the store or the disk is
 * full, or FWP_FAILED. After a failure the store is as it was before the commit. Call this from the
 * handler that wrote, and reply from on_commit. If a commit fails, and a handler has written
 * without this call or has sent anything after the write, the instance crashes instead, and nothing
 * that followed the write leaves. Handlers that run close together share a commit, and its result.
 */
int fwp_storage_sync(void (*on_commit)(void *context, int result), void *context);

struct fwp_entry {
    const char *name;
    const void *value; /* as for fwp_storage_get; empty with `names_only` */
    size_t len;
};

struct fwp_page {
    const struct fwp_entry *entries; /* in the order of strcmp; they live until on_page returns */
    size_t count;
    bool more; /* for the next page, list again with the last name as `after` */
};

struct fwp_list {
    const char *prefix; /* NULL for all names */
    const char *after;  /* start after this name; NULL for the first page */
    size_t limit;       /* the most entries; a page never has over 1000, or over 64 KiB */
    bool names_only;
    /* The result is FWP_OK, or FWP_FAILED with an empty page. */
    void (*on_page)(void *context, int result, const struct fwp_page *page);
    void *context;
};

/* List the entries whose names start with a prefix. Any earlier writes are committed first. */
int fwp_storage_list(const struct fwp_list *list);

/* ---- HTTP, after the `http` stage ----
 * A request is one message; or, if its body is over 48 KiB, several, all but the last with `more`
 * set. A connection's next request comes when the current one is answered. A request that passes
 * the last stage gets a 404. Use only these calls on the bytes of such messages: their layout is
 * private. Over HTTP/2, each request has a connection of its own, which closes after the response,
 * and the client's connection carries none.
 *
 * A stage before `route` may also get a short body in parts, if the client has not announced its
 * length. */

struct fwp_request {
    const char *method;
    const char *path;  /* with its %-escapes decoded, and then no "." or ".." segment */
    const char *query; /* as it was sent, without the "?"; or "" */
    const uint8_t *body;
    size_t body_len; /* of this message's part */
};

/* The pointers from fwp_request and fwp_header live as long as msg. Each part of a request has all
 * of the request's headers. */
struct fwp_request fwp_request(const struct fwp_msg *msg);
/* ignores case; NULL if absent */
const char *fwp_header(const struct fwp_msg *msg, const char *name);

/* The path and query exactly as the client sent them, escapes and dot segments included. */
const char *fwp_target(const struct fwp_msg *msg);

/* 32 hexadecimal digits that name the request in the access log. */
const char *fwp_request_id(const struct fwp_msg *msg);

/* Lists the headers in order. Start with a zeroed `header`:
 *     for (struct fwp_header header = {0}; fwp_next_header(msg, &header);) ... */
struct fwp_header {
    const char *name, *value;
};
bool fwp_next_header(const struct fwp_msg *msg, struct fwp_header *header);

/* Answer in one message, which has to hold the headers too. status is 200 to 599, and headers is
 * FWP_PAIRS or NULL. `http` adds Content-Length, Transfer-Encoding and Connection; and Date,
 * if headers has none. */
int fwp_respond(uint32_t conn, int status, const char *const *headers, const void *body,
                size_t len);

/* Answer in parts: fwp_respond_start, then fwp_respond_part, with `more` set on all parts but the
 * last. length is the whole body's, or -1 if unknown. */
int fwp_respond_start(uint32_t conn, int status, const char *const *headers, int64_t length);
int fwp_respond_part(uint32_t conn, const void *data, size_t len, bool more);

/* ---- WebSocket, after the `http` stage ----
 * `http` checks the frames, answers pings and closes, and joins fragments. A message comes in one
 * part; or, if it is over 48 KiB, in several, all but the last with `more` set. Each part of a text
 * message is valid UTF-8. When the WebSocket ends, on_close runs. Flow control is as for a stream,
 * but without fwp_keep. fwp_close and fwp_exit end a WebSocket with the code 1000. */

enum fwp_websocket_type {
    FWP_TEXT = 1,
    FWP_BINARY,
};

struct fwp_websocket_msg {
    const uint8_t *data; /* lives until the handler returns, and has no terminating zero */
    size_t len;
    uint32_t conn;
    enum fwp_websocket_type type;
    bool more;
};

/* Whether the request asks for a WebSocket. Any site's page may ask, so check its Origin. */
bool fwp_is_websocket(const struct fwp_msg *msg);

/* Answer such a request with a 101. headers is FWP_PAIRS or NULL, as for Sec-WebSocket-Protocol.
 * The client's messages then go to this on_message, which may be NULL, and to no stage's own. If
 * the handshake is not valid, the client gets a 400 or a 426 instead, and on_close follows. */
int fwp_websocket_accept(uint32_t conn, const char *const *headers,
                         void (*on_message)(const struct fwp_websocket_msg *msg));

/* Send a message, or a part of one, of less than FWP_MAX_LEN bytes, on a WebSocket that this stage
 * has accepted. Text must be UTF-8. After `more`, the next send continues the same message. */
int fwp_websocket_send(uint32_t conn, enum fwp_websocket_type type, const void *data, size_t len,
                       bool more);

/* fwp_close, with a code (1000 to 1003, 1007 to 1014, or 3000 to 4999), and a reason of up to 123
 * bytes or NULL. */
int fwp_websocket_close(uint32_t conn, uint16_t code, const char *reason);

/* ---- HTTP requests to a backend ----
 * Any stage may make these, over HTTP/1.1. The instance keeps its connections for later requests.
 */

struct fwp_response {
    int status;                 /* after a failure, 504 for a timeout and otherwise 502 */
    const char *error;          /* the failure's cause, or NULL */
    const char *const *headers; /* as FWP_PAIRS, without those of the connection and its framing */
    const uint8_t *body;        /* whole, and followed by a zero */
    size_t body_len;
};

struct fwp_fetch {
    const char *backend; /* its name, under `backends` */
    const char *method;  /* NULL for "GET" */
    const char *target;  /* the path and query, with any %-escapes made already; NULL for "/" */
    /* FWP_PAIRS or NULL, without Content-Length, Connection or another hop-by-hop header. The call
     * adds Host if there is none. In C++ use an array, which outlasts its statement. */
    const char *const *headers;
    const void *body;
    size_t body_len;
    uint64_t timeout_ns; /* for the whole exchange; 0 for 60 s */
    size_t max_body;     /* a longer response is a failure; 0 for 1 MiB */
    /* Runs once, in a later event, if fwp_fetch has returned FWP_OK. The response lives until it
     * returns. The client's connection may have closed meanwhile. */
    void (*on_response)(void *context, const struct fwp_response *response);
    void *context;
    const char *key; /* for a chain:// backend, as in fwp_connect_key */
};

/* Start a request, of which it makes a copy. The result is FWP_TOO_BIG for a head over 32 KiB, and
 * FWP_FULL, with no on_drain, if the instance has no room for the copy or for another connection.
 * Calling this from on_init is a crash. */
int fwp_fetch(const struct fwp_fetch *fetch);
/* ignores case; NULL if absent */
const char *fwp_response_header(const struct fwp_response *response, const char *name);

/* ---- Time and randomness ---- */

uint64_t fwp_now_ns(void);  /* never goes back; its zero means nothing */
uint64_t fwp_wall_ns(void); /* since 1970, UTC */

/* Each stage has one timer: on_timer runs once, no sooner than delay_ns from now. Setting the timer
 * again replaces it. A timer that is set in on_init counts from each instance's start. A timer does
 * not keep an idle instance alive. */
void fwp_set_timer(uint64_t delay_ns);
void fwp_cancel_timer(void);

/* Unpredictable bytes, fit for keys, and different in every instance. Calling this from on_init is
 * a crash, because every instance would share the result. */
void fwp_random(void *buf, size_t len);

/* ---- The instance ---- */

/* A value under this stage's `with:` in chain.yaml, as text, or NULL. Nested values have dotted
 * names, and lists count from 0: "rules.0.port". If a subscriber has its own "rules", those take
 * the place of all of the chain's. A chain's text stays valid for the life of the instance, and a
 * subscriber's until the next on_settings. */
const char *fwp_setting(const char *name);

/* One line for `edgectl logs`, cut at 512 bytes. printf and puts go there too. */
void fwp_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Log this, and crash. In on_init, it stops the build or the host. */
FWP_NORETURN_ void fwp_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* End this instance cleanly. What was sent is delivered, and the client's next packet gets a fresh
 * instance. Calling this from on_init is a crash. */
FWP_NORETURN_ void fwp_exit(void);

/* ---- Declaring a stage ----
 * Write FWP_STAGE(.on_message = handler, ...); once, in one of its files. Any hook may be unset. */

struct fwp_stage {
    /* Prepares the memory that instances start from, the snapshot. There is no client yet. It may
     * run many times for one chain, each time on fresh memory, so two instances need not share one
     * run's results. It runs as a trial in `edgectl build`; on each host that loads the chain,
     * unless a microVM's snapshot is in that host's cache; and again if a host that was short of
     * memory has dropped the snapshot of a chain without clients. A board has no snapshot, and runs
     * it at boot, for each new client and after a crash. */
    void (*on_init)(void);
    void (*on_start)(void);                  /* a client's instance begins */
    void (*on_message)(struct fwp_msg *msg); /* FWP_FORWARD; unset passes it on */
    void (*on_reply)(struct fwp_msg *msg);   /* FWP_REPLY; unset passes it on */
    void (*on_timer)(void);
    void (*on_open)(uint32_t conn);  /* before its first message */
    void (*on_drain)(uint32_t conn); /* there is room again, after FWP_FULL or fwp_is_blocked */
    /* A stream has ended in that direction. Unset passes the end on; an end that passes the last
     * stage comes back as the end of the replies. */
    void (*on_end)(uint32_t conn, enum fwp_direction direction);
    void (*on_close)(uint32_t conn); /* closed, idle or displaced; not run when the instance ends */
    /* Runs before on_start if the client's subscriber has settings of its own, and again whenever
     * those settings change. */
    void (*on_settings)(void);
    /* The host is about to end the instance, because it is idle or no longer wanted. The hook may
     * write to storage and call backends: the instance ends once that work is done, or after the
     * chain's `stop_grace`. It does not run after a crash or fwp_exit. A board refuses it. */
    void (*on_idle)(void);
};

#define FWP_STAGE(...) FWP_STAGE_(__VA_ARGS__)

#ifdef __cplusplus
}
#endif

#endif
