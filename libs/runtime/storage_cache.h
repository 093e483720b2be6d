/* What the instance knows of its store: the writes that are not committed yet, and a few entries
 * that it has lately read or written. No other instance has the store meanwhile, so these never go
 * stale. */
#ifndef STORAGE_CACHE_H
#define STORAGE_CACHE_H

#include "runtime.h"

#pragma GCC visibility push(hidden)

struct item {
    struct item *next;         /* in its bucket */
    struct item *next_written; /* see rt_cache_list_written */
    bool is_written;           /* and not yet committed */
    /* The entry as a write has it. ABI_WRITE_DELETE stands for a name that the store lacks. */
    struct abi_entry entry;
    char bytes[]; /* the name, and then the value */
};

/* The item with this name, or NULL. It is valid until the cache next changes. */
const struct item *rt_cache_find(const char *name, size_t len);
/* Each of these two replaces any item of that name. A write returns false if the heap is full. */
bool rt_cache_write(struct abi_entry entry, const char *name, const void *value);
void rt_cache_remember(struct abi_entry entry, const char *name, const void *value);

size_t rt_cache_written_cost(void); /* the most by which the writes can grow the store */
/* Links the written items through `next_written`, and returns the first. */
const struct item *rt_cache_list_written(void);
void rt_cache_commit(void); /* the writes are on disk */
void rt_cache_clear(void);  /* forgets the writes, with all else */

#pragma GCC visibility pop

#endif
