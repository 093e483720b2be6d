/* The platform of the `process` and `kvm` isolations, which look the same from inside. */
#include "runtime.h"

/* The linker script puts this first, where the host's trampoline enters. */
__attribute__((section(".entry"))) _Noreturn void platform_entry(void)
{
    rt_run();
}

void platform_yield(void)
{
    ((void (*)(void))ABI_YIELD)();
    __builtin_unreachable();
}

uint64_t platform_ticks(void)
{
    return __builtin_ia32_rdtsc();
}
