/* Joins a stream of HTTP/2 to its child connection. Backpressure passes both ways: the stream's
 * window reopens as the later stages take the request, and the child is paused while the response
 * waits. */
#include "h2.h"

#define MAX_WAITING_BODY (16 << 10) /* bytes of a response, at which its child is paused */

struct h2_stream *h2_stream_new(struct h2_session *session, int32_t id)
{
    struct h2_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return NULL;
    *stream = (struct h2_stream){.is_stream = true,
                                 .id = id,
                                 .session = session,
                                 .previous = session->last,
                                 .request.client = session->connection->conn};
    *(session->last ? &session->last->next : &session->first) = stream;
    session->last = stream;
    nghttp2_session_set_stream_user_data(session->frames, id, stream);
    return stream;
}

static void close_child(struct h2_stream *stream)
{
    stream->is_finished = true;
    waiting_stop(&stream->wait);
    if (stream->request.conn) {
        fwp_set_context(stream->request.conn, NULL);
        rt_close_child(stream->request.conn);
    }
    stream->request.conn = 0;
}

void h2_stream_end_request(struct h2_stream *stream)
{
    close_child(stream);
    request_free(&stream->request);
}

void h2_stream_free(struct h2_stream *stream)
{
    struct h2_session *session = stream->session;
    *(stream->previous ? &stream->previous->next : &session->first) = stream->next;
    *(stream->next ? &stream->next->previous : &session->last) = stream->previous;
    h2_linger_stop(stream);
    h2_stream_end_request(stream);
    buffer_free(&stream->body.buffer);
    buffer_free(&stream->trailers);
    free(stream);
}

void h2_close_streams(struct h2_session *session)
{
    while (session->first)
        h2_stream_free(session->first);
}

void h2_stream_reset(struct h2_stream *stream, uint32_t code)
{
    close_child(stream);
    if (nghttp2_submit_rst_stream(stream->session->frames, NGHTTP2_FLAG_NONE, stream->id, code))
        connection_abort(stream->session->connection);
    h2_flush_soon(stream->session);
}

/* `body_timeout` applies only until the response begins. After that the client may be silent for as
 * long as it likes, as in a gRPC stream. */
static void update_wait(struct h2_stream *stream)
{
    const struct request *request = &stream->request;
    uint8_t kind = NOT_WAITING;
    if (!request->conn)
        return;
    if (outgoing_len(&stream->body) || stream->body.has_ended) /* the last frame may wait too */
        kind = WAIT_SEND;
    else if (!stream->has_ended && !request->responding &&
             !fwp_is_blocked(request->conn, FWP_FORWARD))
        kind = WAIT_BODY;
    waiting_for(&stream->wait, kind);
}

/* ---- The request ---- */

void h2_stream_take_data(struct h2_stream *stream, const uint8_t *data, size_t len)
{
    struct request *request = &stream->request;
    if (stream->is_finished)
        return;
    if (stream->wait.kind == WAIT_BODY)
        waiting_stop(&stream->wait);
    stream->has_input = true;
    request->record.received += len;
    if (request->record.received > http_settings.max_body)
        h2_stream_refuse(stream, request_too_large());
    else if (!buffer_add(&request->message, data, len))
        h2_stream_reset(stream, NGHTTP2_INTERNAL_ERROR);
}

static bool open_child(struct h2_stream *stream)
{
    uint32_t child = rt_open_child(stream->request.client);
    if (!child) {
        stream->request.record.status = 503;
        h2_stream_reset(stream, NGHTTP2_REFUSED_STREAM);
        return false;
    }
    stream->request.conn = stream->wait.conn = child;
    fwp_set_context(child, stream);
    return true;
}

/* Whether the later stages are due another part of the request. */
static bool has_part(const struct h2_stream *stream)
{
    const struct request *request = &stream->request;
    size_t unsent = request_unsent(request);
    if (stream->has_ended || unsent > rt_body_room(request->head_len))
        return true;
    return request->is_streamed && (unsent || !request->awaits_response);
}

void h2_stream_forward(struct h2_stream *stream)
{
    struct request *request = &stream->request;
    stream->has_input = false;
    if (stream->is_finished || (!request->conn && !open_child(stream)))
        return;
    while (!stream->is_finished && has_part(stream) &&
           !fwp_is_blocked(request->conn, FWP_FORWARD)) {
        size_t len = request_forward(request, stream->has_ended);
        if (!request->head_len) /* that was the last part */
            stream->is_finished = true;
        else if (!stream->has_ended)
            nghttp2_session_consume_stream(stream->session->frames, stream->id, len);
    }
    update_wait(stream);
}

void h2_stream_on_drain(struct h2_stream *stream)
{
    h2_stream_forward(stream);
    h2_flush_soon(stream->session);
}

/* ---- The response ---- */

/* HTTP/2 forbids these headers (RFC 9113 section 8.2.2), which a handler for HTTP/1.1 may set. */
static bool is_for_http1(struct bytes name)
{
    return equals_ignoring_case(name, "keep-alive") || equals_ignoring_case(name, "upgrade") ||
           equals_ignoring_case(name, "proxy-connection") || equals_ignoring_case(name, "te");
}

/* Returns the end of the fields that it wrote. It keeps only the first Date. */
static nghttp2_nv *put_fields(nghttp2_nv *to, struct bytes headers, bool *has_date)
{
    while (headers.len) {
        struct bytes name = take_string(&headers), value = take_string(&headers);
        bool is_date = equals_ignoring_case(name, "date");
        if (!is_for_http1(name) && !(is_date && *has_date))
            *to++ = field_of(name, trimmed(value));
        *has_date |= is_date;
    }
    return to;
}

static int submit_trailers(struct h2_stream *stream)
{
    struct bytes trailers = bytes_in(&stream->trailers);
    nghttp2_nv fields[count_fields(trailers) + 1];
    size_t count = (size_t)(put_fields(fields, trailers, &(bool){false}) - fields);
    return nghttp2_submit_trailer(stream->session->frames, stream->id, fields, count);
}

/* Tells nghttp2 the length of the next DATA frame. output.c copies its bytes. */
static nghttp2_ssize next_frame(nghttp2_session *frames, int32_t id, uint8_t *buffer, size_t room,
                                uint32_t *flags, nghttp2_data_source *source, void *context)
{
    struct h2_stream *stream = source->ptr;
    (void)frames, (void)id, (void)buffer, (void)context;
    nghttp2_ssize len = outgoing_next(&stream->body, room, flags);
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY;
    if (*flags & NGHTTP2_DATA_FLAG_EOF && stream->trailers.len) {
        *flags |= NGHTTP2_DATA_FLAG_NO_END_STREAM;
        if (submit_trailers(stream))
            return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    }
    return len;
}

static int submit_head(struct h2_stream *stream, const struct response *response)
{
    unsigned status = response->start.status;
    char status_text[3], length_text[20];
    nghttp2_nv fields[count_fields(response->headers) + 3], *to = fields;
    put_number(status_text, status, 10);
    *to++ = field_of(bytes_of(":status"), (struct bytes){status_text, sizeof status_text});
    if (status != 204 && status != 304 && response->start.length >= 0) {
        char *end = put_number(length_text, (uint64_t)response->start.length, 10);
        *to++ = field_of(bytes_of("content-length"),
                         (struct bytes){length_text, (size_t)(end - length_text)});
    }
    bool has_date = false;
    to = put_fields(to, response->headers, &has_date);
    if (!has_date)
        *to++ = field_of(bytes_of("date"), bytes_of(response_date()));
    nghttp2_data_provider2 body = {.source.ptr = stream, .read_callback = next_frame};
    return nghttp2_submit_response2(stream->session->frames, stream->id, fields,
                                    (size_t)(to - fields),
                                    response->more || response->body.len ? &body : NULL);
}

void h2_stream_refuse(struct h2_stream *stream, int status)
{
    bool is_too_late = stream->request.responding || stream->body.has_ended;
    close_child(stream);
    if (!is_too_late) {
        stream->request.record.status = (uint16_t)status;
        stream->body.has_ended = true;
    }
    if (is_too_late || submit_head(stream, &(struct response){.start.status = (uint16_t)status}))
        h2_stream_reset(stream, NGHTTP2_INTERNAL_ERROR);
    h2_flush_soon(stream->session);
}

/* nghttp2 sends the streams of one urgency in order, each to its end, unless they are incremental
 * (RFC 9218). Most clients other than browsers give no priority, so their downloads would hold up
 * all later responses. A long response of the default urgency therefore takes turns with others. */
static void mark_as_bulk(struct h2_stream *stream)
{
    nghttp2_session *frames = stream->session->frames;
    nghttp2_extpri priority;
    stream->is_bulk = true;
    if (nghttp2_session_get_extpri_stream_priority(frames, &priority, stream->id) ||
        priority.urgency != NGHTTP2_EXTPRI_DEFAULT_URGENCY)
        return;
    priority.inc = true;
    nghttp2_session_change_extpri_stream_priority(frames, stream->id, &priority, false);
}

void h2_stream_on_reply(struct h2_stream *stream, const struct fwp_msg *msg)
{
    struct request *request = &stream->request;
    struct response response;
    if (!request->awaits_response)
        return;
    if (!response_read(request, msg, &response)) {
        h2_stream_refuse(stream, 500);
        return;
    }
    request->responding = request->awaits_response = response.more;
    stream->body.has_ended = !response.more;
    stream->is_finished |= !response.more;
    if (!response.more && !stream->has_ended)
        h2_linger_prepare(stream);
    if (!outgoing_add(&stream->body, response.body) ||
        !buffer_add(&stream->trailers, response.trailers.data, response.trailers.len) ||
        (response.has_head && submit_head(stream, &response))) {
        h2_stream_reset(stream, NGHTTP2_INTERNAL_ERROR);
        return;
    }
    if (!response.has_head)
        nghttp2_session_resume_data(stream->session->frames, stream->id);
    if (response.more && outgoing_len(&stream->body) >= MAX_WAITING_BODY) {
        fwp_pause(request->conn, FWP_REPLY);
        if (!stream->is_bulk)
            mark_as_bulk(stream);
    }
    update_wait(stream);
    h2_flush_soon(stream->session);
}

void h2_stream_on_sent(struct h2_stream *stream)
{
    stream->session->data_sent_ns = rt_control.clock.now_ns;
    if (outgoing_len(&stream->body) < MAX_WAITING_BODY)
        fwp_resume(stream->request.conn, FWP_REPLY);
    waiting_stop(&stream->wait);
    update_wait(stream);
}

/* A later stage has called fwp_close or fwp_exit, which over HTTP/1.1 ends the client's connection.
 */
void h2_stream_on_end(struct h2_stream *stream)
{
    if (!stream->body.has_ended)
        h2_stream_reset(stream, NGHTTP2_INTERNAL_ERROR);
    h2_wind_down(stream->session);
}

void h2_stream_on_close(struct h2_stream *stream)
{
    h2_stream_reset(stream, NGHTTP2_INTERNAL_ERROR);
}

/* Whether the client has room for the stream, and has taken other streams' data in the last
 * `period_ns`. The stream is then only waiting for its turn. */
static bool is_waiting_for_turn(const struct h2_stream *stream, uint64_t period_ns)
{
    const struct h2_session *session = stream->session;
    return nghttp2_session_get_stream_remote_window_size(session->frames, stream->id) > 0 &&
           session->data_sent_ns + period_ns > fwp_now_ns();
}

bool h2_stream_on_timeout(struct h2_stream *stream, uint8_t kind, uint64_t duration_ns)
{
    if (kind == WAIT_SEND && is_waiting_for_turn(stream, duration_ns)) {
        update_wait(stream);
        return false;
    }
    if (kind == WAIT_BODY)
        h2_stream_refuse(stream, 408);
    else
        h2_stream_reset(stream, NGHTTP2_CANCEL);
    return true;
}
