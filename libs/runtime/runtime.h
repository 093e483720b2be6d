/* The runtime's internal interface. The runtime is linked into every group's image: it reads the
 * host's messages from the inbox, runs the stages' handlers, and implements fwp.h. Below it is a
 * platform (libs/platform, or mcu-port/group.c), and beside it the glue that the build generates
 * for each group (templates/glue.c.j2).
 *
 * An "edge" is a boundary between stages. Edge n lies before stage n, so a group of N stages has
 * edges 0 to N, and the two outer edges are its rings. An "entry" is one run of the guest, from the
 * host's call to the guest's yield. */
#ifndef RUNTIME_H
#define RUNTIME_H

#include "abi.h"

#define NEVER UINT64_MAX
#define MAX_FACTS 600 /* bytes for one connection */
#define PROTOCOL_TCP 6

#ifdef ON_BOARD
#define MAX_LEN ABI_BOARD_MTU
#define ALWAYS_INLINE
#else
#define MAX_LEN ABI_MAX_LEN
#define ALWAYS_INLINE __attribute__((always_inline)) /* for the path of every message */
#endif
#define NO_INLINE __attribute__((noinline)) /* keeps a rare case out of a hot caller */

#pragma GCC visibility push(hidden) /* or each global would be reached through a table */

/* ---- The platform ---- */

extern struct abi_control rt_control;
extern uint8_t rt_inbox[], rt_outbox[];

/* Give the processor back. The next entry is a new call of rt_run, on an empty stack. */
_Noreturn void platform_yield(void);
_Noreturn void platform_abort(void);
uint64_t platform_ticks(void);
/* Sends the outbox to the host, between two data messages. Only a platform that cannot report the
 * rings' state after a fault defines this. */
__attribute__((weak)) void platform_checkpoint(void);
/* Memory for the settings and the heap; called once. */
uint8_t *platform_heap(size_t size);

/* ---- The glue ---- */

enum hook {
    HOOK_INIT,
    HOOK_START,
    HOOK_TIMER,
    HOOK_SETTINGS,
    HOOK_OPEN,
    HOOK_DRAIN,
    HOOK_CLOSE,
    HOOK_END_FORWARD,
    HOOK_END_REPLY,
};

/* Handlers with which a library takes a connection to a backend over from its stage. */
struct backend_hooks {
    void (*on_reply)(struct fwp_msg *msg);
    void (*on_hook)(uint32_t conn, enum hook hook);
};

/* A library's part in a client's stream. It sees the stream's hooks before one stage does, and
 * returns true to keep a hook from that stage. */
struct conn_watcher {
    bool (*on_hook)(struct conn_watcher *watcher, enum hook hook);
    uint32_t stage;
};

/* An open connection, as one group knows it. */
struct conn {
    uint32_t id;         /* 0 when the entry is free */
    uint16_t next;       /* the next entry of its bucket or of the free list: an index plus one */
    uint16_t drain_owed; /* a bit for each stage that got FWP_FULL, and so is owed on_drain */
    struct fwp_peer peer;
    uint8_t first, last;     /* the edges at which forward messages enter and leave */
    uint8_t next_to_open;    /* the first stage whose on_open has not run */
    bool is_open_downstream; /* ABI_EVENT_OPEN has gone to the next group or the backend */
    bool is_open_pending;    /* that event has yet to be sent, because the outbox was full */
#ifndef ON_BOARD
    bool is_own_child : 1; /* a stage of this group made it, with rt_open_child */
    bool waits_for_input_gate : 1, waits_for_output_gate : 1, is_open_held : 1; /* see gates.h */
    uint8_t close_reason; /* of a backend's connection: the `kind` of the host's close */
    uint8_t tunnel_stage; /* the stage that set `on_tunnel` */
    const struct backend_hooks *backend_hooks;
    struct conn_watcher *watcher;
    struct tls *tls; /* for a tls:// backend; see backend_tls.h */
    void (*on_tunnel)(const struct fwp_websocket_msg *msg); /* see rt_accept_tunnel */
    uint32_t client_conn; /* of an own child or a backend's connection; see rt_client_conn */
#endif
    uint32_t facts_len;
    union {
        char *facts;                       /* names and values, each ending in a zero */
        struct pending_open *pending_open; /* while a backend's connection has `is_open_pending` */
    };
    struct stream *stream; /* flow-control state; NULL unless the connection carries a stream */
    void *context[];       /* fwp_context, for each stage */
};

#define CONN_SIZE(stages) (sizeof(struct conn) + (stages) * sizeof(void *))

extern const uint32_t glue_stages, glue_max_conns; /* the latter is a power of two */
extern const bool glue_last_group;                 /* no next group needs to hear of connections */
extern const bool glue_is_per_flow;
extern const bool glue_calls_chains;  /* the chain has a chain:// backend */
extern const uint8_t glue_kinds[][2]; /* enum fwp_kind, by edge and by whether the flow is TCP */
/* NULL in a chain without streams, so that the linker can leave stream.c out of the image. */
extern const struct stream_calls *const glue_streams;
extern const uint16_t glue_storage_stages; /* a bit for each stage that has storage and uses it */
extern const struct storage_calls *const glue_storage; /* likewise NULL if there is none */
extern uint64_t glue_timers[];                         /* by stage; see time.c */
extern uint16_t glue_buckets[];                        /* the hash buckets of conn.c */
extern uint8_t glue_conns[];                           /* its entries, of CONN_SIZE bytes each */
extern char glue_subscriber_settings[];
extern void (*const glue_handlers[][2])(struct fwp_msg *); /* by stage and direction */

/* Calls a stage's handler for anything but a message. */
void glue_hook(uint32_t stage, enum hook hook, uint32_t conn);

/* ---- The runtime ---- */

/* entry.c */
_Noreturn void rt_run(void);
extern bool rt_started;         /* the instance has begun, so this is not on_init */
extern uintptr_t rt_init_frame; /* the frames of every on_init are below this address */
void rt_hook_all(enum hook hook);

/* check.c */
bool rt_is_well_formed(const struct abi_header *header);

/* dispatch.c */
void rt_hook(uint32_t stage, enum hook hook, uint32_t conn);
void rt_message(uint32_t stage, struct fwp_msg *msg);
extern uint32_t rt_handled_conn; /* that of the running handler's event, or 0; only with streams */
extern uint32_t rt_handlers_begun; /* a count, which tells one handler from the next */
/* Runs a function as a handler of the stage, for an event of `conn`, unless the stage has exited.
 */
void rt_callback(uint32_t stage, uint32_t conn, void (*function)(void *), void *argument);
/* Passes a packet or datagram over an edge: to the stage beyond it, or to the outbox. */
int rt_cross_edge(struct conn *conn, uint32_t edge, const struct fwp_msg *msg);
/* For the `fwp` crate, which defers a message that comes while one of its stage's handlers runs.
 * Between a stage's rt_delay_exit and its rt_end_exit_delay, another stage's fwp_exit ends only
 * that other stage. rt_end_exit_delay then returns true, and its caller must call fwp_exit. */
void rt_enable_exit_delay(void); /* in on_init */
void rt_delay_exit(void);
bool rt_end_exit_delay(void);

/* opening.c */
/* Runs on_open in the stages that have not had it, until one holds the connection. If none does,
 * tells the next group. */
void rt_continue_opening(struct conn *conn);
/* Tells the next group of a close, and runs on_close in each stage that has had on_open. */
void rt_announce_close(struct conn *conn, bool is_reset);
/* A library's function, or NULL. It runs when a `per-flow` instance's client has closed, and on the
 * host's notice, since the instance ends only once its connections to backends have closed too. */
extern void (*rt_on_client_gone)(void);
/* Asks the host to close the connection. Returns false if the outbox is full, or if the host has
 * yet to get the open of this connection to a backend. */
bool rt_ask_close(struct conn *conn, bool is_reset);

/* backend.c. fwp_connect, which offers the protocol `alpn` (or none, for NULL) to a tls:// backend.
 */
uint32_t rt_connect(const char *backend, const char *alpn);
/* The key of a call to a chain:// backend. Any other backend ignores it. */
struct rt_key {
    uint8_t kind;     /* an ABI_KEY_ number */
    const void *data; /* a name, or a session's cookie; not ended by a zero */
    size_t len;
    /* The connection for which the call is made, whose client's address the callee sees. It may be
     * a child. 0 stands for that of the event being handled. */
    uint32_t client_conn;
};
uint32_t rt_connect_key(const char *backend, const char *alpn, struct rt_key key);
/* Tries again to send the open of a backend's connection that has `is_open_pending`. */
void rt_continue_connecting(struct conn *conn);

/* host_keys.c */
/* A library's function, or NULL. It gets the new or renewed cookie of a connection that was opened
 * with ABI_KEY_SESSION, before any of its data, and runs as the stage that opened it. */
extern void (*rt_on_cookie)(uint32_t conn, uint32_t max_age_s, const char *cookie, size_t len);
void rt_key_receive(const struct abi_header *header); /* ABI_EVENT_KEY or ABI_EVENT_COOKIE */
/* The host's number of the client's connection that `conn` is, is a child of, or was opened for; or
 * 0 if there is none. */
uint32_t rt_client_conn(uint32_t conn);

/* host_notice.c */
extern bool rt_has_notice; /* the host is about to end the instance */
void rt_notice_ask(void);  /* if some stage has an on_idle */
void rt_notice_receive(void);

/* host_storage.c. The event loop reaches it through glue_storage. */
struct storage_calls {
    void (*run)(void);       /* after each message: runs what no longer has to wait */
    void (*end_entry)(void); /* makes the next host call */
};
extern const struct storage_calls rt_storage_calls;

/* host_children.c. A child connection runs from the stage that opens it to the chain's end, and has
 * its parent's peer and facts. The opener must close it, at the latest when the parent closes. If a
 * later stage aborts it, the opener gets on_close like every other. */
uint32_t rt_open_child(uint32_t parent); /* returns 0 if no more fit */
void rt_close_child(uint32_t id);

/* host_tasks.c. A task is a static function that runs at the end of an entry. It lets a stage send
 * in one piece what many messages have caused, and gives a library a timer beside its stage's. */
struct task {
    void (*run)(void);
    struct task *next;
    uint64_t due_ns;
    uint32_t stage;
    bool is_scheduled;
    bool is_event;            /* of its stage, so it waits while the input gate is closed */
    bool is_due_on_wind_down; /* if it is scheduled when rt_is_winding_down becomes true */
};
#define THIS_ENTRY 0
/* Runs the task, as the running stage, in the first entry that begins at `due_ns` or later. A task
 * that is already due sooner stays as it is. */
void rt_task_schedule(struct task *task, uint64_t due_ns);
void rt_tasks_run(void);
uint64_t rt_tasks_due_ns(void); /* of the earliest, or NEVER */
bool rt_tasks_run_event(void);  /* for the input gate; returns whether one was due */
/* The instance is to end once its connections to backends have closed; see rt_on_client_gone. */
extern bool rt_is_winding_down;
void rt_wind_down(void);

static inline bool rt_is_backend(uint32_t conn)
{
    return conn & ABI_BACKEND;
}

static inline bool rt_is_own_child(const struct conn *conn)
{
#ifdef ON_BOARD
    (void)conn;
    return false;
#else
    return conn->is_own_child;
#endif
}

/* Whether the connection's forward messages come from the inbox, and not from one of the stages. */
static inline bool rt_comes_from_client(const struct conn *conn)
{
    return !rt_is_backend(conn->id) && !rt_is_own_child(conn);
}

/* The enum fwp_kind of the connection's messages on this edge. */
static inline uint8_t rt_kind(const struct conn *conn, uint32_t edge)
{
    if (rt_is_backend(conn->id))
        return FWP_STREAM;
    bool is_tcp = conn->peer.protocol == PROTOCOL_TCP;
    return glue_kinds[edge][is_tcp];
}

/* Whether this edge is flow-controlled: whether it carries a stream or requests. */
static inline bool rt_is_stream_at(const struct conn *conn, uint32_t edge)
{
    return glue_streams && conn->stream && rt_kind(conn, edge) >= FWP_STREAM;
}

static inline uint8_t rt_opposite(uint8_t direction)
{
    return direction == FWP_FORWARD ? FWP_REPLY : FWP_FORWARD;
}

/* The edge over which the running stage sends in this direction. */
static inline uint32_t rt_edge_out(uint8_t direction)
{
    uint32_t stage = rt_control.stage;
    return direction == FWP_FORWARD ? stage + 1 : stage;
}

/* The stage that receives what crosses the edge in this direction. */
static inline uint32_t rt_receiver(uint32_t edge, uint8_t direction)
{
    return direction == FWP_REPLY ? edge - 1 : edge;
}

/* Whether a stage of this group lies beyond the edge. */
static inline bool rt_stays_in_group(const struct conn *conn, uint32_t edge, uint8_t direction)
{
    return edge != (direction == FWP_FORWARD ? conn->last : conn->first);
}

/* stream.c. The event loop and the sends reach it through glue_streams. */
struct stream_calls {
    void (*open)(struct conn *conn);
    int (*send)(struct conn *conn, const struct fwp_msg *msg, bool may_change);
    void (*receive)(struct conn *conn, struct abi_header *header);
    int (*close)(struct conn *conn);
    void (*reset)(struct conn *conn);   /* as if an abort had come from the host */
    void (*discard)(struct conn *conn); /* frees a connection that has just been opened */
    void (*mark_ready)(struct conn *conn);
    void (*pump)(void);
    /* rt_key_receive. Only a chain with streams has keys, so no other image needs their code. */
    void (*receive_key)(const struct abi_header *header);
};
extern const struct stream_calls rt_stream_calls;

/* ring.c */
uint32_t rt_inbox_end(void); /* the index after the last message that is there now */
/* The oldest message before `end`, or NULL. It stays in the inbox until rt_inbox_release. */
struct abi_header *rt_inbox_next(uint32_t end);
void rt_inbox_release(void);
bool rt_outbox_has_room(uint32_t len);
int rt_outbox_put(struct abi_header header, const void *data); /* FWP_OK or FWP_FULL */

/* conn.c */
extern struct conn *rt_conn_cached;
struct conn *rt_conn_find(uint32_t id);
/* Returns NULL if the id is in use or the table is full. */
struct conn *rt_conn_add(uint32_t id, const struct fwp_peer *peer);
/* Iterates over the open connections: pass NULL to get the first, and get NULL after the last. */
struct conn *rt_conn_after(struct conn *conn);
void rt_conn_remove(uint32_t id);
/* Notes that the running stage got FWP_FULL, and so is owed on_drain. */
void rt_conn_owe_drain(struct conn *conn);
/* Asks the host for another entry, in which rt_conn_retry takes up what a full outbox stopped. */
void rt_conn_retry_soon(void);
void rt_conn_retry(void);

/* Finds an open connection, or returns NULL. The stages look up the same connection several times
 * for each message, so the last result is cached. The cached entry may have been freed since: then
 * its id is 0, which no connection has. */
static inline struct conn *rt_conn(uint32_t id)
{
    struct conn *cached = rt_conn_cached;
    return cached && cached->id == id && id ? cached : rt_conn_find(id);
}

/* time.c */
extern uint16_t rt_clock_readers; /* a bit for each stage that has read a clock in its init */
void rt_time_enter(void);
void rt_timers_start(void);
void rt_timers_fire(void);
bool rt_timers_fire_by(uint64_t time_ns); /* for the input gate; returns whether any has fired */
void rt_timers_report(void);
void rt_wake_soon(void);

/* request.c. Copies the strings of FWP_PAIRS to `to`, each with its terminating zero, and returns
 * their total length. If `to` is NULL, it only measures them. */
size_t rt_pack_pairs(char *to, const char *const *pairs);

/* ledger.c. If rt_ledger_ask returns true, on_answer runs in a later entry. */
bool rt_ledger_ask(const struct abi_ask *ask, void (*on_answer)(const struct abi_ask *));
void rt_report_refusal(int reason); /* counts one drop, for an ABI_TOKEN_ reason */

/* count.c, random.c, settings.c, log.c, malloc.c */
void rt_drops_report(void);
extern bool rt_has_init_seed; /* whether the host has given init entropy */
void rt_random_seed(const void *seed);
void rt_random_fill(void *buf, size_t len); /* fwp_random, but it works in init too */
uint8_t *rt_settings_store(uint8_t *to, const void *settings, size_t len); /* their end */
bool rt_settings_replace(const void *settings, size_t len); /* true if they have changed */
void rt_log(const char *text, size_t len);
_Noreturn void rt_crash(const char *why);
void rt_heap_init(uint8_t *start, size_t size);

#pragma GCC visibility pop

#endif
