/* The guest's end of the link that abi.h describes, which both microVM platforms use. Host and
 * guest take turns: the host sends the inbox's new slots, and the guest runs and sends back the
 * outbox's. */
#ifndef LINK_H
#define LINK_H

#include "runtime.h"

struct datagram {
    struct abi_link link;
    uint8_t body[ABI_LINK_SLOTS * ABI_SLOT];
};

/* The platform provides these. wire_receive waits for a datagram, and returns its length. */
size_t wire_receive(struct datagram *datagram);
void wire_send(const struct datagram *datagram, size_t len);
extern uintptr_t link_program, link_stack; /* the lowest addresses of the program and the stack */

/* Whether it is the guest's turn, in which the only datagram that the host sends is a probe. */
extern volatile bool link_running;

/* link_serve waits for the host's turn to end, and enters the runtime. link_yield ends the guest's
 * turn, and then does the same. Call both on an empty stack. */
_Noreturn void link_serve(void);
_Noreturn void link_yield(void);

/* Sends what the outbox holds, and keeps the turn. */
void link_checkpoint(void);

/* Sends what the outbox holds, then the fault. Call it on a stack that has room. */
_Noreturn void link_fault(uint64_t cause, uint64_t address, uint64_t instruction, uint64_t frame);

#define LINK_STACK_SIZE (ABI_CONTROL - ABI_STACK)

#endif
