/* The table of open connections: a chained hash table in arrays that the group's generated code
 * (the glue) sizes. Entries are handed out from the start of the array, so a few connections touch
 * few pages. A "link" is an entry's index plus one, and 0 ends a list. */
#include "runtime.h"
#include <string.h>

struct conn *rt_conn_cached;
static uint16_t entries_used; /* how many have ever been handed out */
static uint16_t free_list;
static bool needs_retry;

static struct conn *entry(uint16_t link)
{
    return (void *)(glue_conns + (link - 1u) * CONN_SIZE(glue_stages));
}

/* Where the link to the entry of connection `id` is stored; or, if there is no such entry, its
 * bucket's final 0. */
static uint16_t *find_link(uint32_t id)
{
    uint16_t *link = &glue_buckets[id & (glue_max_conns - 1)];
    while (*link && entry(*link)->id != id)
        link = &entry(*link)->next;
    return link;
}

NO_INLINE struct conn *rt_conn_find(uint32_t id)
{
    uint16_t link = *find_link(id);
    if (!link)
        return NULL;
    rt_conn_cached = entry(link);
    return rt_conn_cached;
}

struct conn *rt_conn_add(uint32_t id, const struct fwp_peer *peer)
{
    uint16_t *link = find_link(id);
    if (*link || (!free_list && entries_used == glue_max_conns))
        return NULL;
    *link = free_list ? free_list : ++entries_used;
    struct conn *conn = entry(*link);
    if (free_list)
        free_list = conn->next;
    memset(conn, 0, CONN_SIZE(glue_stages));
    conn->id = id;
    conn->peer = *peer;
    return conn;
}

struct conn *rt_conn_after(struct conn *conn)
{
    size_t link = conn ? (size_t)((uint8_t *)conn - glue_conns) / CONN_SIZE(glue_stages) + 1 : 0;
    while (++link <= entries_used)
        if (entry((uint16_t)link)->id)
            return entry((uint16_t)link);
    return NULL;
}

void rt_conn_remove(uint32_t id)
{
    uint16_t *link = find_link(id), removed = *link;
    *link = entry(removed)->next;
    *entry(removed) = (struct conn){.next = free_list};
    free_list = removed;
}

void rt_conn_owe_drain(struct conn *conn)
{
    if (rt_control.stage == glue_stages) /* no stage is running */
        return;
    conn->drain_owed |= (uint16_t)(1u << rt_control.stage);
    rt_conn_retry_soon();
}

void rt_conn_retry_soon(void)
{
    needs_retry = true;
    rt_wake_soon();
}

void rt_conn_retry(void)
{
    if (!needs_retry)
        return;
    needs_retry = false;
    for (struct conn *conn = NULL; (conn = rt_conn_after(conn));) {
        if (glue_streams && conn->stream)
            glue_streams->mark_ready(conn);
        uint16_t owed = conn->drain_owed;
        conn->drain_owed = 0;
        for (uint32_t stage = 0; owed >> stage; stage++)
            if (owed >> stage & 1)
                rt_hook(stage, HOOK_DRAIN, conn->id);
    }
}

const struct fwp_peer *fwp_peer(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    return conn ? &conn->peer : NULL;
}

int fwp_set_context(uint32_t id, void *context)
{
    struct conn *conn = rt_conn(id);
    if (!conn)
        return FWP_NO_CONN;
    conn->context[rt_control.stage] = context;
    return FWP_OK;
}

void *fwp_context(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    return conn ? conn->context[rt_control.stage] : NULL;
}
