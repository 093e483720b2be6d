/* What the runtime's files, the platform and a chain's generated glue ask of each other. */
#ifndef RUNTIME_H
#define RUNTIME_H

#include "abi.h"

#define NEVER UINT64_MAX
#define MAX_FACTS 600 /* bytes for one connection */

#ifdef ON_BOARD
#define MAX_LEN ABI_BOARD_MTU
#define ALWAYS_INLINE
#else
#define MAX_LEN ABI_MAX_LEN
#define ALWAYS_INLINE                                                                              \
    __attribute__((always_inline)) /* for what each stage does with each message */
#endif
#define NO_INLINE __attribute__((noinline)) /* for what would slow its caller's usual case */

#pragma GCC visibility push(hidden) /* or each global would be reached through a table */

/* ---- The platform ---- */

extern struct abi_control rt_control;
extern uint8_t rt_inbox[], rt_outbox[];

/* Give the processor back. The next entry is a new call of rt_run, on an empty stack. */
_Noreturn void platform_yield(void);
_Noreturn void platform_abort(void);
uint64_t platform_ticks(void);
/* Between two data messages, on a platform that cannot report the rings' state after a fault. */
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

struct conn {
    uint32_t id;         /* 0 when free */
    uint16_t next;       /* in its bucket or the free list: an index plus one */
    uint16_t drain_owed; /* a bit for each stage that is owed on_drain */
    struct fwp_peer peer;
    uint8_t first, last;     /* the edges where it enters and leaves: edge n is before stage n */
    uint8_t next_to_open;    /* the first stage that has not seen it */
    bool is_open_downstream; /* the next group has */
    bool is_open_pending;    /* or would have, but the outbox was full */
    uint32_t facts_len;
    char *facts;           /* names and values, each ending in a zero */
    struct stream *stream; /* or NULL */
    void *context[];       /* one for each stage */
};

#define CONN_SIZE(stages) (sizeof(struct conn) + (stages) * sizeof(void *))

extern const uint32_t glue_stages, glue_max_conns;
extern const bool glue_last_group;
extern const uint8_t glue_kinds[][2]; /* on each edge: for other protocols, and for TCP */
extern const struct stream_calls *const glue_streams; /* NULL leaves them out of the image */
extern uint64_t glue_timers[];
extern uint16_t glue_buckets[];
extern uint8_t glue_conns[];
extern char glue_subscriber_settings[];                    /* a subscriber's */
extern void (*const glue_handlers[][2])(struct fwp_msg *); /* by stage and direction */

void glue_hook(uint32_t stage, enum hook hook, uint32_t conn);

/* ---- The runtime ---- */

/* entry.c */
_Noreturn void rt_run(void);
extern bool rt_started;

/* check.c */
bool rt_is_well_formed(const struct abi_header *header);

/* dispatch.c */
void rt_hook(uint32_t stage, enum hook hook, uint32_t conn);
void rt_message(uint32_t stage, struct fwp_msg *msg);
int rt_cross_edge(struct conn *conn, uint32_t edge, const struct fwp_msg *msg);

/* opening.c */
void rt_continue_opening(struct conn *conn);
void rt_announce_close(struct conn *conn, bool is_reset);
bool rt_ask_close(struct conn *conn, bool is_reset);

static inline bool rt_is_backend(uint32_t conn)
{
    return conn & ABI_BACKEND;
}

static inline uint8_t rt_kind(const struct conn *conn, uint32_t edge)
{
    return rt_is_backend(conn->id) ? FWP_STREAM : glue_kinds[edge][conn->peer.protocol == 6];
}

static inline bool rt_is_stream_at(const struct conn *conn, uint32_t edge)
{
    return glue_streams && conn->stream && rt_kind(conn, edge) >= FWP_STREAM;
}

/* The edge over which the running stage sends that way. */
static inline uint32_t rt_edge_out(uint8_t direction)
{
    return rt_control.stage + (direction == FWP_FORWARD);
}

/* Whether a stage of this group lies beyond the edge. */
static inline bool rt_stays_in_group(const struct conn *conn, uint32_t edge, uint8_t direction)
{
    return edge != (direction == FWP_FORWARD ? conn->last : conn->first);
}

/* stream.c */
struct stream_calls {
    void (*open)(struct conn *conn);
    int (*send)(struct conn *conn, const struct fwp_msg *msg, bool may_change);
    void (*receive)(struct conn *conn, struct abi_header *header);
    int (*close)(struct conn *conn);
    void (*mark_ready)(struct conn *conn);
    void (*pump)(void);
};
extern const struct stream_calls rt_stream_calls;

/* ring.c */
uint32_t rt_inbox_end(void);
struct abi_header *rt_inbox_next(uint32_t end); /* the same again until it is released */
void rt_inbox_release(void);
bool rt_outbox_has_room(uint32_t len);
int rt_outbox_put(struct abi_header header, const void *data);

/* conn.c */
extern struct conn *rt_conn_cached;
struct conn *rt_conn_find(uint32_t id);
struct conn *rt_conn_add(uint32_t id, const struct fwp_peer *peer);
struct conn *rt_conn_after(struct conn *conn); /* NULL starts and ends the list */
void rt_conn_remove(uint32_t id);
void rt_conn_owe_drain(struct conn *conn);
void rt_conn_retry_soon(void);
void rt_conn_retry(void);

/* Each stage asks for the same one several times. A free entry's id is 0, which none has. */
static inline struct conn *rt_conn(uint32_t id)
{
    struct conn *latest = rt_conn_cached;
    return latest && latest->id == id && id ? latest : rt_conn_find(id);
}

/* time.c */
void rt_time_enter(void);
void rt_timers_start(void);
void rt_timers_fire(void);
void rt_timers_report(void);
void rt_wake_soon(void);

/* request.c: copies FWP_PAIRS, each with its zero, if `to` is not NULL. Returns their length. */
size_t rt_pack_pairs(char *to, const char *const *pairs);

/* ledger.c. An ask that returns true is answered in a later entry. */
bool rt_ledger_ask(const struct abi_ask *ask, void (*on_answer)(const struct abi_ask *));
void rt_ledger_answer(const void *bytes);
void rt_report_refusal(int reason);

/* count.c, random.c, settings.c, log.c, malloc.c */
void rt_drops_report(void);
void rt_random_seed(const void *seed);
uint8_t *rt_settings_store(uint8_t *to, const void *settings, size_t len);
bool rt_settings_replace(const void *settings, size_t len); /* whether they differ */
void rt_log(const char *text, size_t len);
_Noreturn void rt_crash(const char *why);
void rt_heap_init(uint8_t *start, size_t size);

#pragma GCC visibility pop

#endif
