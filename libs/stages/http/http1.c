/* The state machine that cuts a stream of HTTP/1.1 into requests. A connection has one request at a
 * time: a pipelined request waits until the one before it is answered. */
#include "http.h"

#define CONTINUE "HTTP/1.1 100 Continue\r\n\r\n"
#define CLOSE_NORMAL 1000

void connection_close(struct connection *connection)
{
    connection->reading = CLOSED;
    access_end(&connection->request);
    fwp_close(connection->conn);
}

void connection_abort(struct connection *connection)
{
    connection->reading = CLOSED;
    access_end(&connection->request);
    fwp_abort(connection->conn);
}

/* Appends to a buffer. Without memory, it resets the connection and returns false. */
static bool add(struct connection *connection, struct buffer *buffer, const void *data, size_t len)
{
    bool has_room = buffer_add(buffer, data, len);
    if (!has_room)
        connection_abort(connection);
    return has_room;
}

static void forward_last_part(struct connection *connection)
{
    connection->reading = COMPLETE;
    request_forward(&connection->request, true);
}

/* Whether a connection's first head has the shape of HTTP/2's preface, which is one line of three
 * words, and is no attempt at HTTP/1, whose request line has a slash. HTTP/2 refuses all but the
 * true preface (RFC 9113 section 3.4). */
static bool is_for_http2(const uint8_t *text, size_t len)
{
    size_t spaces = 0, lines = 0;
    for (size_t n = 0; n < len; n++) {
        spaces += text[n] == ' ';
        lines += text[n] == '\n';
    }
    return equals((struct bytes){(const char *)text, len}, H2_PREFACE_HEAD) ||
           (spaces == 2 && lines == 2 && !memchr(text, '/', len));
}

static void take_head(struct connection *connection, const uint8_t *text, size_t len)
{
    bool may_start_h2 = connection->may_start_h2;
    connection->may_start_h2 = false;
    if (WITH_H2 && may_start_h2 && is_for_http2(text, len)) {
        h2_start(connection);
        if (connection->h2)
            h2_receive(connection, text, len);
        return;
    }
    int status = head_parse(connection, text, len);
    connection->trailers_len = 0;
    waiting_stop(&connection->wait); /* the next head's time starts anew, however soon it follows */
    if (status)
        http1_refuse(connection, status);
    else if (plain_port_answer(connection))
        return;
    else if (connection->reading == BODY && !connection->left)
        forward_last_part(connection);
    else if (connection->wants_continue)
        fwp_send(connection->conn, FWP_REPLY, CONTINUE, strlen(CONTINUE));
}

static void take_chunk_line(struct connection *connection, const uint8_t *text, size_t len)
{
    struct bytes line = {(const char *)text, len};
    if (!isxdigit(*text) || !httparse_chunk_size(line, &connection->left))
        http1_refuse(connection, 400);
    else if (connection->left > http_settings.max_body - connection->request.record.received)
        http1_refuse(connection, request_too_large());
    else
        connection->reading = connection->left ? CHUNK : TRAILERS;
}

/* Whether a line, without its CRLF, is a header. Trailers are dropped, but with any line allowed
 * they could swallow what a proxy in front takes for the next request. */
static bool is_trailer(const uint8_t *text, size_t len)
{
    const uint8_t *colon = memchr(text, ':', len);
    return colon && is_token((struct bytes){(const char *)text, (size_t)(colon - text)}) &&
           is_header_value((struct bytes){(const char *)text, len});
}

/* Handles `text`, which ends in a line feed, and returns whether it was used up. In the state HEAD,
 * `text` is not one line but all of the head so far. Until that ends in a blank line, this only
 * checks that the last line ends in CRLF, and returns false. */
static bool take_line(struct connection *connection, const uint8_t *text, size_t len)
{
    if (len < 2 || text[len - 2] != '\r') {
        http1_refuse(connection, 400);
    } else if (connection->reading == HEAD) {
        if (len > 2 && memcmp(text + len - 3, "\n\r\n", 3))
            return false;
        if (len > 2) /* an empty line before a request is ignored */
            take_head(connection, text, len);
    } else if (connection->reading == CHUNK_LINE) {
        take_chunk_line(connection, text, len);
    } else if (connection->reading == CHUNK_END) {
        connection->reading = CHUNK_LINE;
        if (len != 2)
            http1_refuse(connection, 400);
    } else if (len == 2) { /* the blank line after the trailers, which are not passed on */
        forward_last_part(connection);
    } else if (!is_trailer(text, len - 2)) {
        http1_refuse(connection, 400);
    } else if ((connection->trailers_len += len) > MAX_HEAD) {
        http1_refuse(connection, 431);
    }
    return true;
}

/* The status for a head or a line that the latest bytes would make too long. */
static int status_for_long_line(const struct connection *connection)
{
    const struct buffer *line = &connection->line;
    if (connection->reading != HEAD)
        return 400;
    bool has_request_line = line->len && memchr(line->data, '\n', line->len);
    return has_request_line ? 431 : 414;
}

/* Reads toward the end of a head or a line. Returns how many bytes it consumed. */
static size_t read_line(struct connection *connection, const uint8_t *data, size_t len)
{
    struct buffer *line = &connection->line;
    const uint8_t *end;
    /* If nothing is buffered, try the bytes where they lie: offer take_line everything up to each
     * line feed in turn. A head or a line that is whole in this message thus needs no copy. */
    for (size_t at = 0; !line->len && (end = memchr(data + at, '\n', len - at));) {
        at = (size_t)(end - data) + 1;
        if (at > MAX_HEAD)
            break;
        if (take_line(connection, data, at))
            return at;
    }
    /* Otherwise add up to one line to the buffer, and offer take_line the whole buffer. */
    end = memchr(data, '\n', len);
    len = end ? (size_t)(end - data) + 1 : len;
    if (line->len + len > MAX_HEAD)
        http1_refuse(connection, status_for_long_line(connection));
    else if (add(connection, line, data, len) && end &&
             take_line(connection, line->data, line->len))
        buffer_free(line);
    return len;
}

/* Reads bytes of a body or a chunk. Returns how many it consumed. That is 0 if the current part was
 * full: the part is then passed on, and the caller calls again. */
static size_t read_body(struct connection *connection, const uint8_t *data, size_t len)
{
    struct request *request = &connection->request;
    size_t room = rt_body_room(request->head_len) - request_unsent(request);
    if (!room) {
        request_forward(request, false);
        return 0;
    }
    len = len < room ? len : room;
    len = len < connection->left ? len : connection->left;
    if (!add(connection, &request->message, data, len))
        return len;
    request->record.received += len;
    connection->left -= len;
    if (connection->left)
        return len;
    if (connection->reading == CHUNK)
        connection->reading = CHUNK_END;
    else
        forward_last_part(connection);
    return len;
}

/* Passes on bytes of a tunnel as they are. Returns how many. The function is out of line so that
 * its caller needs no frame of variable size. */
NO_INLINE static size_t pass_through(struct connection *connection, const uint8_t *data, size_t len)
{
    len = len < MAX_BODY_PART ? len : MAX_BODY_PART;
    uint8_t message[sizeof(struct request_start) + len];
    memset(message, 0, sizeof(struct request_start));
    memcpy(message + sizeof(struct request_start), data, len);
    struct fwp_msg msg = {message, sizeof message, connection->conn, .more = true};
    if (fwp_forward(&msg) == FWP_FULL)
        connection_abort(connection);
    return len;
}

static size_t read_tunnel(struct connection *connection, const uint8_t *data, size_t len)
{
    len = connection->websocket ? websocket_read(connection, data, len)
                                : pass_through(connection, data, len);
    connection->request.record.received += len;
    return len;
}

static bool is_in_body(const struct connection *connection)
{
    return connection->reading >= BODY && connection->reading <= TRAILERS;
}

void http1_on_message(struct connection *connection, struct fwp_msg *msg)
{
    /* A body's timeout starts again with each piece, whereas a head's covers the whole head. */
    if (connection->wait.kind == WAIT_BODY)
        waiting_stop(&connection->wait);
    while (msg->len && connection->reading != CLOSED && connection->reading != HTTP2) {
        enum reading reading = connection->reading;
        if (reading == COMPLETE || (reading == HEAD && fwp_is_blocked(msg->conn, FWP_REPLY))) {
            fwp_keep(msg);
            break;
        }
        connection->is_idle = false;
        size_t len;
        if (reading == BODY || reading == CHUNK)
            len = read_body(connection, msg->data, msg->len);
        else if (reading == TUNNEL)
            len = read_tunnel(connection, msg->data, msg->len);
        else
            len = read_line(connection, msg->data, msg->len);
        msg->data += len;
        msg->len -= len;
    }
    struct request *request = &connection->request;
    if (is_in_body(connection) && request->is_streamed &&
        (request_unsent(request) || !request->awaits_response))
        request_forward(request, false);
}

/* Prepares for a 101 response. Returns false if the connection has been closed instead. */
static bool start_tunnel(struct connection *connection, bool is_framed)
{
    if (is_framed && connection->websocket_refusal) {
        http1_answer(connection, connection->websocket_refusal, "Sec-WebSocket-Version: 13\r\n",
                     "");
        return false;
    }
    if (is_framed && !websocket_start(connection)) {
        connection_abort(connection);
        return false;
    }
    connection->reading = TUNNEL;
    access_tunnel(&connection->request);
    fwp_resume(connection->conn, FWP_FORWARD);
    return true;
}

static void end_response(struct connection *connection)
{
    connection->request.awaits_response = false;
    if (connection->keeps_alive && !connection->client_ended) {
        access_end(&connection->request);
        connection->reading = HEAD;
        connection->is_idle = true;
        fwp_resume(connection->conn, FWP_FORWARD);
    } else {
        connection_close(connection);
    }
}

void http1_on_reply(struct connection *connection, struct fwp_msg *msg)
{
    struct request *request = &connection->request;
    struct response response;
    if (!request->awaits_response || connection->reading == CLOSED)
        return;
    if (connection->wait.kind == WAIT_ABANDONED)
        waiting_stop(&connection->wait);
    if (!response_read(request, msg, &response)) {
        http1_refuse(connection, 500);
        return;
    }
    bool switches = response.has_head && response.start.status == 101;
    if (switches && !start_tunnel(connection, response.start.flags & RESPONSE_IS_FRAMED))
        return;
    /* Close after a response that comes before the request's end. Otherwise the next stage might
     * answer the rest of the body too. */
    if (connection->reading != COMPLETE || response.start.flags & RESPONSE_IS_EARLY)
        connection->keeps_alive = false;

    if (connection->websocket && !switches)
        websocket_send(connection, &response);
    else
        http1_send(connection, &response);
    if (!response.more && connection->reading != CLOSED)
        end_response(connection);
    else if (switches && connection->client_ended)
        http1_on_end(connection, FWP_FORWARD);
}

void http1_on_end(struct connection *connection, enum fwp_direction direction)
{
    bool is_tunnel = connection->reading == TUNNEL;
    if (direction == FWP_REPLY) { /* a later stage has closed */
        if (is_tunnel && connection->websocket)
            websocket_close(connection, CLOSE_NORMAL);
        else
            connection_close(connection);
        return;
    }
    /* A client that ends after a whole request still gets its response. */
    connection->client_ended = true;
    if (is_tunnel && !connection->websocket)
        fwp_end(connection->conn, FWP_FORWARD);
    else if (connection->reading != COMPLETE)
        connection_close(connection);
}
