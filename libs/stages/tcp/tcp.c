/* The `tcp` stage: ends TCP with lwIP, and gives the later stages a stream for each connection.
 * This file joins lwIP's callbacks to the stage's hooks, and wire.c handles the packets. A pcb is
 * lwIP's record of a connection. The remote address in a pcb is not the client's, but the
 * connection's number. */
#include "../inet.h"
#include "../timeouts.h"
#include "wire.h"
#include <stdlib.h>

/* The smallest MSS that a client gets. With smaller segments, lwIP's memory for each would far
 * outweigh the data. */
#define MIN_MSS 216
#define MAX_WRITE 0x8000 /* bytes in one tcp_write, whose length has 16 bits */

static bool is_timer_set;
static uint64_t handshake_timeout_ns;

/* Whether lwIP has timed work for the connection. An idle connection needs no timer, so an idle
 * instance is never woken. */
static bool needs_timer(const struct tcp_pcb *pcb)
{
    return pcb->unsent || pcb->unacked || pcb->ooseq ||
           pcb->flags & (TF_ACK_DELAY | TF_ACK_NOW | TF_CLOSEPEND | TF_NAGLEMEMERR);
}

static void set_timer_if_needed(const struct tcp_pcb *pcb)
{
    if (!is_timer_set && needs_timer(pcb)) {
        is_timer_set = true;
        fwp_set_timer(TCP_TMR_INTERVAL * 1000000ull);
    }
}

/* Abandons the handshakes that have taken too long. The timer always runs during a handshake,
 * because the SYN-ACK is unacknowledged. */
static void expire_handshakes(void)
{
    uint64_t now_ns = fwp_now_ns();
    uint32_t expired = 0;
    for (struct tcp_pcb *pcb = tcp_active_pcbs, *next; pcb && expired < MAX_EXPIRIES; pcb = next) {
        const struct connection *connection = pcb->callback_arg;
        next = pcb->next;
        if (pcb->state == SYN_RCVD && connection &&
            now_ns - connection->opened_ns >= handshake_timeout_ns) {
            tcp_abandon(pcb, 0); /* which calls on_pcb_freed */
            expired++;
        }
    }
    timeouts_report(expired);
}

static void on_timer(void)
{
    is_timer_set = false;
    if (handshake_timeout_ns)
        expire_handshakes();
    tcp_tmr();
    for (struct tcp_pcb *pcb = tcp_active_pcbs; pcb && !is_timer_set; pcb = pcb->next)
        set_timer_if_needed(pcb);
}

static void flush(struct connection *connection)
{
    if (connection && connection->pcb) {
        tcp_output(connection->pcb);
        set_timer_if_needed(connection->pcb);
    }
}

/* Reopens the receive window, unless the next stage is not keeping up. */
static void open_window(struct connection *connection)
{
    while (connection->pcb && connection->undelivered &&
           !fwp_is_blocked(connection->conn, FWP_FORWARD)) {
        u16_t len = (u16_t)LWIP_MIN(connection->undelivered, UINT16_MAX);
        connection->undelivered -= len;
        tcp_recved(connection->pcb, len);
    }
}

/* ---- lwIP's callbacks ---- */

static err_t on_received(void *argument, struct tcp_pcb *pcb, struct pbuf *data, err_t error)
{
    (void)pcb, (void)error;
    struct connection *connection = argument;
    if (!data) { /* the client's FIN */
        fwp_end(connection->conn, FWP_FORWARD);
        return ERR_OK;
    }
    for (struct pbuf *part = data; part; part = part->next) {
        connection->undelivered += part->len;
        fwp_forward(&(struct fwp_msg){part->payload, part->len, connection->conn,
                                      .direction = FWP_FORWARD});
    }
    pbuf_free(data);
    open_window(connection);
    return ERR_OK;
}

static err_t on_acknowledged(void *argument, struct tcp_pcb *pcb, u16_t len)
{
    (void)pcb, (void)len;
    fwp_resume(((struct connection *)argument)->conn, FWP_REPLY);
    return ERR_OK;
}

/* lwIP's error callback, which also reports a clean close. lwIP has already freed the pcb. */
static void on_pcb_freed(void *argument, err_t error)
{
    struct connection *connection = argument;
    connection->pcb = NULL;
    if (error == ERR_CLSD)
        fwp_close(connection->conn);
    else
        fwp_abort(connection->conn);
}

static err_t on_accepted(void *argument, struct tcp_pcb *pcb, err_t error)
{
    (void)argument;
    if (error != ERR_OK)
        return error;
    struct connection *connection = fwp_context(pcb->remote_ip.addr);
    tcp_nagle_disable(pcb);
    tcp_recv(pcb, on_received);
    tcp_sent(pcb, on_acknowledged);
    fwp_open(connection->conn, NULL);
    return ERR_OK;
}

/* ---- The stage ---- */

static void on_init(void)
{
    struct tcp_pcb *pcb = tcp_new();
    if (!pcb || tcp_bind(pcb, IP_ADDR_ANY, WIRE_PORT) != ERR_OK || !(pcb = tcp_listen(pcb)))
        fwp_fail("`memory` is too small for tcp");
    tcp_accept(pcb, on_accepted);
    handshake_timeout_ns = timeout_setting("handshake_timeout");
}

static void on_open(uint32_t conn)
{
    const struct fwp_peer *peer = fwp_peer(conn);
    if (peer->protocol != INET_UDP)
        fwp_hold_open(); /* until the handshake proves the client's address */
    if (peer->protocol != INET_TCP)
        return;
    struct connection *connection = malloc(sizeof *connection);
    if (connection)
        *connection = (struct connection){
            .conn = conn, .mss = wire_mss(peer, peer->mtu), .opened_ns = fwp_now_ns()};
    else
        fwp_abort(conn);
    fwp_set_context(conn, connection);
}

/* UDP packets pass through unchanged, for a `udp` stage beside this one. */
static bool is_udp(const struct fwp_msg *msg)
{
    return fwp_peer(msg->conn)->protocol == INET_UDP;
}

/* Takes over the pcb that lwIP has just made for the connection's SYN. On a SYN, `more` says that
 * the host has already answered with a SYN cookie. */
static void adopt_pcb(struct connection *connection, struct tcp_pcb *pcb, const struct fwp_msg *syn)
{
    connection->pcb = pcb;
    pcb->mss = LWIP_MIN(LWIP_MAX(pcb->mss, MIN_MSS), connection->mss);
    connection->negotiated_mss = pcb->mss;
    /* lwIP keeps each segment to half of the largest window that the client has offered. */
    pcb->snd_wnd_max = LWIP_MAX(pcb->snd_wnd_max, 2 * MIN_MSS);
    if (syn->more)
        pcb->rcv_scale = 0; /* the host sent the SYN-ACK, with a window scale of 0 */
    tcp_arg(pcb, connection);
    tcp_err(pcb, on_pcb_freed);
}

static void on_message(struct fwp_msg *msg)
{
    struct connection *connection = fwp_context(msg->conn);
    if (is_udp(msg)) {
        fwp_forward(msg);
        return;
    }
    if (!connection)
        return;
    bool is_new = !connection->pcb;
    bool was_in_handshake = !is_new && connection->pcb->state == SYN_RCVD;
    wire_input(connection, msg);
    /* lwIP puts a new pcb at the head of its list. */
    struct tcp_pcb *pcb = is_new ? tcp_active_pcbs : connection->pcb;
    if (is_new && pcb && pcb->remote_ip.addr == msg->conn) {
        adopt_pcb(connection, pcb, msg);
    } else if (is_new) {
        fwp_close(msg->conn);
    } else if (pcb && pcb->state == TIME_WAIT) {
        tcp_abort(pcb); /* in this state it sends nothing; the gateway answers stray segments */
        on_pcb_freed(connection, ERR_CLSD);
    } else if (was_in_handshake && pcb && pcb->state != SYN_RCVD) {
        /* The initial congestion window of RFC 6928. */
        pcb->cwnd = LWIP_MIN(10u * pcb->mss, LWIP_MAX(2u * pcb->mss, 14600));
        tcp_output(pcb);
    }
    if (connection->pcb)
        set_timer_if_needed(connection->pcb);
}

static void on_reply(struct fwp_msg *msg)
{
    struct connection *connection = fwp_context(msg->conn);
    if (is_udp(msg)) {
        fwp_forward(msg);
        return;
    }
    if (!connection || !connection->pcb)
        return;
    struct tcp_pcb *pcb = connection->pcb;
    /* Restore the MSS: lwIP takes an MSS option from any segment, not only from the SYN. */
    pcb->mss = connection->negotiated_mss;
    while (msg->len) {
        u16_t len = (u16_t)LWIP_MIN(msg->len, LWIP_MIN(pcb->snd_buf, MAX_WRITE));
        /* If only part of the message fits, write whole segments, to avoid sending small ones. */
        if (len < msg->len && len > pcb->mss)
            len -= len % pcb->mss;
        if (!len || tcp_write(pcb, msg->data, len, TCP_WRITE_FLAG_COPY) != ERR_OK) {
            /* Wait for an acknowledgement to make room. If none is to come, the heap is full. */
            if (pcb->unsent || pcb->unacked)
                fwp_keep(msg);
            else
                fwp_abort(msg->conn);
            break;
        }
        msg->data += len;
        msg->len -= len;
    }
    flush(connection);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    struct connection *connection = fwp_context(conn);
    if (direction == FWP_REPLY && connection && connection->pcb)
        tcp_shutdown(connection->pcb, 0, 1); /* only the sending side */
    flush(connection);
}

static void on_drain(uint32_t conn)
{
    struct connection *connection = fwp_context(conn);
    if (connection)
        open_window(connection);
    flush(connection);
}

static void on_close(uint32_t conn)
{
    struct connection *connection = fwp_context(conn);
    if (connection && connection->pcb) {
        tcp_err(connection->pcb, NULL);
        tcp_abandon(connection->pcb, 0); /* the gateway sends the reset */
    }
    free(connection);
}

FWP_STAGE(.on_init = on_init, .on_open = on_open, .on_message = on_message, .on_reply = on_reply,
          .on_end = on_end, .on_drain = on_drain, .on_timer = on_timer, .on_close = on_close);
