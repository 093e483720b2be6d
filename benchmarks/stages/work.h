/* A request starts with how many steps of work it wants. The most that fit means endless. */
#include <stdint.h>
#include <string.h>

/* A step is a tick of the time-stamp counter, since a shared machine's speed drifts by a tenth
 * within a minute. A longer gap than this was an interrupt or another's turn, and is not work. */
enum {
    LONGEST_STEP = 1000
};

static inline void work(const void *request)
{
    uint32_t steps;
    memcpy(&steps, request, sizeof steps);
    int64_t left = steps == UINT32_MAX ? INT64_MAX : steps;
    for (uint64_t last = __builtin_ia32_rdtsc(), now; left > 0; last = now)
        if ((now = __builtin_ia32_rdtsc()) - last < LONGEST_STEP)
            left -= now - last;
}
