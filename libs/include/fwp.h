/* The whole interface between a stage and edgectl.
 *
 * A stage is a set of event handlers. Each runs to its end, and no two run at once. Globals and the
 * heap belong to one instance: each starts as on_init left them, and is wiped when it ends.
 *
 * Stages in one group call each other directly, so a send may run the other stages' handlers, and
 * through them this stage's own, before it returns.
 */
#ifndef FWP_H
#define FWP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- Messages ---- */

#define FWP_MAX_LEN 66000 /* bytes in one message; on a board, 1500 */

enum fwp_kind {
    FWP_PACKET = 1, /* a whole IPv4 or IPv6 packet, from its IP header on */
    FWP_DATAGRAM,   /* the payload of one datagram */
    FWP_STREAM,     /* the next bytes of a stream */
    FWP_REQUEST,    /* a request or a response */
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
    bool more;         /* the next message on this connection continues this one */
};

/* What a call returns. A send is all or nothing. For a packet or a datagram whose next stage is in
 * the same group, the result is that of the last send which that stage made in turn. */
enum fwp_result {
    FWP_OK = 0,
    FWP_FULL = -1,    /* no room now; on_drain follows */
    FWP_TOO_BIG = -2, /* longer than FWP_MAX_LEN, or than the protocol allows */
    FWP_NO_CONN = -3, /* the connection is not open, or has ended in this direction */
};

/* Pass msg on in its direction, without a copy: the next stage may change its bytes. msg may also
 * be one that the stage filled in itself; kind is then set for it. */
int fwp_forward(struct fwp_msg *msg);

/* Count msg as refused, in `edgectl status`, instead of passing it on. */
void fwp_drop(const struct fwp_msg *msg);

/* Send new bytes on msg's connection, back the way that msg came. */
int fwp_reply(const struct fwp_msg *msg, const void *data, size_t len);

/* Send new bytes either way on a connection, from any handler but on_init. */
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

/* Add to what `edgectl flows` shows for a connection. Each call costs a message, so count in bulk.
 */
int fwp_count(uint32_t conn, enum fwp_direction direction, uint64_t messages, uint64_t bytes);

/* End a connection after what was already sent, and take no more from it. on_close follows in every
 * stage; for a stream, once the other end has closed too. */
int fwp_close(uint32_t conn);

/* End a connection now, dropping what has not left. The other end of a stream gets a reset. */
int fwp_abort(uint32_t conn);

/* In on_open: keep the connection from the later stages, until fwp_open or this stage's first send
 * to them. They can read its facts, which are FWP_PAIRS or NULL. */
void fwp_hold_open(void);
int fwp_open(uint32_t conn, const char *const *facts);
const char *fwp_fact(uint32_t conn, const char *name); /* or NULL */

/* Names and values in turn: FWP_PAIRS("Content-Type", "text/plain"). */
#define FWP_PAIRS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* ---- Streams and requests ----
 * These are never lost. What the next stage cannot take yet waits on the heap, and a stage whose
 * handler left something waiting gets no more from that side until it has gone. So a stage that
 * only reacts need not look at results; FWP_FULL comes only when 192 KiB are waiting. */

/* Whether something that this stage sent that way is waiting. If so, on_drain follows. */
bool fwp_is_blocked(uint32_t conn, enum fwp_direction direction);

/* Stop, and go on, taking the messages that travel that way. */
int fwp_pause(uint32_t conn, enum fwp_direction direction);
int fwp_resume(uint32_t conn, enum fwp_direction direction);

/* Pause, and get msg again first after fwp_resume. Move its data and len past what was used. */
int fwp_keep(const struct fwp_msg *msg);

/* Say that no more will be sent that way: a half-close. The next stage's on_end follows. */
int fwp_end(uint32_t conn, enum fwp_direction direction);

/* Open a stream to one of the chain's `backends`, for this stage alone. Send on it with FWP_FORWARD
 * at once; its answers go to on_reply, and a failure is an on_close. Returns 0 if no more fit. */
uint32_t fwp_connect(const char *backend);

/* ---- HTTP, after the `http` stage ----
 * A request is one message; or, if its body is over 48 KiB, several, all but the last with `more`
 * set. The next comes when this one is answered. One that passes the last stage gets a 404. */

struct fwp_request {
    const char *method;
    const char *path;  /* with its %-escapes decoded */
    const char *query; /* as it was sent, without the "?"; or "" */
    const uint8_t *body;
    size_t body_len; /* of this message's part */
};

struct fwp_request fwp_request(const struct fwp_msg *msg);
const char *fwp_header(const struct fwp_msg *msg, const char *name); /* in any case; or NULL */

/* Answer in one message. headers is FWP_PAIRS or NULL; `http` adds the framing and the date. */
int fwp_respond(uint32_t conn, int status, const char *const *headers, const void *body,
                size_t len);

/* Or in parts. length is the whole body's, or -1 if that is not known yet. */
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
 * names, and lists count from 0: "rules.0.port". A subscriber's own "rules" take the place of all
 * of the chain's; such a value lasts until the next on_settings. */
const char *fwp_setting(const char *name);

/* One line for `edgectl logs`, cut at 512 bytes. printf and puts go there too. */
void fwp_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Log this, and crash. In on_init, it stops the build or the host. */
_Noreturn void fwp_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* End this instance cleanly. What was sent is delivered; the client's next packet gets a fresh one.
 */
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
    void (*on_drain)(uint32_t conn); /* there is room again after FWP_FULL */
    /* A stream has ended that way. Unset passes it on, and past the last stage it turns round. */
    void (*on_end)(uint32_t conn, enum fwp_direction direction);
    void (*on_close)(uint32_t conn); /* closed, idle or displaced; not run when the instance ends */
    void (*on_settings)(void); /* a subscriber has its own, before on_start; or they have changed */
};

/* The rest is machinery: one function for each hook, which the compiler folds to a direct call. */
#define FWP_HOOK_(hook, parameters, arguments)                                                     \
    void fwp_stage_##hook parameters;                                                              \
    void fwp_stage_##hook parameters                                                               \
    {                                                                                              \
        if (fwp_stage_.hook)                                                                       \
            fwp_stage_.hook arguments;                                                             \
    }
#define FWP_MESSAGE_HOOK_(hook)                                                                    \
    void fwp_stage_##hook(struct fwp_msg *msg);                                                    \
    void fwp_stage_##hook(struct fwp_msg *msg)                                                     \
    {                                                                                              \
        fwp_stage_.hook ? fwp_stage_.hook(msg) : (void)fwp_forward(msg);                           \
    }
#define FWP_END_HOOK_(hook)                                                                        \
    void fwp_stage_##hook(uint32_t conn, enum fwp_direction direction);                            \
    void fwp_stage_##hook(uint32_t conn, enum fwp_direction direction)                             \
    {                                                                                              \
        fwp_stage_.hook ? fwp_stage_.hook(conn, direction) : (void)fwp_end(conn, direction);       \
    }
#define FWP_STAGE(...)                                                                             \
    static const struct fwp_stage fwp_stage_ = {__VA_ARGS__};                                      \
    FWP_HOOK_(on_init, (void), ())                                                                 \
    FWP_HOOK_(on_settings, (void), ())                                                             \
    FWP_HOOK_(on_start, (void), ())                                                                \
    FWP_MESSAGE_HOOK_(on_message)                                                                  \
    FWP_MESSAGE_HOOK_(on_reply)                                                                    \
    FWP_END_HOOK_(on_end)                                                                          \
    FWP_HOOK_(on_timer, (void), ())                                                                \
    FWP_HOOK_(on_open, (uint32_t conn), (conn))                                                    \
    FWP_HOOK_(on_drain, (uint32_t conn), (conn))                                                   \
    FWP_HOOK_(on_close, (uint32_t conn), (conn))                                                   \
    _Static_assert(1, "")

#endif
