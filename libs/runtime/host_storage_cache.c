/* A chained hash table on the heap; see storage_cache.h. The clean items, which the store has too,
 * are all dropped together once they take too much room. */
#include "storage_cache.h"
#include <stdlib.h>
#include <string.h>

#define MAX_CLEAN_COST (16 << 10) /* bytes, counted as the store counts them */
#define FIRST_BUCKETS 8

static struct item **buckets;
static size_t bucket_count, item_count; /* the former is a power of two, or 0 */
static size_t written_cost, clean_cost;

static size_t cost_of(struct abi_entry entry)
{
    return ABI_ENTRY_COST + entry.name_len + entry.value_len;
}

static size_t *total_for(const struct item *item)
{
    return item->is_written ? &written_cost : &clean_cost;
}

/* Where the pointer to the item with this name is stored; or else its bucket's final NULL. */
static struct item **find_link(const char *name, size_t len)
{
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (size_t n = 0; n < len; n++)
        hash = (hash ^ (uint8_t)name[n]) * 0x100000001b3;
    struct item **link = &buckets[(hash ^ hash >> 32) & (bucket_count - 1)];
    while (*link && ((*link)->entry.name_len != len || memcmp((*link)->bytes, name, len)))
        link = &(*link)->next;
    return link;
}

static void remove_at(struct item **link)
{
    struct item *item = *link;
    *link = item->next;
    *total_for(item) -= cost_of(item->entry);
    item_count--;
    free(item);
}

/* Doubles the table, unless the heap is full. */
static void grow(void)
{
    struct item **old = buckets;
    size_t old_count = bucket_count, count = old_count ? 2 * old_count : FIRST_BUCKETS;
    struct item **grown = calloc(count, sizeof *grown);
    if (!grown)
        return;
    buckets = grown;
    bucket_count = count;
    for (size_t n = 0; n < old_count; n++) {
        for (struct item *item; (item = old[n]);) {
            old[n] = item->next;
            item->next = NULL;
            *find_link(item->bytes, item->entry.name_len) = item;
        }
    }
    free(old);
}

static bool add(struct abi_entry entry, const char *name, const void *value, bool is_written)
{
    if (item_count >= 2 * bucket_count)
        grow();
    struct item *item = buckets ? malloc(sizeof *item + entry.name_len + entry.value_len) : NULL;
    if (!item)
        return false;
    *item = (struct item){.is_written = is_written, .entry = entry};
    memcpy(item->bytes, name, entry.name_len);
    if (entry.value_len)
        memcpy(item->bytes + entry.name_len, value, entry.value_len);
    struct item **link = find_link(name, entry.name_len);
    if (*link)
        remove_at(link);
    item->next = *link;
    *link = item;
    *total_for(item) += cost_of(entry);
    item_count++;
    return true;
}

static void drop_items(bool keeps_written)
{
    for (size_t n = 0; n < bucket_count; n++) {
        for (struct item **link = &buckets[n]; *link;) {
            if (keeps_written && (*link)->is_written)
                link = &(*link)->next;
            else
                remove_at(link);
        }
    }
    if (!item_count) {
        free(buckets);
        buckets = NULL;
        bucket_count = 0;
    }
}

const struct item *rt_cache_find(const char *name, size_t len)
{
    return buckets ? *find_link(name, len) : NULL;
}

bool rt_cache_write(struct abi_entry entry, const char *name, const void *value)
{
    return add(entry, name, value, true);
}

void rt_cache_remember(struct abi_entry entry, const char *name, const void *value)
{
    if (cost_of(entry) > MAX_CLEAN_COST)
        return;
    if (clean_cost + cost_of(entry) > MAX_CLEAN_COST)
        drop_items(true);
    add(entry, name, value, false);
}

size_t rt_cache_written_cost(void)
{
    return written_cost;
}

const struct item *rt_cache_list_written(void)
{
    struct item *first = NULL;
    for (size_t n = 0; n < bucket_count; n++) {
        for (struct item *item = buckets[n]; item; item = item->next) {
            if (item->is_written) {
                item->next_written = first;
                first = item;
            }
        }
    }
    return first;
}

void rt_cache_commit(void)
{
    if (clean_cost + written_cost > MAX_CLEAN_COST)
        drop_items(written_cost <= MAX_CLEAN_COST);
    for (size_t n = 0; n < bucket_count; n++)
        for (struct item *item = buckets[n]; item; item = item->next)
            item->is_written = false;
    clean_cost += written_cost;
    written_cost = 0;
}

void rt_cache_clear(void)
{
    drop_items(false);
}
