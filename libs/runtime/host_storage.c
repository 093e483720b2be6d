/* Storage for stages: the calls of fwp.h, and the order in which the host is asked.
 *
 * A write only changes the cache, and closes the output gate (see gates.h). The writes of an entry,
 * the "batch", are committed at its end as one transaction. The input gate is closed during the
 * commit, so the requests that come meanwhile are handled together afterward, and share the next.
 *
 * Reads wait in one queue, with the input gate closed. At most one host call is in flight, so a
 * call that was answered as busy can simply be made again. */
#include "calls.h"
#include "gates.h"
#include "storage.h"
#include <stdlib.h>
#include <string.h>

_Static_assert(FWP_MAX_NAME == ABI_MAX_NAME && FWP_MAX_VALUE == ABI_MAX_VALUE, "");

#define FULL_BATCH (64 << 10) /* bytes of writes, at which no further handler joins a batch */
#define MAX_BATCH_READS 32    /* gets from the host, for which a batch's commit may be put off */
#define MAX_STEPS 256         /* callbacks and held events in one entry, to bound its time */
#define RETRY_NS 1000000      /* after ABI_ANSWER_BUSY */

struct queue {
    struct operation *first, *last; /* `last` is stale while `first` is NULL */
};

/* The writes since the last commit. There are some whenever the output gate is closed. */
static struct batch {
    struct queue syncs;
    uint32_t stage, handler; /* of the latest write; see rt_handlers_begun */
    bool is_unsynced;        /* that handler has not called fwp_storage_sync since */
    bool has_unsynced;       /* an earlier handler never did */
    bool is_out_of_heap;
    uint32_t reads;
    bool is_committing;
    const struct item *part, *next_part; /* the first items of the part in flight, and the next */
    int result;                          /* of the first part that failed */
} batch;

static struct queue operations;  /* whose callbacks are next, in order */
static struct abi_listing store; /* as the host last reported it; the limit is 0 until then */
static bool has_failed;          /* the last commit */
static bool is_in_flight, is_retrying, is_calling_back;
static uint32_t steps;

static void push(struct queue *queue, struct operation *operation)
{
    if (queue->first)
        queue->last->next = operation;
    else
        queue->first = operation;
    queue->last = operation;
}

/* ---- The input gate ---- */

/* A batch fails as a whole. So when the store is nearly full, each handler has a commit of its own,
 * and a write that does not fit takes no other handler's work with it. */
static bool is_batch_full(void)
{
    if (!rt_gates.is_output_held)
        return false;
    uint64_t cost = rt_cache_written_cost();
    uint64_t margin = store.limit / 2 < FULL_BATCH ? store.limit / 2 : FULL_BATCH;
    return cost >= FULL_BATCH || store.used + cost + margin > store.limit || has_failed ||
           batch.is_out_of_heap;
}

static void set_input_gate(void)
{
    bool is_closed = operations.first || is_calling_back || batch.is_committing ||
                     is_batch_full() || steps == MAX_STEPS;
    rt_gates.held_stages = is_closed ? glue_storage_stages : 0;
}

/* ---- Commits ---- */

static _Noreturn void crash_for_commit(int result)
{
    const char *cause = batch.is_out_of_heap ? "the heap is full (see `memory`)"
                        : result == FWP_FULL ? "the key's store, the quota or the disk is full"
                                             : "the host could not store it";
    const char *advice = rt_gates.has_dependent_output ? "What was sent after the write is withheld"
                                                       : "The stage has not asked for the result";
    rt_control.stage = batch.stage;
    fwp_fail("a write to storage failed: %s. %s. To answer with an error instead, call "
             "fwp_storage_sync and reply from its callback",
             cause, advice);
}

static void end_commit(int result)
{
    has_failed = result != FWP_OK;
    if (has_failed && (batch.is_unsynced || batch.has_unsynced || rt_gates.has_dependent_output))
        crash_for_commit(result);
    if (has_failed)
        rt_cache_clear();
    else
        rt_cache_commit();
    /* The syncs go before any read, so that the stage knows of a failure when it sees its effect.
     */
    if (batch.syncs.first) {
        for (struct operation *sync = batch.syncs.first; sync; sync = sync->next)
            sync->result = result;
        batch.syncs.last->next = operations.first;
        if (!operations.first)
            operations.last = batch.syncs.last;
        operations.first = batch.syncs.first;
    }
    batch = (struct batch){0};
    rt_gates_release_output();
}

/* ---- Host calls ---- */

static void end_retry_delay(void)
{
    is_retrying = false;
}

static void retry_at(uint64_t due_ns)
{
    static struct task delay = {.run = end_retry_delay};
    is_retrying = true;
    rt_task_schedule(&delay, due_ns);
}

/* Returns false if the answer is not one to act on. */
static bool take_answer(const struct rt_answer *answer, bool is_write)
{
    if (!is_in_flight || is_write != batch.is_committing)
        return false;
    is_in_flight = false;
    if (answer->status == ABI_ANSWER_BUSY) {
        retry_at(rt_control.clock.now_ns + RETRY_NS);
        return false;
    }
    if (answer->status == ABI_ANSWER_OK && answer->len >= sizeof store)
        memcpy(&store, answer->data, sizeof store);
    return true;
}

/* The parts after one that failed are still sent, since only the last ends the transaction. */
static void on_written(const struct rt_answer *answer)
{
    if (!take_answer(answer, true))
        return;
    if (answer->status != ABI_ANSWER_OK && batch.result == FWP_OK)
        batch.result = answer->status == ABI_ANSWER_FULL ? FWP_FULL : FWP_FAILED;
    batch.part = batch.next_part;
    if (!batch.part)
        end_commit(batch.result);
}

/* Takes the first operation from the queue, for its callback. The gate stays closed. */
static struct operation *begin_callback(void)
{
    struct operation *operation = operations.first;
    operations.first = operation->next;
    is_calling_back = true;
    return operation;
}

static void end_callback(struct operation *operation)
{
    is_calling_back = false;
    free(operation);
}

static void on_read(const struct rt_answer *answer)
{
    if (!take_answer(answer, false))
        return;
    struct operation *read = begin_callback();
    rt_storage_answer(read, answer->status == ABI_ANSWER_OK ? answer->data : NULL, answer->len);
    end_callback(read);
}

static void call_host(uint8_t kind, const void *request, size_t len, rt_answer_handler *on_answer)
{
    is_in_flight = rt_call(kind, 0, request, len, on_answer);
    if (!is_in_flight) /* the outbox is full until the next entry */
        retry_at(rt_control.clock.now_ns + 1);
}

static size_t size_in_write(const struct item *item)
{
    return sizeof item->entry + item->entry.name_len + item->entry.value_len;
}

static void send_part(void)
{
    size_t len = 1;
    const struct item *end = batch.part;
    for (; end && len + size_in_write(end) <= ABI_MAX_LEN; end = end->next_written)
        len += size_in_write(end);
    batch.next_part = end;

    uint8_t request[len], *to = request;
    *to++ = end != NULL;
    for (const struct item *item = batch.part; item != end; item = item->next_written) {
        memcpy(to, &item->entry, sizeof item->entry);
        memcpy(to + sizeof item->entry, item->bytes, size_in_write(item) - sizeof item->entry);
        to += size_in_write(item);
    }
    call_host(ABI_CALL_WRITE, request, len, on_written);
}

/* ---- The event loop ---- */

static const struct item *cached_item(const struct operation *operation)
{
    bool is_get = operation->kind == OPERATION_GET;
    return is_get ? rt_cache_find(operation->names, operation->names_len) : NULL;
}

/* Runs the next callback, or lets the next event in. Returns false if it can do neither. */
static bool step(void)
{
    if (is_in_flight || batch.is_committing)
        return false;
    if (batch.is_out_of_heap) {
        end_commit(FWP_FULL);
        return true;
    }
    if (!operations.first) {
        set_input_gate();
        return !rt_gates.held_stages && rt_gates_admit_next();
    }
    const struct item *item = cached_item(operations.first);
    if (!item && operations.first->kind != OPERATION_SYNC)
        return false;
    struct operation *operation = begin_callback();
    if (item)
        rt_storage_answer_from_cache(operation, item);
    else
        rt_storage_answer_sync(operation);
    end_callback(operation);
    return true;
}

static void run(void)
{
    for (; steps < MAX_STEPS && step(); steps++)
        glue_streams->pump();
    set_input_gate();
}

/* Whether the batch is to be committed before the next read. A get goes first, so that requests
 * which each read another name can still share a commit. A list must see the writes. */
static bool is_commit_due(void)
{
    if (!rt_gates.is_output_held)
        return false;
    return !operations.first || operations.first->kind != OPERATION_GET || is_batch_full() ||
           batch.reads == MAX_BATCH_READS || steps == MAX_STEPS;
}

static void end_entry(void)
{
    run();
    bool is_cut_short = steps == MAX_STEPS;
    if (!is_in_flight && !is_retrying && !batch.is_out_of_heap) {
        if (!batch.is_committing && is_commit_due()) {
            batch.is_committing = true;
            batch.part = rt_cache_list_written();
            set_input_gate();
        }
        const struct operation *read = operations.first;
        if (batch.is_committing) {
            send_part();
        } else if (read && !is_cut_short) {
            batch.reads += rt_gates.is_output_held;
            call_host(ABI_CALL_READ, &read->read, sizeof read->read + read->names_len, on_read);
        }
    }
    if (is_cut_short && !is_in_flight)
        rt_wake_soon();
    steps = 0;
}

const struct storage_calls rt_storage_calls = {.run = run, .end_entry = end_entry};

/* ---- The calls of fwp.h ---- */

static void check_caller(void)
{
    if (!(glue_storage_stages >> rt_control.stage & 1))
        rt_crash("this stage has no storage: that needs `instance: per-key` and `storage` in "
                 "chain.yaml, and is only for the last group with a stage of your own");
    if (!rt_started)
        rt_crash("storage was used in on_init, where there is no key yet; use on_start");
}

static int invalid(const char *why)
{
    fwp_log("storage: %s", why);
    return FWP_INVALID;
}

static int check_name(const char *name)
{
    check_caller();
    if (!name || !*name)
        return invalid("a name may not be empty");
    return strnlen(name, FWP_MAX_NAME + 1) > FWP_MAX_NAME ? FWP_TOO_BIG : FWP_OK;
}

/* Queues a copy of the operation, with these two strings as its `names`. */
static int start(struct queue *queue, struct operation operation, const char *prefix,
                 const char *after)
{
    size_t prefix_len = strlen(prefix), after_len = strlen(after);
    if (prefix_len > FWP_MAX_NAME || after_len > FWP_MAX_NAME)
        return FWP_TOO_BIG;
    struct operation *copy = malloc(sizeof *copy + prefix_len + after_len);
    if (!copy)
        return FWP_FULL;
    *copy = operation;
    copy->stage = rt_control.stage;
    copy->conn = rt_client_conn(rt_handled_conn);
    copy->read.prefix_len = (uint16_t)prefix_len;
    copy->names_len = (uint32_t)(prefix_len + after_len);
    memcpy(copy->names, prefix, prefix_len);
    memcpy(copy->names + prefix_len, after, after_len);
    push(queue, copy);
    set_input_gate();
    return FWP_OK;
}

int fwp_storage_get(const char *name,
                    void (*on_value)(void *context, int result, const void *value, size_t len),
                    void *context)
{
    int result = check_name(name);
    if (result != FWP_OK)
        return result;
    if (!on_value)
        return invalid("a get needs on_value");
    struct operation get = {.kind = OPERATION_GET,
                            .on_value = on_value,
                            .context = context,
                            .read = {.flags = ABI_READ_EXACT, .limit = 1}};
    return start(&operations, get, name, "");
}

int fwp_storage_list(const struct fwp_list *list)
{
    check_caller();
    if (!list->on_page)
        return invalid("a list needs on_page");
    bool is_limited = list->limit && list->limit < MAX_PAGE_ENTRIES;
    struct operation read = {
        .kind = OPERATION_LIST,
        .on_page = list->on_page,
        .context = list->context,
        .read = {.flags = list->names_only ? ABI_READ_NAMES_ONLY : 0,
                 .limit = is_limited ? (uint32_t)list->limit : MAX_PAGE_ENTRIES}};
    return start(&operations, read, list->prefix ?: "", list->after ?: "");
}

int fwp_storage_sync(void (*on_commit)(void *context, int result), void *context)
{
    check_caller();
    if (!on_commit)
        return invalid("a sync needs on_commit");
    struct operation sync = {.kind = OPERATION_SYNC, .on_commit = on_commit, .context = context};
    int result = start(rt_gates.is_output_held ? &batch.syncs : &operations, sync, "", "");
    if (result == FWP_OK && batch.handler == rt_handlers_begun)
        batch.is_unsynced = false;
    return result;
}

static int write_entry(uint16_t operation, const char *name, const void *value, size_t len)
{
    int result = check_name(name);
    if (result != FWP_OK)
        return result;
    if (len > FWP_MAX_VALUE)
        return FWP_TOO_BIG;
    if (len && !value)
        return invalid("a value with a length may not be NULL");
    batch.has_unsynced |= batch.is_unsynced && batch.handler != rt_handlers_begun;
    batch.is_unsynced = true;
    batch.handler = rt_handlers_begun;
    batch.stage = rt_control.stage;
    rt_gates.is_output_held = true;

    struct abi_entry entry = {operation, (uint16_t)strlen(name), (uint32_t)len};
    if (!batch.is_out_of_heap && !rt_cache_write(entry, name, value)) {
        /* The other writes may not be committed without this one. Dropping them now leaves the
         * stage room for fwp_storage_sync. */
        batch.is_out_of_heap = true;
        rt_cache_clear();
    }
    set_input_gate();
    return batch.is_out_of_heap ? FWP_FULL : FWP_OK;
}

int fwp_storage_put(const char *name, const void *value, size_t len)
{
    return write_entry(ABI_WRITE_PUT, name, value, len);
}

int fwp_storage_delete(const char *name)
{
    return write_entry(ABI_WRITE_DELETE, name, NULL, 0);
}
