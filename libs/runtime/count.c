/* The counts that stages report to the host: refused messages for `edgectl status`, and traffic for
 * `edgectl flows`. */
#include "runtime.h"

static uint32_t dropped; /* since the last report, which each entry ends with */

void fwp_drop(const struct fwp_msg *msg)
{
    (void)msg;
    dropped++;
}

void rt_drops_report(void)
{
    /* In this event, `conn` carries the count. */
    struct abi_header header = {.event = ABI_EVENT_DROPPED, .conn = dropped};
    if (dropped && rt_outbox_put(header, NULL) == FWP_OK)
        dropped = 0;
}

int fwp_count(uint32_t id, enum fwp_direction direction, uint64_t messages, uint64_t bytes)
{
    const struct conn *conn = rt_conn(id);
    if (!conn)
        return FWP_NO_CONN;
    struct abi_count count = {conn->peer, messages, bytes};
    struct abi_header header = {.event = ABI_EVENT_COUNT,
                                .direction = direction == FWP_REPLY ? ABI_REPLY : ABI_FORWARD,
                                .conn = rt_control.stage,
                                .len = sizeof count};
    return rt_outbox_put(header, &count);
}
