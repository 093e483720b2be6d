/* Streams whose response has ended before their request. RFC 9113 section 8.1 lets a server reset
 * such a stream at once, but curl 7.88 then throws the response away. So the stream lingers, and
 * drops what comes, until the client ends it or sends nothing for a whole INTERVAL_NS. */
#include "h2.h"

#define INTERVAL_NS 1000000000
#define MAX_INCREMENT (1 << 30) /* of a window, which may not pass 2^31 - 1 */

static struct h2_stream *lingering; /* the first of a list, linked by `linger.next` */

static void reset_silent_streams(void);
static struct task timer = {.run = reset_silent_streams};

static void reset_silent_streams(void)
{
    for (struct h2_stream *stream = lingering, *next; stream; stream = next) {
        next = stream->linger.next;
        int32_t window =
            nghttp2_session_get_stream_local_window_size(stream->session->frames, stream->id);
        if (window == stream->linger.window) {
            h2_linger_stop(stream);
            if (stream->session->connection->reading == HTTP2)
                h2_stream_reset(stream, NGHTTP2_NO_ERROR);
        }
        stream->linger.window = window;
    }
    if (lingering)
        rt_task_schedule(&timer, fwp_now_ns() + INTERVAL_NS);
}

/* After a success, curl 7.88 sends all of its body but reads no further frame. So the window for
 * that body has to leave before the response's end. */
void h2_linger_prepare(struct h2_stream *stream)
{
    uint64_t room = http_settings.max_body;
    if (!stream->is_grpc && stream->request.record.status < 300)
        nghttp2_submit_window_update(stream->session->frames, NGHTTP2_FLAG_NONE, stream->id,
                                     room < MAX_INCREMENT ? (int32_t)room : MAX_INCREMENT);
}

void h2_linger_start(struct h2_stream *stream)
{
    nghttp2_session *frames = stream->session->frames;
    /* gRPC's clients expect the reset. Without it they send their own, and those are limited. */
    if (stream->is_grpc) {
        nghttp2_submit_rst_stream(frames, NGHTTP2_FLAG_NONE, stream->id, NGHTTP2_NO_ERROR);
        return;
    }
    h2_stream_end_request(stream);
    stream->linger = (struct linger){.link = &lingering, .next = lingering, .window = -1};
    if (lingering)
        lingering->linger.link = &stream->linger.next;
    lingering = stream;
    rt_task_schedule(&timer, fwp_now_ns() + INTERVAL_NS);
}

void h2_linger_stop(struct h2_stream *stream)
{
    struct linger *linger = &stream->linger;
    if (!linger->link)
        return;
    *linger->link = linger->next;
    if (linger->next)
        linger->next->linger.link = linger->link;
    linger->link = NULL;
}
