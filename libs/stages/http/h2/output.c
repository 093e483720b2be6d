/* Writes the frames that nghttp2 has queued, in messages that are as large as can be. */
#include "h2.h"

static struct h2_session *to_flush; /* the list of sessions that have frames to write */

/* The message that h2_flush is filling. */
static struct fwp_msg *filling;

static nghttp2_ssize add_frame(nghttp2_session *frames, const uint8_t *data, size_t len, int flags,
                               void *context)
{
    (void)frames, (void)flags, (void)context;
    size_t room = FWP_MAX_LEN - filling->len;
    len = len < room ? len : room;
    memcpy(filling->data + filling->len, data, len);
    filling->len += len;
    return len ? (nghttp2_ssize)len : NGHTTP2_ERR_WOULDBLOCK;
}

static int add_data_frame(nghttp2_session *frames, nghttp2_frame *frame, const uint8_t *header,
                          size_t len, nghttp2_data_source *source, void *context)
{
    struct h2_stream *stream = source->ptr;
    (void)frames, (void)frame, (void)context;
    if (filling->len + FRAME_HEADER_LEN + len > FWP_MAX_LEN)
        return NGHTTP2_ERR_WOULDBLOCK;
    memcpy(filling->data + filling->len, header, FRAME_HEADER_LEN);
    outgoing_take(&stream->body, filling->data + filling->len + FRAME_HEADER_LEN, len);
    filling->len += FRAME_HEADER_LEN + len;
    h2_stream_on_sent(stream);
    return 0;
}

static int on_frame_sent(nghttp2_session *frames, const nghttp2_frame *frame, void *context)
{
    (void)frames;
    if (frame->hd.type == NGHTTP2_RST_STREAM)
        h2_note_cut_short(context, frame->hd.stream_id);
    if (frame->hd.type == NGHTTP2_GOAWAY)
        h2_note_cut_short(context, INT32_MAX);
    bool may_end = frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA;
    if (!may_end || !(frame->hd.flags & NGHTTP2_FLAG_END_STREAM))
        return 0;
    struct h2_stream *stream = h2_stream_of(context, frame->hd.stream_id);
    if (stream && !stream->has_ended)
        h2_linger_start(stream);
    return 0;
}

/* A head that is too large to send would leave its stream waiting. */
static int on_frame_not_sent(nghttp2_session *frames, const nghttp2_frame *frame, int error,
                             void *context)
{
    (void)context;
    if (frame->hd.type == NGHTTP2_HEADERS && error == NGHTTP2_ERR_FRAME_SIZE_ERROR)
        nghttp2_submit_rst_stream(frames, NGHTTP2_FLAG_NONE, frame->hd.stream_id,
                                  NGHTTP2_INTERNAL_ERROR);
    return 0;
}

void h2_output_callbacks(nghttp2_session_callbacks *callbacks)
{
    nghttp2_session_callbacks_set_send_callback2(callbacks, add_frame);
    nghttp2_session_callbacks_set_send_data_callback(callbacks, add_data_frame);
    nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent);
    nghttp2_session_callbacks_set_on_frame_not_send_callback(callbacks, on_frame_not_sent);
}

void h2_flush(struct h2_session *session)
{
    struct connection *connection = session->connection;
    uint8_t data[FWP_MAX_LEN];
    while (connection->reading == HTTP2 && !fwp_is_blocked(connection->conn, FWP_REPLY)) {
        struct fwp_msg msg = {data, 0, connection->conn, .direction = FWP_REPLY};
        filling = &msg;
        if (nghttp2_session_send(session->frames)) {
            connection_abort(connection);
        } else if (msg.len) {
            connection->sent += msg.len;
            fwp_forward(&msg);
        } else {
            bool is_over = !nghttp2_session_want_read(session->frames) &&
                           !nghttp2_session_want_write(session->frames);
            if (is_over || (connection->client_ended && !session->first))
                connection_close(connection);
            break;
        }
    }
}

static void flush_all(void)
{
    for (struct h2_session *session; (session = to_flush);) {
        to_flush = session->next_to_flush;
        session->is_to_flush = false;
        h2_flush(session);
        /* No response can leave any more, so the later stages should stop working on them. */
        if (session->connection->reading == CLOSED)
            h2_close_streams(session);
        waiting_update(session->connection);
    }
}

void h2_flush_soon(struct h2_session *session)
{
    static struct task task = {.run = flush_all};
    if (session->is_to_flush)
        return;
    session->is_to_flush = true;
    session->next_to_flush = to_flush;
    to_flush = session;
    rt_task_schedule(&task, THIS_ENTRY);
}

void h2_cancel_flush(struct h2_session *session)
{
    struct h2_session **link = &to_flush;
    while (session->is_to_flush && *link != session)
        link = &(*link)->next_to_flush;
    if (session->is_to_flush)
        *link = session->next_to_flush;
}
