/* The open connections. Entries are handed out densely, so a few of them touch few pages. */
#include "runtime.h"
#include <string.h>

static uint16_t used, free_list;
static bool any_refused;

static struct conn *entry(uint16_t link)
{
    return (void *)(glue_conns + (link - 1u) * CONN_SIZE(glue_stages));
}

/* The link that leads to id's entry, or the empty one at the end of its bucket. */
static uint16_t *find(uint32_t id)
{
    uint16_t *link = &glue_buckets[id & (glue_max_conns - 1)];
    while (*link && entry(*link)->id != id)
        link = &entry(*link)->next;
    return link;
}

struct conn *rt_conn(uint32_t id)
{
    uint16_t link = *find(id);
    return link ? entry(link) : NULL;
}

bool rt_conn_add(uint32_t id, const struct fwp_peer *peer)
{
    uint16_t *link = find(id);
    if (*link || (!free_list && used == glue_max_conns))
        return false;
    *link = free_list ? free_list : ++used;
    struct conn *conn = entry(*link);
    if (free_list)
        free_list = conn->next;
    memset(conn, 0, CONN_SIZE(glue_stages));
    conn->id = id;
    conn->peer = *peer;
    return true;
}

void rt_conn_remove(uint32_t id)
{
    uint16_t *link = find(id), removed = *link;
    *link = entry(removed)->next;
    *entry(removed) = (struct conn){.next = free_list};
    free_list = removed;
}

void rt_conn_refused(struct conn *conn)
{
    if (rt_control.stage == glue_stages)
        return;
    conn->refused |= (uint16_t)(1u << rt_control.stage);
    any_refused = true;
    rt_wake_soon();
}

void rt_conn_drain(void)
{
    if (!any_refused)
        return;
    any_refused = false;
    for (uint16_t link = 1; link <= used; link++) {
        struct conn *conn = entry(link);
        uint16_t owed = conn->refused;
        conn->refused = 0;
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
