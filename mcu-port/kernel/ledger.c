/* The durable counters of `caplets`, by the same rules as on a host. Each change is written to both
 * copies in turn, so the first whole one has every change that was answered. */
#include "kernel.h"

#define REVOKED UINT64_MAX

enum {
    FORMAT = 1,
    COUNTERS = 64,
    MAX_REVOKED = COUNTERS * 3 / 4
};

static struct {
    uint32_t check, format;
    uint64_t floor; /* the value of every key that has no counter */
    struct counter {
        uint64_t key, value;
    } counters[COUNTERS];
} table;

/* CRC-32 of all but itself. */
static uint32_t check(void)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = sizeof table.check; i < sizeof table; i++) {
        crc ^= ((uint8_t *)&table)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

/* A copy whose write failed goes first, since until then the other is the only one. */
static bool store(void)
{
    static bool first;
    table.check = check();
    if (!board_store(first, &table, sizeof table))
        return false;
    bool is_whole = board_store(!first, &table, sizeof table);
    first ^= !is_whole;
    return is_whole;
}

bool ledger_start(void)
{
    for (int copy = 0; copy < 2; copy++) {
        if (!board_load(copy, &table, sizeof table))
            return false;
        /* The other copy may be the damaged one, and is mended first. */
        if (table.check == check())
            return table.format == FORMAT && board_store(!copy, &table, sizeof table);
    }
    /* Until the second copy has been written, nothing was admitted. */
    const uint8_t *bytes = (uint8_t *)&table;
    if (memcmp(bytes, bytes + 1, sizeof table - 1))
        return false;
    memset(&table, 0, sizeof table);
    table.format = FORMAT;
    return store();
}

uint32_t ledger_raise(const struct abi_ask *ask)
{
    struct counter *own = NULL, *lowest = table.counters;
    int revoked = 0;
    if (ask->id_count > ABI_LEDGER_IDS)
        return ABI_TOKEN_MALFORMED;
    for (struct counter *it = table.counters; it < table.counters + COUNTERS; it++) {
        for (uint32_t i = 0; it->value == REVOKED && i < ask->id_count; i++)
            if (it->key == ask->ids[i])
                return ABI_TOKEN_REVOKED;
        revoked += it->value == REVOKED && it->key != ask->key;
        own = it->key == ask->key ? it : own;
        lowest = it->value < lowest->value ? it : lowest;
    }
    if (ask->value != REVOKED && ask->value <= (own ? own->value : table.floor))
        return ABI_TOKEN_REPLAYED;
    if (ask->value == REVOKED && revoked >= (ask->id_count == 1 ? MAX_REVOKED : COUNTERS / 2))
        return ABI_TOKEN_UNAVAILABLE;
    if (!own && lowest->value > table.floor)
        table.floor = lowest->value;
    *(own ? own : lowest) = (struct counter){ask->key, ask->value};
    return store() ? 0 : ABI_TOKEN_UNAVAILABLE;
}
