/* The frames in which calls and their answers travel on a stream. docs/calls.md has the format. */
#ifndef SERVICE_FRAMES_H
#define SERVICE_FRAMES_H

#include "../http/buffer.h"
#include "codec.h"

#define FRAME_VERSION 1
#define MAX_FRAME_BODY (64 + (32 << 10)) /* a procedure's name, a line feed and a message */
#define MAX_UNANSWERED 1024              /* calls that a stage has made, or on one connection */

enum frame_kind {
    FRAME_CALL = 1, /* the only kind that a caller sends */
    FRAME_RESULT,
    FRAME_FAILURE,
    FRAME_NO_PROCEDURE,
    FRAME_BAD_REQUEST,
    FRAME_BUSY,
    FRAME_UNREADABLE, /* answers no one call, and is the connection's last frame */
};

struct frame_header {
    uint8_t version, kind;
    uint16_t len; /* of the body that follows */
    uint32_t id;  /* the caller's number for a call, which its answer repeats */
};

struct frame {
    struct frame_header header;
    struct span body;
};

enum frame_status {
    FRAME_IS_WHOLE,
    FRAME_IS_INCOMPLETE, /* all of the input has been taken */
    FRAME_HAS_NO_ROOM,
    FRAME_IS_OF_OTHER_VERSION,
    FRAME_IS_TOO_LONG,
};

/* Takes the next frame from the start of `in`. `partial` holds the start of a frame that came in
 * earlier messages. The frame's body is valid until the next call. */
enum frame_status frame_take(struct buffer *partial, struct span *in, struct frame *frame);

/* Has the rest of a message come again later, and pauses its stream. */
void frame_keep_rest(struct fwp_msg *msg, struct span rest);

/* Each frame is an event of its own, so none may follow one whose handler has closed storage's
 * input gate. If that is closed, this has the rest come again when it opens, and returns true. */
bool frame_wait_for_gate(struct fwp_msg *msg, struct span rest);

/* Writes a header just before a body, where there must be room, and returns the whole frame. */
struct span frame_wrap(enum frame_kind kind, uint32_t id, struct span body);

#endif
