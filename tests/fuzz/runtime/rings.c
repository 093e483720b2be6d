/* The host's ends of the rings, and the checks that hold after every entry. */
#include "harness.h"
#include <sanitizer/asan_interface.h>

bool has_ended, is_exiting;

static uint32_t slots_for(uint32_t len)
{
    return (ABI_HEADER_SIZE + len + ABI_SLOT - 1) / ABI_SLOT;
}

static struct abi_header *slot(uint8_t *ring, uint32_t index)
{
    return (void *)(ring + index % ABI_RING_SLOTS * ABI_SLOT);
}

/* Only a message's own bytes can be read, so that ASan sees a read past its end. */
static struct abi_header *claim(uint32_t slots, uint32_t len)
{
    struct abi_header *header = slot(rt_inbox, rt_control.inbox_head);
    ASAN_POISON_MEMORY_REGION(header, slots * ABI_SLOT);
    ASAN_UNPOISON_MEMORY_REGION(header, sizeof *header + len);
    rt_control.inbox_head += slots;
    return header;
}

bool host_push(struct abi_header header, const void *data, size_t given)
{
    uint32_t need = slots_for(header.len);
    uint32_t to_end = ABI_RING_SLOTS - rt_control.inbox_head % ABI_RING_SLOTS;
    uint32_t pad = need > to_end ? to_end : 0;
    if (rt_control.inbox_head - rt_control.inbox_tail + pad + need > ABI_RING_SLOTS)
        return false;
    if (pad)
        *claim(pad, 0) = (struct abi_header){.event = ABI_EVENT_PAD};
    if (speaks_http_to_backends && header.event == ABI_EVENT_DATA && rt_is_backend(header.conn))
        requests_note_answer(header.conn);
    struct abi_header *to = claim(need, header.len);
    *to = header;
    memcpy(to + 1, data, given);
    memset((uint8_t *)(to + 1) + given, 'a', header.len - given);
    return true;
}

/* A host ends a group for these mistakes, so a neighbour must not be able to cause them. */
static void check_sent(const struct abi_header *header)
{
    assert(header->len <= ABI_MAX_LEN && header->direction <= FWP_REPLY);
    switch (header->event) {
    case ABI_EVENT_OPEN:
        assert(rt_is_backend(header->conn) || header->len >= ABI_PEER_SIZE);
        /* fall through */
    case ABI_EVENT_DATA:
    case ABI_EVENT_END:
    case ABI_EVENT_CLOSE:
    case ABI_EVENT_CREDIT:
        assert(header->conn);
        assert(!rt_is_backend(header->conn) || header->direction == FWP_FORWARD);
        break;
    case ABI_EVENT_CAPTURE:
        assert(rt_control.capture && header->conn);
        break;
    case ABI_EVENT_CALL:
        assert(glue_storage && (header->kind == ABI_CALL_READ || header->kind == ABI_CALL_WRITE));
        break;
    case ABI_EVENT_EXIT:
        has_ended |= !header->more;
        is_exiting = true;
        break;
    default:
        assert(header->event == ABI_EVENT_TIMER || header->event == ABI_EVENT_LOG ||
               header->event == ABI_EVENT_COUNT || header->event == ABI_EVENT_DROPPED ||
               header->event == ABI_EVENT_RESPONSE || header->event == ABI_EVENT_IDLE);
    }
}

static void check_outbox(uint32_t from)
{
    assert(rt_control.outbox_head - rt_control.outbox_tail <= ABI_RING_SLOTS);
    for (uint32_t at = from; at != rt_control.outbox_head;) {
        const struct abi_header *header = slot(rt_outbox, at);
        if (header->event == ABI_EVENT_PAD) {
            at += ABI_RING_SLOTS - at % ABI_RING_SLOTS;
        } else {
            check_sent(header);
            if (speaks_http_to_backends && rt_is_backend(header->conn))
                requests_check(header);
            store_on_sent(header, at);
            on_sent(header);
            at += slots_for(header->len);
        }
    }
}

void host_run(bool empties_outbox)
{
    if (has_ended)
        return;
    if (empties_outbox)
        rt_control.outbox_tail = rt_control.outbox_head;
    uint32_t inbox_tail = rt_control.inbox_tail, outbox_head = rt_control.outbox_head;
    bool has_input = inbox_tail != rt_control.inbox_head;
    bool has_yielded = guest_enter();
    check_outbox(outbox_head);
    /* The crashes that are meant: a datagram connection cannot wait for room to be passed on, and a
     * stage cannot always be told of a failed write. */
    assert(has_yielded || !rt_outbox_has_room(ABI_PEER_SIZE) || store_may_crash_guest());
    has_ended |= !has_yielded;
    if (has_ended)
        return;
    assert(!has_input || !empties_outbox || rt_control.inbox_tail != inbox_tail);
    for (struct conn *conn = NULL; (conn = rt_conn_after(conn));)
        check_lanes(conn);
}

void host_start(void)
{
    uint8_t body[ABI_INIT_SIZE + MAX_SETTINGS] = {0};
    guest_reset();
    requests_reset();
    store_reset();
    has_ended = is_exiting = false;
    heap.limit = MAX_HEAP;
    memcpy(body + ABI_INIT_SIZE, chain_settings, chain_settings_len);
    uint32_t len = ABI_INIT_SIZE + chain_settings_len;
    host_push((struct abi_header){.event = ABI_EVENT_INIT, .len = len}, body, len);
    if (glue_storage)
        host_push((struct abi_header){ABI_KEY_NAME, ABI_EVENT_KEY, .len = ABI_MAX_KEY}, "", 0);
    host_push((struct abi_header){.event = ABI_EVENT_START, .len = ABI_SEED_SIZE}, body,
              ABI_SEED_SIZE);
    host_run(true);
    assert(!has_ended);
}
