/* The `proxy` stage: opens a stream to a backend for each client's stream, and copies between the
 * two. The backend is chosen by the TLS server name, which comes from an earlier `tls` stage or
 * from the ClientHello. */
#include "proxy.h"
#include "../timeouts.h"
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_HELLO (20 << 10) /* bytes read in search of a server name */
#define SNI_PREFIX_LEN 4     /* of "sni." */

/* What a pair waits for from its client. A connection that is only quiet waits for nothing. */
enum waiting {
    WAIT_HELLO = 1, /* to send its ClientHello */
    WAIT_SEND,      /* to take more of what the backend sent */
    WAIT_LINGER,    /* to send more or to close, once the backend has ended */
};

/* The two sides of a pair. Each is numbered as the direction in which that side sends, so a
 * message's direction is also the side that it came from. */
enum side {
    CLIENT = FWP_FORWARD,
    BACKEND = FWP_REPLY,
};

static enum side other_side(enum side side)
{
    return side == CLIENT ? BACKEND : CLIENT;
}

/* A client's connection and its backend's. This is the context of both. */
struct pair {
    uint32_t conns[2]; /* by side; 0 until that side opens, and after it closes */
    bool ended[2];     /* by side: it has half-closed */
    uint8_t *hello;    /* the client's bytes so far, until the backend is chosen; then NULL */
    size_t hello_len;
    struct wait wait;
    struct reservation reservation;
};

static struct timeouts timeouts;

static void update_wait(struct pair *pair)
{
    uint32_t client = pair->conns[CLIENT], backend = pair->conns[BACKEND];
    uint8_t kind = NOT_WAITING;
    if (client && pair->hello)
        kind = WAIT_HELLO;
    else if (client && fwp_is_blocked(client, FWP_REPLY))
        kind = WAIT_SEND;
    else if (client && pair->ended[BACKEND] && !fwp_is_blocked(backend, FWP_FORWARD))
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

/* The backend for a server name: the setting "sni.NAME", or else a wildcard in place of the name's
 * first label, or else the default. NULL if there is none. */
static const char *backend_for(const char *name)
{
    char key[SNI_PREFIX_LEN + MAX_NAME + 2];
    int len = (int)strlen(name);
    if (len && name[len - 1] == '.') /* a fully qualified name is the same name */
        len--;
    snprintf(key, sizeof key, "sni.%.*s", len, name);
    for (char *at = key; *at; at++)
        *at = (char)tolower((uint8_t)*at);
    const char *backend = fwp_setting(key);
    char *label = key + SNI_PREFIX_LEN;
    const char *domain = strchr(label, '.');
    if (!backend && domain && domain > label) {
        memmove(label + 1, domain, strlen(domain) + 1);
        *label = '*';
        backend = fwp_setting(key);
    }
    return backend ? backend : fwp_setting("backend");
}

static void connect_to_backend(struct pair *pair, const char *name)
{
    uint32_t client = pair->conns[CLIENT];
    const char *backend = backend_for(name), *protocol = fwp_setting("proxy_protocol");
    if (backend && !reserve_take(&pair->reservation, fwp_peer(client), backend)) {
        rt_outbox_put((struct abi_header){.kind = ABI_DROP_BACKEND_FULL,
                                          .event = ABI_EVENT_DROPPED,
                                          .conn = 1},
                      NULL);
        backend = NULL;
    }
    uint32_t conn = backend ? fwp_connect(backend) : 0;
    pair->conns[BACKEND] = conn;
    if (!conn) {
        fwp_abort(client);
        return;
    }
    fwp_set_context(conn, pair);
    uint8_t header[MAX_PROXY_HEADER];
    if (*protocol == 'v') /* "v1" or "v2", not "none" */
        fwp_send(conn, FWP_FORWARD, header,
                 proxy_header_write(header, fwp_peer(client), protocol[1]));
}

static void on_open(uint32_t conn)
{
    struct pair *pair = calloc(1, sizeof *pair);
    const char *name = fwp_fact(conn, "server_name");
    fwp_hold_open(); /* and never opened: the stream ends at this stage */
    if (!pair) {
        fwp_abort(conn);
        return;
    }
    pair->conns[CLIENT] = pair->wait.conn = conn;
    fwp_set_context(conn, pair);
    if (!fwp_setting("reads_hello"))
        connect_to_backend(pair, name ? name : "");
    else if (!(pair->hello = malloc(MAX_HELLO)))
        fwp_abort(conn);
    update_wait(pair);
}

/* Gathers the client's first bytes, and moves msg past them. Once they show the server name, or
 * that there is none, it connects to the backend and sends them on. */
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
    fwp_send(pair->conns[BACKEND], FWP_FORWARD, pair->hello, pair->hello_len);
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
    msg->conn = pair->conns[other_side(msg->direction)];
    fwp_forward(msg);
    if (fwp_is_blocked(msg->conn, msg->direction))
        fwp_pause(from, msg->direction);
    if (pair->wait.kind == WAIT_LINGER) /* the client is still sending, so it gets more time */
        wait_stop(&timeouts, &pair->wait);
    update_wait(pair);
}

static void on_drain(uint32_t conn)
{
    struct pair *pair = fwp_context(conn);
    enum fwp_direction direction = conn == pair->conns[CLIENT] ? FWP_REPLY : FWP_FORWARD;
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
    uint32_t other = pair->conns[other_side((enum side)direction)];
    if (other)
        fwp_end(other, direction);
    else
        fwp_close(conn);
    update_wait(pair);
}

/* Closes the other side too, and frees the pair after both have closed. The close is clean only if
 * this side had half-closed and so had the backend. Otherwise the other side is reset: it must not
 * mistake a reset for the end of the data, and a backend whose client has gone might send
 * forever. */
static void on_close(uint32_t conn)
{
    struct pair *pair = fwp_context(conn);
    if (!pair)
        return;
    enum side side = conn == pair->conns[CLIENT] ? CLIENT : BACKEND;
    pair->conns[side] = 0;
    if (!pair->conns[BACKEND])
        reserve_release(&pair->reservation);
    update_wait(pair);
    uint32_t other = pair->conns[other_side(side)];
    if (other) {
        if (pair->ended[side] && pair->ended[BACKEND])
            fwp_close(other);
        else
            fwp_abort(other);
        return;
    }
    free(pair->hello);
    free(pair);
}

FWP_STAGE(.on_init = on_init, .on_timer = on_timer, .on_open = on_open, .on_message = on_message,
          .on_reply = on_message, .on_drain = on_drain, .on_end = on_end, .on_close = on_close);
