/* Serves a .proto's procedures on streams. A connection carries many calls at once, and each is
 * answered when its procedure is done, so answers may overtake each other. */
#include "../runtime/gates.h"
#include "frames.h"

#define MAGIC 0x6c6c6163

/* A caller's connection. It outlives its stream until every call has been answered. */
struct caller {
    struct conn_watcher watcher;
    uint32_t conn; /* 0 once it has closed */
    uint32_t unanswered;
    bool has_ended; /* the caller has half-closed */
    bool is_paused;
    struct buffer partial;
    struct buffer backlog; /* answers that the stream had no room for */
};

/* A call that is being served. Its request follows its reply. */
struct call {
    struct caller *caller;
    const struct service_procedure *procedure;
    uint32_t id;
    volatile uint32_t magic; /* MAGIC until it is answered; volatile, to outlast `free` */
    bool is_running;         /* its procedure has not returned */
    _Alignas(8) uint8_t reply[];
};

const char fwp_later_[] = "the procedure answers later";

/* ---- Sending ---- */

/* Ends the replies of a caller that has half-closed, once it has been sent every answer. */
static void end_if_done(struct caller *caller)
{
    if (caller->has_ended && !caller->unanswered && !caller->backlog.len)
        fwp_end(caller->conn, FWP_REPLY);
}

static void send_frame(struct caller *caller, struct span frame)
{
    if (!caller->conn)
        return;
    rt_note_output(); /* even if the frame only joins the backlog */
    bool must_wait = caller->backlog.len ||
                     fwp_send(caller->conn, FWP_REPLY, frame.start, span_len(frame)) == FWP_FULL;
    if (must_wait && !buffer_add(&caller->backlog, frame.start, span_len(frame)))
        fwp_abort(caller->conn);
}

/* Sends a frame whose body is a text, cut between two characters. */
static void send_text(struct caller *caller, enum frame_kind kind, uint32_t id, const char *text)
{
    uint8_t bytes[sizeof(struct frame_header) + MAX_ERROR_LEN];
    uint8_t *body = bytes + sizeof(struct frame_header);
    size_t len = strnlen(text, MAX_ERROR_LEN);
    while (len && (text[len] & 0xc0) == 0x80)
        len--;
    memcpy(body, text, len);
    send_frame(caller, frame_wrap(kind, id, (struct span){body, body + len}));
}

static void send_result(const struct call *call)
{
    uint8_t bytes[sizeof(struct frame_header) + call->procedure->max_encoded];
    struct span room = {bytes + sizeof(struct frame_header), bytes + sizeof bytes}, body;
    if (service_encode(call->procedure->reply, call->reply, room, &body))
        send_frame(call->caller, frame_wrap(FRAME_RESULT, call->id, body));
    else
        send_text(call->caller, FRAME_FAILURE, call->id, UNSENDABLE_RESULT);
}

static void send_backlog(struct caller *caller)
{
    struct buffer *backlog = &caller->backlog;
    while (backlog->len) {
        size_t len = backlog->len < FWP_MAX_LEN ? backlog->len : FWP_MAX_LEN;
        if (fwp_send(caller->conn, FWP_REPLY, backlog->data, len) == FWP_FULL)
            return;
        buffer_remove(backlog, 0, len);
    }
    buffer_free(backlog);
    if (caller->is_paused)
        fwp_resume(caller->conn, FWP_FORWARD);
    caller->is_paused = false;
    end_if_done(caller);
}

/* ---- Calls ---- */

static size_t request_offset(const struct service_procedure *procedure)
{
    return (procedure->reply_size + 7u) & ~7u;
}

static struct call *call_of(const void *reply, const char *function)
{
    struct call *call = reply ? (void *)((uintptr_t)reply - offsetof(struct call, reply)) : NULL;
    if (!call || call->magic != MAGIC)
        fwp_fail("%s needs the `reply` of a procedure that has yet to answer", function);
    return call;
}

const void *fwp_request_of(const void *reply)
{
    struct call *call = call_of(reply, "fwp_request_of");
    return call->reply + request_offset(call->procedure);
}

void fwp_answer(void *reply, const char *error)
{
    struct call *call = call_of(reply, "fwp_answer");
    struct caller *caller = call->caller;
    call->magic = 0;
    if (error)
        send_text(caller, FRAME_FAILURE, call->id, error);
    else
        send_result(call);
    if (!call->is_running)
        free(call);
    caller->unanswered--;
    if (caller->conn)
        end_if_done(caller);
    else if (!caller->unanswered)
        free(caller);
}

/* Looks up the procedure that a call's body names, and moves `body` on to the request. */
static const struct service_procedure *take_procedure(const struct service_procedure *procedure,
                                                      struct span *body)
{
    for (; procedure->name; procedure++) {
        size_t len = strlen(procedure->name);
        if (span_len(*body) > len && body->start[len] == '\n' &&
            !memcmp(body->start, procedure->name, len)) {
            body->start += len + 1;
            return procedure;
        }
    }
    return NULL;
}

static void serve(const struct service_procedure *procedures, struct caller *caller,
                  struct frame frame)
{
    uint32_t id = frame.header.id;
    const struct service_procedure *procedure = take_procedure(procedures, &frame.body);
    if (!procedure)
        return send_text(caller, FRAME_NO_PROCEDURE, id, "");
    size_t size = sizeof(struct call) + request_offset(procedure) + procedure->request_size;
    struct call *call = caller->unanswered < MAX_UNANSWERED ? calloc(1, size) : NULL;
    if (!call)
        return send_text(caller, FRAME_BUSY, id, "");
    uint8_t *request = call->reply + request_offset(procedure);
    if (!service_decode(procedure->request, frame.body, request)) {
        free(call);
        return send_text(caller, FRAME_BAD_REQUEST, id, "");
    }

    *call = (struct call){caller, procedure, id, MAGIC, .is_running = true};
    caller->unanswered++;
    const char *error = procedure->run(request, call->reply);
    call->is_running = false;
    if (call->magic != MAGIC) /* the procedure has called fwp_answer itself */
        free(call);
    else if (error != FWP_LATER)
        fwp_answer(call->reply, error);
}

/* ---- Connections ---- */

static bool on_hook(struct conn_watcher *watcher, enum hook hook)
{
    struct caller *caller = (struct caller *)watcher;
    if (hook == HOOK_DRAIN && caller->backlog.len) {
        send_backlog(caller);
    } else if (hook == HOOK_END_FORWARD) {
        caller->has_ended = true;
        end_if_done(caller);
        return true; /* the stage's default would end the replies, of which some may be owed */
    } else if (hook == HOOK_CLOSE) {
        rt_conn(caller->conn)->watcher = NULL;
        caller->conn = 0;
        buffer_free(&caller->partial);
        buffer_free(&caller->backlog);
        if (!caller->unanswered)
            free(caller);
    }
    return false;
}

/* The state of a connection, which its first message makes. NULL if the heap is full. */
static struct caller *caller_of(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    if (conn && !conn->watcher) {
        struct caller *caller = malloc(sizeof *caller);
        if (!caller)
            return NULL;
        *caller = (struct caller){{on_hook, rt_control.stage}, .conn = id};
        conn->watcher = &caller->watcher;
    }
    return conn ? (struct caller *)conn->watcher : NULL;
}

/* Tells the caller why its stream cannot be read any further, and closes it. */
static void refuse(struct caller *caller, const struct fwp_msg *msg, const char *why)
{
    fwp_drop(msg);
    send_text(caller, FRAME_UNREADABLE, 0, why);
    fwp_close(caller->conn);
}

void service_serve(const struct service_procedure *procedures, struct fwp_msg *msg)
{
    struct caller *caller = caller_of(msg->conn);
    if (!caller)
        return (void)fwp_abort(msg->conn);
    struct span in = {msg->data, msg->data + msg->len};
    for (;;) {
        /* Backpressure: a caller that takes no answers gets no more calls served. */
        if (caller->backlog.len && span_len(in)) {
            caller->is_paused = true;
            return frame_keep_rest(msg, in);
        }
        if (frame_wait_for_gate(msg, in))
            return;
        struct frame frame;
        switch (frame_take(&caller->partial, &in, &frame)) {
        case FRAME_IS_INCOMPLETE:
            return;
        case FRAME_HAS_NO_ROOM:
            return (void)fwp_abort(msg->conn);
        case FRAME_IS_OF_OTHER_VERSION:
            return refuse(caller, msg, "the callee reads only version 1 of the frames of calls");
        case FRAME_IS_TOO_LONG:
            return refuse(caller, msg, "the callee got a frame that is too long");
        case FRAME_IS_WHOLE:
            if (frame.header.kind != FRAME_CALL)
                return refuse(caller, msg, "the callee got a frame that is not a call");
            serve(procedures, caller, frame);
        }
    }
}
