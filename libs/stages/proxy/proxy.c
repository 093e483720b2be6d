/* Joins each client's stream to one of its own to a backend. */
#include "proxy.h"
#include "../timeouts.h"
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_HELLO (20 << 10)

/* What a pair waits for from its client. A connection that is only quiet waits for nothing. */
enum waiting {
    WAIT_HELLO = 1,
    WAIT_SEND,   /* to take more of what the backend sent */
    WAIT_LINGER, /* to send more or to close, once the backend has ended */
};

/* The context of both connections. Each array is indexed by the direction in which a side sends. */
struct pair {
    uint32_t conns[2]; /* 0 before and after */
    bool ended[2];
    uint8_t *hello; /* what has come, while the backend is not chosen */
    size_t hello_len;
    struct wait wait;
    struct reservation reservation;
};

static struct timeouts timeouts;

static void update_wait(struct pair *pair)
{
    uint32_t client = pair->conns[FWP_FORWARD], backend = pair->conns[FWP_REPLY];
    uint8_t kind = NOT_WAITING;
    if (client && pair->hello)
        kind = WAIT_HELLO;
    else if (client && fwp_is_blocked(client, FWP_REPLY))
        kind = WAIT_SEND;
    else if (client && pair->ended[FWP_REPLY] && !fwp_is_blocked(backend, FWP_FORWARD))
        kind = WAIT_LINGER;
    wait_for(&timeouts, &pair->wait, kind);
}

static bool expire(uint32_t conn, uint8_t kind)
{
    if (kind == WAIT_LINGER)
        give_up_on_close(conn);
    else
        fwp_abort(conn);
    return true;
}

static void on_timer(void)
{
    timeouts_expire(&timeouts, expire);
}

static void on_init(void)
{
    timeouts.duration_ns[WAIT_HELLO] = timeout_setting("handshake_timeout");
    timeouts.duration_ns[WAIT_SEND] = timeout_setting("send_timeout");
    timeouts.duration_ns[WAIT_LINGER] = timeout_setting("linger_timeout");
}

static const char *backend_for(const char *name)
{
    char key[5 + MAX_NAME + 1];
    int len = (int)strlen(name);
    if (len && name[len - 1] == '.') /* a fully qualified name is the same name */
        len--;
    snprintf(key, sizeof key, "sni.%.*s", len, name);
    for (char *at = key; *at; at++)
        *at = (char)tolower((uint8_t)*at);
    const char *backend = fwp_setting(key), *domain = strchr(key + 4, '.');
    if (!backend && domain && domain > key + 4) {
        memmove(key + 5, domain, strlen(domain) + 1);
        key[4] = '*';
        backend = fwp_setting(key);
    }
    return backend ? backend : fwp_setting("backend");
}

static void connect_to_backend(struct pair *pair, const char *name)
{
    uint32_t client = pair->conns[FWP_FORWARD];
    const char *backend = backend_for(name), *protocol = fwp_setting("proxy_protocol");
    if (backend && !reserve_take(&pair->reservation, fwp_peer(client), backend)) {
        rt_outbox_put((struct abi_header){ABI_DROP_BACKEND_FULL, ABI_EVENT_DROPPED, .conn = 1},
                      NULL);
        backend = NULL;
    }
    uint32_t conn = pair->conns[FWP_REPLY] = backend ? fwp_connect(backend) : 0;
    if (!conn) {
        fwp_abort(client);
        return;
    }
    fwp_set_context(conn, pair);
    uint8_t header[MAX_PROXY_HEADER];
    if (*protocol == 'v')
        fwp_send(conn, FWP_FORWARD, header,
                 proxy_header_write(header, fwp_peer(client), protocol[1]));
}

static void on_open(uint32_t conn)
{
    struct pair *pair = calloc(1, sizeof *pair);
    const char *name = fwp_fact(conn, "server_name");
    fwp_hold_open(); /* for good: no later stage is involved */
    if (!pair) {
        fwp_abort(conn);
        return;
    }
    pair->conns[FWP_FORWARD] = pair->wait.conn = conn;
    fwp_set_context(conn, pair);
    if (!fwp_setting("reads_hello"))
        connect_to_backend(pair, name ? name : "");
    else if (!(pair->hello = malloc(MAX_HELLO)))
        fwp_abort(conn);
    update_wait(pair);
}

static void read_hello(struct pair *pair, struct fwp_msg *msg)
{
    char name[MAX_NAME + 1];
    size_t len = MAX_HELLO - pair->hello_len < msg->len ? MAX_HELLO - pair->hello_len : msg->len;
    memcpy(pair->hello + pair->hello_len, msg->data, len);
    pair->hello_len += len;
    msg->data += len;
    msg->len -= len;
    if (!hello_server_name(pair->hello, pair->hello_len, name) && pair->hello_len < MAX_HELLO)
        return;
    wait_finish(&timeouts, &pair->wait);
    connect_to_backend(pair, name);
    fwp_send(pair->conns[FWP_REPLY], FWP_FORWARD, pair->hello, pair->hello_len);
    free(pair->hello);
    pair->hello = NULL;
}

static void on_message(struct fwp_msg *msg)
{
    struct pair *pair = fwp_context(msg->conn);
    if (!pair)
        return;
    if (pair->hello)
        read_hello(pair, msg);
    uint32_t from = msg->conn;
    msg->conn = pair->conns[!msg->direction];
    fwp_forward(msg);
    if (fwp_is_blocked(msg->conn, msg->direction))
        fwp_pause(from, msg->direction);
    if (pair->wait.kind == WAIT_LINGER)
        wait_stop(&timeouts, &pair->wait);
    update_wait(pair);
}

static void on_drain(uint32_t conn)
{
    struct pair *pair = fwp_context(conn);
    enum fwp_direction direction = conn == pair->conns[FWP_FORWARD] ? FWP_REPLY : FWP_FORWARD;
    fwp_resume(pair->conns[direction], direction);
    if (direction == FWP_REPLY && pair->wait.kind == WAIT_SEND)
        wait_stop(&timeouts, &pair->wait);
    update_wait(pair);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    struct pair *pair = fwp_context(conn);
    if (!pair)
        return;
    pair->ended[direction] = true;
    pair->conns[!direction] ? fwp_end(pair->conns[!direction], direction) : fwp_close(conn);
    update_wait(pair);
}

/* A side that goes without having ended was reset, and the other must not take that for an end. So
 * was a client that goes before its backend has ended, which might otherwise send for ever. */
static void on_close(uint32_t conn)
{
    struct pair *pair = fwp_context(conn);
    if (!pair)
        return;
    int side = conn == pair->conns[FWP_FORWARD] ? FWP_FORWARD : FWP_REPLY;
    pair->conns[side] = 0;
    if (!pair->conns[FWP_REPLY])
        reserve_release(&pair->reservation);
    update_wait(pair);
    if (pair->conns[!side]) {
        (pair->ended[side] && pair->ended[FWP_REPLY] ? fwp_close : fwp_abort)(pair->conns[!side]);
        return;
    }
    free(pair->hello);
    free(pair);
}

FWP_STAGE(.on_init = on_init, .on_timer = on_timer, .on_open = on_open, .on_message = on_message,
          .on_reply = on_message, .on_drain = on_drain, .on_end = on_end, .on_close = on_close);
