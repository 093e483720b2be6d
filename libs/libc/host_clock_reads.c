/* Logs where init reads the clock. What init derives from the clock is in the snapshot, so a
 * generator that it seeds gives every client the same numbers. build/init_warnings.py turns these
 * lines into warnings, and the addresses into source lines. */
#include "libc_private.h"
#include <stdio.h>

#define MAX_FRAMES 10
#define MAX_REPORTS 8
#define MAX_CHOSEN_SEED 0xffff /* a smaller seed is taken for a constant of the programmer's */

/* Logs the event with the addresses of the calls that led to it, once for each such stack. */
static void report(const char *event)
{
    static uintptr_t reported[MAX_REPORTS]; /* the sum of each stack's addresses */
    char stack[MAX_FRAMES * sizeof " 0x0123456789abcdef"] = "";
    uintptr_t sum = 0, *frame = __builtin_frame_address(0);
    /* A frame starts with the caller's frame pointer, and then the return address. Prebuilt code
     * may keep anything in that register, so the walk stays within init's part of the stack. */
    for (int depth = 0, len = 0; depth < MAX_FRAMES; depth++) {
        sum += frame[1];
        len += sprintf(stack + len, " %#lx", frame[1] - 1);
        if (frame[0] <= (uintptr_t)frame || frame[0] >= rt_init_frame || frame[0] % sizeof *frame)
            break;
        frame = (uintptr_t *)frame[0];
    }
    for (int i = 0; i < MAX_REPORTS && reported[i] != sum; i++) {
        if (!reported[i]) {
            reported[i] = sum;
            fwp_log("init %s (called from%s)", event, stack);
            break;
        }
    }
}

void rt_note_clock_read(void)
{
    if (!rt_started)
        report("read the clock, so every client starts with that time");
}

void rt_note_seed(unsigned seed)
{
    if (!rt_started && rt_clock_readers >> rt_control.stage & 1 && seed > MAX_CHOSEN_SEED)
        report("seeded rand from the clock, so every client gets the same numbers");
}

void rt_note_random_bytes(void)
{
    report("took random bytes, which are the same for every client");
}
