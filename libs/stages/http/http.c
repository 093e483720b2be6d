/* The hooks of the `http` stage, and the state machine that cuts a stream into requests. A
 * connection has one request at a time: a pipelined request waits until the one before it is
 * answered.
 *
 * A request goes to the next stage as its "strings" (the method, path, query and headers, as
 * runtime/request.h lays them out) and then its body. A long body takes several messages, or parts.
 * Each part repeats the strings, and all but the last have `more` set.
 *
 * After fwp_abort the runtime refuses every send, and on_close follows. So an abort need not set
 * the state to CLOSED, unless it would be wrong to parse the rest of the message. */
#include "http.h"
#include <ctype.h>
#include <stdlib.h>

#define CONTINUE "HTTP/1.1 100 Continue\r\n\r\n"

static uint64_t max_body;

bool buffer_add(struct connection *connection, struct buffer *buffer, const void *data, size_t len)
{
    if (buffer->len + len > buffer->size) {
        size_t size = buffer->len + len > 2 * buffer->size ? buffer->len + len : 2 * buffer->size;
        uint8_t *larger = realloc(buffer->data, size);
        if (!larger) {
            connection->reading = CLOSED;
            fwp_abort(connection->conn);
            return false;
        }
        *buffer = (struct buffer){larger, buffer->len, size};
    }
    if (len)
        memcpy(buffer->data + buffer->len, data, len);
    buffer->len += len;
    return true;
}

static void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

/* Passes on a full part of a long body, and cuts `request` back to the strings, ready for the next
 * part. The next stage may answer before the last part, so a response is accepted from here on. The
 * function is out of line so that its callers need no frame of variable size. */
__attribute__((noinline)) static void forward_part(struct connection *connection)
{
    struct buffer *request = &connection->request;
    uint8_t copy[request->len]; /* the next stage may change what it is given */
    memcpy(copy, request->data, request->len);
    struct fwp_msg msg = {copy, request->len, connection->conn, .more = true};
    connection->awaits_response = true;
    request->len = connection->strings_len;
    if (fwp_forward(&msg) == FWP_FULL)
        fwp_abort(connection->conn);
}

/* Passes on a whole request, or the last part of a long one. */
static void forward_last_part(struct connection *connection)
{
    struct buffer *request = &connection->request;
    struct fwp_msg msg = {request->data, request->len, connection->conn, .more = false};
    connection->awaits_response = true;
    connection->reading = COMPLETE;
    if (fwp_forward(&msg) == FWP_FULL)
        fwp_abort(connection->conn);
    buffer_free(request);
}

static void take_head(struct connection *connection, const uint8_t *text, size_t len)
{
    int status = head_parse(connection, text, len);
    connection->body_len = connection->trailers_len = 0;
    waiting_stop(connection); /* the next head's time starts anew, however soon it follows */
    if (status || connection->left > max_body)
        response_refuse(connection, status ? status : 413);
    else if (connection->reading == BODY && !connection->left)
        forward_last_part(connection);
    else if (connection->wants_continue)
        fwp_send(connection->conn, FWP_REPLY, CONTINUE, strlen(CONTINUE));
}

static void take_chunk_line(struct connection *connection, const uint8_t *text, size_t len)
{
    struct bytes line = {(const char *)text, len};
    if (!isxdigit(*text) || !httparse_chunk_size(line, &connection->left))
        response_refuse(connection, 400);
    else if (connection->left > max_body - connection->body_len)
        response_refuse(connection, 413);
    else
        connection->reading = connection->left ? CHUNK : TRAILERS;
    connection->body_len += connection->left;
}

/* Handles `text`, which ends in a line feed, and returns whether it was used up. In the state HEAD,
 * `text` is not one line but all of the head so far. Until that ends in a blank line, this only
 * checks that the last line ends in CRLF, and returns false. */
static bool take_line(struct connection *connection, const uint8_t *text, size_t len)
{
    if (len < 2 || text[len - 2] != '\r') {
        response_refuse(connection, 400);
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
            response_refuse(connection, 400);
    } else if (len == 2) { /* the blank line after the trailers, which are not passed on */
        forward_last_part(connection);
    } else if ((connection->trailers_len += len) > MAX_HEAD) {
        response_refuse(connection, 431);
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
        response_refuse(connection, status_for_long_line(connection));
    else if (buffer_add(connection, line, data, len) && end &&
             take_line(connection, line->data, line->len))
        buffer_free(line);
    return len;
}

/* Reads bytes of a body or a chunk. Returns how many it consumed. That is 0 if the current part was
 * full: the part is then passed on, and the caller calls again. */
static size_t read_body(struct connection *connection, const uint8_t *data, size_t len)
{
    size_t room = connection->strings_len + MAX_PART - connection->request.len;
    if (!room) {
        forward_part(connection);
        return 0;
    }
    len = len < room ? len : room;
    len = len < connection->left ? len : connection->left;
    if (!buffer_add(connection, &connection->request, data, len))
        return len;
    connection->left -= len;
    if (connection->left)
        return len;
    if (connection->reading == CHUNK)
        connection->reading = CHUNK_END;
    else
        forward_last_part(connection);
    return len;
}

static void on_message(struct fwp_msg *msg)
{
    struct connection *connection = fwp_context(msg->conn);
    if (!connection)
        return;
    /* A body's timeout starts again with each piece, whereas a head's covers the whole head. */
    if (connection->wait.kind == WAIT_BODY)
        waiting_stop(connection);
    while (msg->len && connection->reading != CLOSED) {
        enum reading reading = connection->reading;
        if (reading == COMPLETE || (reading == HEAD && fwp_is_blocked(msg->conn, FWP_REPLY))) {
            fwp_keep(msg);
            break;
        }
        connection->is_idle = false;
        bool is_in_body = reading == BODY || reading == CHUNK;
        size_t len = is_in_body ? read_body(connection, msg->data, msg->len)
                                : read_line(connection, msg->data, msg->len);
        msg->data += len;
        msg->len -= len;
    }
    waiting_update(connection);
}

static void end_response(struct connection *connection)
{
    connection->awaits_response = false;
    if (connection->keeps_alive && !connection->client_ended) {
        connection->reading = HEAD;
        connection->is_idle = true;
        fwp_resume(connection->conn, FWP_FORWARD);
    } else {
        connection->reading = CLOSED;
        fwp_close(connection->conn);
    }
}

static void on_reply(struct fwp_msg *msg)
{
    struct connection *connection = fwp_context(msg->conn);
    if (!connection || !connection->awaits_response || connection->reading == CLOSED)
        return;
    /* Close after a response that comes before the request's end. Otherwise the next stage might
     * answer the rest of the body too. */
    if (connection->reading != COMPLETE)
        connection->keeps_alive = false;
    /* response_take returns true once the response is over. If it failed, it has closed already. */
    if (response_take(connection, msg) && connection->reading != CLOSED)
        end_response(connection);
    waiting_update(connection);
}

static void on_drain(uint32_t conn)
{
    struct connection *connection = fwp_context(conn);
    fwp_resume(conn, FWP_FORWARD);
    if (!connection)
        return;
    if (connection->wait.kind == WAIT_SEND) /* the client has taken some, so it gets more time */
        waiting_stop(connection);
    waiting_update(connection);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    struct connection *connection = fwp_context(conn);
    if (!connection)
        return;
    /* With FWP_REPLY it is the next stage that has ended, not the client. The flag then does no
     * harm, because the connection is closed at once. A client that ends after a whole request
     * still gets its response. */
    connection->client_ended = true;
    if (direction == FWP_REPLY || connection->reading != COMPLETE) {
        connection->reading = CLOSED;
        fwp_close(conn);
    }
    waiting_update(connection);
}

static void on_init(void)
{
    max_body = strtoull(fwp_setting("max_body"), NULL, 10);
    const char *merge = fwp_setting("merge_slashes");
    merges_slashes = !merge || !strcmp(merge, "true");
    waiting_init();
}

static void on_open(uint32_t conn)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection) {
        fwp_abort(conn);
        return;
    }
    connection->conn = connection->wait.conn = conn;
    fwp_set_context(conn, connection);
    waiting_update(connection);
}

static void on_close(uint32_t conn)
{
    struct connection *connection = fwp_context(conn);
    if (connection) {
        waiting_stop(connection);
        buffer_free(&connection->line);
        buffer_free(&connection->request);
    }
    free(connection);
}

FWP_STAGE(.on_init = on_init, .on_open = on_open, .on_message = on_message, .on_reply = on_reply,
          .on_drain = on_drain, .on_end = on_end, .on_timer = waiting_on_timer,
          .on_close = on_close);
