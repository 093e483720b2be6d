#include "sockets.h"

#define MAX_SOCKETS 256  /* an input ends when it has used them up */
#define MAX_ENTRIES 2000 /* without news from a peer; more are taken for an endless loop */
#define LONGER_THAN_ANY_TIMEOUT (100 * SECOND)

static struct socket sockets[MAX_SOCKETS];
static size_t count, used_at_start;
static uint64_t timer_ns;

extern unsigned open_websockets; /* web_handler.c's */

/* The targets with sockets have no probe and no storage, so their inputs hold no choices. */
uint8_t next_choice(void)
{
    return 0;
}

static uint8_t inward(uint32_t conn)
{
    return rt_is_backend(conn) ? FWP_REPLY : FWP_FORWARD;
}

static bool push(uint32_t conn, uint8_t event, bool more, const void *data, uint32_t len)
{
    return host_push((struct abi_header){FWP_STREAM, event, inward(conn), more, conn, len}, data,
                     len);
}

static struct socket *add(uint32_t conn)
{
    if (count == MAX_SOCKETS)
        return NULL;
    sockets[count] = (struct socket){.conn = conn, .is_open = true};
    return &sockets[count++];
}

static struct socket *find(uint32_t conn)
{
    for (size_t n = count; n--;)
        if (sockets[n].conn == conn)
            return &sockets[n];
    return NULL;
}

static void take_data(struct socket *socket, const void *data, size_t len)
{
    assert(socket->unread < ABI_WINDOW && !socket->guest_ended);
    socket->unread += len + ABI_SLOT;
    if (rt_is_backend(socket->conn))
        return;
    socket->received = realloc(socket->received, socket->received_len + len);
    memcpy(socket->received + socket->received_len, data, len);
    socket->received_len += len;
}

/* Mints a cookie for a session that has none, and renews one that is shorter than 4 characters. */
static void answer_session(const struct abi_header *open)
{
    static const char body[] = "\xff\xff\xff\xff"
                               "minted";
    size_t cookie_len = open->len - strlen((const char *)(open + 1)) - 1 - sizeof(uint32_t);
    if (cookie_len < 4)
        push(open->conn, ABI_EVENT_COOKIE, false, body, sizeof body - 1);
}

void on_sent(const struct abi_header *header)
{
    uint32_t credit;
    struct socket *socket = find(header->conn);
    if (header->event == ABI_EVENT_TIMER)
        memcpy(&timer_ns, header + 1, sizeof timer_ns);
    else if (header->event == ABI_EVENT_OPEN && !add(header->conn))
        has_ended = true;
    else if (header->event == ABI_EVENT_OPEN && header->kind == ABI_KEY_SESSION)
        answer_session(header);
    if (!socket || !socket->is_open)
        return;
    switch (header->event) {
    case ABI_EVENT_DATA:
        take_data(socket, header + 1, header->len);
        break;
    case ABI_EVENT_CREDIT:
        memcpy(&credit, header + 1, sizeof credit);
        assert(credit <= socket->in_flight);
        socket->in_flight -= credit;
        break;
    case ABI_EVENT_END:
        socket->guest_ended = true;
        break;
    case ABI_EVENT_CLOSE:
        socket->guest_closed = true;
        socket->guest_reset |= header->more;
    }
}

void sockets_start(void)
{
    while (count)
        free(sockets[--count].received);
    timer_ns = NEVER;
    host_start();
    used_at_start = heap.used;
}

struct socket *socket_accept(void)
{
    struct fwp_peer peer = {.ip_version = count % 2 ? 6 : 4, .protocol = PROTOCOL_TCP};
    uint32_t conn = count + 1;
    return count < MAX_SOCKETS && push(conn, ABI_EVENT_OPEN, false, &peer, sizeof peer) ? add(conn)
                                                                                        : NULL;
}

struct socket *socket_of_backend(unsigned age)
{
    for (size_t n = count; n--;)
        if (sockets[n].is_open && rt_is_backend(sockets[n].conn) && !age--)
            return &sockets[n];
    return NULL;
}

void socket_send(struct socket *socket, const void *data, size_t given, size_t len)
{
    struct abi_header header = {FWP_STREAM, ABI_EVENT_DATA, inward(socket->conn),
                                false,      socket->conn,   len};
    if (len && socket->is_open && !socket->peer_ended && socket->in_flight < ABI_WINDOW &&
        host_push(header, data, given))
        socket->in_flight += len + ABI_SLOT;
}

void socket_end(struct socket *socket)
{
    if (socket->is_open && !socket->peer_ended)
        socket->peer_ended = push(socket->conn, ABI_EVENT_END, false, "", 0);
}

void socket_close(struct socket *socket, bool is_reset)
{
    if (socket->is_open)
        socket->is_open = !push(socket->conn, ABI_EVENT_CLOSE, is_reset, "", 0);
}

static void serve(struct socket *socket)
{
    if (socket->guest_closed || (socket->guest_ended && socket->peer_ended))
        socket_close(socket, socket->guest_reset);
    else if (socket->unread && !socket->is_stalled &&
             push(socket->conn, ABI_EVENT_CREDIT, false, &socket->unread, sizeof socket->unread))
        socket->unread = 0;
}

void sockets_settle(void)
{
    for (unsigned entries = 0; !has_ended; entries++) {
        assert(entries < MAX_ENTRIES);
        rt_control.clock.now_ns += 1000;
        for (size_t n = 0; n < count; n++)
            if (sockets[n].is_open)
                serve(&sockets[n]);
        if (timer_ns <= rt_control.clock.now_ns && push(0, ABI_EVENT_TIMER, false, "", 0))
            timer_ns = NEVER;
        if (rt_control.inbox_head == rt_control.inbox_tail)
            return;
        host_run(true);
    }
}

void sockets_wait(uint64_t ns)
{
    sockets_settle();
    rt_control.clock.now_ns += ns;
    sockets_settle();
}

/* Closing a backend's connection lets a pipelined request open the next. */
static void close_backends(void)
{
    for (struct socket *backend; !has_ended && (backend = socket_of_backend(0));) {
        socket_close(backend, true);
        sockets_settle();
    }
}

void sockets_finish(void)
{
    heap.limit = SIZE_MAX;
    for (size_t n = 0; n < count; n++)
        sockets[n].is_stalled = false;
    for (int timeouts = 0; timeouts < 6; timeouts++) {
        close_backends();
        sockets_wait(LONGER_THAN_ANY_TIMEOUT);
    }
    for (size_t n = 0; n < count && !has_ended; n++)
        assert(!sockets[n].is_open || open_websockets || is_exiting);
    for (size_t n = 0; n < count; n++)
        socket_close(&sockets[n], true);
    sockets_wait(LONGER_THAN_ANY_TIMEOUT);
    assert(has_ended || !rt_conn_after(NULL));
    assert(has_ended || is_exiting || heap.used == used_at_start);
}
