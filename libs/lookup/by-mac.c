/* A lookup plugin that gives an instance to each MAC address on each VLAN, whichever IP addresses
 * it uses. If the address is in the map `macs`, that gives the verdict. Otherwise the flow goes to
 * the chain whose rules fit. */
#include <edge_lookup.h>

EDGE_HASH(macs, edge_mac, edge_verdict, 65536);

struct station {
    edge_mac mac;
    uint16_t vlans[2];
};

EDGE_LOOKUP(packet, client)
{
    struct station station = {packet->client_mac, {packet->vlans[0], packet->vlans[1]}};
    edge_set_key(client, station);
    const edge_verdict *verdict = edge_find(macs, &station.mac);
    return verdict ? *verdict : EDGE_BY_RULES;
}
