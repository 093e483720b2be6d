/* The guest's ends of its two rings. The host may rewind an empty ring while the guest is not
 * running, so every index is read from the control block. */
#include "runtime.h"
#include <stdatomic.h>
#include <string.h>

/* Outbox slots, of ABI_SLOT bytes each, that a message must leave free, so that more urgent
 * messages still fit. Data leaves room for control messages such as logs and closes, which leave
 * room for a timer or an exit. */
#define DATA_RESERVE 64
#define CONTROL_RESERVE 16

static struct abi_header *unreleased; /* the result of rt_inbox_next, until rt_inbox_release */

static uint32_t slots_for(uint32_t len)
{
    return (ABI_HEADER_SIZE + len + ABI_SLOT - 1) / ABI_SLOT;
}

static struct abi_header *slot(uint8_t *ring, uint32_t index)
{
    return (void *)(ring + index % ABI_RING_SLOTS * ABI_SLOT);
}

static uint32_t load(_Atomic uint32_t *index)
{
    return atomic_load_explicit(index, memory_order_acquire);
}

static void store(_Atomic uint32_t *index, uint32_t value)
{
    atomic_store_explicit(index, value, memory_order_release);
}

uint32_t rt_inbox_end(void)
{
    return load(&rt_control.inbox_head);
}

struct abi_header *rt_inbox_next(uint32_t end)
{
    uint32_t tail = load(&rt_control.inbox_tail);
    if (tail != end && slot(rt_inbox, tail)->event == ABI_EVENT_PAD) {
        tail += ABI_RING_SLOTS - tail % ABI_RING_SLOTS;
        store(&rt_control.inbox_tail, tail);
    }
    unreleased = tail == end ? NULL : slot(rt_inbox, tail);
    return unreleased;
}

void rt_inbox_release(void)
{
    if (unreleased)
        store(&rt_control.inbox_tail, load(&rt_control.inbox_tail) + slots_for(unreleased->len));
    unreleased = NULL;
}

/* Whether a message of this length fits, even after padding to the ring's end. The padding is
 * shorter than the message, so twice the message's slots are enough. A caller asks about data with
 * ABI_MAX_LEN, and about a control message with any other length. */
bool rt_outbox_has_room(uint32_t len)
{
    uint32_t used = load(&rt_control.outbox_head) - load(&rt_control.outbox_tail);
    uint32_t reserve = len == ABI_MAX_LEN ? DATA_RESERVE : CONTROL_RESERVE;
    return used + 2 * slots_for(len) + reserve <= ABI_RING_SLOTS;
}

static uint32_t reserve_for(uint8_t event)
{
    if (event == ABI_EVENT_TIMER || event == ABI_EVENT_EXIT)
        return 0;
    return event == ABI_EVENT_DATA ? DATA_RESERVE : CONTROL_RESERVE;
}

int rt_outbox_put(struct abi_header header, const void *data)
{
    uint32_t head = load(&rt_control.outbox_head);
    uint32_t need = slots_for(header.len), to_end = ABI_RING_SLOTS - head % ABI_RING_SLOTS;
    uint32_t pad = need > to_end ? to_end : 0; /* a message never wraps */
    uint32_t reserve = reserve_for(header.event);
    if (head - load(&rt_control.outbox_tail) + pad + need + reserve > ABI_RING_SLOTS)
        return FWP_FULL;
    if (pad)
        *slot(rt_outbox, head) = (struct abi_header){.event = ABI_EVENT_PAD};
    struct abi_header *to = slot(rt_outbox, head + pad);
    *to = header;
    if (header.len)
        memcpy(to + 1, data, header.len);
    store(&rt_control.outbox_head, head + pad + need);
    return FWP_OK;
}
