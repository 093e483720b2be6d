/* A lookup plugin that gives each flow its own instance. If the remote port is in the map `ports`,
 * that gives the verdict. Otherwise the flow goes to the chain whose rules fit. */
#include <edge_lookup.h>

EDGE_HASH(ports, uint16_t, edge_verdict, 4096);

struct flow {
    edge_address client, remote;
    uint16_t client_port, remote_port;
    uint32_t protocol_and_vlans; /* 8, 12 and 12 bits, so that the key has no padding */
};

EDGE_LOOKUP(packet, client)
{
    uint32_t protocol_and_vlans =
        packet->protocol | packet->vlans[0] << 8 | (uint32_t)packet->vlans[1] << 20;
    struct flow flow = {packet->client, packet->remote, packet->client_port, packet->remote_port,
                        protocol_and_vlans};
    edge_set_key(client, flow);
    const edge_verdict *verdict = edge_find(ports, &flow.remote_port);
    return verdict ? *verdict : EDGE_BY_RULES;
}
