/* Flow control for streams and requests.
 *
 * On each edge (see runtime.h), a connection has a lane for each direction: a queue of what the
 * receiver cannot take yet. A message skips the queue if that is empty and the receiver is ready.
 * Backpressure works in two ways. Within the group, a stage whose output had to queue gets no more
 * from the lane that caused it. Over a ring, the sender must stop once it has ABI_WINDOW in flight,
 * until the receiver returns credit.
 *
 * A change that may let a lane move puts its connection on the ready list. entry.c calls `pump`
 * after each message from the inbox, to work through that list. */
#include "backend_tls.h"
#include "capture.h"
#include "gates.h"
#include "request.h"
#include "runtime.h"
#include <stdlib.h>
#include <string.h>

#define MAX_WAITING (192 << 10) /* bytes in a lane, at which a send gets FWP_FULL */
#define MIN_CHUNK 2000          /* bytes, so that many small sends share an allocation */

/* A queued message. Its unread bytes are data[start..end], and `size` is its capacity. `more` is
 * the message's: another part of the request or response follows. */
struct chunk {
    struct chunk *next;
    uint32_t start, end, size;
    uint32_t kept_end; /* the bytes before it were delivered once, and put back by fwp_keep */
    bool more;
    uint8_t data[];
};

struct lane {
    struct chunk *first, *last; /* the queue; `last` is stale while `first` is NULL */
    uint32_t waiting;           /* bytes in the queue */
    uint32_t unsettled; /* the cost of messages sent over a ring that have not been credited */
    uint32_t to_credit; /* the cost of messages received over a ring, for which credit is owed */
    /* A bit for each direction in which the receiving stage's own output must drain before the
     * stage gets more from this lane. */
    uint8_t blocked_by;
    bool paused;     /* by fwp_pause or fwp_keep */
    bool busy;       /* the receiver's handler is running, and must not be re-entered */
    bool discarding; /* the receiver has closed, so messages are dropped */
    bool owes_drain; /* the sender gets on_drain when the queue is empty */
    bool ended;      /* the sender has half-closed */
    bool end_passed; /* the receiver has been told of the half-close */
};

struct stream {
    struct conn *next_ready;
    bool is_ready;          /* it is on the ready list */
    bool aborted;           /* this group wants the connection reset */
    bool abort_sent;        /* and has asked the host for that */
    bool closed;            /* ABI_EVENT_CLOSE has come */
    bool is_reset;          /* and that close was a reset */
    bool mid_request;       /* see rt_is_mid_request */
    struct lane lanes[][2]; /* by edge and direction */
};

static struct conn *ready_list;

/* The message that a stage is handling. */
static struct delivery {
    struct conn *conn;
    struct lane *lane;
    uint32_t stage;
    struct chunk *chunk; /* holds the message, if it was queued; otherwise NULL */
} current;

static struct lane *lane_at(struct conn *conn, uint32_t edge, uint8_t direction)
{
    return &conn->stream->lanes[edge][direction];
}

static void mark_ready(struct conn *conn)
{
    if (!conn->stream->is_ready) {
        conn->stream->is_ready = true;
        conn->stream->next_ready = ready_list;
        ready_list = conn;
    }
}

static void clear_queue(struct lane *lane)
{
    while (lane->first) {
        struct chunk *chunk = lane->first;
        lane->first = chunk->next;
        free(chunk);
    }
    lane->waiting = 0;
}

/* Has the connection aborted (a TCP reset) at the next pump. Returns FWP_NO_CONN, for the failed
 * call to return. */
static int abort_stream(struct conn *conn)
{
    conn->stream->aborted = true;
    mark_ready(conn);
    return FWP_NO_CONN;
}

static struct chunk *new_chunk(const struct fwp_msg *msg, size_t size)
{
    struct chunk *chunk = malloc(sizeof *chunk + size);
    if (chunk) {
        *chunk =
            (struct chunk){.end = (uint32_t)msg->len, .size = (uint32_t)size, .more = msg->more};
        memcpy(chunk->data, msg->data, msg->len);
    }
    return chunk;
}

static int enqueue(struct conn *conn, struct lane *lane, const struct fwp_msg *msg)
{
    struct chunk *last = lane->first ? lane->last : NULL;
    bool may_merge = msg->kind == FWP_STREAM; /* requests keep their boundaries */
    if (may_merge && last && last->size - last->end >= msg->len) {
        memcpy(last->data + last->end, msg->data, msg->len);
        last->end += (uint32_t)msg->len;
    } else {
        struct chunk *chunk =
            new_chunk(msg, may_merge && msg->len < MIN_CHUNK ? MIN_CHUNK : msg->len);
        if (!chunk)
            return abort_stream(conn);
        if (last)
            last->next = chunk;
        else
            lane->first = chunk;
        lane->last = chunk;
    }
    lane->waiting += (uint32_t)msg->len;
    mark_ready(conn);
    return FWP_OK;
}

/* Returns false, and arranges a retry, if the outbox is full, the output gate is closed, or the
 * connection's ABI_EVENT_OPEN has to go first. TLS has its own reasons to wait, and keeps its own
 * window. */
static bool put_in_outbox(struct conn *conn, uint8_t event, struct fwp_msg msg)
{
    if (event != ABI_EVENT_CREDIT && rt_holds_output(conn))
        return false;
    if (rt_has_tls(conn) && event != ABI_EVENT_CREDIT)
        return rt_tls_send(conn, event, &msg);
    struct abi_header header = {.kind = msg.kind,
                                .event = event,
                                .direction = msg.direction,
                                .more = msg.more,
                                .conn = conn->id,
                                .len = (uint32_t)msg.len};
    bool is_too_soon = conn->is_open_pending && msg.direction == FWP_FORWARD;
    if (!is_too_soon && rt_outbox_put(header, msg.data) == FWP_OK)
        return true;
    rt_conn_retry_soon();
    return false;
}

/* Whether the lane leads past the chain's last stage, where nothing receives. */
static bool is_chain_end(const struct conn *conn, uint32_t edge, uint8_t direction)
{
    return glue_last_group && !rt_is_backend(conn->id) && edge == conn->last &&
           direction == FWP_FORWARD;
}

/* Whether the lane's receiver, a stage or a ring, is ready for another message. */
static bool can_take(struct conn *conn, uint32_t edge, uint8_t direction)
{
    struct lane *lane = lane_at(conn, edge, direction);
    if (!rt_stays_in_group(conn, edge, direction))
        return lane->unsettled < ABI_WINDOW;
    uint32_t stage = rt_receiver(edge, direction);
    if (!lane_at(conn, stage + 1, FWP_FORWARD)->first)
        lane->blocked_by &= ~(1 << FWP_FORWARD);
    if (!lane_at(conn, stage, FWP_REPLY)->first)
        lane->blocked_by &= ~(1 << FWP_REPLY);
    return !lane->paused && !lane->busy && !lane->blocked_by && !rt_holds_input(conn, stage);
}

/* Gives the lane's receiver a message that can_take has allowed. If the message was queued, `chunk`
 * is the head of the queue, and is removed. Returns false, having changed nothing, if the outbox is
 * full. */
static bool deliver(struct conn *conn, uint32_t edge, struct fwp_msg msg, struct chunk *chunk)
{
    struct lane *lane = lane_at(conn, edge, msg.direction);
    bool stays = rt_stays_in_group(conn, edge, msg.direction);
    bool is_captured = rt_is_captured(conn, edge);
    if (is_captured && !rt_capture_has_room(msg.len)) {
        rt_conn_retry_soon();
        return false;
    }
    if (!stays && !put_in_outbox(conn, ABI_EVENT_DATA, msg))
        return false;
    if (is_captured)
        rt_capture(&msg,
                   chunk && chunk->kept_end > chunk->start ? chunk->kept_end - chunk->start : 0);
    if (chunk) {
        lane->first = chunk->next;
        lane->waiting -= (uint32_t)msg.len;
    }
    if (stays) {
        struct delivery outer = current;
        current = (struct delivery){conn, lane, rt_receiver(edge, msg.direction), chunk};
        if (msg.kind == FWP_REQUEST && msg.direction == FWP_FORWARD)
            conn->stream->mid_request = msg.more;
        lane->busy = true;
        rt_message(current.stage, &msg);
        lane->busy = false;
        chunk = current.chunk; /* NULL if fwp_keep has queued it again */
        current = outer;
    } else if (!rt_has_tls(conn)) {
        lane->unsettled += (uint32_t)msg.len + ABI_SLOT;
    }
    free(chunk);
    return true;
}

/* Puts a message into a lane. `may_change` says whether the receiver may overwrite its bytes. */
static int deliver_or_queue(struct conn *conn, uint32_t edge, struct fwp_msg msg, bool may_change)
{
    struct lane *lane = lane_at(conn, edge, msg.direction);
    msg.kind = rt_kind(conn, edge);
    if (lane->ended || conn->stream->aborted || conn->stream->is_reset)
        return FWP_NO_CONN;
    if (lane->discarding || (!msg.len && msg.kind == FWP_STREAM))
        return FWP_OK;
    if (is_chain_end(conn, edge, msg.direction)) {
        /* No stage has taken the message. A request gets a 404 after its last part. */
        struct response_start not_found = {.status = 404};
        struct fwp_msg answer = {(uint8_t *)&not_found, sizeof not_found, conn->id,
                                 FWP_REQUEST,           FWP_REPLY,        false};
        bool is_whole = msg.kind == FWP_REQUEST && !msg.more;
        return is_whole ? enqueue(conn, lane_at(conn, edge, FWP_REPLY), &answer) : FWP_OK;
    }
    if (!lane->first && can_take(conn, edge, msg.direction)) {
        bool needs_copy = !may_change && rt_stays_in_group(conn, edge, msg.direction);
        uint8_t copy[needs_copy ? msg.len + 1 : 1];
        if (needs_copy)
            msg.data = memcpy(copy, msg.data, msg.len);
        if (deliver(conn, edge, msg, NULL))
            return FWP_OK;
    }
    return enqueue(conn, lane, &msg);
}

/* The running stage's lane, or NULL if it has none there. */
static struct lane *own_lane(struct conn *conn, uint32_t edge, uint8_t direction)
{
    if (!conn || !conn->stream || direction > FWP_REPLY || rt_kind(conn, edge) < FWP_STREAM)
        return NULL;
    bool is_own = rt_control.stage >= conn->first && rt_control.stage < conn->next_to_open;
    return is_own && (edge == conn->last || !rt_is_backend(conn->id))
               ? lane_at(conn, edge, direction)
               : NULL;
}

/* The lane on which the running stage sends in this direction, or NULL. */
static struct lane *lane_out(struct conn *conn, uint8_t direction)
{
    return own_lane(conn, rt_edge_out(direction), direction);
}

/* The lane on which the running stage receives what travels in this direction, or NULL. */
static struct lane *lane_in(struct conn *conn, uint8_t direction)
{
    return own_lane(conn, rt_edge_out(rt_opposite(direction)), direction);
}

static int send(struct conn *conn, const struct fwp_msg *msg, bool may_change)
{
    struct lane *lane = lane_out(conn, msg->direction);
    if (!lane)
        return FWP_NO_CONN;
    rt_note_output();
    /* A stage that takes packets (`tcp`) is exempt. Its own receive window bounds the queue, and it
     * has to accept whatever that window let in. */
    if (lane->waiting >= MAX_WAITING && rt_kind(conn, rt_control.stage) != FWP_PACKET) {
        lane->owes_drain = true;
        return FWP_FULL;
    }
    int result = deliver_or_queue(conn, rt_edge_out(msg->direction), *msg, may_change);
    /* Backpressure: the output had to queue, so block the input that led to it. */
    if (lane->first && current.conn == conn && current.stage == rt_control.stage)
        current.lane->blocked_by |= 1 << msg->direction;
    return result;
}

/* Tells the lane's receiver of a half-close. Returns false if that has to wait. */
static bool deliver_end(struct conn *conn, uint32_t edge, uint8_t direction)
{
    struct lane *lane = lane_at(conn, edge, direction);
    if (lane->discarding)
        return true;
    if (is_chain_end(conn, edge, direction)) {
        lane_at(conn, edge, FWP_REPLY)->ended = true;
        return true;
    }
    if (!rt_stays_in_group(conn, edge, direction))
        return put_in_outbox(conn, ABI_EVENT_END, (struct fwp_msg){.direction = direction});
    if (!can_take(conn, edge, direction))
        return false;
    bool forward = direction == FWP_FORWARD;
    rt_hook(forward ? edge : edge - 1, forward ? HOOK_END_FORWARD : HOOK_END_REPLY, conn->id);
    return true;
}

/* Delivers what it can of a lane's queue. Once the queue is empty, it sends any credit, on_drain or
 * half-close that is due. Each step may unblock another lane, so it marks the connection ready
 * again. */
static void pump_lane(struct conn *conn, uint32_t edge, uint8_t direction)
{
    struct lane *lane = lane_at(conn, edge, direction);
    for (struct chunk *chunk; (chunk = lane->first); mark_ready(conn)) {
        struct fwp_msg msg = {chunk->data + chunk->start,
                              chunk->end - chunk->start,
                              conn->id,
                              rt_kind(conn, edge),
                              direction,
                              chunk->more};
        if (!can_take(conn, edge, direction) || !deliver(conn, edge, msg, chunk))
            return;
    }
    if (lane->to_credit >= ABI_WINDOW / 2) {
        struct fwp_msg credit = {(uint8_t *)&lane->to_credit, sizeof lane->to_credit,
                                 .direction = rt_opposite(direction)};
        if (put_in_outbox(conn, ABI_EVENT_CREDIT, credit))
            lane->to_credit = 0;
    }
    if (lane->owes_drain) {
        uint32_t sender = direction == FWP_FORWARD ? edge - 1 : edge;
        if (rt_holds_input(conn, sender))
            return;
        lane->owes_drain = false;
        rt_hook(sender, HOOK_DRAIN, conn->id);
        mark_ready(conn);
    } else if (lane->ended && !lane->end_passed && deliver_end(conn, edge, direction)) {
        lane->end_passed = true;
        mark_ready(conn);
    }
}

/* Frees a connection that has nothing queued and is not on the ready list. No stage is told. */
static void discard(struct conn *conn)
{
    if (rt_has_tls(conn))
        rt_tls_free(conn);
    free(conn->facts);
    free(conn->stream);
    rt_conn_remove(conn->id);
}

/* Runs on_close in the stages, and frees the connection. */
static void finish(struct conn *conn)
{
    bool is_reset = conn->stream->is_reset;
    /* These two flags keep on_close from sending, and from putting the connection on the ready
     * list. */
    conn->stream->is_reset = true;
    conn->stream->is_ready = true;
    rt_announce_close(conn, is_reset);
    for (uint32_t edge = conn->first; edge <= conn->last; edge++) {
        clear_queue(lane_at(conn, edge, FWP_FORWARD));
        clear_queue(lane_at(conn, edge, FWP_REPLY));
    }
    discard(conn);
}

static void pump(void)
{
    for (struct conn *conn; (conn = ready_list);) {
        struct stream *stream = conn->stream;
        ready_list = stream->next_ready;
        stream->is_ready = false;
        if (stream->aborted && !stream->abort_sent && !rt_holds_output(conn)) {
            stream->abort_sent = rt_ask_close(conn, true);
            if (!stream->abort_sent)
                rt_conn_retry_soon();
        }
        if (conn->is_open_pending && rt_is_backend(conn->id))
            rt_continue_connecting(conn);
        else if (conn->is_open_pending || rt_is_open_held(conn))
            rt_continue_opening(conn);
        if (rt_has_tls(conn) && !stream->aborted)
            rt_tls_flush(conn);
        /* After a clean close, what had already come in is still owed to the stages. */
        uint8_t inward = rt_is_backend(conn->id) ? FWP_REPLY : FWP_FORWARD;
        bool has_undelivered = false;
        for (uint32_t edge = conn->first;
             edge <= conn->last && !stream->aborted && !stream->is_reset; edge++) {
            pump_lane(conn, edge, FWP_FORWARD);
            pump_lane(conn, edge, FWP_REPLY);
            struct lane *lane = lane_at(conn, edge, inward);
            has_undelivered |= lane->first || lane->ended != lane->end_passed;
        }
        if (stream->closed && !has_undelivered && !stream->is_ready && !rt_holds_close(conn)) {
            if (rt_outbox_has_room(0))
                finish(conn);
            else
                rt_conn_retry_soon();
        }
    }
}

/* Handles a stream's message from the inbox. A neighbour loses the connection if it starts a
 * message when its window is already used up, or credits more than it was sent. On a close, the
 * header's `more` means that the close is an abort. */
static void receive(struct conn *conn, struct abi_header *header)
{
    uint8_t direction = header->direction;
    uint32_t edge = direction == FWP_FORWARD ? conn->first : conn->last;
    uint32_t credit;
    struct lane *in = lane_at(conn, edge, direction);
    struct lane *out = lane_at(conn, edge, rt_opposite(direction));
    mark_ready(conn);
    if (rt_has_tls(conn) && header->event != ABI_EVENT_DATA && !rt_tls_filter(conn, header))
        return;
    switch (header->event) {
    case ABI_EVENT_DATA:
        if (in->to_credit >= ABI_WINDOW) {
            abort_stream(conn);
            break;
        }
        in->to_credit += header->len + ABI_SLOT;
        if (rt_has_tls(conn)) {
            rt_tls_receive(conn, header + 1, header->len);
            break;
        }
        deliver_or_queue(conn, edge,
                         (struct fwp_msg){(uint8_t *)(header + 1), header->len, conn->id,
                                          .direction = direction, .more = header->more},
                         true);
        break;
    case ABI_EVENT_END:
        in->ended = true;
        break;
    case ABI_EVENT_CREDIT:
        memcpy(&credit, header + 1, sizeof credit);
        if (credit > out->unsettled)
            abort_stream(conn);
        else
            out->unsettled -= credit;
        break;
    case ABI_EVENT_CLOSE:
#ifndef ON_BOARD
        conn->close_reason = header->kind;
#endif
        conn->stream->closed = true;
        conn->stream->is_reset |= header->more != 0;
        /* Nothing more can go back toward the closed end, so no stage may wait for that lane. */
        out->discarding = true;
        clear_queue(out);
        break;
    }
}

/* Allocates a connection's lanes, and copies its facts (see fwp_open) from the inbox to the heap,
 * with two zeros to end them. If the lanes do not fit, it aborts and frees the connection, whose id
 * is then 0. */
static void open(struct conn *conn)
{
    const char *facts = conn->facts;
    conn->stream = calloc(1, sizeof(struct stream) + (glue_stages + 1) * sizeof(struct lane[2]));
    conn->facts = conn->stream && conn->facts_len ? calloc(1, conn->facts_len + 2) : NULL;
    if (conn->facts)
        memcpy(conn->facts, facts, conn->facts_len);
    else
        conn->facts_len = 0;
    if (!conn->stream) {
        rt_ask_close(conn, true);
        discard(conn);
    }
}

/* fwp_close for a stream: drops the running stage's input, and half-closes its output. */
static int close(struct conn *conn)
{
    uint8_t outward = rt_is_backend(conn->id) ? FWP_FORWARD : FWP_REPLY;
    struct lane *in = lane_in(conn, rt_opposite(outward));
    if (!in)
        return FWP_NO_CONN;
    in->discarding = true;
    clear_queue(in);
    fwp_end(conn->id, outward);
    return FWP_OK;
}

static void reset(struct conn *conn)
{
    if (conn->stream->closed && conn->stream->is_reset)
        return;
    conn->stream->closed = conn->stream->is_reset = true;
    mark_ready(conn);
}

const struct stream_calls rt_stream_calls = {
    .open = open,
    .send = send,
    .receive = receive,
    .close = close,
    .reset = reset,
    .discard = discard,
    .mark_ready = mark_ready,
    .pump = pump,
#ifndef ON_BOARD
    .receive_key = rt_key_receive,
#endif
};

void rt_stream_deliver_reply(struct conn *conn, uint8_t *data, size_t len)
{
    struct fwp_msg msg = {data, len, conn->id, .direction = FWP_REPLY};
    deliver_or_queue(conn, conn->last, msg, true);
}

bool rt_stream_is_aborted(const struct conn *conn)
{
    return conn->stream->aborted;
}

bool rt_is_mid_request(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    return conn && conn->stream && conn->stream->mid_request;
}

void rt_release_input(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    struct lane *in = lane_in(conn, FWP_FORWARD), *out = lane_out(conn, FWP_REPLY);
    if (in && out && !out->first)
        in->blocked_by &= ~(1 << FWP_REPLY);
}

int fwp_abort(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    if (!conn || !conn->stream)
        return fwp_close(id);
    rt_note_output();
    abort_stream(conn);
    return FWP_OK;
}

int fwp_end(uint32_t id, enum fwp_direction direction)
{
    struct conn *conn = rt_conn(id);
    struct lane *lane = lane_out(conn, direction);
    if (!lane)
        return FWP_NO_CONN;
    if (direction == FWP_FORWARD && rt_edge_out(direction) == conn->next_to_open)
        rt_continue_opening(conn);
    rt_note_output();
    lane->ended = true;
    mark_ready(conn);
    return FWP_OK;
}

bool fwp_is_blocked(uint32_t id, enum fwp_direction direction)
{
    struct lane *lane = lane_out(rt_conn(id), direction);
    if (!lane || !lane->first)
        return false;
    lane->owes_drain = true;
    return true;
}

static int set_paused(uint32_t id, uint8_t direction, bool paused)
{
    struct conn *conn = rt_conn(id);
    struct lane *lane = lane_in(conn, direction);
    if (!lane)
        return FWP_NO_CONN;
    if (lane->paused && !paused)
        mark_ready(conn);
    lane->paused = paused;
    return FWP_OK;
}

int fwp_pause(uint32_t id, enum fwp_direction direction)
{
    return set_paused(id, direction, true);
}

int fwp_resume(uint32_t id, enum fwp_direction direction)
{
    return set_paused(id, direction, false);
}

int fwp_keep(const struct fwp_msg *msg)
{
    struct conn *conn = rt_conn(msg->conn);
    struct lane *lane = lane_in(conn, msg->direction);
    if (!lane || lane->discarding)
        return FWP_NO_CONN;
    if (msg->len > FWP_MAX_LEN)
        return FWP_TOO_BIG;
    lane->paused = true;
    /* If msg is the tail of a queued chunk, reuse the chunk. Copying would make it quadratic to
     * consume a long message in small steps. */
    struct chunk *chunk = current.lane == lane ? current.chunk : NULL;
    if (chunk && msg->len <= chunk->end && msg->data + msg->len == chunk->data + chunk->end) {
        chunk->start = chunk->end - (uint32_t)msg->len;
        current.chunk = NULL;
    } else {
        chunk = new_chunk(msg, msg->len);
        if (!chunk)
            return abort_stream(conn);
    }
    chunk->kept_end = chunk->end;
    chunk->next = lane->first;
    if (!chunk->next)
        lane->last = chunk;
    lane->first = chunk;
    lane->waiting += (uint32_t)msg->len;
    return FWP_OK;
}
