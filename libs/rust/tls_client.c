/* The TLS layer of connections to tls:// backends, which backend_tls.h describes.
 *
 * The handshake starts when the host announces the connection, since only then is it known which of
 * the backend's URLs has answered. Until the handshake is complete the layer takes nothing from the
 * stage, whose bytes wait in its lane. Credit counts records: stream.c returns credit for those
 * that come in, and this file keeps the window for those that go out. */
#include "backend_tls.h"
#include "guest.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_UNSENT (256 << 10) /* bytes; only a flood of key updates from a server reaches it */

enum state {
    CONNECTING,
    HANDSHAKING,
    ESTABLISHED,
    OVER
};

struct tls {
    const struct tls_backend *backend;
    void *session; /* rustls's; NULL while CONNECTING */
    enum state state;
    uint64_t deadline_ns; /* of the handshake */
    /* Records that have not gone into the outbox: unsent[unsent_start..unsent_end]. */
    char *unsent;
    size_t unsent_start, unsent_end;
    uint32_t unsettled; /* the cost of the messages that the host has not credited */
    bool ended;         /* close_notify is sent, or among the unsent records */
    bool server_ended;  /* close_notify has come */
    bool mid_record;    /* only a part of the server's latest record has come */
    bool timed_out;
    char alpn[];
};

static const void **configs; /* rustls's, by index in glue_tls_backends */
static const struct bytes none;

static struct bytes bytes_of(const char *text)
{
    return (struct bytes){text, text ? strlen(text) : 0};
}

void rt_tls_init(void)
{
    size_t count = 0;
    while (glue_tls_backends[count].name)
        count++;
    uint32_t caller = rt_control.stage;
    rt_control.stage = glue_tls_stage;
    if (!(configs = calloc(count, sizeof *configs)))
        fwp_fail("there is no room for the tls:// backends; raise `memory`");
    for (size_t index = 0; index < count; index++) {
        const struct tls_backend *backend = &glue_tls_backends[index];
        const char *ca = backend->ca;
        if (backend->ca_setting && !bytes_of(ca = fwp_setting(backend->ca_setting)).len)
            continue; /* in the trial init of a build, a secret is empty */
        if (!(configs[index] = rustls_client_configure(bytes_of(ca))))
            fwp_fail("backend %s: `ca` is damaged, or holds no PEM certificate", backend->name);
    }
    rt_control.stage = caller;
}

bool rt_tls_open(struct conn *conn, const char *name, const char *alpn)
{
    const struct tls_backend *backend = glue_tls_backends;
    while (backend->name && strcmp(backend->name, name))
        backend++;
    if (!backend->name)
        return true;
    alpn = alpn ? alpn : "";
    if (!(conn->tls = calloc(1, sizeof *conn->tls + strlen(alpn) + 1)))
        return false;
    conn->tls->backend = backend;
    strcpy(conn->tls->alpn, alpn);
    return true;
}

static void drop_unsent(struct tls *tls)
{
    free(tls->unsent);
    tls->unsent = NULL;
    tls->unsent_start = tls->unsent_end = 0;
}

void rt_tls_free(struct conn *conn)
{
    rustls_client_close(conn->tls->session);
    drop_unsent(conn->tls);
    free(conn->tls);
    conn->tls = NULL;
}

/* Logs and counts a failure, unless the stage has given the connection up, and aborts it. */
static void fail(struct conn *conn, struct bytes cause)
{
    struct tls *tls = conn->tls;
    if (tls->state != OVER && !rt_stream_is_aborted(conn)) {
        uint32_t caller = rt_control.stage;
        rt_control.stage = conn->first;
        fwp_log("TLS with backend %s failed: %.*s", tls->backend->name, (int)cause.len, cause.data);
        rt_control.stage = caller;
        struct abi_header drop = {
            .kind = ABI_DROP_BACKEND_FAILED, .event = ABI_EVENT_DROPPED, .conn = 1};
        rt_outbox_put(drop, NULL);
    }
    tls->state = OVER;
    drop_unsent(tls);
    fwp_abort(conn->id);
}

/* Returns false, and arranges a retry, if the outbox is full. */
static bool put(struct conn *conn, uint8_t event, const void *data, size_t len)
{
    struct abi_header header = {
        .kind = ABI_STREAM, .event = event, .conn = conn->id, .len = (uint32_t)len};
    if (rt_outbox_put(header, data) == FWP_OK)
        return true;
    rt_conn_retry_soon();
    return false;
}

void rt_tls_flush(struct conn *conn)
{
    struct tls *tls = conn->tls;
    while (tls->unsent && tls->unsettled < ABI_WINDOW) {
        size_t len = tls->unsent_end - tls->unsent_start;
        len = len < ABI_MAX_LEN ? len : ABI_MAX_LEN;
        if (!put(conn, ABI_EVENT_DATA, tls->unsent + tls->unsent_start, len))
            return;
        tls->unsettled += (uint32_t)len + ABI_SLOT;
        tls->unsent_start += len;
        if (tls->unsent_start == tls->unsent_end)
            drop_unsent(tls);
    }
}

/* Adds rustls's allocation to the unsent records. Returns false if there is no room. */
static bool add_unsent(struct tls *tls, struct bytes records)
{
    char *all = (char *)records.data;
    if (tls->unsent) {
        size_t len = tls->unsent_end + records.len;
        all = len <= MAX_UNSENT ? realloc(tls->unsent, len) : NULL;
        if (all)
            memcpy(all + tls->unsent_end, records.data, records.len);
        free((void *)records.data);
        if (!all)
            return false;
    }
    tls->unsent = all;
    tls->unsent_end += records.len;
    return true;
}

/* Advances the session, and passes on what that gives in both directions. */
static void work(struct conn *conn, struct bytes received, struct bytes send, bool end)
{
    struct tls *tls = conn->tls;
    struct rustls_client_output output = rustls_client_work(tls->session, received, send, end);
    tls->server_ended |= output.server_ended;
    tls->mid_record = output.mid_record;
    bool has_room = !output.to_server.len || add_unsent(tls, output.to_server);
    rt_tls_flush(conn);
    if (output.error.len)
        fail(conn, output.error);
    else if (!has_room)
        fail(conn, bytes_of("there is no room for its records"));
    else if (output.established)
        tls->state = ESTABLISHED;

    /* The stage may send from its handler, which calls this function again. */
    for (size_t at = 0; at < output.plain.len && tls->state == ESTABLISHED; at += FWP_MAX_LEN) {
        size_t left = output.plain.len - at;
        rt_stream_deliver_reply(conn, (uint8_t *)output.plain.data + at,
                                left < FWP_MAX_LEN ? left : FWP_MAX_LEN);
    }
    struct abi_header half_close = {.event = ABI_EVENT_END, .direction = ABI_REPLY};
    if (output.server_ended)
        glue_streams->receive(conn, &half_close);
    free((void *)output.plain.data);
    free((void *)output.error.data);
}

bool rt_tls_send(struct conn *conn, uint8_t event, const struct fwp_msg *msg)
{
    struct tls *tls = conn->tls;
    if (tls->state != ESTABLISHED || tls->unsent)
        return false;
    if (event == ABI_EVENT_DATA) {
        work(conn, none, (struct bytes){(const char *)msg->data, msg->len}, false);
        return true;
    }
    if (!tls->ended) {
        tls->ended = true;
        work(conn, none, none, true);
    }
    return tls->state == ESTABLISHED && !tls->unsent && put(conn, ABI_EVENT_END, NULL, 0);
}

void rt_tls_receive(struct conn *conn, const void *records, size_t len)
{
    struct tls *tls = conn->tls;
    if (tls->session && tls->state != OVER && !tls->server_ended)
        work(conn, (struct bytes){records, len}, none, false);
}

static void expire_handshakes(void);
static struct task expiry = {.run = expire_handshakes};

static void expire_handshakes(void)
{
    uint64_t now_ns = fwp_now_ns();
    for (struct conn *conn = NULL; (conn = rt_conn_after(conn));) {
        if (!conn->tls || conn->tls->state != HANDSHAKING)
            continue;
        conn->tls->timed_out = conn->tls->deadline_ns <= now_ns;
        if (conn->tls->timed_out)
            fail(conn, bytes_of("the handshake took longer than `connect_timeout`. If the server "
                                "is not TLS, write tcp://"));
        else
            rt_task_schedule(&expiry, conn->tls->deadline_ns);
    }
}

static void start_handshake(struct conn *conn, uint8_t url)
{
    struct tls *tls = conn->tls;
    const char *name = url < ABI_BACKEND_URLS ? tls->backend->server_names[url] : NULL;
    const void *config = configs[tls->backend - glue_tls_backends];
    if (!config) {
        fail(conn, bytes_of("the secret for its `ca` is empty"));
        return;
    }
    tls->session = rustls_client_open(config, bytes_of(name), bytes_of(tls->alpn));
    if (!tls->session) {
        fail(conn, bytes_of("its name is not one that a certificate can have"));
        return;
    }
    tls->state = HANDSHAKING;
    tls->deadline_ns = fwp_now_ns() + tls->backend->timeout_ns;
    rt_task_schedule(&expiry, tls->deadline_ns);
    work(conn, none, none, false);
}

static void fail_handshake(struct conn *conn)
{
    fail(conn, bytes_of("it closed the connection during the handshake. If the server is not TLS, "
                        "write tcp://"));
}

/* Decides whether the end of the server's bytes is the end of its data. Many servers close without
 * close_notify, so between two records that is an end too, but one that the stage can tell apart.
 */
static bool accept_end(struct conn *conn)
{
    static const char fact[] = "close_notify\0missing\0"; /* with two more zeros, to end the list */
    struct tls *tls = conn->tls;
    if (tls->state != ESTABLISHED) {
        fail_handshake(conn);
    } else if (tls->server_ended) {
        return true;
    } else if (!tls->mid_record && (conn->facts = calloc(1, sizeof fact + 1))) {
        memcpy(conn->facts, fact, sizeof fact);
        conn->facts_len = sizeof fact - 1;
        return true;
    } else {
        fail(conn, bytes_of("the connection was cut off within a record"));
    }
    return false;
}

bool rt_tls_filter(struct conn *conn, struct abi_header *header)
{
    struct tls *tls = conn->tls;
    uint32_t credit;
    switch (header->event) {
    case ABI_EVENT_CREDIT:
        memcpy(&credit, header + 1, sizeof credit);
        tls->unsettled -= credit;
        if (tls->state == CONNECTING)
            start_handshake(conn, header->kind);
        return false;
    case ABI_EVENT_END:
        return accept_end(conn);
    default: /* a close */
        if (tls->state == HANDSHAKING)
            fail_handshake(conn);
        if (tls->timed_out)
            header->kind = ABI_CLOSE_TIMED_OUT;
        /* After close_notify the server's data is whole, so a reset must not discard any of it.
         * A server that has closed its socket answers our own close_notify with one. */
        if (tls->state == ESTABLISHED && tls->server_ended && !rt_stream_is_aborted(conn))
            header->more = false;
        tls->state = OVER;
        drop_unsent(tls);
        return true;
    }
}
