/* Synthetic work, shared by stages/work.c and peers/work_server.c. A request starts with a uint32_t
 * that says how many steps to spin for. UINT32_MAX asks for an endless loop. */
#include <stdint.h>
#include <string.h>

/* A step is a tick of the time-stamp counter, not a loop iteration, since a shared machine's speed
 * drifts by a tenth within a minute. A gap of LONGEST_STEP ticks or more between two readings was
 * an interrupt or another task's turn, and does not count as work. */
enum {
    LONGEST_STEP = 1000
};

static inline void work(const void *request)
{
    uint32_t steps;
    memcpy(&steps, request, sizeof steps);
    int64_t left = steps == UINT32_MAX ? INT64_MAX : steps;
    uint64_t last = __builtin_ia32_rdtsc();
    while (left > 0) {
        uint64_t now = __builtin_ia32_rdtsc();
        if (now - last < LONGEST_STEP)
            left -= now - last;
        last = now;
    }
}
