/* The `tcp` stage's stand-in for lwIP's IP layer: it moves TCP segments between lwIP and the
 * packets of a connection.
 *
 * lwIP sees every client as port WIRE_PORT of an IPv4 address that is really the connection's
 * number. So both IP versions, any service address and the same client on two VLANs all look alike
 * to lwIP. */
#ifndef WIRE_H
#define WIRE_H

#include <fwp.h>
#include <lwip/priv/tcp_priv.h>

#define WIRE_PORT 1

struct connection {
    struct tcp_pcb *pcb; /* lwIP's control block; NULL before the first SYN and after the end */
    uint64_t opened_ns;
    uint32_t conn;
    uint32_t undelivered; /* bytes forwarded, for which the receive window has not reopened */
    uint16_t mss;         /* the largest segment that the path carries; ICMP errors lower it */
    /* The MSS of the handshake. lwIP keeps to this even if the path narrows, because it gives up if
     * its own MSS ever shrinks. */
    uint16_t negotiated_mss;
};

/* The MSS that fits this MTU. */
uint16_t wire_mss(const struct fwp_peer *peer, size_t mtu);

/* Gives lwIP the segment in a packet, or acts on an ICMP error. */
void wire_input(struct connection *connection, struct fwp_msg *msg);

#endif
