/* Runs a request's exchange with its backend. Each side is paused while the other cannot keep up.
 */
#include "route.h"

static struct client *client_of(struct exchange *exchange)
{
    return (struct client *)exchange;
}

/* The exchange is over, so any more of the request is dropped. */
static void end_forwarding(struct client *client)
{
    exchange_cancel(&client->exchange);
    buffer_clear(&client->request);
    if (client->handling == FORWARDING)
        client->handling = DISCARDING;
    fwp_resume(client->conn, FWP_FORWARD);
}

void forward_refuse(struct client *client, int status, const char *text)
{
    end_forwarding(client);
    client->sets_cookie = false; /* or a session that the host has turned away could come back */
    if (client->has_responded) { /* only a reset can now tell the client that something is wrong */
        fwp_abort(client->conn);
        return;
    }
    static const char names[] = "Content-Type\0text/plain; charset=utf-8\0X-Request-Id";
    char headers[sizeof names + sizeof client->id];
    memcpy(headers, names, sizeof names);
    memcpy(headers + sizeof names, client->id, sizeof client->id);
    struct response_start start = {.length = (int64_t)strlen(text), .status = (uint16_t)status};
    respond(client, start, (struct bytes){headers, sizeof headers}, bytes_of(text), false);
}

static void log_failure(const struct client *client, const char *cause)
{
    fwp_log("backend %s failed request %s: %s", client->route->backend, client->id, cause);
}

static void fail(struct client *client, enum client_error error)
{
    log_failure(client, client_error_text(error));
    if (error == CLIENT_TIMED_OUT)
        forward_refuse(client, 504, "504 Gateway Timeout\n");
    else
        forward_refuse(client, 502, "502 Bad Gateway\n");
}

static void pause_if_blocked(struct client *client)
{
    if (exchange_is_blocked(&client->exchange))
        fwp_pause(client->conn, FWP_FORWARD);
}

/* ---- The response ---- */

static void on_tunnel_data(const struct fwp_websocket_msg *msg)
{
    struct client *client = fwp_context(msg->conn);
    exchange_send(&client->exchange, (struct bytes){(const char *)msg->data, msg->len}, true);
    pause_if_blocked(client);
}

/* Sends a piece of the response. With trailers, the last piece takes a message for those alone. */
static int send_piece(struct client *client, const struct client_response *response)
{
    bool more = response->more || client->has_trailers;
    int result = FWP_OK;
    if (response->has_head) {
        struct response_start start = {.length = response->length,
                                       .status = response->status,
                                       .flags = client->has_trailers ? RESPONSE_HAS_TRAILERS : 0};
        result = respond(client, start, response->headers, response->body, more);
    } else if (response->body.len || !more) {
        result = fwp_respond_part(client->conn, response->body.data, response->body.len, more);
    }
    if (result || response->more || !client->has_trailers)
        return result;
    char trailers[response->trailers.len + 1], *end = put_bytes(trailers, response->trailers);
    if (table.has_sessions)
        end = session_guard(trailers, end);
    return fwp_respond_part(client->conn, trailers, (size_t)(end - trailers), false);
}

static void on_response(struct exchange *exchange, const struct client_response *response)
{
    struct client *client = client_of(exchange);
    bool may_log_in = response->has_head && client->route->login_for;
    const char *problem = may_log_in ? session_read_login(client, response->headers) : NULL;
    if (problem) {
        log_failure(client, problem);
        forward_refuse(client, 502, "502 Bad Gateway\n");
        return;
    }
    if (response->has_head) {
        client->has_responded = true;
        client->has_trailers = response->may_have_trailers;
        client->is_tunnel = response->status == 101;
        buffer_clear(&client->request);
        if (client->is_tunnel)
            rt_accept_tunnel(client->conn, on_tunnel_data);
    }
    if (!response->more)
        end_forwarding(client);
    if (send_piece(client, response) != FWP_OK)
        fwp_abort(client->conn);
    else if (response->more && fwp_is_blocked(client->conn, FWP_REPLY))
        exchange_set_paused(exchange, true);
}

static bool on_cookie(struct exchange *exchange, struct bytes cookie, uint32_t max_age_s)
{
    return session_set_cookie(client_of(exchange), cookie, max_age_s);
}

/* ---- The request ---- */

static bool is_grpc(const struct fwp_msg *msg)
{
    const char *type = fwp_header(msg, "Content-Type");
    size_t len = strlen("application/grpc");
    return type && !strncasecmp(type, "application/grpc", len) && strchr("+;", type[len]);
}

static const struct codec *codec_for(const struct route *route, const struct fwp_msg *msg,
                                     const struct head *head)
{
    bool is_h2 = route->protocol == PROTOCOL_AUTO ? head->start.version == 20 && is_grpc(msg)
                                                  : route->protocol == PROTOCOL_H2;
    bool is_websocket = head->start.flags & REQUEST_IS_WEBSOCKET;
    return WITH_H2 && is_h2 && !is_websocket ? &h2_codec : &http1_codec;
}

/* The length of the request's body. One that is here whole needs no chunks. */
static int64_t length_of(const struct fwp_msg *msg, const struct head *head)
{
    const char *announced = fwp_header(msg, "Content-Length");
    if (msg->more)
        return announced ? parse_length(bytes_of(announced)) : UNKNOWN_LENGTH;
    bool has_body = announced || head->body.len || equals(head->method, "POST") ||
                    equals(head->method, "PUT") || equals(head->method, "PATCH");
    return has_body ? (int64_t)head->body.len : NO_BODY;
}

/* Counts a part of the body. Returns false if the body does not have its announced length, which an
 * earlier stage has then changed. */
static bool count_body(struct client *client, size_t len, bool more)
{
    if (client->body_left < 0)
        return true;
    if (len > (uint64_t)client->body_left || (!more && len < (uint64_t)client->body_left)) {
        forward_refuse(client, 400, "400 Bad Request\n");
        return false;
    }
    client->body_left -= (int64_t)len;
    return true;
}

static void start(struct client *client, const struct fwp_msg *msg, const struct head *head,
                  bool is_retry)
{
    const struct route *route = client->route;
    char headers[request_headers_room(route, head)], stripped[1 + head->target.len];
    struct client_request request = {
        .backend = route->backend,
        .key = key_of(client),
        .client_conn = client->conn,
        .codec = codec_for(route, msg, head),
        .method = head->method,
        .target = head->target,
        .host = route->host ? bytes_of(route->host) : head->host,
        .headers = {headers, (size_t)(put_request_headers(headers, client, head) - headers)},
        .length = length_of(msg, head),
        .is_websocket = head->start.flags & REQUEST_IS_WEBSOCKET,
    };
    if (!request.host.len) /* HTTP/1.0 needs none */
        request.host = bytes_of(backend_host(route->backend));
    if (route->strips_prefix) {
        struct bytes rest = target_after(route, head->target, &(bool){false});
        put_bytes(put_text(stripped, "/"), rest);
        request.target = (struct bytes){stripped, 1 + rest.len};
    }
    client->body_left = request.length;
    if (count_body(client, head->body.len, msg->more) &&
        !exchange_start(&client->exchange, &request, head->body, msg->more, is_retry))
        fail(client, CLIENT_NO_ROOM);
}

static void on_error(struct exchange *exchange, enum client_error error)
{
    struct client *client = client_of(exchange);
    struct buffer copy = client->request;
    struct fwp_msg msg = {.data = copy.data, .len = copy.len, .conn = client->conn};
    struct head head;
    client->request = (struct buffer){0};
    if (error == CLIENT_STALE && head_read(&msg, &head))
        start(client, &msg, &head, true);
    else
        fail(client, error);
    buffer_free(&copy);
}

static void on_drain(struct exchange *exchange)
{
    fwp_resume(client_of(exchange)->conn, FWP_FORWARD);
}

void forward_start(struct client *client, const struct fwp_msg *msg, const struct head *head)
{
    static const struct exchange_hooks hooks = {on_response, on_error, on_drain, on_cookie};
    client->exchange = (struct exchange){.hooks = &hooks,
                                         .timeout_ns = client->route->timeout_ns,
                                         .keepalive_ns = table.keepalive_ns};
    if (!head_is_sendable(head, msg->more)) {
        end_forwarding(client);
        fwp_abort(client->conn);
        return;
    }
    start(client, msg, head, false);
    if (!msg->more && exchange_is_on_kept_link(&client->exchange) && is_idempotent(head->method))
        buffer_add(&client->request, msg->data, msg->len);
    pause_if_blocked(client);
}

void forward_body(struct client *client, struct bytes body, bool more)
{
    if (!count_body(client, body.len, more))
        return;
    exchange_send(&client->exchange, body, more);
    pause_if_blocked(client);
}
