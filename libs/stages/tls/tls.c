/* The `tls` stage: passes each connection's bytes, both ways, through a rustls session (libs/rust).
 * The later stages get the plain text, and hear of a connection only after its handshake.
 *
 * Unless `keyless` is off, the host has the private keys and the tickets' keys. rustls then makes
 * host calls in the middle of a handshake, so each step of a handshake runs as a fiber. */
#include "../../runtime/calls.h"
#include "../../rust/guest.h"
#include "../timeouts.h"
#include "fiber.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_CERTIFICATES 16
#define FACTS 3             /* that come from the client */
#define ENCRYPTED_RECORD 23 /* the type of all records after a handshake of TLS 1.3 */
#define RETRY_NS 50000000   /* after the host was too busy for a call */

/* What a connection waits for. */
enum waiting {
    WAIT_HANDSHAKE = 1, /* for the client to finish the handshake; or to close, after an alert */
    WAIT_SEND,          /* for the client to read more of the replies */
    WAIT_RETRY,         /* to make a host call again */
    WAIT_ABANDONED,     /* for the timer, in which the fibers of closed connections are finished */
};

struct connection {
    void *session;
    bool is_plain; /* it came to `http_port`, and has no session */
    bool has_input, established, client_ended, failed;
    struct wait wait;
    struct bytes ticket; /* its record, while send_records holds that back */

    /* A step of the handshake, with its input and its output. */
    struct fiber fiber;
    struct bytes received;
    struct rustls_output output;
    struct wait retry;
    bool is_abandoned; /* it is closing or has closed, so its host calls all fail */
    struct connection *next_abandoned;
};

static const void *config;
static bool verifies_clients, delays_tickets;
static bool serves_http;       /* `alpn` offers HTTP/1.1 */
static bool is_inner;          /* an earlier stage is `tls` too */
static uint16_t http_port;     /* or 0 */
static const char *https_port; /* set if `http_port` is */
static struct timeouts timeouts;

static struct connection *running;          /* whose fiber runs */
static const struct rt_answer *host_answer; /* for that fiber, if an answer has resumed it */
static struct connection *abandoned;
static struct wait abandoned_wait;

static rustls_ask_host ask_host;

/* A setting whose name may have a `%zu`, for the number of a certificate. */
static struct bytes setting(const char *format, size_t number)
{
    char name[40];
    snprintf(name, sizeof name, format, number);
    const char *value = fwp_setting(name);
    return (struct bytes){value, value ? strlen(value) : 0};
}

static void on_init(void)
{
    struct rustls_certificate pairs[MAX_CERTIFICATES];
    struct rustls_settings settings = {
        .pairs = pairs,
        .alpn = setting("alpn", 0),
        .client_ca = setting("client_ca", 0),
        .client_optional = !strcmp(fwp_setting("client_cert"), "optional"),
        .only_1_3 = !strcmp(fwp_setting("min_version"), "1.3"),
    };
    settings.is_keyless = setting("certificates.0.algorithm", 0).len;
    settings.resumes = settings.is_keyless && !strcmp(fwp_setting("resumption"), "true");
    verifies_clients = settings.client_ca.len;
    serves_http = settings.alpn.len && strstr(settings.alpn.data, "http/1.1");
    is_inner = fwp_setting("is_inner");
    delays_tickets = fwp_setting("delays_tickets");
    if ((https_port = fwp_setting("https_port")))
        http_port = (uint16_t)atoi(fwp_setting("http_port"));
    timeouts.duration_ns[WAIT_HANDSHAKE] = timeout_setting("handshake_timeout");
    timeouts.duration_ns[WAIT_SEND] = timeout_setting("send_timeout");
    timeouts.duration_ns[WAIT_RETRY] = RETRY_NS;
    timeouts.duration_ns[WAIT_ABANDONED] = 1;
    const char *key = settings.is_keyless ? "certificates.%zu.algorithm" : "certificates.%zu.key";
    for (size_t n = 0; n < MAX_CERTIFICATES && setting(key, n).len; n++)
        pairs[settings.count++] =
            (struct rustls_certificate){setting("certificates.%zu.cert", n), setting(key, n)};
    if (!settings.count)
        return; /* the trial init of a build has no secrets */
    const char *error = rustls_configure(&settings, &config);
    if (error && settings.blamed < settings.count)
        fwp_fail("certificate %zu: %s", settings.blamed + 1, error);
    if (error)
        fwp_fail("%s", error);
}

/* A fact is a named string that a stage attaches to a connection for the later stages. These must
 * come from this stage. Otherwise an attacker who had taken over an earlier group could claim any
 * client's identity, or say whether a connection is encrypted. */
static bool has_forged_fact(uint32_t conn)
{
    return (verifies_clients && fwp_fact(conn, "client_certificate")) ||
           (!is_inner && fwp_fact(conn, "tls")) || fwp_fact(conn, "https_port");
}

static void on_open(uint32_t conn)
{
    fwp_hold_open(); /* until the handshake is done */
    if (has_forged_fact(conn)) {
        fwp_abort(conn);
        return;
    }
    struct connection *connection = calloc(1, sizeof *connection);
    fwp_set_context(conn, connection);
    if (connection && http_port && fwp_peer(conn)->local_port == http_port) {
        connection->is_plain = true;
        if (fwp_open(conn, FWP_PAIRS("https_port", https_port)) != FWP_OK)
            fwp_abort(conn);
        return;
    }
    if (!connection || !config || !(connection->session = rustls_open(config, ask_host))) {
        fwp_abort(conn);
        return;
    }
    connection->wait.conn = connection->retry.conn = conn;
    wait_for(&timeouts, &connection->wait, WAIT_HANDSHAKE);
}

static void send_and_free(uint32_t conn, enum fwp_direction direction, struct bytes bytes)
{
    for (size_t at = 0; at < bytes.len; at += FWP_MAX_LEN) {
        size_t len = bytes.len - at < FWP_MAX_LEN ? bytes.len - at : FWP_MAX_LEN;
        struct fwp_msg msg = {(uint8_t *)bytes.data + at, len, conn, .direction = direction};
        if (fwp_forward(&msg) == FWP_FULL)
            fwp_abort(conn);
    }
    free((void *)bytes.data);
}

/* Opens the connection in the later stages, with what the handshake has found out. */
static void open_with_facts(uint32_t conn, const void *session)
{
    struct rustls_facts found = rustls_facts(session);
    const char *names[FACTS] = {"server_name", "alpn", "client_certificate"};
    const struct bytes values[FACTS] = {found.server_name, found.alpn, found.client_certificate};
    const char *facts[2 * FACTS + 3] = {"tls", found.is_1_3 ? "1.3" : "1.2"}; /* as FWP_PAIRS */
    const char **next = facts + 2;
    char texts[FACTS][256];
    for (int n = 0; n < FACTS; n++) {
        if (values[n].len) {
            snprintf(texts[n], sizeof texts[n], "%.*s", (int)values[n].len, values[n].data);
            *next++ = names[n];
            *next++ = texts[n];
        }
        free((void *)values[n].data);
    }
    /* If fwp_open failed and the connection lived on, the first send would open the connection
     * without facts. */
    if (fwp_open(conn, facts) != FWP_OK)
        fwp_abort(conn);
}

/* A client that only writes would close with its ticket unread. That resets the connection, and
 * loses the end of what it wrote. So a ticket may wait until there is something else to send. */
static void send_records(struct connection *connection, const struct rustls_output *output)
{
    struct bytes records = output->to_client;
    bool is_ticket = output->established && !connection->established && records.len &&
                     *records.data == ENCRYPTED_RECORD;
    if (is_ticket && delays_tickets) {
        connection->ticket = records;
    } else if (records.len) {
        struct bytes ticket = connection->ticket;
        connection->ticket = (struct bytes){0};
        if (ticket.len)
            send_and_free(connection->wait.conn, FWP_REPLY, ticket);
        send_and_free(connection->wait.conn, FWP_REPLY, records);
    }
}

static void act_on_output(struct connection *connection, struct rustls_output output)
{
    uint32_t conn = connection->wait.conn;
    connection->failed = output.failed;
    send_records(connection, &output);
    if (output.established && !connection->established) {
        connection->established = true;
        wait_finish(&timeouts, &connection->wait);
        open_with_facts(conn, connection->session);
    }
    if (timeouts.duration_ns[WAIT_SEND] && output.established && fwp_is_blocked(conn, FWP_REPLY))
        wait_for(&timeouts, &connection->wait, WAIT_SEND);
    if (!connection->established)
        output.plain.len = 0;
    send_and_free(conn, FWP_FORWARD, output.plain);
    if (output.failed) {
        wait_for(&timeouts, &connection->wait, WAIT_HANDSHAKE);
        fwp_close(conn);
    } else if (output.client_ended) {
        connection->client_ended = true;
        if (connection->established)
            fwp_end(conn, FWP_FORWARD);
        else
            fwp_close(conn);
    }
}

/* ---- The handshake's fiber ---- */

static void take_handshake_step(void *argument)
{
    struct connection *connection = argument;
    connection->output =
        rustls_work(connection->session, connection->received, (struct bytes){0}, false);
}

/* While the fiber waits, rustls is in the middle of a call, so the client's bytes are held back. */
static void start_handshake_step(struct connection *connection, struct bytes received)
{
    connection->received = received;
    running = connection;
    if (fiber_start(&connection->fiber, take_handshake_step, connection))
        act_on_output(connection, connection->output);
    else
        fwp_pause(connection->wait.conn, FWP_FORWARD);
}

static void resume_handshake_step(uint32_t conn, const struct rt_answer *answer)
{
    struct connection *connection = fwp_context(conn);
    if (!connection || !fiber_is_waiting(&connection->fiber))
        return;
    running = connection;
    host_answer = answer;
    if (fiber_resume(&connection->fiber)) {
        fwp_resume(conn, FWP_FORWARD);
        act_on_output(connection, connection->output);
    }
}

static void on_answer(const struct rt_answer *answer)
{
    resume_handshake_step(answer->tag, answer);
}

/* Returns false if the connection is of no more use. One that cannot wait is aborted, since the
 * answer that is on its way would be taken for that of its next call. */
static bool wait_on_fiber(struct connection *connection)
{
    if (!fiber_wait(&connection->fiber)) {
        connection->is_abandoned = true;
        fwp_abort(connection->wait.conn);
    }
    return !connection->is_abandoned;
}

/* Runs on the fiber. While the outbox is full or the host is busy, it tries again, which the
 * handshake's timeout puts an end to. */
static size_t ask_host(uint8_t kind, struct bytes request, void *answer, size_t room)
{
    struct connection *connection = running;
    while (!connection->is_abandoned) {
        if (rt_call(kind, connection->wait.conn, request.data, request.len, on_answer)) {
            if (!wait_on_fiber(connection))
                return 0;
            if (host_answer->status == ABI_ANSWER_OK && host_answer->len <= room) {
                memcpy(answer, host_answer->data, host_answer->len);
                return host_answer->len;
            }
            if (host_answer->status != ABI_ANSWER_BUSY)
                return 0;
        }
        wait_for(&timeouts, &connection->retry, WAIT_RETRY);
        if (!wait_on_fiber(connection))
            return 0;
    }
    return 0;
}

/* Lets rustls return from the calls that closed connections were in, so that it frees their
 * memory. */
static void finish_abandoned(void)
{
    while ((running = abandoned)) {
        abandoned = running->next_abandoned;
        fiber_resume(&running->fiber);
        free((void *)running->output.to_client.data);
        free((void *)running->output.plain.data);
        rustls_close(running->session);
        free(running);
    }
}

/* ---- The stage's handlers ---- */

/* If a connection starts like an HTTP method, and so not like TLS, tells the client of its mistake
 * in plain text, closes the connection and returns true. */
static bool refuse_plain_http(struct connection *connection, struct bytes received)
{
    static const char response[] = "HTTP/1.1 400 Bad Request\r\n"
                                   "Content-Type: text/plain\r\n"
                                   "Connection: close\r\n\r\n"
                                   "400 Bad Request: this port speaks TLS, so use https://\n";
    bool is_start = !connection->has_input && received.len;
    connection->has_input |= is_start;
    if (!serves_http || !is_start || *received.data < 'A' || *received.data > 'Z')
        return false;
    connection->failed = true;
    fwp_send(connection->wait.conn, FWP_REPLY, response, sizeof response - 1);
    fwp_close(connection->wait.conn);
    return true;
}

/* Calls rustls_work with these arguments, and acts on its output. */
static void advance_session(uint32_t conn, struct bytes received, struct bytes send, bool end)
{
    struct connection *connection = fwp_context(conn);
    if (!connection || !connection->session || connection->failed ||
        fiber_is_waiting(&connection->fiber))
        return;
    if (connection->established)
        act_on_output(connection, rustls_work(connection->session, received, send, end));
    else if (!refuse_plain_http(connection, received))
        start_handshake_step(connection, received);
}

static void on_message(struct fwp_msg *msg)
{
    struct bytes none = {0}, bytes = {(const char *)msg->data, msg->len};
    const struct connection *connection = fwp_context(msg->conn);
    if (connection && connection->is_plain)
        fwp_forward(msg);
    else if (msg->direction == FWP_REPLY)
        advance_session(msg->conn, none, bytes, false);
    else if (connection && !connection->client_ended) /* rustls would buffer later bytes forever */
        advance_session(msg->conn, bytes, none, false);
}

/* Passes a half-close on, with close_notify toward the client. Many clients end without
 * close_notify, so that is accepted, and the protocol inside has to notice a truncation. If the
 * client ends during the handshake, the replies end instead. */
static void on_end(uint32_t conn, enum fwp_direction direction)
{
    const struct connection *connection = fwp_context(conn);
    if (direction == FWP_REPLY)
        advance_session(conn, (struct bytes){0}, (struct bytes){0}, true);
    bool is_open = connection && (connection->established || connection->is_plain);
    fwp_end(conn, is_open ? direction : FWP_REPLY);
}

static void on_drain(uint32_t conn)
{
    struct connection *connection = fwp_context(conn);
    if (connection && connection->wait.kind == WAIT_SEND)
        wait_stop(&timeouts, &connection->wait);
}

static bool expire(uint32_t conn, uint8_t kind)
{
    if (kind == WAIT_RETRY)
        resume_handshake_step(conn, NULL);
    else if (kind == WAIT_ABANDONED)
        finish_abandoned();
    else
        fwp_abort(conn);
    return kind == WAIT_HANDSHAKE || kind == WAIT_SEND;
}

static void on_timer(void)
{
    timeouts_expire(&timeouts, expire);
}

static void on_close(uint32_t conn)
{
    struct connection *connection = fwp_context(conn);
    if (!connection)
        return;
    wait_stop(&timeouts, &connection->wait);
    wait_stop(&timeouts, &connection->retry);
    if (fiber_is_waiting(&connection->fiber)) {
        connection->is_abandoned = true;
        connection->next_abandoned = abandoned;
        abandoned = connection;
        wait_for(&timeouts, &abandoned_wait, WAIT_ABANDONED);
        return;
    }
    rustls_close(connection->session);
    free((void *)connection->ticket.data);
    free(connection);
}

FWP_STAGE(.on_init = on_init, .on_open = on_open, .on_message = on_message, .on_reply = on_message,
          .on_end = on_end, .on_drain = on_drain, .on_timer = on_timer, .on_close = on_close);
