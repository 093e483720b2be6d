/* The hooks of the `memcached` stage. It cuts streams and datagrams into command lines and values,
 * which commands.c and meta.c run, and gathers their answers in one buffer. */
#include "../inet.h"
#include "session.h"
#include "stats.h"
#include <stdlib.h>

#define MAX_LINE (256 << 10) /* which a `get` of many keys needs */
/* A datagram starts with four 16-bit numbers: the request's id, the datagram's index, the count of
 * datagrams, and zero. */
#define FRAME_HEADER 8
#define MAX_DATAGRAM 1400
/* A handler can be sure that this many datagrams fit the outbox. */
#define MAX_UDP_ANSWER (80 * (MAX_DATAGRAM - FRAME_HEADER))
#define BATCH_SIZE (32 << 10) /* bytes of answers that are gathered for one send on a stream */
#define SLACK 4096            /* room for what one command emits without asking output_room */

static uint8_t output[FRAME_HEADER + MAX_UDP_ANSWER + SLACK];
static size_t output_len;

void emit(const void *data, size_t len)
{
    memcpy(output + FRAME_HEADER + output_len, data, len);
    output_len += len;
}

void emit_number(char before, uint64_t number)
{
    char text[MAX_DIGITS + 1], *start = write_number(text + sizeof text, number);
    *--start = before;
    emit(start, (size_t)(text + sizeof text - start));
}

void refuse_and_quit(struct session *session, const char *error)
{
    emit_line(error);
    session->has_quit = true;
}

static void flush_output(struct session *session)
{
    struct fwp_msg msg = {output + FRAME_HEADER, output_len, session->conn, .direction = FWP_REPLY};
    output_len = 0;
    if (msg.len)
        fwp_forward(&msg);
}

size_t output_room(struct session *session)
{
    if (session->is_udp)
        return output_len < MAX_UDP_ANSWER ? MAX_UDP_ANSWER - output_len : 0;
    if (output_len >= BATCH_SIZE)
        flush_output(session);
    return fwp_is_blocked(session->conn, FWP_REPLY) ? 0 : BATCH_SIZE - output_len;
}

static void drop_line(struct session *session)
{
    free(session->line);
    session->line = NULL;
    session->line_len = 0;
}

static void free_session_state(struct session *session)
{
    drop_line(session);
    free(session->meta);
    cache_release(session->filling);
    cache_release(session->sending);
}

static bool add_to_line(struct session *session, const void *data, size_t len)
{
    size_t total = session->line_len + len, size = 64;
    while (size < total)
        size *= 2;
    char *line = total <= MAX_LINE ? realloc(session->line, size) : NULL;
    if (!line) {
        refuse_and_quit(session, "CLIENT_ERROR line too long");
        return false;
    }
    memcpy(line + session->line_len, data, len);
    session->line = line;
    session->line_len = total;
    return true;
}

/* Each take_ function that is given `data` returns how many bytes it consumed. */
static size_t take_line(struct session *session, const char *data, size_t len)
{
    const char *end = memchr(data, '\n', len);
    struct word line = {data, end ? (size_t)(end - data) : len};
    len = end ? line.len + 1 : line.len;
    if (session->line || !end) {
        if (!add_to_line(session, line.data, line.len) || !end)
            return len;
        line = (struct word){session->line, session->line_len};
    }
    if (line.len && line.data[line.len - 1] == '\r')
        line.len--;
    command_run(session, line);
    /* A retrieval that has to wait outlives the message, so its keys must be on the heap. */
    if (!session->retrieving || command_retrieve(session))
        drop_line(session);
    else if (!session->line && add_to_line(session, session->keys.data, session->keys.len))
        session->keys.data = session->line;
    return len;
}

static size_t take_binary_header(struct session *session, const char *data, size_t len)
{
    size_t missing = BINARY_HEADER - session->line_len;
    len = len < missing ? len : missing;
    session->is_binary = true;
    if (add_to_line(session, data, len) && len == missing) {
        binary_refuse(session, (const uint8_t *)session->line);
        drop_line(session);
    }
    return len;
}

static size_t take_value(struct session *session, const char *data, size_t len)
{
    struct item *item = session->filling;
    len = len < session->to_fill ? len : session->to_fill;
    memcpy(item_value(item) + item->len + 2 - session->to_fill, data, len);
    session->to_fill -= len;
    if (session->to_fill)
        return len;
    if (memcmp(item_value(item) + item->len, "\r\n", 2))
        refuse_and_quit(session, BAD_CHUNK);
    else if (session->meta)
        meta_finish_set(session);
    else
        command_finish_storing(session);
    cache_release(item);
    session->filling = NULL;
    return len;
}

/* Skips the value of a command that was refused, and checks that it ends where it should. */
static size_t take_refused_value(struct session *session, const char *data, size_t len)
{
    size_t terminator = session->is_binary ? 0 : 2;
    if (session->to_fill > terminator) {
        len = len < session->to_fill - terminator ? len : session->to_fill - terminator;
        session->to_fill -= len;
        return len;
    }
    char expected = session->to_fill == 2 ? '\r' : '\n';
    session->to_fill--;
    session->has_quit = *data != expected;
    return 1;
}

static size_t take_some(struct session *session, const char *data, size_t len)
{
    if (session->to_fill)
        return session->filling ? take_value(session, data, len)
                                : take_refused_value(session, data, len);
    if (session->is_binary || ((uint8_t)*data == BINARY_REQUEST && !session->line))
        return take_binary_header(session, data, len);
    return take_line(session, data, len);
}

/* Runs commands, and moves msg past them, until the input or the room for answers runs out. */
static void take_input(struct session *session, struct fwp_msg *msg)
{
    cache_tick();
    while (msg->len && !session->has_quit && !session->retrieving && output_room(session)) {
        size_t len = take_some(session, (const char *)msg->data, msg->len);
        msg->data += len;
        msg->len -= len;
    }
}

static void take_datagram(struct fwp_msg *msg)
{
    /* A request has to fit one datagram. */
    if (msg->len < FRAME_HEADER || inet_get16(msg->data + 2) != 0 || inet_get16(msg->data + 4) != 1)
        return;
    struct session session = {.conn = msg->conn, .is_udp = true};
    uint16_t request = inet_get16(msg->data);
    msg->data += FRAME_HEADER;
    msg->len -= FRAME_HEADER;
    take_input(&session, msg);
    if (session.retrieving || (msg->len && !session.has_quit)) {
        output_len = 0;
        emit_line("SERVER_ERROR too much for UDP");
    } else if (session.filling) {
        emit_line(BAD_CHUNK);
    }
    free_session_state(&session);
    size_t part = MAX_DATAGRAM - FRAME_HEADER, total = output_len,
           count = (total + part - 1) / part;
    output_len = 0;
    for (size_t n = 0; n < count; n++) {
        /* Each header overwrites the end of the part before, which has been sent already. */
        uint8_t *frame = output + n * part;
        inet_put16(frame, request);
        inet_put16(frame + 2, n);
        inet_put16(frame + 4, count);
        inet_put16(frame + 6, 0);
        size_t len = FRAME_HEADER + (n + 1 < count ? part : total - n * part);
        fwp_forward(&(struct fwp_msg){frame, len, session.conn, .direction = FWP_REPLY});
    }
}

static void on_message(struct fwp_msg *msg)
{
    struct session *session = msg->kind == FWP_STREAM ? fwp_context(msg->conn) : NULL;
    if (msg->kind == FWP_DATAGRAM)
        take_datagram(msg);
    if (!session)
        return;
    take_input(session, msg);
    flush_output(session);
    if (session->has_quit)
        fwp_close(msg->conn);
    else if (msg->len)
        fwp_keep(msg);
    else if (session->retrieving)
        fwp_pause(msg->conn, FWP_FORWARD);
}

static void on_drain(uint32_t conn)
{
    struct session *session = fwp_context(conn);
    if (!session || session->has_quit)
        return;
    cache_tick();
    if (session->retrieving && command_retrieve(session))
        drop_line(session);
    flush_output(session);
    if (!session->retrieving)
        fwp_resume(conn, FWP_FORWARD);
}

static void on_start(void)
{
    cache_start(strtoull(fwp_setting("capacity"), NULL, 10));
}

static void on_open(uint32_t conn)
{
    if (fwp_peer(conn)->protocol != INET_TCP)
        return;
    struct session *session = calloc(1, sizeof *session);
    if (!session) {
        fwp_abort(conn);
        return;
    }
    session->conn = conn;
    fwp_set_context(conn, session);
    connections++;
    counts.total_connections++;
}

static void on_close(uint32_t conn)
{
    struct session *session = fwp_context(conn);
    if (session) {
        free_session_state(session);
        free(session);
        connections--;
    }
}

FWP_STAGE(.on_start = on_start, .on_open = on_open, .on_message = on_message, .on_drain = on_drain,
          .on_close = on_close);
