/* The `http` stage's timeouts, which end the connections of clients that are too slow. Time that a
 * later stage takes never counts against a client. */
#include "http.h"

#define LINGER_NS 1000000000
/* A client that has half-closed may be waiting for its response, or may have gone. Behind `route`
 * the response may never come, so a silence this long is taken for the second case. */
#define ABANDONED_NS 2000000000
/* Up to this many bytes of responses are sure to have left the earlier stages, even if the client
 * reads nothing. */
#define SURELY_SENT (ABI_WINDOW / 2)

static struct timeouts timeouts;

void waiting_init(void)
{
    timeouts.duration_ns[WAIT_HEADER] = timeout_setting("header_timeout");
    timeouts.duration_ns[WAIT_BODY] = timeout_setting("body_timeout");
    timeouts.duration_ns[WAIT_KEEPALIVE] = timeout_setting("keepalive_timeout");
    timeouts.duration_ns[WAIT_SEND] = timeout_setting("send_timeout");
    timeouts.duration_ns[WAIT_LINGER] = LINGER_NS;
    timeouts.duration_ns[WAIT_ABANDONED] = http_settings.streaming ? ABANDONED_NS : 0;
}

/* What the connection is waiting for from its client, as an enum waiting. */
static uint8_t current_wait(const struct connection *connection)
{
    if (fwp_is_blocked(connection->conn, FWP_REPLY))
        return WAIT_SEND;
    switch (connection->reading) {
    case HEAD:
        return connection->is_idle ? WAIT_KEEPALIVE : WAIT_HEADER;
    case COMPLETE:
    case TUNNEL:
        return connection->client_ended ? WAIT_ABANDONED : NOT_WAITING;
    case HTTP2:
        return WITH_H2 ? h2_current_wait(connection) : NOT_WAITING;
    case CLOSED:
        return WAIT_SEND;
    default: /* in the body, which cannot come while a later stage has paused */
        return fwp_is_blocked(connection->conn, FWP_FORWARD) ? NOT_WAITING : WAIT_BODY;
    }
}

void waiting_update(struct connection *connection)
{
    if (connection->wait.kind != WAIT_LINGER)
        wait_for(&timeouts, &connection->wait, current_wait(connection));
}

void waiting_for(struct wait *wait, uint8_t kind)
{
    wait_for(&timeouts, wait, kind);
}

void waiting_stop(struct wait *wait)
{
    wait_stop(&timeouts, wait);
}

/* Whether the end of an earlier response may be on its way to a slow reader, who has not yet had
 * `send_timeout` to take it. */
static bool may_be_sending(const struct connection *connection, uint8_t expired)
{
    uint64_t send_ns = timeouts.duration_ns[WAIT_SEND];
    return connection->sent > SURELY_SENT && (!send_ns || timeouts.duration_ns[expired] < send_ns);
}

/* Acts on a timeout. Returns whether to count it, which is once for each connection. */
static bool expire(uint32_t conn, uint8_t kind)
{
    struct context context = context_of(conn);
    if (WITH_H2 && context.stream)
        return h2_stream_on_timeout(context.stream, kind, timeouts.duration_ns[kind]);
    struct connection *connection = context.connection;
    bool is_first_timeout = !connection->timed_out;
    connection->timed_out = true;
    if (connection->reading == CLOSED) {
        give_up_on_close(conn);
    } else if (kind == WAIT_SEND || kind == WAIT_ABANDONED) {
        connection_abort(connection);
    } else {
        if (WITH_H2 && connection->h2)
            h2_end(connection, 0);
        else if (kind == WAIT_BODY || connection->line.len)
            http1_refuse(connection, 408);
        else
            connection_close(connection);
        wait_for(&timeouts, &connection->wait,
                 may_be_sending(connection, kind) ? WAIT_SEND : WAIT_LINGER);
    }
    return is_first_timeout && kind != WAIT_ABANDONED;
}

void waiting_on_timer(void)
{
    timeouts_expire(&timeouts, expire);
}
