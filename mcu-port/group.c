/* The runtime's platform on a board, which is linked into each group. It replaces ring.c too: the
 * inbox holds one message, and each send is a system call that the kernel copies at once. */
#include "call.h"
#include "runtime.h"

static uint64_t system_call(enum call call, const void *first, const void *second)
{
    register uint32_t r4 __asm__("r4") = call;
    register uint32_t r5 __asm__("r5") = (uint32_t)first;
    register const void *r6 __asm__("r6") = second;
    __asm__ volatile("svc 0" : "+r"(r4), "+r"(r5) : "r"(r6) : "memory");
    return (uint64_t)r5 << 32 | r4;
}

static struct abi_header *unread; /* this entry's one message, until it is released */

_Noreturn void platform_entry(void)
{
    unread = (void *)rt_inbox;
    rt_run();
}

void platform_yield(void)
{
    system_call(CALL_YIELD, NULL, NULL);
    __builtin_unreachable();
}

void platform_abort(void)
{
    system_call(CALL_ABORT, NULL, NULL);
    __builtin_unreachable();
}

uint8_t *platform_heap(size_t size)
{
    extern uint8_t rt_heap[];
    (void)size;
    return rt_heap;
}

uint64_t platform_ticks(void)
{
    return system_call(CALL_TIME, NULL, NULL);
}

uint32_t rt_inbox_end(void)
{
    return 0;
}

struct abi_header *rt_inbox_next(uint32_t end)
{
    (void)end;
    return unread;
}

void rt_inbox_release(void)
{
    unread = NULL;
}

bool rt_outbox_has_room(uint32_t len)
{
    (void)len;
    return true;
}

int rt_outbox_put(struct abi_header header, const void *data)
{
    return (int)system_call(CALL_SEND, &header, data);
}
