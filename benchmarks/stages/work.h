/* A request starts with how many steps of work it wants. The most that fit means endless. */
#include <stdint.h>
#include <string.h>

static inline void work(const void *request)
{
    uint32_t steps;
    memcpy(&steps, request, sizeof steps);
    /* Each step waits for the last one's multiplications, so no compiler or alignment changes it.
     */
    for (uint64_t state = 3, left = steps == UINT32_MAX ? UINT64_MAX : steps; left; left--)
        __asm__ volatile("imul %0, %0; imul %0, %0" : "+r"(state));
}
