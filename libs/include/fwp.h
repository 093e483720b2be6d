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

#define FWP_MAX_LEN 66000 /* bytes in one message */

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

/* What a call returns. A send is all or nothing. When the next stage is in the same group, the
 * result is that of the last send which that stage made in turn. */
enum fwp_result {
    FWP_OK = 0,
    FWP_FULL = -1,    /* no room now; on_drain follows */
    FWP_TOO_BIG = -2, /* longer than FWP_MAX_LEN, or than the protocol allows */
    FWP_NO_CONN = -3, /* the connection is not open */
};

/* Pass msg on in its direction, without a copy: the next stage may change its bytes. msg may also
 * be one that the stage filled in itself; kind is then set for it. */
int fwp_forward(struct fwp_msg *msg);

/* Send new bytes on msg's connection, back the way that msg came. */
int fwp_reply(const struct fwp_msg *msg, const void *data, size_t len);

/* Send new bytes either way on a connection, from any handler but on_init. */
int fwp_send(uint32_t conn, enum fwp_direction direction, const void *data, size_t len);

/* ---- Connections ----
 * A connection is one flow of the client: for UDP a pair of addresses and ports, for ping a pair of
 * addresses and an identifier. It opens with its first packet. */

struct fwp_peer {
    uint8_t address[16];       /* the client's; IPv4 is in the first four bytes */
    uint8_t local_address[16]; /* the one that the client sent to */
    uint16_t port, local_port; /* in host byte order */
    uint8_t ip_version;        /* 4 or 6 */
    uint8_t protocol;          /* IP protocol number */
};

/* Who is at the other end, or NULL if conn is not open. Valid until on_close returns. */
const struct fwp_peer *fwp_peer(uint32_t conn);

/* Each stage may keep one pointer with each connection. It starts as NULL. */
int fwp_set_context(uint32_t conn, void *context);
void *fwp_context(uint32_t conn);

/* End a connection after what was already sent. on_close follows, in every stage. */
int fwp_close(uint32_t conn);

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
 * names, and lists count from 0: "rules.0.port". */
const char *fwp_setting(const char *name);

/* One line for `edgectl logs`, cut at 512 bytes. printf and puts go there too. */
void fwp_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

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
    void (*on_close)(uint32_t conn); /* closed, idle or displaced; not run when the instance ends */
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
#define FWP_STAGE(...)                                                                             \
    static const struct fwp_stage fwp_stage_ = {__VA_ARGS__};                                      \
    FWP_HOOK_(on_init, (void), ())                                                                 \
    FWP_HOOK_(on_start, (void), ())                                                                \
    FWP_MESSAGE_HOOK_(on_message)                                                                  \
    FWP_MESSAGE_HOOK_(on_reply)                                                                    \
    FWP_HOOK_(on_timer, (void), ())                                                                \
    FWP_HOOK_(on_open, (uint32_t conn), (conn))                                                    \
    FWP_HOOK_(on_drain, (uint32_t conn), (conn))                                                   \
    FWP_HOOK_(on_close, (uint32_t conn), (conn))                                                   \
    _Static_assert(1, "")

#endif
