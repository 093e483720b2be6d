/* The instance's links to backends: opens them, keeps them between exchanges, and times them out.
 */
#include "../runtime/runtime.h"
#include "client.h"

/* All instances share a backend's `max_connections`. So after a burst, an instance keeps only its
 * newest link to a backend for longer than this. */
#define SPARE_LINK_NS 1000000000
/* Each run of the timer looks at every link, so runs are at least this far apart. */
#define TIMER_STEP_NS 10000000
#define ORIGIN_SETTING "edgectl:origin."
/* Only as a call opens does the host check and renew a session, and choose the callee's newest
 * version. So a call, which is cheap to open, takes no new exchange after this long. */
#define CALL_LIFETIME_NS 1000000000
/* The most idle calls, in an instance of one client's connection and in any other. Each holds a
 * connection of its callee. */
#define MAX_IDLE_CALLS (glue_is_per_flow ? 8 : 64)

static struct link *busy, *idle, *idle_calls; /* the newest first */
static bool is_client_gone;

static void list_add(struct link **list, struct link *link)
{
    link->list = list;
    link->previous = NULL;
    link->next = *list;
    if (*list)
        (*list)->previous = link;
    *list = link;
}

static void unlist(struct link *link)
{
    if (link->next)
        link->next->previous = link->previous;
    if (link->previous)
        link->previous->next = link->next;
    else
        *link->list = link->next;
}

/* The link's connection, or NULL if that has gone. A link outlasts its connection only after
 * fwp_exit, since its stage then gets no more events. */
static struct conn *conn_of(const struct link *link)
{
    struct conn *conn = rt_conn(link->conn);
    return conn && conn->context[link->stage] == link ? conn : NULL;
}

/* Frees a link, whose connection's later events are ignored. */
static void link_free(struct link *link)
{
    struct conn *conn = conn_of(link);
    if (link->exchange)
        link->exchange->link = NULL;
    if (conn)
        conn->context[link->stage] = NULL; /* the timer may run as another stage */
    unlist(link);
    link->codec->free(link);
    free(link);
}

/* Closes without a reset, and without waiting for the backend. */
static void link_close(struct link *link)
{
    struct conn *conn = conn_of(link);
    if (conn && !rt_ask_close(conn, false))
        fwp_abort(link->conn);
    link_free(link);
}

/* Closes a link that could have carried another exchange. For a call, that wakes neither chain. */
static void link_retire(struct link *link)
{
    struct conn *conn = conn_of(link);
    struct abi_header close = {ABI_CLOSE_IDLE_CALL, ABI_EVENT_CLOSE, FWP_FORWARD,
                               .conn = link->conn};
    if (!link->is_call || !conn || rt_outbox_put(close, NULL) != FWP_OK) {
        link_close(link);
        return;
    }
    link_free(link);
    glue_streams->reset(conn);
}

/* ---- Time ---- */

static void expire(void);
static struct task timer = {.run = expire};

static void set_due(struct link *link, uint64_t due_ns)
{
    link->due_ns = due_ns;
    if (due_ns != NEVER)
        rt_task_schedule(&timer, due_ns);
}

void link_fail_soon(struct link *link, enum client_error error)
{
    link->error = link->error ?: error;
    link->due_ns = NEVER;
    fwp_abort(link->conn);
}

/* Returns when the list's next link is due, or `earliest` if that is sooner. */
static uint64_t expire_in(struct link *link, uint64_t now_ns, uint64_t earliest)
{
    for (struct link *next; link; link = next) {
        next = link->next;
        if (link->due_ns > now_ns)
            earliest = link->due_ns < earliest ? link->due_ns : earliest;
        else if (link->exchange)
            link_fail_soon(link, CLIENT_TIMED_OUT);
        else
            link_retire(link);
    }
    return earliest;
}

static void expire(void)
{
    uint64_t now_ns = fwp_now_ns(), soonest = now_ns + TIMER_STEP_NS;
    uint64_t next = expire_in(busy, now_ns, NEVER);
    next = expire_in(idle, now_ns, next);
    next = expire_in(idle_calls, now_ns, next);
    if (next != NEVER)
        rt_task_schedule(&timer, next < soonest ? soonest : next);
}

/* Starts the exchange's timeout again. The backend is timed while it owes a response's head, the
 * rest of a body of known length, or room for the request. A stream of events may be silent for
 * ever. */
static void restart_timeout(struct link *link)
{
    const struct exchange *exchange = link->exchange;
    bool is_owed = link->is_responding ? link->has_length && !link->is_paused
                                       : link->is_sent || link->codec->flush(link);
    uint64_t due_ns = is_owed && exchange->timeout_ns ? fwp_now_ns() + exchange->timeout_ns : NEVER;
    if (exchange->deadline_ns && exchange->deadline_ns < due_ns)
        due_ns = exchange->deadline_ns;
    set_due(link, due_ns);
}

/* ---- The pool ---- */

/* Whether the link is the running stage's, and goes to this backend with this codec. */
static bool leads_to(const struct link *link, const char *backend, const struct codec *codec)
{
    return link->stage == rt_control.stage && link->codec == codec &&
           !strcmp(link->backend, backend);
}

/* The running stage's newest idle link to a server, or NULL. */
static struct link *find_idle(const char *backend, const struct codec *codec)
{
    struct link *link = idle;
    while (link && !leads_to(link, backend, codec))
        link = link->next;
    return link;
}

static const struct fwp_peer *client_of(const struct client_request *request)
{
    static const struct fwp_peer nobody;
    return fwp_peer(request->client_conn) ?: &nobody;
}

static struct link *find_idle_call(const struct client_request *request)
{
    for (struct link *link = idle_calls; link; link = link->next)
        if (link->key.kind == request->key.kind && same(link->key.text, request->key.text) &&
            leads_to(link, request->backend, request->codec) &&
            !memcmp(&link->client, client_of(request), sizeof link->client) &&
            fwp_now_ns() < link->retires_ns)
            return link;
    return NULL;
}

/* Closes the least recently used idle call, if there is no room for another. */
static void make_room_for_idle_call(void)
{
    struct link *link = idle_calls;
    for (int count = 1; link && count < MAX_IDLE_CALLS; count++)
        link = link->next;
    if (link)
        link_retire(link);
}

static void keep(struct link *link)
{
    uint64_t now_ns = fwp_now_ns(), due_ns = now_ns + link->exchange->keepalive_ns;
    if (link->is_call) {
        make_room_for_idle_call();
    } else {
        struct link *spare = find_idle(link->backend, link->codec);
        if (spare && spare->due_ns > now_ns + SPARE_LINK_NS)
            set_due(spare, now_ns + SPARE_LINK_NS);
    }
    unlist(link);
    list_add(link->is_call ? &idle_calls : &idle, link);
    link->exchange->link = NULL;
    link->exchange = NULL;
    link->was_kept = true;
    set_due(link, due_ns < link->retires_ns ? due_ns : link->retires_ns);
    if (link->is_paused)
        fwp_resume(link->conn, FWP_REPLY);
}

static void on_client_gone(void)
{
    is_client_gone = true;
    while (idle)
        link_close(idle);
    while (idle_calls)
        link_retire(idle_calls);
}

/* ---- Events ---- */

void link_deliver(struct link *link, const struct client_response *response, bool is_reusable)
{
    struct exchange *exchange = link->exchange;
    if (response->has_head) {
        link->is_responding = true;
        link->has_length = response->length >= 0;
    }
    if (response->more) {
        restart_timeout(link);
    } else if (!link->is_sent || link->codec->flush(link)) {
        /* The backend has answered early. It must not take a part of the body for all of it. */
        fwp_abort(link->conn);
        link_free(link);
    } else if (is_reusable && !is_client_gone && !rt_has_notice &&
               fwp_now_ns() < link->retires_ns) {
        keep(link);
    } else if (is_reusable) {
        link_retire(link);
    } else {
        link_close(link);
    }
    exchange->hooks->on_response(exchange, response);
}

void link_fail(struct link *link, enum client_error error)
{
    struct exchange *exchange = link->exchange;
    if (error == CLIENT_CLOSED && link->has_heard)
        error = CLIENT_CUT_SHORT;
    else if (error == CLIENT_CLOSED && link->was_kept)
        error = CLIENT_STALE;
    fwp_abort(link->conn);
    link_free(link);
    if (exchange)
        exchange->hooks->on_error(exchange, error);
}

void link_write(struct link *link, void *data, size_t len)
{
    for (size_t at = 0; at < len; at += FWP_MAX_LEN) {
        size_t piece = len - at < FWP_MAX_LEN ? len - at : FWP_MAX_LEN;
        struct fwp_msg msg = {(uint8_t *)data + at, piece, link->conn, .direction = FWP_FORWARD};
        if (fwp_forward(&msg) == FWP_FULL)
            link_fail_soon(link, CLIENT_NO_ROOM);
    }
}

static void on_reply(struct fwp_msg *msg)
{
    struct link *link = fwp_context(msg->conn);
    if (link)
        link->codec->receive(link, msg->data, msg->len);
}

static void on_hook(uint32_t conn, enum hook hook)
{
    struct link *link = fwp_context(conn);
    if (!link)
        return;
    if (hook == HOOK_CLOSE) {
        bool timed_out = rt_conn(conn)->close_reason == ABI_CLOSE_TIMED_OUT;
        link_fail(link, link->error ?: timed_out ? CLIENT_TIMED_OUT : CLIENT_CLOSED);
    } else if (hook == HOOK_END_REPLY) {
        if (link->exchange)
            link->codec->on_end(link);
        else
            link_close(link);
    } else if (!link->codec->flush(link) && link->exchange) {
        link_on_drain(link);
    }
}

void link_on_drain(struct link *link)
{
    restart_timeout(link);
    link->exchange->hooks->on_drain(link->exchange);
}

/* ---- Exchanges ---- */

static const struct backend_hooks link_hooks = {on_reply, on_hook};

/* The call was opened without the cookie that now stands for its session, so it is not kept. */
static void on_cookie(uint32_t id, uint32_t max_age_s, const char *cookie, size_t len)
{
    const struct conn *conn = rt_conn(id);
    struct link *link = conn && conn->backend_hooks == &link_hooks ? fwp_context(id) : NULL;
    if (!link || link->key.kind != ABI_KEY_SESSION || !link->exchange)
        return;
    link->retires_ns = 0;
    if (!link->exchange->hooks->on_cookie(link->exchange, (struct bytes){cookie, len}, max_age_s))
        link_fail_soon(link, CLIENT_NO_ROOM);
}

static uint32_t open_call(struct link *link, const struct client_request *request)
{
    struct client_key key = request->key;
    char *text = (char *)link + request->codec->link_size;
    put_bytes(text, key.text);
    link->is_call = true;
    link->key = (struct client_key){key.kind, {text, key.text.len}};
    link->client = *client_of(request);
    link->retires_ns = fwp_now_ns() + CALL_LIFETIME_NS;
    if (key.kind == ABI_KEY_SESSION)
        rt_on_cookie = on_cookie;
    struct rt_key given = {key.kind, text, key.text.len, request->client_conn};
    return rt_connect_key(request->backend, request->codec->alpn, given);
}

static struct link *link_open(const struct client_request *request)
{
    const char *backend = request->backend;
    const struct codec *codec = request->codec;
    struct link *link = calloc(1, codec->link_size + request->key.text.len);
    if (!link)
        return NULL;
    *link = (struct link){.codec = codec, .stage = rt_control.stage, .retires_ns = NEVER};
    uint32_t conn =
        backend_is_chain(backend) ? open_call(link, request) : rt_connect(backend, codec->alpn);
    if (!conn) {
        free(link);
        return NULL;
    }
    link->conn = conn;
    memcpy(link->backend, backend, strnlen(backend, sizeof link->backend - 1));
    rt_conn(conn)->backend_hooks = &link_hooks;
    fwp_set_context(conn, link);
    rt_on_client_gone = on_client_gone;
    return link;
}

bool exchange_start(struct exchange *exchange, const struct client_request *request,
                    struct bytes body, bool more, bool is_retry)
{
    struct link *link = NULL;
    if (!is_retry)
        link = find_idle_call(request) ?: find_idle(request->backend, request->codec);
    if (link)
        unlist(link);
    else if (!(link = link_open(request)))
        return false;
    list_add(&busy, link);
    exchange->link = link;
    link->exchange = exchange;
    link->has_heard = link->is_responding = link->is_paused = false;
    link->is_sent = !more;
    if (link->codec->start(link, request, body, more))
        restart_timeout(link);
    else
        link_fail_soon(link, CLIENT_NO_ROOM);
    return true;
}

void exchange_send(struct exchange *exchange, struct bytes body, bool more)
{
    struct link *link = exchange->link;
    if (!link)
        return;
    link->is_sent |= !more;
    if (link->codec->send(link, body, more))
        restart_timeout(link);
    else
        link_fail_soon(link, CLIENT_NO_ROOM);
}

bool exchange_is_blocked(struct exchange *exchange)
{
    return exchange->link && exchange->link->codec->flush(exchange->link);
}

bool exchange_is_on_kept_link(const struct exchange *exchange)
{
    return exchange->link && exchange->link->was_kept;
}

void exchange_set_paused(struct exchange *exchange, bool is_paused)
{
    struct link *link = exchange->link;
    if (!link || link->is_paused == is_paused)
        return;
    link->is_paused = is_paused;
    (is_paused ? fwp_pause : fwp_resume)(link->conn, FWP_REPLY);
    restart_timeout(link);
}

void exchange_cancel(struct exchange *exchange)
{
    if (exchange->link) {
        fwp_abort(exchange->link->conn);
        link_free(exchange->link);
    }
}

const char *client_error_text(enum client_error error)
{
    static const char *const texts[] = {
        [CLIENT_STALE] = "it closed the connection without an answer",
        [CLIENT_CLOSED] = "it cannot be reached, or closed the connection without an answer",
        [CLIENT_CUT_SHORT] = "it closed the connection in the middle of its answer",
        [CLIENT_MALFORMED] = "its answer is not valid HTTP, or has too large a head",
        [CLIENT_TIMED_OUT] = "it did not answer in time",
        [CLIENT_NO_ROOM] = "the instance has no room for another connection or more data",
    };
    return texts[error];
}

/* A backend's origin, such as `https://example.com:8443`, which build/http_client.py has set. */
static const char *origin_of(const char *backend)
{
    char name[sizeof ORIGIN_SETTING + MAX_BACKEND_NAME];
    struct bytes own = {backend, strnlen(backend, MAX_BACKEND_NAME)};
    put_string(put_text(name, ORIGIN_SETTING), own);
    return fwp_setting(name);
}

const char *backend_host(const char *backend)
{
    const char *origin = origin_of(backend);
    return origin ? strrchr(origin, '/') + 1 : NULL;
}

bool backend_is_tls(const char *backend)
{
    return !strncmp(origin_of(backend), "https:", strlen("https:"));
}

bool backend_is_chain(const char *backend)
{
    return !strncmp(origin_of(backend), "chain:", strlen("chain:"));
}
