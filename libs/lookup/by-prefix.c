/* A lookup plugin that takes its verdict from the longest prefix in the map `prefixes` that holds
 * the client's address. Prefixes with the same number share an instance; for a prefix without a
 * number, the chain's `instance` decides. A client in no prefix is passed on. */
#include <edge_lookup.h>

EDGE_PREFIXES(prefixes, edge_target, 262144);

EDGE_LOOKUP(packet, client)
{
    if (!packet->ip_version)
        return EDGE_BY_RULES;
    edge_prefix address = {128, packet->client};
    const edge_target *target = edge_find(prefixes, &address);
    if (!target)
        return EDGE_PASS;
    if (target->number)
        edge_set_key(client, target->number);
    return target->verdict;
}
