/* The items: a hash table, and a list from the least to the most recently used. */
#include "cache.h"
#include <stdlib.h>
#include <string.h>

#define MAX_RELATIVE_EXPIRY (30 * 24 * 3600)
#define MALLOC_OVERHEAD 32 /* charged to each item, for the heap's header and rounding */
#define FIRST_BUCKETS 64

struct cache_totals cache_totals;

static struct item *first_buckets[FIRST_BUCKETS], **buckets = first_buckets;
static struct item *oldest, *newest;
static uint32_t bucket_count = FIRST_BUCKETS;
static uint32_t now;
static uint32_t flush_at; /* when a delayed flush is due, or 0 */
static uint64_t seed[2], started_ns, last_cas;
static uint32_t generation; /* a flush increments it, which invalidates all earlier items */

void cache_start(uint64_t limit)
{
    cache_totals.limit = limit;
    started_ns = fwp_now_ns();
    fwp_random(seed, sizeof seed);
}

void cache_tick(void)
{
    now = (uint32_t)((fwp_now_ns() - started_ns) / 1000000000) + 1;
    if (flush_at && flush_at <= now) {
        generation++;
        flush_at = 0;
    }
}

uint32_t cache_now(void)
{
    return now;
}

uint32_t cache_expiry(int64_t exptime)
{
    if (!exptime)
        return 0;
    if (exptime > MAX_RELATIVE_EXPIRY)
        exptime -= (int64_t)(fwp_wall_ns() / 1000000000);
    if (exptime <= 0)
        return now;
    return exptime < UINT32_MAX - now ? now + (uint32_t)exptime : UINT32_MAX;
}

void cache_flush(uint32_t at)
{
    flush_at = at;
    cache_tick();
}

/* Keyed, so that a client cannot work out ahead which keys collide. */
static uint32_t hash_of(const char *key, size_t len)
{
    uint64_t state = seed[0] ^ len;
    for (size_t at = 0; at < len; at += 8) {
        uint64_t word = 0;
        if (at + 8 <= len)
            memcpy(&word, key + at, 8); /* a constant size, which compiles to one load */
        else
            memcpy(&word, key + at, len - at);
        unsigned __int128 product = (unsigned __int128)(state ^ word) * (seed[1] | 1);
        state = (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    return (uint32_t)(state * 0x9e3779b97f4a7c15 >> 32);
}

static size_t cost(size_t key_len, size_t len)
{
    return sizeof(struct item) + key_len + len + 2 + MALLOC_OVERHEAD;
}

void cache_release(struct item *item)
{
    if (item && !--item->references) {
        cache_totals.bytes -= cost(item->key_len, item->len);
        free(item);
    }
}

static void lru_remove(struct item *item)
{
    if (item->older)
        item->older->newer = item->newer;
    else
        oldest = item->newer;
    if (item->newer)
        item->newer->older = item->older;
    else
        newest = item->older;
}

static void lru_append(struct item *item)
{
    item->older = newest;
    item->newer = NULL;
    if (newest)
        newest->newer = item;
    else
        oldest = item;
    newest = item;
}

void cache_remove(struct item *item)
{
    struct item **link = &buckets[item->hash & (bucket_count - 1)];
    while (*link != item)
        link = &(*link)->next;
    *link = item->next;
    lru_remove(item);
    cache_totals.items--;
    cache_release(item);
}

static bool is_live(const struct item *item)
{
    return item->generation == generation && (!item->expires || item->expires > now);
}

struct item *cache_make(const char *key, size_t key_len, size_t len)
{
    size_t need = cost(key_len, len), table = bucket_count * sizeof *buckets;
    struct item *item;
    if (need + table > cache_totals.limit)
        return NULL;
    while (cache_totals.bytes + table + need > cache_totals.limit ||
           !(item = malloc(need - MALLOC_OVERHEAD))) {
        if (!oldest)
            return NULL;
        if (is_live(oldest))
            cache_totals.evictions++;
        cache_remove(oldest);
    }
    cache_totals.bytes += need;
    *item = (struct item){.hash = hash_of(key, key_len),
                          .len = (uint32_t)len,
                          .references = 1,
                          .key_len = (uint8_t)key_len};
    memcpy(item->data, key, key_len);
    return item;
}

static struct item *lookup(const char *key, size_t key_len, uint32_t hash)
{
    struct item *item = buckets[hash & (bucket_count - 1)];
    while (item &&
           (item->hash != hash || item->key_len != key_len || memcmp(item->data, key, key_len)))
        item = item->next;
    if (item && !is_live(item)) {
        cache_remove(item);
        return NULL;
    }
    return item;
}

struct item *cache_peek(const char *key, size_t key_len)
{
    return lookup(key, key_len, hash_of(key, key_len));
}

struct item *cache_find(const char *key, size_t key_len)
{
    struct item *item = lookup(key, key_len, hash_of(key, key_len));
    if (item && item != newest) {
        lru_remove(item);
        lru_append(item);
    }
    return item;
}

void cache_mark_fetched(struct item *item)
{
    item->marks |= FETCHED;
    item->accessed = now;
}

uint64_t cache_next_cas(void)
{
    return ++last_cas;
}

static void add_to_bucket(struct item *item)
{
    struct item **bucket = &buckets[item->hash & (bucket_count - 1)];
    item->next = *bucket;
    *bucket = item;
}

static void grow(void)
{
    struct item **larger = calloc(2 * bucket_count, sizeof *buckets);
    if (!larger)
        return;
    if (buckets != first_buckets)
        free(buckets);
    buckets = larger;
    bucket_count *= 2;
    for (struct item *item = oldest; item; item = item->newer)
        add_to_bucket(item);
}

void cache_put(struct item *item)
{
    struct item *old = lookup(item->data, item->key_len, item->hash);
    if (old)
        cache_remove(old);
    if (++cache_totals.items > bucket_count)
        grow();
    cache_totals.stored++;
    item->references++;
    item->cas = cache_next_cas();
    item->generation = generation;
    item->accessed = now;
    add_to_bucket(item);
    lru_append(item);
}
