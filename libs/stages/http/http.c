/* The hooks of the `http` stage. Each event belongs to a client's connection, which speaks HTTP/1.1
 * or HTTP/2, or to the child connection of one stream of HTTP/2. */
#include "http.h"

struct http_settings http_settings;

static bool is_set(const char *name, const char *value)
{
    const char *found = fwp_setting(name);
    return found && !strcmp(found, value);
}

static void on_init(void)
{
    http_settings = (struct http_settings){
        .max_body = strtoull(fwp_setting("max_body"), NULL, 10),
        .merges_slashes = !is_set("merge_slashes", "false"),
        .keeps_access_log = is_set("access_log", "true"),
    };
    if (is_set("streams", "long"))
        http_settings.streaming = STREAM_LONG;
    if (is_set("streams", "all"))
        http_settings.streaming = STREAM_ALL;
    waiting_init();
    if (WITH_H2)
        h2_init();
}

static void on_open(uint32_t conn)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection) {
        fwp_abort(conn);
        return;
    }
    connection->conn = connection->wait.conn = conn;
    connection->request.conn = connection->request.client = conn;
    connection->is_tls = fwp_fact(conn, "tls");
    fwp_set_context(conn, connection);

    const char *protocol = fwp_fact(conn, "alpn");
    bool is_plain_port = fwp_fact(conn, "https_port");
    connection->may_start_h2 = WITH_H2 && !protocol && !is_plain_port;
    if (WITH_H2 && protocol && !strcmp(protocol, "h2"))
        h2_start(connection);
    if (is_plain_port) /* this stage answers that port itself, so no later stage is told */
        fwp_hold_open();
    waiting_update(connection);
}

static void on_message(struct fwp_msg *msg)
{
    struct connection *connection = context_of(msg->conn).connection;
    if (!connection)
        return;
    http1_on_message(connection, msg); /* consumes nothing once HTTP/2 has begun */
    if (WITH_H2 && connection->reading == HTTP2 && msg->len) {
        if (fwp_is_blocked(msg->conn, FWP_REPLY))
            fwp_keep(msg);
        else
            h2_receive(connection, msg->data, msg->len);
    }
    waiting_update(connection);
}

static void on_reply(struct fwp_msg *msg)
{
    struct context context = context_of(msg->conn);
    if (WITH_H2 && context.stream) {
        h2_stream_on_reply(context.stream, msg);
    } else if (context.connection) {
        http1_on_reply(context.connection, msg);
        waiting_update(context.connection);
    }
}

static void on_drain(uint32_t conn)
{
    struct context context = context_of(conn);
    if (WITH_H2 && context.stream)
        h2_stream_on_drain(context.stream);
    struct connection *connection = context.connection;
    if (!connection)
        return;
    fwp_resume(conn, FWP_FORWARD);
    if (WITH_H2 && connection->h2)
        h2_flush_soon(connection->h2);
    if (connection->websocket && connection->reading == TUNNEL)
        websocket_send_pong(connection);
    if (connection->wait.kind == WAIT_SEND) /* the client has taken some, so it gets more time */
        waiting_stop(&connection->wait);
    waiting_update(connection);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    struct context context = context_of(conn);
    if (WITH_H2 && context.stream)
        h2_stream_on_end(context.stream);
    struct connection *connection = context.connection;
    if (!connection)
        return;
    if (WITH_H2 && connection->h2 && direction == FWP_REPLY) {
        h2_wind_down(connection->h2);
    } else if (WITH_H2 && connection->h2) {
        connection->client_ended = true;
        h2_flush_soon(connection->h2);
    } else {
        http1_on_end(connection, direction);
    }
    waiting_update(connection);
}

static void on_close(uint32_t conn)
{
    struct context context = context_of(conn);
    if (WITH_H2 && context.stream)
        h2_stream_on_close(context.stream);
    struct connection *connection = context.connection;
    if (!connection)
        return;
    if (WITH_H2 && connection->h2)
        h2_free(connection);
    waiting_stop(&connection->wait);
    request_free(&connection->request);
    buffer_free(&connection->line);
    websocket_free(connection->websocket);
    free(connection);
}

FWP_STAGE(.on_init = on_init, .on_open = on_open, .on_message = on_message, .on_reply = on_reply,
          .on_drain = on_drain, .on_end = on_end, .on_timer = waiting_on_timer,
          .on_close = on_close);
