/* The host's side of storage, for a store of a few names. It answers late, busy or with a failure
 * as the input says, and checks the two gates and the values that the probe reads. */
#include "harness.h"

enum reply {
    LATER = 4,
    BUSY,
    FULL,
    FAILED,
    REPLIES, /* any lower number is a success */
};

struct map {
    struct stored values[STORE_NAMES];
};

static struct store {
    struct map committed, staged, seen; /* the last is what the probe should read */
    bool is_spoilt;                     /* an answer was forged, or the heap ran out */
    bool has_uncommitted, is_answer_due, is_in_transaction, has_part_failed, has_failed;
    uint32_t held_from; /* the outbox's index at the first write that is not committed */
    struct abi_header call;
} store;
static uint8_t request[ABI_MAX_LEN], answer[ABI_MAX_LEN];

void store_reset(void)
{
    store = (struct store){0};
}

void store_spoil(void)
{
    store.is_spoilt = true;
}

bool store_may_crash_guest(void)
{
    return store.has_failed || store.is_spoilt;
}

/* ---- Checks ---- */

void store_note_write(unsigned name, struct stored value)
{
    store.seen.values[name] = value;
    if (!store.has_uncommitted)
        store.held_from = rt_control.outbox_head;
    store.has_uncommitted = true;
}

void store_check_value(unsigned name, int result, const uint8_t *value, size_t len)
{
    struct stored expected = store.seen.values[name];
    if (store.is_spoilt || result == FWP_FAILED)
        return;
    assert(result == (expected.is_present ? FWP_OK : FWP_NOT_FOUND) && len == expected.len);
    assert(!len || (value[0] == expected.byte && value[len - 1] == expected.byte && !value[len]));
}

void store_check_input(void)
{
    assert(store.is_spoilt || !(store.is_answer_due || store.is_in_transaction));
}

void store_on_sent(const struct abi_header *header, uint32_t index)
{
    /* A close is left out, since the runtime itself refuses connections and passes requests on. */
    bool is_output = header->event == ABI_EVENT_DATA || header->event == ABI_EVENT_END ||
                     header->event == ABI_EVENT_OPEN || header->event == ABI_EVENT_EXIT;
    if (is_output && store.has_uncommitted && !store.is_spoilt)
        assert((int32_t)(index - store.held_from) < 0);
    if (header->event == ABI_EVENT_CALL) {
        assert(store.is_spoilt || !store.is_answer_due);
        store.is_answer_due = true;
        store.call = *header;
        memcpy(request, header + 1, header->len);
    }
}

/* ---- Answers ---- */

static void stage_part(void)
{
    for (const uint8_t *at = request + 1; at < request + store.call.len;) {
        struct abi_entry entry;
        memcpy(&entry, at, sizeof entry);
        at += sizeof entry;
        assert(entry.name_len == 1 && (unsigned)(*at - 'a') < STORE_NAMES);
        store.staged.values[*at - 'a'] = (struct stored){
            entry.operation == ABI_WRITE_PUT, entry.value_len ? at[1] : 0, entry.value_len};
        at += 1 + entry.value_len;
        assert(at <= request + store.call.len);
    }
}

static void write_part(uint8_t status)
{
    stage_part();
    store.has_part_failed |= status != ABI_ANSWER_OK;
    store.is_in_transaction = request[0];
    if (store.is_in_transaction)
        return;
    if (store.has_part_failed) {
        store.staged = store.seen = store.committed;
        store.has_failed = true;
    }
    for (unsigned name = 0; name < STORE_NAMES && !store.is_spoilt; name++) {
        struct stored staged = store.staged.values[name], seen = store.seen.values[name];
        assert(staged.is_present == seen.is_present && staged.len == seen.len);
    }
    store.committed = store.staged;
    store.has_uncommitted = store.has_part_failed = false;
}

/* Adds the entries that a read asks for to the answer, and returns its length. */
static size_t read_entries(struct abi_listing *listing)
{
    struct abi_read read;
    memcpy(&read, request, sizeof read);
    size_t len = sizeof *listing;
    for (uint8_t name = 'a'; name < 'a' + STORE_NAMES; name++) {
        struct stored value = store.committed.values[name - 'a'];
        struct abi_entry entry = {.name_len = 1, .value_len = value.len};
        if (!value.is_present || (read.prefix_len && request[sizeof read] != name))
            continue;
        if ((listing->has_more = len + sizeof entry + 1 + value.len > sizeof answer))
            break;
        memcpy(answer + len, &entry, sizeof entry);
        answer[len + sizeof entry] = name;
        memset(answer + len + sizeof entry + 1, value.byte, value.len);
        len += sizeof entry + 1 + value.len;
        listing->count++;
    }
    return len;
}

void store_answer(void)
{
    static const uint8_t statuses[REPLIES] = {
        [BUSY] = ABI_ANSWER_BUSY, [FULL] = ABI_ANSWER_FULL, [FAILED] = ABI_ANSWER_FAILED};
    enum reply reply = store.is_answer_due ? next_choice() % REPLIES : LATER;
    if (reply == LATER)
        return;
    bool is_write = store.call.kind == ABI_CALL_WRITE;
    struct abi_listing listing = {.limit = reply % 2 ? 1024 : 1 << 20};
    struct abi_header header = store.call;
    header.more = statuses[reply];
    header.len = header.more ? 0 : is_write ? sizeof listing : read_entries(&listing);
    memcpy(answer, &listing, sizeof listing);
    if (!host_push(header, answer, header.len))
        return;
    store.is_answer_due = false;
    if (is_write && reply != BUSY)
        write_part(header.more);
}
