/* The platform of the `process` and `kvm` isolations, which look the same from inside. */
#include "../thread_pointer.h"

/* The linker script puts this first, where the host's trampoline enters. */
__attribute__((section(".entry"))) _Noreturn void platform_entry(void)
{
    set_thread_pointer();
    rt_run();
}

void platform_yield(void)
{
    ((void (*)(void))ABI_YIELD)();
    __builtin_unreachable();
}

void platform_abort(void)
{
    __builtin_trap();
}

/* The host has sized the sandbox's memory to hold the heap, which follows the globals. */
uint8_t *platform_heap(size_t size)
{
    extern uint8_t rt_heap[];
    (void)size;
    return rt_heap;
}

uint64_t platform_ticks(void)
{
#ifdef __aarch64__
    uint64_t ticks;
    __asm__ volatile("isb; mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#else
    return __builtin_ia32_rdtsc();
#endif
}
