/* The interface between the files of the `firecracker` platform, a unikernel: ring0.S boots it,
 * memory.c maps its memory, and net.c drives its one device. Code and constants are
 * identity-mapped. The writable memory has the virtual addresses of abi.h, and physically lies
 * right after the constants. */
#ifndef MACHINE_H
#define MACHINE_H

#define TOP_TABLE 0x401000    /* the top page table's physical address; no table is ever mapped */
#define KERNEL_STACK 0x403000 /* the top of ring 0's stack, which is one page */
#define DEVICE 0x30000        /* where the network device's registers are mapped */

#ifndef __ASSEMBLER__
#include "../link/link.h"

extern uint8_t code_end[], constants_end[], rt_heap[]; /* from the linker script */

/* The physical address of a byte of the writable memory. */
static inline uint64_t physical(const volatile void *writable)
{
    return (uintptr_t)writable - ABI_STACK + (uintptr_t)constants_end;
}

/* ring0.S: sleeps until the next interrupt. Returns at once if net_interrupted is set, or if the
 * receive queue's used index differs from net_taken. */
void machine_wait(void);

/* net.c */
void net_start(uint32_t offset_in_page);
#endif

#endif
