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
    uint16_t references; /* the table, and each connection that is filling or sending it */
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

void cache_start(uint64_t limit);
void cache_tick(void); /* reads the clock */
uint32_t cache_now(void);
uint32_t cache_expiry(int64_t exptime); /* from the protocol's form */

/* The caller holds the new item. NULL if evicting cannot make room. */
struct item *cache_make(const char *key, size_t key_len, size_t len);
void cache_release(struct item *item);

/* The item is valid until the next change. cache_find also makes it the last to be evicted. */
struct item *cache_peek(const char *key, size_t key_len);
struct item *cache_find(const char *key, size_t key_len);
void cache_mark_fetched(struct item *item);

uint64_t cache_next_cas(void);
void cache_put(struct item *item); /* gives it the next CAS value */
void cache_remove(struct item *item);
void cache_flush(uint32_t at);

#endif
