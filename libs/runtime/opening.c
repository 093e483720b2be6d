/* Opens and closes connections. A connection opens in one stage after another, and then in the next
 * group. A stage may hold the connection back, and may add facts, which are named strings, for the
 * later stages to read. In the header of a close, `more` means that the close is an abort (a TCP
 * reset). */
#include "gates.h"
#include <stdlib.h>
#include <string.h>

void (*rt_on_client_gone)(void);
static bool is_held; /* the on_open that is running has called fwp_hold_open */

void fwp_hold_open(void)
{
    is_held = true;
}

NO_INLINE static void open_next_group(struct conn *conn)
{
    if (rt_holds_output(conn)) {
        conn->is_open_pending = true;
        return;
    }
    uint8_t body[sizeof conn->peer + conn->facts_len];
    memcpy(body, &conn->peer, sizeof conn->peer);
    if (conn->facts)
        memcpy(body + sizeof conn->peer, conn->facts, conn->facts_len);
    struct abi_header header = {.event = ABI_EVENT_OPEN, .conn = conn->id, .len = sizeof body};
    conn->is_open_downstream = rt_outbox_put(header, body) == FWP_OK;
    conn->is_open_pending = !conn->is_open_downstream;
    /* Only a stream can keep its data until the open has been retried. */
    if (conn->is_open_pending && !conn->stream)
        rt_crash("too many connections opened at once");
    if (conn->is_open_pending)
        rt_conn_retry_soon();
}

void rt_continue_opening(struct conn *conn)
{
    for (uint32_t stage = conn->next_to_open; stage < conn->last; stage++) {
        if (rt_holds_open(conn, stage))
            return;
        conn->next_to_open++;
        is_held = false;
        rt_hook(stage, HOOK_OPEN, conn->id);
        /* If the stage sent from its on_open, a nested call has opened the later stages. */
        if (is_held || conn->next_to_open != stage + 1)
            return;
    }
    if (!glue_last_group && !conn->is_open_downstream)
        open_next_group(conn);
}

int fwp_open(uint32_t id, const char *const *facts)
{
    struct conn *conn = rt_conn(id);
    if (!conn || conn->next_to_open != rt_control.stage + 1)
        return FWP_NO_CONN;
    size_t len = conn->facts_len + rt_pack_pairs(NULL, facts);
    if (len > MAX_FACTS || (len && !conn->stream))
        return FWP_TOO_BIG;
    if (len > conn->facts_len) {
        char *all = realloc(conn->facts, len + 2);
        if (!all) {
            fwp_abort(id);
            return FWP_NO_CONN;
        }
        rt_pack_pairs(all + conn->facts_len, facts);
        all[len] = all[len + 1] = 0; /* an empty name and value end the list */
        conn->facts = all;
        conn->facts_len = (uint32_t)len;
    }
    rt_note_output();
    rt_continue_opening(conn);
    return FWP_OK;
}

const char *fwp_fact(uint32_t id, const char *name)
{
    struct conn *conn = rt_conn(id);
    if (!conn || !conn->facts)
        return NULL;
    for (const char *at = conn->facts; at < conn->facts + conn->facts_len;) {
        const char *value = at + strlen(at) + 1;
        if (!strcmp(at, name))
            return value;
        at = value + strlen(value) + 1;
    }
    return NULL;
}

bool rt_ask_close(struct conn *conn, bool is_reset)
{
    if (rt_is_own_child(conn)) {
        if (conn->stream)
            glue_streams->reset(conn);
        return true;
    }
    if (rt_is_backend(conn->id) && conn->is_open_pending)
        return false;
    uint8_t direction = rt_is_backend(conn->id) ? FWP_FORWARD : FWP_REPLY;
    struct abi_header header = {
        .event = ABI_EVENT_CLOSE, .direction = direction, .more = is_reset, .conn = conn->id};
    return rt_outbox_put(header, NULL) == FWP_OK;
}

void rt_announce_close(struct conn *conn, bool is_reset)
{
    if (conn->is_open_downstream && !rt_is_backend(conn->id)) {
        struct abi_header header = {
            .event = ABI_EVENT_CLOSE, .direction = FWP_FORWARD, .more = is_reset, .conn = conn->id};
        rt_outbox_put(header, NULL);
    }
    for (uint32_t stage = conn->first; stage < conn->next_to_open; stage++)
        rt_hook(stage, HOOK_CLOSE, conn->id);
    if (glue_is_per_flow && rt_on_client_gone && conn->id < ABI_CHILD)
        rt_on_client_gone();
#ifndef ON_BOARD
    if (glue_is_per_flow && conn->id < ABI_CHILD)
        rt_wind_down();
#endif
}

int fwp_close(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    if (!conn)
        return FWP_NO_CONN;
    if (rt_is_stream_at(conn, rt_control.stage))
        return glue_streams->close(conn);
    if (rt_ask_close(conn, false))
        return FWP_OK;
    rt_conn_owe_drain(conn);
    return FWP_FULL;
}
