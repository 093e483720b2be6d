/* The durable counters of `caplets`, by the same rules as a host's ledger (see struct abi_ask).
 * Each change is written to both copies in turn, so the first intact copy has every change that was
 * answered. When the table is full, the lowest counter is evicted and `floor` rises to its
 * value. */
#include "kernel.h"

#define REVOKED UINT64_MAX

enum {
    FORMAT = 1,
    COUNTERS = 64,
    MAX_REVOKED = COUNTERS * 3 / 4
};

static struct {
    uint32_t crc, format;
    uint64_t floor; /* the value of every key that has no counter */
    struct counter {
        uint64_t key, value;
    } counters[COUNTERS];
} table;

/* The CRC-32 of the table, without its `crc` field. */
static uint32_t table_crc(void)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = sizeof table.crc; i < sizeof table; i++) {
        crc ^= ((uint8_t *)&table)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

/* Writes both copies. A copy whose write has failed is written first the next time, since until
 * then the other copy is the only intact one. */
static bool store(void)
{
    static bool first_copy;
    table.crc = table_crc();
    if (!board_store(first_copy, &table, sizeof table))
        return false;
    bool is_stored = board_store(!first_copy, &table, sizeof table);
    if (!is_stored)
        first_copy = !first_copy;
    return is_stored;
}

bool ledger_start(void)
{
    for (int copy = 0; copy < 2; copy++) {
        if (!board_load(copy, &table, sizeof table))
            return false;
        /* The other copy may be damaged, so rewrite it before any change is made. */
        if (table.crc == table_crc())
            return table.format == FORMAT && board_store(!copy, &table, sizeof table);
    }
    /* Neither copy is intact. If the second is blank (all its bytes are equal), no request was ever
     * admitted, and it is safe to start afresh. */
    const uint8_t *bytes = (uint8_t *)&table;
    if (memcmp(bytes, bytes + 1, sizeof table - 1))
        return false;
    memset(&table, 0, sizeof table);
    table.format = FORMAT;
    return store();
}

uint32_t ledger_raise(const struct abi_ask *ask)
{
    struct counter *existing = NULL, *lowest = table.counters;
    int revoked = 0;
    if (ask->id_count > ABI_LEDGER_IDS)
        return ABI_TOKEN_MALFORMED;
    for (struct counter *counter = table.counters; counter < table.counters + COUNTERS; counter++) {
        for (uint32_t i = 0; counter->value == REVOKED && i < ask->id_count; i++)
            if (counter->key == ask->ids[i])
                return ABI_TOKEN_REVOKED;
        if (counter->value == REVOKED && counter->key != ask->key)
            revoked++;
        if (counter->key == ask->key)
            existing = counter;
        if (counter->value < lowest->value)
            lowest = counter;
    }
    if (ask->value != REVOKED && ask->value <= (existing ? existing->value : table.floor))
        return ABI_TOKEN_REPLAYED;
    /* Revocations are never evicted, so they may fill only part of the table. A minted token, which
     * has one id, may use more of it than a derived one. */
    if (ask->value == REVOKED && revoked >= (ask->id_count == 1 ? MAX_REVOKED : COUNTERS / 2))
        return ABI_TOKEN_UNAVAILABLE;
    if (!existing && lowest->value > table.floor)
        table.floor = lowest->value;
    struct counter *target = existing ? existing : lowest;
    *target = (struct counter){ask->key, ask->value};
    return store() ? 0 : ABI_TOKEN_UNAVAILABLE;
}
