/* The thread pointer, through which code reaches thread-local variables. A guest has one thread, so
 * those variables are used where they were loaded, among the globals. The linker script works out
 * the address that the processor's ABI then requires of the pointer. */
#ifndef THREAD_POINTER_H
#define THREAD_POINTER_H

#include "runtime.h"

#pragma GCC visibility push(hidden)
extern uint8_t thread_locals[], thread_locals_end[];
extern uintptr_t thread_pointer[];
#pragma GCC visibility pop

static inline bool has_thread_locals(void)
{
    return (uintptr_t)thread_locals_end - (uintptr_t)thread_locals > 0;
}

#ifdef __x86_64__
/* Fills in the words at the thread pointer that compiled code reads: the pointer itself, and at
 * %fs:0x28 the stack protector's canary, whose bytes are those at which string functions stop. */
static inline void fill_thread_control_block(void)
{
    if (!thread_pointer[0]) { /* so that only init writes to the page */
        thread_pointer[0] = (uintptr_t)thread_pointer;
        thread_pointer[5] = 0xff0a0d00ff0a0d00;
    }
}
#endif

/* Call this on each entry, since the host wipes the register. */
static inline void set_thread_pointer(void)
{
    if (!has_thread_locals())
        return;
#ifdef __x86_64__
    fill_thread_control_block();
    __asm__ volatile("wrfsbase %0" : : "r"(thread_pointer) : "memory");
#else
    __asm__ volatile("msr tpidr_el0, %0" : : "r"(thread_pointer) : "memory");
#endif
}

#endif
