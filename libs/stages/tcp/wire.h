/* Carries lwIP's segments in the packets of a connection.
 *
 * lwIP sees every client as one port of an IPv4 address that is really the connection's number. So
 * both IP versions, any service address and the same client on two VLANs all look alike to it. */
#ifndef WIRE_H
#define WIRE_H

#include <fwp.h>
#include <lwip/priv/tcp_priv.h>

#define WIRE_PORT 1

struct connection {
    struct tcp_pcb *pcb; /* or NULL, before the first SYN and after the end */
    uint64_t opened_ns;
    uint32_t conn;
    uint32_t undelivered;    /* bytes passed on for which the window is still shut */
    uint16_t mss;            /* the most that the path carries */
    uint16_t negotiated_mss; /* the MSS of the handshake. lwIP gives up if its own ever shrinks */
};

uint16_t wire_mss(const struct fwp_peer *peer, size_t mtu);

/* Gives lwIP the segment in a packet, or acts on an ICMP error. */
void wire_input(struct connection *connection, struct fwp_msg *msg);

#endif
