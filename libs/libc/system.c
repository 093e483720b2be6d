/* The parts of the C library that would ask an operating system. */
#include "libc_private.h"
#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <time.h>

int *__errno_location(void)
{
    static int number;
    return &number;
}

/* The name that musl uses inside. */
int *___errno_location(void) __attribute__((alias("__errno_location")));

void abort(void)
{
    rt_crash("abort was called");
}

void exit(int status)
{
    if (status)
        rt_crash("exit was called with a failing status");
    fwp_exit();
}

void __assert_fail(const char *expression, const char *file, int line, const char *function)
{
    fwp_log("%s:%d: %s: assertion failed: %s", file, line, function, expression);
    platform_abort();
}

time_t time(time_t *out)
{
    rt_note_clock_read();
    time_t now = (time_t)(fwp_wall_ns() / 1000000000);
    if (out)
        *out = now;
    return now;
}

/* Until srand asks for a repeatable sequence, rand is seeded from fwp_random on each call, so that
 * no two instances share a sequence. */
static bool is_seeded;
static unsigned rand_state;

void srand(unsigned seed)
{
    rt_note_seed(seed);
    is_seeded = true;
    rand_state = seed;
}

int rand(void)
{
    if (!is_seeded)
        fwp_random(&rand_state, sizeof rand_state);
    return rand_r(&rand_state);
}
