/* Storing, appending, compare-and-swap and counters, for both commands.c and meta.c. */
#include "update.h"
#include "stats.h"
#include <ctype.h>

static const struct word NOTHING = {"", 0};

static struct word value_of(struct item *item)
{
    return (struct word){item_value(item), item->len};
}

/* Stores an item whose value is these two parts. NULL if it does not fit. */
static struct item *put_joined(struct word key, struct word first, struct word second)
{
    size_t len = first.len + second.len;
    struct item *item = len <= MAX_VALUE ? cache_make(key.data, key.len, len) : NULL;
    if (item) {
        memcpy(item_value(item), first.data, first.len);
        memcpy(item_value(item) + first.len, second.data, second.len);
        memcpy(item_value(item) + len, "\r\n", 2);
        cache_put(item);
        cache_release(item); /* the table still holds it */
    }
    return item;
}

/* Puts two parts in the place of `old`, with its flags and expiry. */
static struct item *rewrite(struct item *old, struct word first, struct word second)
{
    old->references++; /* or eviction could free it while its value is being copied */
    struct item *item = put_joined((struct word){old->data, old->key_len}, first, second);
    if (item) {
        item->flags = old->flags;
        item->expires = old->expires;
    }
    cache_release(old);
    return item;
}

static enum outcome extend(struct item *old, struct item *added, const struct condition *condition)
{
    if (condition->cas && condition->cas != old->cas)
        return EXISTS;
    struct item *joined = condition->store_mode == APPEND
                              ? rewrite(old, value_of(old), value_of(added))
                              : rewrite(old, value_of(added), value_of(old));
    return joined ? DONE : NOT_STORED;
}

static enum outcome compare_and_swap(struct item *old, struct item *item,
                                     const struct condition *condition)
{
    if (!old) {
        counts.cas_misses++;
        return NOT_FOUND;
    }
    bool is_outdated = condition->takes_older_cas && condition->cas && condition->cas < old->cas;
    if (is_outdated) {
        item->expires = old->expires;
        item->marks = STALE | (old->marks & WON);
    } else if (condition->cas != old->cas) {
        counts.cas_badval++;
        return EXISTS;
    }
    counts.cas_hits++;
    cache_put(item);
    return DONE;
}

enum outcome update_store(struct item *item, const struct condition *condition)
{
    enum store_mode store_mode = condition->store_mode;
    struct item *old = store_mode == SET ? NULL : cache_find(item->data, item->key_len);
    counts.cmd_set++;
    switch (store_mode) {
    case SET:
        break;
    case ADD:
        if (old)
            return NOT_STORED;
        break;
    case REPLACE:
        if (!old)
            return NOT_STORED;
        break;
    case APPEND:
    case PREPEND:
        if (old)
            return extend(old, item, condition);
        if (!condition->creates)
            return NOT_STORED;
        break;
    case CAS:
        return compare_and_swap(old, item, condition);
    }
    cache_put(item);
    return DONE;
}

/* memcached pads a counter that got shorter with spaces, and clients copy such values. */
static struct word without_padding(struct word value)
{
    while (value.len && isspace((uint8_t)*value.data))
        value = after_first_byte(value);
    while (value.len && isspace((uint8_t)value.data[value.len - 1]))
        value.len--;
    return value;
}

enum outcome update_count(struct word key, bool is_increment, uint64_t delta, uint64_t cas)
{
    struct item *old = cache_find(key.data, key.len);
    uint64_t value;
    if (!old)
        return NOT_FOUND;
    if (old->len && cas && cas != old->cas)
        return EXISTS;
    if (!read_number(without_padding(value_of(old)), UINT64_MAX, &value))
        return NOT_NUMERIC;
    if (is_increment) {
        value += delta;
        counts.incr_hits++;
    } else {
        value = value > delta ? value - delta : 0;
        counts.decr_hits++;
    }
    char text[MAX_DIGITS], *end = text + sizeof text, *start = write_number(end, value);
    uint8_t marks = old->marks;
    struct item *item = rewrite(old, (struct word){start, (size_t)(end - start)}, NOTHING);
    if (!item)
        return NO_MEMORY;
    item->marks = marks;
    return DONE;
}

struct item *update_create(struct word key, struct word value)
{
    return put_joined(key, value, NOTHING);
}

void update_remove(struct word key)
{
    struct item *item = cache_peek(key.data, key.len);
    if (item)
        cache_remove(item);
}
