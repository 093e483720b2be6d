/* Opens connections to the chain's backends. */
#include "backend_tls.h"
#include "gates.h"
#include <stdlib.h>
#include <string.h>

#define MAX_BACKEND_NAME 64

#ifdef ON_BOARD
#define MAX_OPEN MAX_BACKEND_NAME
#else
/* A key is cut one byte past the longest that is valid, so the host still refuses it. */
#define MAX_KEY_SENT (ABI_MAX_COOKIE + 1)
#define MAX_OPEN (MAX_BACKEND_NAME + 1 + sizeof(uint32_t) + MAX_KEY_SENT)
#endif

/* An ABI_EVENT_OPEN to a backend. On the heap, it is only as long as its body needs. */
struct pending_open {
    uint16_t len;
    uint8_t key_kind;
    char body[MAX_OPEN];
};

/* Returns false, and arranges a retry, if the outbox is full or the output gate is closed. */
static bool send_open(struct conn *conn, const struct pending_open *open)
{
    if (rt_holds_output(conn))
        return false;
    /* On an open, `more` asks to be told when the connection is made. */
    struct abi_header header = {.kind = open->key_kind,
                                .event = ABI_EVENT_OPEN,
                                .more = rt_has_tls(conn),
                                .conn = conn->id,
                                .len = open->len};
    if (rt_outbox_put(header, open->body) == FWP_OK)
        return true;
    rt_conn_retry_soon();
    return false;
}

/* Keeps the open for rt_continue_connecting. Returns false if the heap is full. */
static bool postpone_open(struct conn *conn, const struct pending_open *open)
{
    size_t size = offsetof(struct pending_open, body) + open->len;
    conn->is_open_pending = true;
    conn->pending_open = malloc(size);
    if (conn->pending_open)
        memcpy(conn->pending_open, open, size);
    return conn->pending_open;
}

void rt_continue_connecting(struct conn *conn)
{
    if (!send_open(conn, conn->pending_open))
        return;
    conn->is_open_pending = false;
    free(conn->pending_open);
    conn->pending_open = NULL;
}

#ifndef ON_BOARD
/* Adds what follows the backend's name in a call to a chain. */
static void add_key(struct pending_open *open, struct conn *conn, const struct rt_key *key)
{
    size_t len = key->len < MAX_KEY_SENT ? key->len : MAX_KEY_SENT;
    char *at = open->body + open->len;
    conn->client_conn = rt_client_conn(key->client_conn ? key->client_conn : rt_handled_conn);
    *at++ = 0;
    memcpy(at, &conn->client_conn, sizeof conn->client_conn);
    at += sizeof conn->client_conn;
    if (len)
        memcpy(at, key->data, len);
    open->len = (uint16_t)(at + len - open->body);
    open->key_kind = key->kind;
}
#endif

static uint32_t open_backend(const char *backend, const char *alpn, const struct rt_key *key)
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
    rt_note_output();
    struct pending_open open;
    open.key_kind = ABI_KEY_NONE;
    open.len = (uint16_t)strnlen(backend, MAX_BACKEND_NAME);
    memcpy(open.body, backend, open.len);
#ifdef ON_BOARD
    (void)key;
#else
    if (glue_calls_chains) /* any other chain may run on a host that knows no keys */
        add_key(&open, conn, key);
#endif
    if (!send_open(conn, &open) && !postpone_open(conn, &open)) {
        glue_streams->discard(conn);
        return 0;
    }
    return id;
}

uint32_t rt_connect(const char *backend, const char *alpn)
{
    return open_backend(backend, alpn, &(struct rt_key){.kind = ABI_KEY_NONE});
}

#ifndef ON_BOARD
uint32_t rt_connect_key(const char *backend, const char *alpn, struct rt_key key)
{
    return open_backend(backend, alpn, &key);
}
#endif

uint32_t fwp_connect(const char *backend)
{
    return rt_connect(backend, NULL);
}
