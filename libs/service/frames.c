/* Cuts a stream into frames. A frame is copied only if it spans several messages. */
#include "frames.h"
#include "../runtime/gates.h"

#define HEADER_SIZE sizeof(struct frame_header)

/* Reads the frame at the start of these bytes, and sets `size` to how many bytes that needs. */
static enum frame_status parse(uint8_t *data, size_t len, struct frame *frame, size_t *size)
{
    *size = HEADER_SIZE;
    if (len < HEADER_SIZE)
        return FRAME_IS_INCOMPLETE;
    memcpy(&frame->header, data, HEADER_SIZE);
    if (frame->header.version != FRAME_VERSION)
        return FRAME_IS_OF_OTHER_VERSION;
    if (frame->header.len > MAX_FRAME_BODY)
        return FRAME_IS_TOO_LONG;
    *size += frame->header.len;
    if (len < *size)
        return FRAME_IS_INCOMPLETE;
    frame->body = (struct span){data + HEADER_SIZE, data + *size};
    return FRAME_IS_WHOLE;
}

enum frame_status frame_take(struct buffer *partial, struct span *in, struct frame *frame)
{
    size_t size;
    if (!partial->len) {
        buffer_free(partial);
        if (parse(in->start, span_len(*in), frame, &size) == FRAME_IS_WHOLE) {
            in->start += size;
            return FRAME_IS_WHOLE;
        }
    }
    for (;;) {
        enum frame_status status = parse(partial->data, partial->len, frame, &size);
        if (status == FRAME_IS_WHOLE)
            partial->len = 0;
        if (status != FRAME_IS_INCOMPLETE || !span_len(*in))
            return status;
        size_t missing = size - partial->len;
        size_t len = missing < span_len(*in) ? missing : span_len(*in);
        if (!buffer_add(partial, in->start, len))
            return FRAME_HAS_NO_ROOM;
        in->start += len;
    }
}

void frame_keep_rest(struct fwp_msg *msg, struct span rest)
{
    msg->data = rest.start;
    msg->len = span_len(rest);
    fwp_keep(msg);
}

bool frame_wait_for_gate(struct fwp_msg *msg, struct span rest)
{
    if (!span_len(rest) || !rt_is_stage_held(rt_control.stage)) {
        rt_handlers_begun++;
        return false;
    }
    frame_keep_rest(msg, rest);
    fwp_resume(msg->conn, msg->direction);
    return true;
}

struct span frame_wrap(enum frame_kind kind, uint32_t id, struct span body)
{
    struct frame_header header = {FRAME_VERSION, (uint8_t)kind, (uint16_t)span_len(body), id};
    return (struct span){memcpy(body.start - HEADER_SIZE, &header, HEADER_SIZE), body.end};
}
