/* HTTP/2 for the `http` stage, on nghttp2. frames.c and session.c read frames, head.c makes a
 * request of a header block, stream.c joins a stream to its child connection, output.c writes
 * frames, and linger.c ends the streams that were answered early.
 *
 * nghttp2's callbacks only record what has come. The later stages run after nghttp2 has returned,
 * so they never hear of a stream that the client opens and resets in one message. Frames are
 * written once, at the end of an entry, so that many responses share a TLS record and a write to
 * the socket. */
#ifndef H2_H
#define H2_H

#include "../../../http/fields.h"
#include "../http.h"

#define MAX_STREAMS 100

struct linger {
    struct h2_stream **link, *next; /* in linger.c's list; `link` is NULL outside the list */
    int32_t window;                 /* what was left of the stream's window at the last look */
};

struct h2_stream {
    bool is_stream; /* true; see struct connection */
    int32_t id;
    struct h2_session *session;
    struct h2_stream *previous, *next;
    struct request request; /* whose `conn` is the child, or 0 while there is none */
    struct wait wait;
    bool has_input;   /* frames have come that the later stages have not been offered */
    bool has_ended;   /* the client has sent all of the request */
    bool is_finished; /* no more of the request goes to the later stages */
    bool is_grpc;
    bool is_bulk;         /* its response is so long that its child has been paused */
    struct outgoing body; /* of the response */
    struct buffer trailers;
    struct linger linger;
};

/* A frame's header, and the first four bytes of some payloads. */
struct frame_start {
    uint8_t bytes[FRAME_HEADER_LEN + 4], len;
};

struct h2_session {
    nghttp2_session *frames;
    struct connection *connection;
    struct h2_stream *first, *last;
    struct h2_session *next_to_flush;
    bool is_to_flush;
    bool has_had_request, is_winding_down;
    uint64_t data_sent_ns; /* when a DATA frame of any stream last left */

    /* The frame that is being read. */
    struct frame_start frame_start;
    uint32_t frame_left; /* bytes that go straight to nghttp2 */
    bool is_in_fields, expects_continuation;
    /* The highest stream that the client has opened, and the highest that the server has reset or
     * refused, on which the client's frames may still be in flight. */
    int32_t last_opened, last_cut_short;

    /* The header block that is being read. A connection has one at a time. */
    size_t block_len;             /* bytes of its names and values */
    struct buffer fields, cookie; /* names and values, each with a zero; and the cookies, joined */
};

static inline struct h2_stream *h2_stream_of(const struct h2_session *session, int32_t id)
{
    return nghttp2_session_get_stream_user_data(session->frames, id);
}

static inline void h2_note_cut_short(struct h2_session *session, int32_t id)
{
    session->last_cut_short = id > session->last_cut_short ? id : session->last_cut_short;
}

/* frames.c */
/* Returns the error with which to end the connection, or NGHTTP2_NO_ERROR. */
uint32_t h2_read_frames(struct h2_session *session, const uint8_t *data, size_t len);
bool h2_is_in_header_block(const struct h2_session *session);

/* head.c */
/* Returns false if the block has grown so large that the connection must end. */
bool h2_head_add(struct h2_session *session, struct bytes name, struct bytes value);
/* Begins the stream's request. Returns 0, or the HTTP status with which to refuse it. */
int h2_head_finish(struct h2_stream *stream, bool has_body);

/* stream.c */
struct h2_stream *h2_stream_new(struct h2_session *session, int32_t id);
void h2_stream_take_data(struct h2_stream *stream, const uint8_t *data, size_t len);
void h2_stream_forward(struct h2_stream *stream);
void h2_stream_refuse(struct h2_stream *stream, int status);
void h2_stream_reset(struct h2_stream *stream, uint32_t code);
void h2_stream_on_sent(struct h2_stream *stream);     /* some of the response's body has left */
void h2_stream_end_request(struct h2_stream *stream); /* closes its child, and logs it */
void h2_stream_free(struct h2_stream *stream);
void h2_close_streams(struct h2_session *session); /* once nghttp2 will not be run again */

/* linger.c */
void h2_linger_prepare(struct h2_stream *stream); /* as the response's end is queued */
void h2_linger_start(struct h2_stream *stream);   /* once that end has left */
void h2_linger_stop(struct h2_stream *stream);    /* if it has started */

/* output.c */
void h2_output_callbacks(nghttp2_session_callbacks *callbacks);
void h2_flush(struct h2_session *session);
void h2_cancel_flush(struct h2_session *session);

#endif
