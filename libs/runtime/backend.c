/* Opens connections to the chain's backends. */
#include "backend_tls.h"
#include "runtime.h"
#include <stdlib.h>
#include <string.h>

#define MAX_BACKEND_NAME 64

/* Returns false, and arranges a retry, if the outbox is full. */
static bool send_open(const struct conn *conn, const char *backend)
{
    /* On an open, `more` asks to be told when the connection is made. */
    struct abi_header open = {.event = ABI_EVENT_OPEN,
                              .more = rt_has_tls(conn),
                              .conn = conn->id,
                              .len = (uint32_t)strnlen(backend, MAX_BACKEND_NAME)};
    if (rt_outbox_put(open, backend) == FWP_OK)
        return true;
    rt_conn_retry_soon();
    return false;
}

/* Keeps the backend's name for rt_continue_connecting. Returns false if the heap is full. */
static bool postpone_open(struct conn *conn, const char *backend)
{
    size_t len = strnlen(backend, MAX_BACKEND_NAME);
    conn->is_open_pending = true;
    conn->pending_backend = calloc(1, len + 1);
    if (conn->pending_backend)
        memcpy(conn->pending_backend, backend, len);
    return conn->pending_backend;
}

void rt_continue_connecting(struct conn *conn)
{
    if (!send_open(conn, conn->pending_backend))
        return;
    conn->is_open_pending = false;
    free(conn->pending_backend);
    conn->pending_backend = NULL;
}

uint32_t rt_connect(const char *backend, const char *alpn)
{
    static uint32_t next_number;
    uint32_t id;
    if (!glue_streams || !rt_started)
        rt_crash("fwp_connect needs `backends` in chain.yaml, and cannot be called in on_init");
    do
        id = ABI_BACKEND | next_number++ % ABI_BACKEND_CONNS;
    while (rt_conn(id));
    struct conn *conn = rt_conn_add(id, &(struct fwp_peer){.protocol = PROTOCOL_TCP});
    if (!conn)
        return 0;
    conn->first = (uint8_t)rt_control.stage;
    conn->next_to_open = conn->last = conn->first + 1;
    conn->is_open_downstream = true;
    if (rt_tls_open && !rt_tls_open(conn, backend, alpn)) {
        rt_conn_remove(id);
        return 0;
    }
    glue_streams->open(conn);
    if (!conn->id)
        return 0;
    if (!send_open(conn, backend) && !postpone_open(conn, backend)) {
        glue_streams->discard(conn);
        return 0;
    }
    return id;
}

uint32_t fwp_connect(const char *backend)
{
    return rt_connect(backend, NULL);
}
