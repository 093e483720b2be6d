/* Child connections, with which `http` shows each stream of HTTP/2 to the later stages as a
 * connection of its own. In the group that opens it, a child has no ring on the client's side, so
 * that group does what the host does for a client's connection: it numbers it and closes it. */
#include "runtime.h"

uint32_t rt_open_child(uint32_t parent_id)
{
    static uint32_t next_number;
    const struct conn *parent = rt_conn(parent_id);
    uint32_t id;
    do
        id = ABI_CHILD | next_number++ % ABI_CHILD;
    while (rt_conn_find(id));
    struct conn *child = parent ? rt_conn_add(id, &parent->peer) : NULL;
    if (!child)
        return 0;
    child->is_own_child = true;
    child->client_conn = parent_id;
    child->first = (uint8_t)rt_control.stage;
    child->next_to_open = child->first + 1;
    child->last = parent->last;
    child->facts = parent->facts;
    child->facts_len = parent->facts_len;
    glue_streams->open(child);
    return child->id; /* which is 0 if the heap had no room */
}

void rt_close_child(uint32_t id)
{
    struct conn *child = rt_conn(id);
    if (child)
        glue_streams->reset(child);
}
