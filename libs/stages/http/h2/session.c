/* A connection's HTTP/2 session: sets nghttp2 up, and records the frames that nghttp2 reads. */
#include "h2.h"

/* What a client may send of one request's body ahead of the later stages. */
#define STREAM_WINDOW (256 << 10)
/* The streams' windows bound the memory, so the connection's is renewed as soon as data comes. It
 * is this large because curl 7.88 reads no renewal after an early response; see linger.c. */
#define CONNECTION_WINDOW (1 << 30)
/* A client may cancel this many streams at once, and then this many a second. */
#define RESET_BURST 500
#define RESETS_PER_SECOND 50
#define MAX_CONTINUATIONS 8 /* frames after one HEADERS */

static nghttp2_session_callbacks *callbacks;
static nghttp2_option *options;

static bool is_request(const nghttp2_frame *frame)
{
    return frame->hd.type == NGHTTP2_HEADERS && frame->headers.cat == NGHTTP2_HCAT_REQUEST;
}

static int on_begin_headers(nghttp2_session *frames, const nghttp2_frame *frame, void *context)
{
    struct h2_session *session = context;
    (void)frames;
    session->block_len = session->fields.len = session->cookie.len = 0;
    if (is_request(frame) && !h2_stream_new(session, frame->hd.stream_id))
        return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    return 0;
}

/* A block of trailers is read like a head, and then dropped. */
static int on_header(nghttp2_session *frames, const nghttp2_frame *frame, const uint8_t *name,
                     size_t name_len, const uint8_t *value, size_t value_len, uint8_t flags,
                     void *context)
{
    (void)frame, (void)flags;
    if (h2_head_add(context, (struct bytes){(const char *)name, name_len},
                    (struct bytes){(const char *)value, value_len}))
        return 0;
    nghttp2_session_terminate_session(frames, NGHTTP2_ENHANCE_YOUR_CALM);
    return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
}

/* A field with a byte that HTTP forbids makes its request malformed (RFC 9113 section 8.2.1). In
 * trailers it ends the connection, or this would be a way to cancel streams without limit. */
static int on_invalid_header(nghttp2_session *frames, const nghttp2_frame *frame,
                             const uint8_t *name, size_t name_len, const uint8_t *value,
                             size_t value_len, uint8_t flags, void *context)
{
    (void)name, (void)name_len, (void)value, (void)value_len, (void)flags, (void)context;
    if (is_request(frame))
        nghttp2_submit_rst_stream(frames, NGHTTP2_FLAG_NONE, frame->hd.stream_id,
                                  NGHTTP2_PROTOCOL_ERROR);
    else
        nghttp2_session_terminate_session(frames, NGHTTP2_PROTOCOL_ERROR);
    return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
}

/* nghttp2 resets the stream of such a frame, or ends the connection. */
static int on_invalid_frame(nghttp2_session *frames, const nghttp2_frame *frame, int error,
                            void *context)
{
    (void)frames, (void)error;
    h2_note_cut_short(context, frame->hd.stream_id);
    return 0;
}

static int on_frame(nghttp2_session *frames, const nghttp2_frame *frame, void *context)
{
    struct h2_session *session = context;
    struct h2_stream *stream = h2_stream_of(session, frame->hd.stream_id);
    (void)frames;
    if (!stream || (frame->hd.type != NGHTTP2_HEADERS && frame->hd.type != NGHTTP2_DATA))
        return 0;
    stream->has_input = true;
    stream->has_ended = frame->hd.flags & NGHTTP2_FLAG_END_STREAM;
    if (is_request(frame)) {
        session->has_had_request = true;
        waiting_stop(&session->connection->wait);
        int status = h2_head_finish(stream, !stream->has_ended);
        if (status)
            h2_stream_refuse(stream, status);
    }
    return 0;
}

static int on_data(nghttp2_session *frames, uint8_t flags, int32_t id, const uint8_t *data,
                   size_t len, void *context)
{
    struct h2_stream *stream = h2_stream_of(context, id);
    (void)flags;
    if (stream)
        h2_stream_take_data(stream, data, len);
    return nghttp2_session_consume_connection(frames, len) ? NGHTTP2_ERR_CALLBACK_FAILURE : 0;
}

static int on_stream_close(nghttp2_session *frames, int32_t id, uint32_t code, void *context)
{
    struct h2_stream *stream = h2_stream_of(context, id);
    (void)frames, (void)code;
    if (stream)
        h2_stream_free(stream);
    return 0;
}

void h2_init(void)
{
    if (nghttp2_session_callbacks_new(&callbacks) || nghttp2_option_new(&options))
        fwp_fail("`memory` is too small for HTTP/2");
    nghttp2_session_callbacks_set_on_invalid_frame_recv_callback(callbacks, on_invalid_frame);
    nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, on_begin_headers);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_invalid_header_callback(callbacks, on_invalid_header);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
    h2_output_callbacks(callbacks);
    nghttp2_option_set_no_auto_window_update(options, true);
    nghttp2_option_set_stream_reset_rate_limit(options, RESET_BURST, RESETS_PER_SECOND);
    nghttp2_option_set_max_continuations(options, MAX_CONTINUATIONS);
}

void h2_start(struct connection *connection)
{
    static const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, MAX_STREAMS},
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, STREAM_WINDOW},
        {NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, 2 * MAX_HEAD}, /* which counts 32 for each field */
        {NGHTTP2_SETTINGS_NO_RFC7540_PRIORITIES, true},
    };
    struct h2_session *session = calloc(1, sizeof *session);
    if (!session || nghttp2_session_server_new2(&session->frames, callbacks, session, options)) {
        free(session);
        connection_abort(connection);
        return;
    }
    session->connection = connection;
    session->frame_left = NGHTTP2_CLIENT_MAGIC_LEN;
    connection->h2 = session;
    connection->reading = HTTP2;
    if (nghttp2_submit_settings(session->frames, NGHTTP2_FLAG_NONE, settings,
                                sizeof settings / sizeof *settings) ||
        nghttp2_session_set_local_window_size(session->frames, NGHTTP2_FLAG_NONE, 0,
                                              CONNECTION_WINDOW))
        connection_abort(connection);
    h2_flush_soon(session);
}

void h2_wind_down(struct h2_session *session)
{
    if (session->is_winding_down || session->connection->reading == CLOSED)
        return;
    session->is_winding_down = true;
    nghttp2_submit_goaway(session->frames, NGHTTP2_FLAG_NONE,
                          nghttp2_session_get_last_proc_stream_id(session->frames),
                          NGHTTP2_NO_ERROR, NULL, 0);
    h2_flush_soon(session);
}

void h2_end(struct connection *connection, uint32_t error)
{
    /* After an internal error, such as a full heap, nghttp2 may not be used again. */
    if (error != NGHTTP2_INTERNAL_ERROR) {
        nghttp2_session_terminate_session(connection->h2->frames, error);
        h2_flush(connection->h2);
    }
    connection_close(connection);
    h2_close_streams(connection->h2);
}

void h2_receive(struct connection *connection, const uint8_t *data, size_t len)
{
    struct h2_session *session = connection->h2;
    uint32_t error = h2_read_frames(session, data, len);
    if (error) {
        h2_end(connection, error);
        return;
    }
    h2_flush_soon(session);
    /* Only reading and writing frames frees a stream, so the list does not change meanwhile. */
    for (struct h2_stream *stream = session->first; stream; stream = stream->next)
        if (stream->has_input)
            h2_stream_forward(stream);
}

uint8_t h2_current_wait(const struct connection *connection)
{
    const struct h2_session *session = connection->h2;
    if (h2_is_in_header_block(session) || !session->has_had_request)
        return WAIT_HEADER;
    if (!session->first)
        return WAIT_KEEPALIVE;
    return connection->client_ended ? WAIT_LINGER : NOT_WAITING;
}

void h2_free(struct connection *connection)
{
    struct h2_session *session = connection->h2;
    h2_close_streams(session);
    h2_cancel_flush(session);
    nghttp2_session_del(session->frames);
    buffer_free(&session->fields);
    buffer_free(&session->cookie);
    free(session);
}
