/* Included, so that its private accounts can be checked. */
#include "stream.c"

#include "harness.h"

/* The last message may start just inside the window. */
#define MOST_IN_FLIGHT (ABI_WINDOW + ABI_SLOT + ABI_MAX_LEN)

void check_lanes(struct conn *conn)
{
    if (!conn->stream)
        return;
    for (uint32_t edge = conn->first; edge <= conn->last; edge++) {
        for (uint8_t direction = FWP_FORWARD; direction <= FWP_REPLY; direction++) {
            struct lane *lane = lane_at(conn, edge, direction);
            size_t waiting = 0;
            for (struct chunk *chunk = lane->first; chunk; chunk = chunk->next)
                waiting += chunk->end - chunk->start;
            assert(waiting == lane->waiting);
            assert(lane->unsettled < MOST_IN_FLIGHT);
            assert(lane->to_credit < MOST_IN_FLIGHT);
            assert(!lane->busy);
        }
    }
}
