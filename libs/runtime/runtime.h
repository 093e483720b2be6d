/* What the runtime's files, the platform and a chain's generated glue ask of each other. */
#ifndef RUNTIME_H
#define RUNTIME_H

#include "abi.h"

#define NEVER UINT64_MAX

/* ---- The platform ---- */

extern struct abi_control rt_control;
extern uint8_t rt_inbox[], rt_outbox[];

/* Give the processor back. The next entry is a new call of rt_run, on an empty stack. */
_Noreturn void platform_yield(void);
_Noreturn void platform_abort(void);
uint64_t platform_ticks(void);
/* Memory for the settings and the heap; called once. */
uint8_t *platform_heap(size_t size);

/* ---- The glue ---- */

enum hook {
    HOOK_INIT,
    HOOK_START,
    HOOK_TIMER,
    HOOK_OPEN,
    HOOK_DRAIN,
    HOOK_CLOSE,
};

struct conn {
    uint32_t id;      /* 0 when free */
    uint16_t next;    /* in its bucket or the free list: an index plus one */
    uint16_t refused; /* a bit for each stage that is owed on_drain */
    struct fwp_peer peer;
    void *context[]; /* one for each stage */
};

#define CONN_SIZE(stages) (sizeof(struct conn) + (stages) * sizeof(void *))

extern const uint32_t glue_stages, glue_max_conns;
extern const bool glue_last_group;
extern const uint8_t glue_kinds[]; /* what each stage takes, then what the last gives */
extern uint64_t glue_timers[];
extern uint16_t glue_buckets[];
extern uint8_t glue_conns[];

void glue_hook(uint32_t stage, enum hook hook, uint32_t conn);
void glue_message(uint32_t stage, struct fwp_msg *msg);

/* ---- The runtime ---- */

/* dispatch.c */
_Noreturn void rt_run(void);
_Noreturn void rt_crash(const char *why);
void rt_hook(uint32_t stage, enum hook hook, uint32_t conn);
extern bool rt_started;

/* ring.c */
uint32_t rt_inbox_end(void);
struct abi_header *rt_inbox_next(uint32_t end);
void rt_inbox_release(void);
bool rt_outbox_has_room(void);
int rt_outbox_put(struct abi_header header, const void *data);

/* conn.c */
struct conn *rt_conn(uint32_t id);
bool rt_conn_add(uint32_t id, const struct fwp_peer *peer);
void rt_conn_remove(uint32_t id);
void rt_conn_refused(struct conn *conn);
void rt_conn_drain(void);

/* time.c */
void rt_time_enter(void);
void rt_timers_start(void);
void rt_timers_fire(void);
void rt_timers_report(void);
void rt_wake_soon(void);

/* random.c, settings.c, log.c, malloc.c */
void rt_random_seed(const void *seed);
uint8_t *rt_settings_keep(uint8_t *to, const void *settings, size_t len);
void rt_log(const char *text, size_t len);
void rt_heap_init(uint8_t *start, size_t size);

#endif
