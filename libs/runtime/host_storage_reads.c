/* Runs the callbacks of storage. Each gets its own copy of the names and values, on the stack, so
 * that it may write to the store while it reads them, and works even when the heap is full. */
#include "storage.h"
#include <string.h>

#define ALIGNMENT sizeof(max_align_t)

/* The arguments of a callback. */
struct outcome {
    const struct operation *operation;
    int result;
    const void *value;
    size_t len;
    struct fwp_page page;
};

static void call(void *argument)
{
    const struct outcome *outcome = argument;
    const struct operation *operation = outcome->operation;
    if (operation->kind == OPERATION_GET)
        operation->on_value(operation->context, outcome->result, outcome->value, outcome->len);
    else if (operation->kind == OPERATION_LIST)
        operation->on_page(operation->context, outcome->result, &outcome->page);
    else
        operation->on_commit(operation->context, outcome->result);
}

static void deliver(struct outcome outcome)
{
    rt_callback(outcome.operation->stage, outcome.operation->conn, call, &outcome);
}

/* Copies the bytes and a zero to `*to`, and moves that past them. Returns the copy. */
static char *copy_with_zero(char **to, const void *bytes, size_t len)
{
    char *copy = memcpy(*to, bytes, len);
    copy[len] = 0;
    *to += len + 1;
    return copy;
}

static void deliver_value(const struct operation *get, struct abi_entry entry, const void *value)
{
    if (entry.operation == ABI_WRITE_DELETE) {
        deliver((struct outcome){.operation = get, .result = FWP_NOT_FOUND});
        return;
    }
    max_align_t room[entry.value_len / ALIGNMENT + 1];
    char *to = (char *)room;
    deliver((struct outcome){.operation = get,
                             .value = copy_with_zero(&to, value, entry.value_len),
                             .len = entry.value_len});
}

/* Whether `len` bytes are exactly `count` entries. */
static bool are_entries(const uint8_t *at, size_t len, uint32_t count)
{
    for (struct abi_entry entry; count; count--) {
        if (len < sizeof entry)
            return false;
        memcpy(&entry, at, sizeof entry);
        size_t size = sizeof entry + entry.name_len + entry.value_len;
        if (size > len)
            return false;
        at += size;
        len -= size;
    }
    return !len;
}

static void answer_get(const struct operation *get, struct abi_listing listing, const uint8_t *at)
{
    struct abi_entry entry = {.operation = ABI_WRITE_DELETE};
    if (listing.count) {
        memcpy(&entry, at, sizeof entry);
        entry.operation = ABI_WRITE_PUT;
        at += sizeof entry + entry.name_len;
    }
    entry.name_len = get->read.prefix_len;
    rt_cache_remember(entry, get->names, at);
    deliver_value(get, entry, at);
}

static void answer_list(const struct operation *list, struct abi_listing listing, const uint8_t *at,
                        size_t len)
{
    struct fwp_entry entries[listing.count + 1];
    /* An entry's header is longer than its two zeros, so each needs room only for its padding. */
    max_align_t room[len / ALIGNMENT + listing.count + 1];
    char *to = (char *)room;
    for (uint32_t n = 0; n < listing.count; n++) {
        struct abi_entry entry;
        memcpy(&entry, at, sizeof entry);
        at += sizeof entry;
        to += -(size_t)(to - (char *)room) % ALIGNMENT;
        entries[n].value = copy_with_zero(&to, at + entry.name_len, entry.value_len);
        entries[n].len = entry.value_len;
        entries[n].name = copy_with_zero(&to, at, entry.name_len);
        at += entry.name_len + entry.value_len;
    }
    bool more = listing.has_more && listing.count;
    deliver((struct outcome){.operation = list, .page = {entries, listing.count, more}});
}

void rt_storage_answer(const struct operation *read, const uint8_t *answer, size_t len)
{
    struct abi_listing listing;
    if (answer && len >= sizeof listing) {
        memcpy(&listing, answer, sizeof listing);
        answer += sizeof listing;
        len -= sizeof listing;
        if (listing.count <= read->read.limit && are_entries(answer, len, listing.count)) {
            if (read->kind == OPERATION_GET)
                answer_get(read, listing, answer);
            else
                answer_list(read, listing, answer, len);
            return;
        }
    }
    deliver((struct outcome){.operation = read, .result = FWP_FAILED});
}

void rt_storage_answer_from_cache(const struct operation *get, const struct item *item)
{
    deliver_value(get, item->entry, item->bytes + item->entry.name_len);
}

void rt_storage_answer_sync(const struct operation *sync)
{
    deliver((struct outcome){.operation = sync, .result = sync->result});
}
