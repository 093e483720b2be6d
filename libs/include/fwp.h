/* The whole interface between a stage and edgectl.
 *
 * A stage is a set of event handlers. Each runs to its end, and there are no threads. Globals and
 * the heap belong to one instance: each starts as on_init left them, and is wiped when it ends.
 *
 * Stages in one group call each other directly, so a send may run the other stages' handlers, and
 * through them this stage's own, before it returns.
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

/* What each call that returns an int gives. A send is all or nothing. If a packet or a datagram
 * goes to a stage of the same group, the result is that of the last send which that stage made. */
enum fwp_result {
    FWP_OK = 0,
    FWP_FULL = -1,    /* no room now; after a send or a close, on_drain follows */
    FWP_TOO_BIG = -2, /* longer than FWP_MAX_LEN, or than the protocol allows */
    FWP_NO_CONN = -3, /* it is not open, has ended that way, or is no stream and has to be */
};

/* Send msg on its connection and in its direction, without a copy: the next stage may change its
 * bytes. The stage may have changed msg, or filled it in itself. Its kind is ignored. */
int fwp_forward(struct fwp_msg *msg);

/* Count msg as refused, in `edgectl status`. Call it instead of passing msg on. */
void fwp_drop(const struct fwp_msg *msg);

/* Send a copy of these bytes on msg's connection, back the way that msg came. */
int fwp_reply(const struct fwp_msg *msg, const void *data, size_t len);

/* The same either way on any open connection, as from a timer. */
int fwp_send(uint32_t conn, enum fwp_direction direction, const void *data, size_t len);

/* ---- Connections ----
 * A connection is one flow of the client: for TCP and UDP a pair of addresses and ports, for ping a
 * pair of addresses and an identifier. It opens with its first packet.
 *
 * In a middlebox that packet may come from either side. What the last stage forwards goes to the
 * uplink, and what comes from there is a reply. A packet leaves only on its own connection. */

struct fwp_peer {
    uint8_t address[16];       /* the client's; IPv4 is in the first four bytes */
    uint8_t local_address[16]; /* the one that the client sent to; in a middlebox, the remote end */
    uint16_t port, local_port; /* in host byte order */
    uint16_t mtu;              /* of the link, with --interface; or 0 */
    uint8_t ip_version;        /* 4 or 6 */
    uint8_t protocol;          /* IP protocol number */
};

/* Who is at the other end, or NULL if conn is not open. Valid until on_close returns. */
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

/* Names and values in turn, up to the first NULL: FWP_PAIRS("Content-Type", "text/plain"). */
#define FWP_PAIRS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* In on_open: keep the connection from the later stages, until fwp_open or this stage's first send
 * to them. fwp_open can add facts for them: FWP_PAIRS or NULL. Only a stream has facts, of up to
 * 600 bytes in all. */
void fwp_hold_open(void);
int fwp_open(uint32_t conn, const char *const *facts);

/* What an earlier stage found out, such as `tls`'s "server_name"; or NULL. */
const char *fwp_fact(uint32_t conn, const char *name);

/* ---- Streams and requests ----
 * These are never lost. What the next stage cannot take yet waits on the heap, and a stage whose
 * handler left something waiting gets no more from that side until it has gone. So a stage that
 * only reacts need not look at results; FWP_FULL comes only when 192 KiB are waiting. */

/* Whether something that this stage sent that way is waiting. If so, on_drain follows. */
bool fwp_is_blocked(uint32_t conn, enum fwp_direction direction);

/* Stop, and go on, taking the messages that travel that way. */
int fwp_pause(uint32_t conn, enum fwp_direction direction);
int fwp_resume(uint32_t conn, enum fwp_direction direction);

/* Pause, and get msg again first after fwp_resume. Move its data and len past what was used, and
 * then call this from its handler. */
int fwp_keep(const struct fwp_msg *msg);

/* Say that no more will be sent that way: a half-close. The next stage's on_end follows. */
int fwp_end(uint32_t conn, enum fwp_direction direction);

/* Open a stream to one of the chain's `backends`, by its name, for this stage alone. Send on it
 * with FWP_FORWARD at once. It has no on_open and no peer's addresses; its answers go to on_reply,
 * and a failure is an on_close. Returns the connection, or 0 if no more fit. Not in on_init. */
uint32_t fwp_connect(const char *backend);

/* ---- HTTP, after the `http` stage ----
 * A request is one message; or, if its body is over 48 KiB, several, all but the last with `more`
 * set. The next request comes when this one is answered. One that passes the last stage gets a 404.
 * Use only these calls on the bytes of such messages: their layout is private. */

struct fwp_request {
    const char *method;
    const char *path;  /* with its %-escapes decoded, and then no "." or ".." segment */
    const char *query; /* as it was sent, without the "?"; or "" */
    const uint8_t *body;
    size_t body_len; /* of this message's part */
};

/* What these two point to lives as long as msg. Each part of a request has all of its headers. */
struct fwp_request fwp_request(const struct fwp_msg *msg);
const char *fwp_header(const struct fwp_msg *msg, const char *name); /* in any case; or NULL */

/* Answer in one message, which has to hold the headers too. status is 200 to 599, and headers is
 * FWP_PAIRS or NULL. `http` adds Content-Length, Transfer-Encoding and Connection; and Date,
 * if headers has none. */
int fwp_respond(uint32_t conn, int status, const char *const *headers, const void *body,
                size_t len);

/* Or in parts, all but the last with `more`. length is the whole body's, or -1 if unknown. */
int fwp_respond_start(uint32_t conn, int status, const char *const *headers, int64_t length);
int fwp_respond_part(uint32_t conn, const void *data, size_t len, bool more);

/* ---- Time and chance ---- */

uint64_t fwp_now_ns(void);  /* never goes back; its zero means nothing */
uint64_t fwp_wall_ns(void); /* since 1970, UTC */

/* Each stage has one timer: on_timer runs once, no sooner than delay_ns from now. Setting it again
 * replaces it. Set in on_init, it counts from each instance's start. It does not keep an idle
 * instance alive. */
void fwp_set_timer(uint64_t delay_ns);
void fwp_cancel_timer(void);

/* Unpredictable bytes, fit for keys, and different in every instance. Calling this from on_init is
 * a crash, because every instance would share the result. */
void fwp_random(void *buf, size_t len);

/* ---- The instance ---- */

/* A value under this stage's `with:` in chain.yaml, as text, or NULL. Nested values have dotted
 * names, and lists count from 0: "rules.0.port". If a subscriber has its own "rules", those take
 * the place of all of the chain's. The text lasts for good; a subscriber's, until on_settings. */
const char *fwp_setting(const char *name);

/* One line for `edgectl logs`, cut at 512 bytes. printf and puts go there too. */
void fwp_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Log this, and crash. In on_init, it stops the build or the host. */
_Noreturn void fwp_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* End this instance cleanly. What was sent is delivered, and the client's next packet gets a fresh
 * one. In on_init it is a crash. */
_Noreturn void fwp_exit(void);

/* ---- Declaring a stage ----
 * Write FWP_STAGE(.on_message = handler, ...); once, in one of its files. Any hook may be unset. */

struct fwp_stage {
    void (*on_init)(void);                   /* once, before the snapshot; there is no client yet */
    void (*on_start)(void);                  /* a client's instance begins */
    void (*on_message)(struct fwp_msg *msg); /* FWP_FORWARD; unset passes it on */
    void (*on_reply)(struct fwp_msg *msg);   /* FWP_REPLY; unset passes it on */
    void (*on_timer)(void);
    void (*on_open)(uint32_t conn);  /* before its first message */
    void (*on_drain)(uint32_t conn); /* there is room again, after FWP_FULL or fwp_is_blocked */
    /* A stream has ended that way. Unset passes it on, and past the last stage it turns round. */
    void (*on_end)(uint32_t conn, enum fwp_direction direction);
    void (*on_close)(uint32_t conn); /* closed, idle or displaced; not run when the instance ends */
    void (*on_settings)(void); /* a subscriber has its own, before on_start; or they have changed */
};

#define FWP_STAGE(...) FWP_STAGE_(__VA_ARGS__)

#endif
