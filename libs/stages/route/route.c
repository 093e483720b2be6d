/* The hooks of the `route` stage. `http` gives this stage each body as it comes, in parts of any
 * size. */
#include "route.h"
#include <arpa/inet.h>

static struct client *client_new(uint32_t conn)
{
    const struct fwp_peer *peer = fwp_peer(conn);
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return NULL;
    client->conn = conn;
    client->is_trusted = is_trusted_proxy(peer);
    if (peer->ip_version == 6) {
        inet_ntop(AF_INET6, peer->address, client->address, sizeof client->address);
    } else { /* inet_ntop would take longer than all the rest of a request */
        char *to = put_number(client->address, peer->address[0], 10);
        for (int n = 1; n < 4; n++)
            to = put_number(put_text(to, "."), peer->address[n], 10);
    }
    fwp_set_context(conn, client);
    return client;
}

/* Writes where a redirect leads. A URL with a query or a fragment is used as it is. One with a path
 * gets what follows the route's path, and one without gets the whole target. */
static char *put_location(char *to, const struct route *route, struct bytes target)
{
    const char *url = route->redirect, *scheme_end = strstr(url, "://");
    to = put_text(to, url);
    if (strpbrk(url, "?#") || *target.data != '/')
        return to;
    if (*url != '/' && !strchr(scheme_end + strlen("://"), '/'))
        return put_bytes(to, target);
    bool had_slash;
    struct bytes rest = target_after(route, target, &had_slash);
    /* A browser would take `//` or `/\` at the start for another site. */
    while (rest.len && (*rest.data == '/' || *rest.data == '\\'))
        rest = (struct bytes){rest.data + 1, rest.len - 1};
    bool has_rest_of_path = rest.len && *rest.data != '?';
    if (to[-1] != '/' && had_slash && (has_rest_of_path || route->path.len))
        to = put_text(to, "/");
    return put_bytes(to, rest);
}

static void redirect(struct client *client, const struct head *head)
{
    const struct route *route = client->route;
    char headers[sizeof "Location" + strlen(route->redirect) + head->target.len + 2];
    char *end = put_location(put_string(headers, bytes_of("Location")), route, head->target);
    *end++ = 0;
    respond(client, (struct response_start){.status = (uint16_t)route->status},
            (struct bytes){headers, (size_t)(end - headers)}, (struct bytes){0}, false);
}

static void forward_to_next_stage(struct client *client, size_t len, bool more)
{
    uint8_t copy[len]; /* the next stage may change what it is given */
    struct fwp_msg msg = {memcpy(copy, client->request.data, len), len, client->conn, .more = more};
    if (fwp_forward(&msg) == FWP_FULL)
        fwp_abort(client->conn);
}

/* Gives the next stage its request as fwp.h promises: whole, unless its body is over 48 KiB. */
static void pass_on(struct client *client, struct fwp_msg *msg, const struct head *head)
{
    struct buffer *request = &client->request;
    if (!request->len && !msg->more) {
        fwp_forward(msg);
        return;
    }
    size_t head_len = msg->len - head->body.len, part_len = head_len + rt_body_room(head_len);
    size_t skipped = request->len ? head_len : 0;
    if (!buffer_add(request, msg->data + skipped, msg->len - skipped)) {
        fwp_abort(client->conn);
        return;
    }
    while (request->len > part_len && part_len > head_len) {
        forward_to_next_stage(client, part_len, true);
        buffer_remove(request, head_len, part_len - head_len);
    }
    if (!msg->more) {
        forward_to_next_stage(client, request->len, false);
        buffer_free(request);
    }
}

static void refuse(struct client *client, struct refusal refusal)
{
    const char *status = refusal.status == 400   ? "400 Bad Request: "
                         : refusal.status == 403 ? "403 Forbidden: "
                         : refusal.status == 404 ? "404 Not Found: "
                                                 : "502 Bad Gateway: ";
    char text[strlen(status) + strlen(refusal.reason) + sizeof "\n"];
    put_string(put_text(put_text(text, status), refusal.reason), bytes_of("\n"));
    forward_refuse(client, refusal.status, text);
}

/* Sets the request's route, which is NULL if none fits, and its key. */
static struct refusal choose_route(struct client *client, const struct head *head)
{
    client->route = NULL;
    if (has_dot_segment(head->target))
        return (struct refusal){400, "the path has a `.` or `..` segment"};
    client->route = route_for(head);
    return client->route ? key_read(client, head) : (struct refusal){0};
}

static void begin_request(struct client *client, struct fwp_msg *msg, struct head *head)
{
    /* The previous exchange is still running if an earlier stage has answered its request. */
    exchange_cancel(&client->exchange);
    buffer_clear(&client->request);
    client->has_responded = client->sets_cookie = false;
    client->later_response = BEFORE_HEAD;
    client->is_tls = head->start.flags & REQUEST_IS_TLS;
    memcpy(client->id, head->id.data, REQUEST_ID_LEN);
    struct refusal refusal = choose_route(client, head);
    const struct route *route = client->route;
    if (table.has_sessions)
        session_hide(msg, head);
    if (msg->more)
        client->handling = route && route->backend   ? FORWARDING
                           : route || refusal.status ? DISCARDING
                                                     : PASSING;
    if (refusal.status)
        refuse(client, refusal);
    else if (!route)
        pass_on(client, msg, head);
    else if (route->backend)
        forward_start(client, msg, head);
    else
        redirect(client, head);
}

static void on_message(struct fwp_msg *msg)
{
    struct client *client = fwp_context(msg->conn) ?: client_new(msg->conn);
    struct head head;
    if (!client || !head_read(msg, &head)) {
        fwp_abort(msg->conn);
        return;
    }
    /* An earlier stage that answers a request itself may keep back the request's last part. The
     * next request must not be taken for that part. */
    enum handling handling = client->handling;
    if (handling != BETWEEN_REQUESTS && memcmp(client->id, head.id.data, REQUEST_ID_LEN))
        handling = BETWEEN_REQUESTS;
    if (!msg->more)
        client->handling = BETWEEN_REQUESTS;
    if (handling == PASSING && table.has_sessions)
        session_hide(msg, &head);
    if (handling == BETWEEN_REQUESTS)
        begin_request(client, msg, &head);
    else if (handling == FORWARDING)
        forward_body(client, head.body, msg->more);
    else if (handling == PASSING)
        pass_on(client, msg, &head);
}

static void on_reply(struct fwp_msg *msg)
{
    struct client *client = table.has_sessions ? fwp_context(msg->conn) : NULL;
    if (client)
        session_guard_reply(client, msg);
    fwp_forward(msg);
}

static void on_drain(uint32_t conn)
{
    struct client *client = fwp_context(conn);
    if (client && !fwp_is_blocked(conn, FWP_REPLY))
        exchange_set_paused(&client->exchange, false);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    struct client *client = fwp_context(conn);
    if (client && client->is_tunnel && direction == FWP_FORWARD)
        exchange_send(&client->exchange, (struct bytes){0}, false);
    else
        fwp_end(conn, direction);
}

static void on_close(uint32_t conn)
{
    struct client *client = fwp_context(conn);
    if (client) {
        exchange_cancel(&client->exchange);
        buffer_free(&client->request);
        buffer_free(&client->key);
        buffer_free(&client->new_cookie);
    }
    free(client);
}

static void on_init(void)
{
    table_init();
    if (WITH_H2)
        h2_codec_init();
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_reply = on_reply, .on_drain = on_drain,
          .on_end = on_end, .on_close = on_close);
