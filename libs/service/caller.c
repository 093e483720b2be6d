/* Calls other chains' procedures. Each stage that does has its own copy of this file's state.
 *
 * All calls with the same backend and key share one connection, a link. A link closes as soon as it
 * has no calls and is older than KEEP_NS. So a caller that is never idle for long still lets go of
 * an instance of an old version, which the key's next instance may be waiting for. */
#include "../runtime/gates.h"
#include "frames.h"

#define DEFAULT_TIMEOUT_NS 10000000000
#define KEEP_NS 1000000000
#define MAX_IDLE_LINKS 64
#define BUCKETS 64

/* A call that has yet to get its result. */
struct call {
    struct call *next;
    const struct service_stub *stub;
    service_callback on_result;
    void *context;
    struct fwp_call_result failure; /* while it is in the queue `failed` */
    uint64_t due_ns;
    uint32_t id;
    uint16_t len;   /* of the frame's body */
    bool is_sent;   /* on its present link */
    bool may_retry; /* if that link turns out to be stale */
    bool was_sent;  /* on an earlier link */
    uint8_t frame[];
};

struct link {
    struct link *next; /* in its bucket */
    const char *backend;
    uint32_t conn, last_id;
    struct call *calls, **calls_end; /* the oldest first */
    uint64_t opened_ns;
    uint64_t due_ns;   /* no later than its first timeout; or, if it is idle, when it closes */
    bool has_answered; /* so any later call is on a kept connection */
    bool is_blocked;   /* a send has got FWP_FULL, and later calls wait for on_drain */
    struct buffer partial;
    char key[]; /* empty for the instance's own */
};

static struct link *links[BUCKETS];
static uint32_t idle_links, calls_in_flight;

static struct call *failed, *last_failed; /* a queue of calls whose callbacks are owed */

static void expire(void), report_failures(void);
static struct task timer = {.run = expire, .is_due_on_wind_down = true};
static struct task reporter = {.run = report_failures, .is_event = true};

/* ---- Results ---- */

/* Runs the callback of a call that is on no link. `encoded` is the reply, for FWP_CALL_OK. */
static void finish(struct call *call, struct fwp_call_result result, struct span encoded)
{
    struct call done = *call;
    free(call);
    calls_in_flight--;

    _Alignas(8) uint8_t reply[done.stub->reply_size];
    memset(reply, 0, sizeof reply);
    if (result.status == FWP_CALL_OK && !service_decode(done.stub->reply, encoded, reply)) {
        memset(reply, 0, sizeof reply);
        result.status = FWP_CALL_BAD_REPLY;
        result.error = "the reply is malformed, or over its limits";
    }
    result.may_have_run |= done.was_sent;
    if (done.on_result)
        done.stub->deliver(done.on_result, done.context, &result, reply);
}

static void finish_failed(void *argument)
{
    struct call *call = argument;
    finish(call, call->failure, (struct span){0});
}

static void report_failures(void)
{
    while (failed && !rt_is_stage_held(rt_control.stage)) {
        struct call *call = failed;
        failed = call->next;
        rt_callback(rt_control.stage, 0, finish_failed, call);
    }
    if (failed)
        rt_task_schedule(&reporter, THIS_ENTRY);
}

/* Fails a call that is on no link. Its callback runs later, as an event of its own. */
static void fail(struct call *call, enum fwp_call_status status, const char *error)
{
    call->failure = (struct fwp_call_result){status, call->is_sent, error};
    call->next = NULL;
    if (failed)
        last_failed->next = call;
    else
        failed = call;
    last_failed = call;
    rt_task_schedule(&reporter, THIS_ENTRY);
}

/* ---- Links ---- */

static struct link **bucket_of(const char *key)
{
    uint32_t hash = 0;
    while (*key)
        hash = 31 * hash + (uint8_t)*key++;
    return &links[hash % BUCKETS];
}

static void set_due(struct link *link, uint64_t due_ns)
{
    link->due_ns = due_ns;
    rt_task_schedule(&timer, due_ns);
}

/* Closes a link, whose connection's later events are then ignored. The caller must free it. */
static void close_link(struct link *link, bool is_reset)
{
    struct link **at = bucket_of(link->key);
    while (*at != link)
        at = &(*at)->next;
    *at = link->next;
    if (!link->calls)
        idle_links--;
    buffer_free(&link->partial);
    if (fwp_context(link->conn) != link) /* after fwp_exit, the stage is told of no close */
        return;
    fwp_set_context(link->conn, NULL);
    if (is_reset || !rt_ask_close(rt_conn(link->conn), false))
        fwp_abort(link->conn);
}

/* Keeps or closes a link that has no calls left. */
static void rest(struct link *link)
{
    uint64_t due_ns = link->opened_ns + KEEP_NS;
    if (idle_links <= MAX_IDLE_LINKS && fwp_now_ns() < due_ns && !rt_is_winding_down)
        return set_due(link, due_ns);
    close_link(link, false);
    free(link);
}

static struct call *remove_call(struct link *link, struct call **at)
{
    struct call *call = *at;
    *at = call->next;
    if (!call->next)
        link->calls_end = at;
    if (!link->calls)
        idle_links++;
    return call;
}

static void send_call(struct link *link, struct call *call)
{
    uint8_t *body = call->frame + sizeof(struct frame_header);
    struct span frame = frame_wrap(FRAME_CALL, call->id, (struct span){body, body + call->len});
    int result = fwp_send(link->conn, FWP_FORWARD, frame.start, span_len(frame));
    call->is_sent = result == FWP_OK;
    link->is_blocked = result == FWP_FULL;
}

static const struct backend_hooks hooks;

/* Finds or opens the link for a backend and a key. Returns NULL if there is no room. */
static struct link *link_for(const char *backend, const char *key)
{
    struct link **bucket = bucket_of(key), *link;
    for (link = *bucket; link; link = link->next)
        if (!strcmp(link->key, key) && !strcmp(link->backend, backend))
            return link;

    link = malloc(sizeof *link + strlen(key) + 1);
    uint32_t conn = link ? fwp_connect_key(backend, *key ? key : NULL) : 0;
    if (!conn) {
        free(link);
        return NULL;
    }
    *link = (struct link){
        *bucket,        backend, conn, .calls_end = &link->calls, .opened_ns = fwp_now_ns(),
        .due_ns = NEVER};
    strcpy(link->key, key);
    *bucket = link;
    idle_links++;
    rt_conn(conn)->backend_hooks = &hooks;
    fwp_set_context(conn, link);
    return link;
}

/* Puts a call on the link for its key. Returns false if there is no room for a link. */
static bool start(struct call *call, const char *key, bool is_retry)
{
    struct link *link = link_for(call->stub->backend, key);
    if (!link)
        return false;
    call->next = NULL;
    call->id = ++link->last_id;
    call->was_sent = call->is_sent;
    call->is_sent = false;
    call->may_retry = call->stub->is_idempotent && link->has_answered && !is_retry;
    if (!link->calls)
        idle_links--;
    *link->calls_end = call;
    link->calls_end = &call->next;
    if (call->due_ns < link->due_ns)
        set_due(link, call->due_ns);
    rt_note_output(); /* even if the call has to wait for on_drain */
    if (!link->is_blocked)
        send_call(link, call);
    return true;
}

/* Ends a link that is of no more use, and retries or fails each of its calls. */
static void break_link(struct link *link, enum fwp_call_status status, const char *error)
{
    close_link(link, true);
    for (struct call *call = link->calls, *next; call; call = next) {
        next = call->next;
        bool is_stale = status == FWP_CALL_UNAVAILABLE && call->may_retry;
        if (!is_stale || !start(call, link->key, true))
            fail(call, status, error);
    }
    free(link);
}

/* ---- Answers ---- */

/* Copies the text in a frame, which may be anything, as a C string of UTF-8. */
static void copy_text(char to[MAX_ERROR_LEN + 1], struct span from)
{
    size_t len = span_len(from) < MAX_ERROR_LEN ? span_len(from) : MAX_ERROR_LEN;
    bool is_valid = service_is_text(from.start, len);
    for (size_t n = 0; n < len; n++)
        to[n] = is_valid || (from.start[n] && from.start[n] < 0x80) ? (char)from.start[n] : '?';
    to[len] = 0;
}

/* Handles a callee's frame. The link may be gone afterward. */
static void on_frame(struct link *link, struct frame frame)
{
    char text[MAX_ERROR_LEN + 1] = "";
    const struct fwp_call_result results[] = {
        [FRAME_RESULT] = {FWP_CALL_OK, true, NULL},
        [FRAME_FAILURE] = {FWP_CALL_FAILED, true, text},
        [FRAME_NO_PROCEDURE] = {FWP_CALL_NO_PROCEDURE, false, "the callee has no such procedure"},
        [FRAME_BAD_REQUEST] = {FWP_CALL_BAD_REQUEST, false,
                               "the request is malformed, or over its limits, for the callee"},
        [FRAME_BUSY] = {FWP_CALL_UNAVAILABLE, false, "the callee has no room for another call"},
    };
    uint8_t kind = frame.header.kind;
    if (kind == FRAME_FAILURE || kind == FRAME_UNREADABLE)
        copy_text(text, frame.body);
    if (kind == FRAME_UNREADABLE) {
        fwp_log("`%s` cannot read a call: %s", link->backend, text);
        return break_link(link, FWP_CALL_BAD_REPLY, "the callee cannot read the caller's frames");
    }
    bool is_of_future_call = (int32_t)(frame.header.id - link->last_id) > 0; /* ids wrap around */
    if (kind < FRAME_RESULT || kind > FRAME_BUSY || is_of_future_call)
        return break_link(link, FWP_CALL_BAD_REPLY, "the callee sent a frame that answers no call");

    struct call **at = &link->calls;
    while (*at && (*at)->id != frame.header.id)
        at = &(*at)->next;
    if (!*at) /* it has timed out */
        return;
    struct call *call = remove_call(link, at);
    link->has_answered = true;
    /* The body may be in the link's buffer, and the link must rest before the callback's own calls
     * can keep it busy. */
    struct buffer holder = link->partial;
    link->partial = (struct buffer){0};
    if (!link->calls)
        rest(link);
    finish(call, results[kind], frame.body);
    buffer_free(&holder);
}

static void on_reply(struct fwp_msg *msg)
{
    struct span in = {msg->data, msg->data + msg->len};
    for (struct link *link; (link = fwp_context(msg->conn)) && !frame_wait_for_gate(msg, in);) {
        struct frame frame;
        switch (frame_take(&link->partial, &in, &frame)) {
        case FRAME_IS_INCOMPLETE:
            return;
        case FRAME_HAS_NO_ROOM:
            return break_link(link, FWP_CALL_UNAVAILABLE, "the caller has no room for the reply");
        case FRAME_IS_OF_OTHER_VERSION:
            return break_link(link, FWP_CALL_BAD_REPLY,
                              "the callee does not answer in version 1 of the frames of calls");
        case FRAME_IS_TOO_LONG:
            return break_link(link, FWP_CALL_BAD_REPLY, "the callee sent a frame that is too long");
        case FRAME_IS_WHOLE:
            on_frame(link, frame);
        }
    }
}

/* ---- Time, and other events ---- */

/* Fails a link's overdue calls, and closes the link if that leaves it none. */
static void expire_link(struct link *link, uint64_t now_ns)
{
    link->due_ns = NEVER;
    for (struct call **at = &link->calls, *call; (call = *at);) {
        if (call->due_ns <= now_ns) {
            fail(remove_call(link, at), FWP_CALL_TIMED_OUT, "the callee did not answer in time");
        } else {
            link->due_ns = call->due_ns < link->due_ns ? call->due_ns : link->due_ns;
            at = &call->next;
        }
    }
    if (link->calls)
        return set_due(link, link->due_ns);
    close_link(link, false);
    free(link);
}

static void expire(void)
{
    uint64_t now_ns = fwp_now_ns();
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) {
        for (struct link *link = links[bucket], *next; link; link = next) {
            next = link->next;
            if (link->due_ns <= now_ns || rt_is_winding_down)
                expire_link(link, now_ns);
            else
                rt_task_schedule(&timer, link->due_ns);
        }
    }
}

static void on_hook(uint32_t conn, enum hook hook)
{
    struct link *link = fwp_context(conn);
    if (!link)
        return;
    if (hook == HOOK_DRAIN) {
        link->is_blocked = false;
        for (struct call *call = link->calls; call && !link->is_blocked; call = call->next)
            if (!call->is_sent)
                send_call(link, call);
    } else if (hook == HOOK_CLOSE && rt_conn(conn)->close_reason == ABI_CLOSE_REFUSED) {
        for (struct call *call = link->calls; call; call = call->next)
            call->is_sent = false;
        break_link(link, FWP_CALL_UNAVAILABLE, "the host refused the call, and its log says why");
    } else if (hook == HOOK_CLOSE || hook == HOOK_END_REPLY) {
        break_link(link, FWP_CALL_UNAVAILABLE, "the connection closed without an answer");
    }
}

static const struct backend_hooks hooks = {on_reply, on_hook};

/* ---- Making a call ---- */

/* Logs why a call is not made, and returns the result for its function. */
static int refuse(const struct service_stub *stub, const char *why)
{
    fwp_log("%s of `%s` was not called: %s", stub->name, stub->backend, why);
    return FWP_INVALID;
}

int service_call(const struct service_stub *stub, const struct fwp_call *options,
                 const void *request, service_callback on_result, void *context)
{
    struct fwp_call given = options ? *options : (struct fwp_call){0};
    if (!rt_started)
        fwp_fail("%s was called in on_init, where there is no instance", stub->name);
    if (given.key && (!*given.key || strnlen(given.key, ABI_MAX_KEY + 1) > ABI_MAX_KEY))
        return refuse(stub, "its key is empty, or too long");
    uint8_t bytes[stub->max_encoded + 1]; /* an array may not be empty */
    struct span room = {bytes, bytes + stub->max_encoded}, encoded = {bytes, bytes};
    if (request && !service_encode(stub->request, request, room, &encoded))
        return refuse(stub, "its request is over its limits, or not UTF-8");

    size_t name_len = strlen(stub->name), len = name_len + 1 + span_len(encoded);
    size_t size = sizeof(struct call) + sizeof(struct frame_header) + len;
    struct call *call = calls_in_flight < MAX_UNANSWERED ? malloc(size) : NULL;
    if (!call)
        return FWP_FULL;
    uint64_t now_ns = fwp_now_ns(), timeout_ns = given.timeout_ns ?: DEFAULT_TIMEOUT_NS;
    *call = (struct call){.stub = stub,
                          .on_result = on_result,
                          .context = context,
                          .due_ns = timeout_ns < NEVER - now_ns ? now_ns + timeout_ns : NEVER,
                          .len = (uint16_t)len};
    uint8_t *body = memcpy(call->frame + sizeof(struct frame_header), stub->name, name_len);
    body[name_len] = '\n';
    memcpy(body + name_len + 1, encoded.start, span_len(encoded));
    if (!start(call, given.key ?: "", false)) {
        free(call);
        return FWP_FULL;
    }
    calls_in_flight++;
    return FWP_OK;
}
