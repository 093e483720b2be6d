/* The parts of storage for stages:
 *
 *   host_storage.c        fwp.h's calls, and the order in which the host is asked
 *   host_storage_reads.c  turns the host's answers and the cache's items into callbacks
 *   host_storage_cache.c  the uncommitted writes, and a cache
 *   host_gates.c          holds the group's other events meanwhile */
#ifndef STORAGE_H
#define STORAGE_H

#include "storage_cache.h"

#pragma GCC visibility push(hidden)

#define MAX_PAGE_ENTRIES 1000

/* A get, a list or a sync whose callback has yet to run. */
struct operation {
    struct operation *next;
    enum {
        OPERATION_GET,
        OPERATION_LIST,
        OPERATION_SYNC,
    } kind;
    uint32_t stage, conn; /* the caller, and the connection of the event that it was handling */
    union {
        void (*on_value)(void *context, int result, const void *value, size_t len);
        void (*on_page)(void *context, int result, const struct fwp_page *page);
        void (*on_commit)(void *context, int result);
    };
    void *context;
    int result; /* of a sync */
    /* The body of a get's or a list's ABI_CALL_READ is `read` and then `names`. */
    uint32_t names_len;
    struct abi_read read;
    char names[];
};

_Static_assert(offsetof(struct operation, names) ==
                   offsetof(struct operation, read) + sizeof(struct abi_read),
               "");

/* Each of these runs an operation's callback. `answer` is the body of the host's answer, or NULL if
 * the read has failed. */
void rt_storage_answer(const struct operation *read, const uint8_t *answer, size_t len);
void rt_storage_answer_from_cache(const struct operation *get, const struct item *item);
void rt_storage_answer_sync(const struct operation *sync);

#pragma GCC visibility pop

#endif
