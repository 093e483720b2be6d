/* The `memcached` stage's store of items, with expiry and least-recently-used eviction. Items are
 * reference-counted, so that a connection can go on sending one that has been evicted. */
#ifndef CACHE_H
#define CACHE_H

#include <fwp.h>

#define MAX_KEY 250
#define MAX_VALUE (1 << 20)

enum mark {
    FETCHED = 1,
    STALE = 2, /* a meta command invalidated the item, and it is served until it is replaced */
    WON = 4,   /* one client has been told to compute the value again */
};

struct item {
    struct item *next; /* in its bucket */
    struct item *older, *newer;
    uint64_t cas;
    uint32_t hash, flags, len;
    uint32_t expires;    /* in cache_now's seconds; or 0 */
    uint32_t accessed;   /* when it was last stored or fetched, in the same seconds */
    uint32_t generation; /* how many flushes came before it was stored */
    /* one for the table, and one for each connection that is filling or sending it */
    uint16_t references;
    uint8_t key_len;
    uint8_t marks; /* enum mark */
    char data[];   /* the key, then the value and "\r\n" */
};

extern struct cache_totals {
    uint64_t items, bytes, limit, stored, evictions;
} cache_totals;

static inline char *item_value(struct item *item)
{
    return item->data + item->key_len;
}

void cache_start(uint64_t limit); /* in bytes */
void cache_tick(void);            /* reads the clock, and carries out a flush that is due */
uint32_t cache_now(void);         /* seconds since cache_start, counted from 1 */
/* Converts the protocol's `exptime` to cache_now's seconds. 0 means never, up to 30 days is
 * relative, and more is a Unix time. */
uint32_t cache_expiry(int64_t exptime);

/* Makes an item that is not in the table yet, with one reference for the caller. Returns NULL if
 * eviction cannot make room. */
struct item *cache_make(const char *key, size_t key_len, size_t len);
void cache_release(struct item *item);

/* Look up a key. The item is valid until the cache next changes. cache_find also marks it as the
 * most recently used. */
struct item *cache_peek(const char *key, size_t key_len);
struct item *cache_find(const char *key, size_t key_len);
void cache_mark_fetched(struct item *item);

uint64_t cache_next_cas(void);
void cache_put(struct item *item); /* stores it, with the next CAS value */
void cache_remove(struct item *item);
void cache_flush(uint32_t at); /* invalidates every item at that time */

#endif
