/* Flow control for streams and requests. Each edge of a connection has a lane each way, which holds
 * what its receiver cannot take yet. A lane that leaves the group is held to ABI_WINDOW. */
#include "request.h"
#include "runtime.h"
#include <stdlib.h>
#include <string.h>

#define MAX_WAITING (192 << 10)
#define MIN_CHUNK 2000 /* so that many small sends share one */

struct chunk {
    struct chunk *next;
    uint32_t start, end, size;
    bool more;
    uint8_t data[];
};

struct lane {
    struct chunk *first, *last;
    uint32_t waiting;   /* bytes in those */
    uint32_t unsettled; /* the cost of what left over a ring and has not been credited */
    uint32_t to_credit; /* and of what came in over one */
    uint8_t blocked_by; /* a bit for each of its receiver's own lanes that must empty first */
    bool paused, busy, discarding, owes_drain;
    bool ended, end_passed;
};

struct stream {
    struct conn *next_ready;
    bool stirred;
    bool aborted, abort_sent;
    bool closed, is_reset; /* as the host told */
    bool mid_request;
    struct lane lanes[][2];
};

static struct conn *stirred;

/* The message that a stage is handling. */
static struct delivery {
    struct conn *conn;
    struct lane *lane;
    uint32_t stage;
    struct chunk *chunk; /* that it lies in, if it had to wait */
} current;

static struct lane *lane_at(struct conn *conn, uint32_t edge, uint8_t direction)
{
    return &conn->stream->lanes[edge][direction];
}

static void mark_ready(struct conn *conn)
{
    if (!conn->stream->stirred) {
        conn->stream->stirred = true;
        conn->stream->next_ready = stirred;
        stirred = conn;
    }
}

static void clear_queue(struct lane *lane)
{
    for (struct chunk *chunk; (chunk = lane->first); free(chunk))
        lane->first = chunk->next;
    lane->waiting = 0;
}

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
        *chunk = (struct chunk){NULL, 0, (uint32_t)msg->len, (uint32_t)size, msg->more};
        memcpy(chunk->data, msg->data, msg->len);
    }
    return chunk;
}

static int enqueue(struct conn *conn, struct lane *lane, const struct fwp_msg *msg)
{
    struct chunk *last = lane->first ? lane->last : NULL;
    bool may_merge = msg->kind == FWP_STREAM;
    if (may_merge && last && last->size - last->end >= msg->len) {
        memcpy(last->data + last->end, msg->data, msg->len);
        last->end += (uint32_t)msg->len;
    } else {
        struct chunk *chunk =
            new_chunk(msg, may_merge && msg->len < MIN_CHUNK ? MIN_CHUNK : msg->len);
        if (!chunk)
            return abort_stream(conn);
        lane->last = *(last ? &last->next : &lane->first) = chunk;
    }
    lane->waiting += (uint32_t)msg->len;
    mark_ready(conn);
    return FWP_OK;
}

static bool put_in_outbox(struct conn *conn, uint8_t event, struct fwp_msg msg)
{
    struct abi_header header = {msg.kind, event,    msg.direction,
                                msg.more, conn->id, (uint32_t)msg.len};
    bool is_too_soon = conn->is_open_pending && msg.direction == FWP_FORWARD;
    if (!is_too_soon && rt_outbox_put(header, msg.data) == FWP_OK)
        return true;
    rt_conn_retry_soon();
    return false;
}

static bool is_chain_end(const struct conn *conn, uint32_t edge, uint8_t direction)
{
    return glue_last_group && !rt_is_backend(conn->id) && edge == conn->last &&
           direction == FWP_FORWARD;
}

static bool can_take(struct conn *conn, uint32_t edge, uint8_t direction)
{
    struct lane *lane = lane_at(conn, edge, direction);
    if (!rt_stays_in_group(conn, edge, direction))
        return lane->unsettled < ABI_WINDOW;
    uint32_t stage = edge - (direction == FWP_REPLY);
    if (!lane_at(conn, stage + 1, FWP_FORWARD)->first)
        lane->blocked_by &= ~(1 << FWP_FORWARD);
    if (!lane_at(conn, stage, FWP_REPLY)->first)
        lane->blocked_by &= ~(1 << FWP_REPLY);
    return !lane->paused && !lane->busy && !lane->blocked_by;
}

/* Hands on a message that can_take allowed, unless a ring is full. Frees the chunk if so. */
static bool deliver(struct conn *conn, uint32_t edge, struct fwp_msg msg, struct chunk *chunk)
{
    struct lane *lane = lane_at(conn, edge, msg.direction);
    bool stays = rt_stays_in_group(conn, edge, msg.direction);
    if (!stays && !put_in_outbox(conn, ABI_EVENT_DATA, msg))
        return false;
    if (chunk) {
        lane->first = chunk->next;
        lane->waiting -= (uint32_t)msg.len;
    }
    if (stays) {
        struct delivery outer = current;
        current = (struct delivery){conn, lane, edge - (msg.direction == FWP_REPLY), chunk};
        if (msg.kind == FWP_REQUEST && msg.direction == FWP_FORWARD)
            conn->stream->mid_request = msg.more;
        lane->busy = true;
        rt_message(current.stage, &msg);
        lane->busy = false;
        chunk = current.chunk;
        current = outer;
    } else {
        lane->unsettled += (uint32_t)msg.len + ABI_SLOT;
    }
    free(chunk);
    return true;
}

static int deliver_or_queue(struct conn *conn, uint32_t edge, struct fwp_msg msg, bool may_change)
{
    struct lane *lane = lane_at(conn, edge, msg.direction);
    msg.kind = rt_kind(conn, edge);
    if (lane->ended || conn->stream->aborted || conn->stream->is_reset)
        return FWP_NO_CONN;
    if (lane->discarding || (!msg.len && msg.kind == FWP_STREAM))
        return FWP_OK;
    if (is_chain_end(conn, edge, msg.direction)) {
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

static struct lane *lane_out(struct conn *conn, uint8_t direction)
{
    return own_lane(conn, rt_edge_out(direction), direction);
}

static struct lane *lane_in(struct conn *conn, uint8_t direction)
{
    return own_lane(conn, rt_edge_out(!direction), direction);
}

static int send(struct conn *conn, const struct fwp_msg *msg, bool may_change)
{
    struct lane *lane = lane_out(conn, msg->direction);
    if (!lane)
        return FWP_NO_CONN;
    /* A stage that makes a stream of packets has its own window, and must take what is in it. */
    if (lane->waiting >= MAX_WAITING && rt_kind(conn, rt_control.stage) != FWP_PACKET) {
        lane->owes_drain = true;
        return FWP_FULL;
    }
    int result = deliver_or_queue(conn, rt_edge_out(msg->direction), *msg, may_change);
    if (lane->first && current.conn == conn && current.stage == rt_control.stage)
        current.lane->blocked_by |= 1 << msg->direction;
    return result;
}

static bool deliver_end(struct conn *conn, uint32_t edge, uint8_t direction)
{
    struct lane *lane = lane_at(conn, edge, direction);
    if (lane->discarding)
        return true;
    if (is_chain_end(conn, edge, direction))
        return lane_at(conn, edge, FWP_REPLY)->ended = true;
    if (!rt_stays_in_group(conn, edge, direction))
        return put_in_outbox(conn, ABI_EVENT_END, (struct fwp_msg){.direction = direction});
    if (!can_take(conn, edge, direction))
        return false;
    bool forward = direction == FWP_FORWARD;
    rt_hook(edge - !forward, forward ? HOOK_END_FORWARD : HOOK_END_REPLY, conn->id);
    return true;
}

/* Moves what it can along one lane. Whatever that may have freed stirs the connection again. */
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
        struct fwp_msg credit = {(uint8_t *)&lane->to_credit, 4, .direction = !direction};
        if (put_in_outbox(conn, ABI_EVENT_CREDIT, credit))
            lane->to_credit = 0;
    }
    if (lane->owes_drain) {
        lane->owes_drain = false;
        rt_hook(edge - (direction == FWP_FORWARD), HOOK_DRAIN, conn->id);
        mark_ready(conn);
    } else if (lane->ended && !lane->end_passed && deliver_end(conn, edge, direction)) {
        lane->end_passed = true;
        mark_ready(conn);
    }
}

static void finish(struct conn *conn)
{
    bool is_reset = conn->stream->is_reset;
    conn->stream->is_reset = conn->stream->stirred = true; /* on_close can neither send nor stir */
    rt_announce_close(conn, is_reset);
    for (uint32_t edge = conn->first; edge <= conn->last; edge++) {
        clear_queue(lane_at(conn, edge, FWP_FORWARD));
        clear_queue(lane_at(conn, edge, FWP_REPLY));
    }
    free(conn->facts);
    free(conn->stream);
    rt_conn_remove(conn->id);
}

static void pump(void)
{
    for (struct conn *conn; (conn = stirred);) {
        struct stream *stream = conn->stream;
        stirred = stream->next_ready;
        stream->stirred = false;
        if (stream->aborted && !stream->abort_sent &&
            !(stream->abort_sent = rt_ask_close(conn, true)))
            rt_conn_retry_soon();
        if (conn->is_open_pending)
            rt_continue_opening(conn);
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
        if (stream->closed && !has_undelivered && !stream->stirred)
            rt_outbox_has_room(0) ? finish(conn) : rt_conn_retry_soon();
    }
}

/* A neighbour that sends past its window, or credits more than it got, loses the connection. */
static void receive(struct conn *conn, struct abi_header *header)
{
    uint8_t direction = header->direction;
    uint32_t edge = direction == FWP_FORWARD ? conn->first : conn->last, credit;
    struct lane *in = lane_at(conn, edge, direction), *out = lane_at(conn, edge, !direction);
    mark_ready(conn);
    switch (header->event) {
    case ABI_EVENT_DATA:
        if (in->to_credit >= ABI_WINDOW) {
            abort_stream(conn);
            break;
        }
        in->to_credit += header->len + ABI_SLOT;
        deliver_or_queue(conn, edge,
                         (struct fwp_msg){(uint8_t *)(header + 1), header->len, conn->id, 0,
                                          direction, header->more},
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
        conn->stream->closed = true;
        conn->stream->is_reset |= header->more != 0;
        /* Nothing more leaves that way, so nothing may wait for it to. */
        out->discarding = true;
        clear_queue(out);
        break;
    }
}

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
        rt_conn_remove(conn->id);
    }
}

static int close(struct conn *conn)
{
    uint8_t outward = rt_is_backend(conn->id) ? FWP_FORWARD : FWP_REPLY;
    struct lane *in = lane_in(conn, !outward);
    if (!in)
        return FWP_NO_CONN;
    in->discarding = true;
    clear_queue(in);
    fwp_end(conn->id, outward);
    return FWP_OK;
}

const struct stream_calls rt_stream_calls = {open, send, receive, close, mark_ready, pump};

bool rt_is_mid_request(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    return conn && conn->stream && conn->stream->mid_request;
}

int fwp_abort(uint32_t id)
{
    struct conn *conn = rt_conn(id);
    if (!conn || !conn->stream)
        return fwp_close(id);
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
    lane->ended = true;
    mark_ready(conn);
    return FWP_OK;
}

bool fwp_is_blocked(uint32_t id, enum fwp_direction direction)
{
    struct lane *lane = lane_out(rt_conn(id), direction);
    return lane && lane->first && (lane->owes_drain = true);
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
    /* The tail of a chunk stays where it is, or taking a long one bit by bit would be quadratic. */
    struct chunk *chunk = current.lane == lane ? current.chunk : NULL;
    if (chunk && msg->len <= chunk->end && msg->data + msg->len == chunk->data + chunk->end) {
        chunk->start = chunk->end - (uint32_t)msg->len;
        current.chunk = NULL;
    } else if (!(chunk = new_chunk(msg, msg->len))) {
        return abort_stream(conn);
    }
    if (!(chunk->next = lane->first))
        lane->last = chunk;
    lane->first = chunk;
    lane->waiting += (uint32_t)msg->len;
    return FWP_OK;
}

uint32_t fwp_connect(const char *backend)
{
    static uint32_t next_number;
    uint32_t id;
    if (!glue_streams || !rt_started)
        rt_crash("fwp_connect needs `backends` in chain.yaml, and cannot be called in on_init");
    while (rt_conn(id = ABI_BACKEND | next_number++ % ABI_BACKEND_CONNS))
        ;
    uint32_t len = (uint32_t)strnlen(backend, 64);
    struct conn *conn =
        rt_outbox_has_room(len) ? rt_conn_add(id, &(struct fwp_peer){.protocol = 6}) : NULL;
    if (!conn)
        return 0;
    conn->first = (uint8_t)rt_control.stage;
    conn->next_to_open = conn->last = conn->first + 1;
    conn->is_open_downstream = true;
    open(conn);
    if (!conn->id)
        return 0;
    rt_outbox_put((struct abi_header){.event = ABI_EVENT_OPEN, .conn = id, .len = len}, backend);
    return id;
}
