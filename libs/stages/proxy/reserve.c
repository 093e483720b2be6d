/* Keeps one address from taking all of a backend's connections in a `shared` instance.
 *
 * The last eighth of the backend's `max_connections` is reserved for addresses that hold few
 * connections to it: fewer than an eighth of that reserve, or none. The host applies this rule to
 * other instances, but in a shared one it cannot tell which client a connection is for.
 */
#include "proxy.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_BACKENDS 64
#define COUNTER_BITS 14

static uint16_t by_backend[MAX_BACKENDS];
static uint16_t by_address[1 << COUNTER_BITS]; /* by a hash of address and backend */
static uint64_t hash_key;

/* The counter for a client and a backend. A client is its IPv4 address, or its IPv6 /64. The hash
 * is keyed, so that a client cannot choose whose counter it shares. */
static uint16_t *counter_of(const struct fwp_peer *peer, unsigned backend)
{
    uint64_t address = 0;
    memcpy(&address, peer->address, peer->ip_version == 4 ? 4 : 8);
    if (!hash_key)
        fwp_random(&hash_key, sizeof hash_key);
    uint64_t hash = address * (hash_key | 1) >> (64 - COUNTER_BITS);
    return &by_address[(hash + backend) % (1 << COUNTER_BITS)];
}

bool reserve_take(struct reservation *reservation, const struct fwp_peer *peer, const char *backend)
{
    char name[80], *rest;
    snprintf(name, sizeof name, "reserve.%s", backend);
    const char *setting = fwp_setting(name); /* the backend's number, then its max_connections */
    if (!setting)
        return true;
    unsigned number = strtoul(setting, &rest, 10) % MAX_BACKENDS;
    unsigned long max_connections = strtoul(rest, NULL, 10);
    unsigned long reserved = max_connections > 1 ? (max_connections + 7) / 8 : 0;
    unsigned long per_address = reserved >= 8 ? reserved / 8 : 1;
    struct reservation counters = {&by_backend[number], counter_of(peer, number)};
    if (reserved && *counters.of_backend >= max_connections - reserved &&
        *counters.of_address >= per_address)
        return false;
    *reservation = counters;
    ++*reservation->of_backend;
    ++*reservation->of_address;
    return true;
}

void reserve_release(struct reservation *reservation)
{
    if (!reservation->of_backend)
        return;
    --*reservation->of_backend;
    --*reservation->of_address;
    *reservation = (struct reservation){0};
}
