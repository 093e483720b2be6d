/* Fuzzes the real runtime, with generated glue, against hostile neighbours on both sides.
 *
 *   neighbours.c  reads the input, fills the inbox, and checks what comes out of the outbox
 *   platform.c    the rings, the yield, the heap, and the reset between inputs
 *   lanes.c       stream.c, with a check of its accounts
 *   probe.c       a stage that checks fwp.h's promises, and does what the input says
 */
#ifndef HARNESS_H
#define HARNESS_H

#include "runtime.h"
#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* ---- neighbours.c ---- */

/* The probe's choices are the input's bytes from its end backward, and then 0. */
uint8_t next_choice(void);

/* The test defines these: the stages' settings as ABI_EVENT_INIT has them, and whether the stages
 * keep no memory once their connections have closed. */
extern const char chain_settings[];
extern const size_t chain_settings_len;
extern const bool stages_free_everything;

/* ---- platform.c ---- */

/* Puts the guest back as it was before ABI_EVENT_INIT. */
void guest_reset(void);
/* Runs the guest until it yields. Returns false if it crashed on purpose instead. */
bool guest_enter(void);
extern uintptr_t stack_at_entry; /* the address of guest_enter's frame */

extern struct heap {
    size_t used, limit;
} heap;

/* ---- lanes.c ---- */

void check_lanes(struct conn *conn);

#endif
