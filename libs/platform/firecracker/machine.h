/* What the unikernel's files ask of each other. Code and constants are mapped one to one; the
 * writable memory is at the addresses of abi.h, and lies right after the constants. */
#ifndef MACHINE_H
#define MACHINE_H

#define TOP_TABLE 0x401000    /* physical; the guest's own page tables are never mapped */
#define KERNEL_STACK 0x403000 /* the page below this, for ring 0 only */
#define DEVICE 0x30000        /* where the network device's registers are mapped */

#ifndef __ASSEMBLER__
#include "../link/link.h"

extern uint8_t code_end[], constants_end[], rt_heap[]; /* from the linker script */

static inline uint64_t physical(const volatile void *writable)
{
    return (uintptr_t)writable - ABI_STACK + (uintptr_t)constants_end;
}

/* ring0.S: sleeps until the receive queue's used index differs from net_taken. */
void machine_wait(void);

/* net.c */
void net_start(uint32_t offset_in_page);
#endif

#endif
