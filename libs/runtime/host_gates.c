/* Takes up the work that has waited for one of the gates; see gates.h. Under steady writes each
 * gate closes again soon, so connections are served round-robin. */
#include "gates.h"

struct gates rt_gates;

/* Pumps the connections after `start` that wait for the output gate. */
static void release_after(struct conn *start, struct conn **last_served)
{
    for (struct conn *conn = start; (conn = rt_conn_after(conn));) {
        if (!conn->waits_for_output_gate)
            continue;
        if (rt_outbox_has_room(ABI_MAX_LEN))
            *last_served = conn;
        conn->waits_for_output_gate = false;
        glue_streams->mark_ready(conn);
        glue_streams->pump();
    }
}

void rt_gates_release_output(void)
{
    static struct conn *last_served; /* with room in the outbox; those after it go first */
    rt_gates.is_output_held = rt_gates.has_dependent_output = false;
    if (rt_gates.has_waiting_output) {
        rt_gates.has_waiting_output = false;
        release_after(last_served, &last_served);
        release_after(NULL, &last_served);
    }
    if (rt_gates.owes_exit) {
        rt_gates.owes_exit = false;
        rt_outbox_put((struct abi_header){.event = ABI_EVENT_EXIT, .more = true}, NULL);
    }
}

/* A lap is the stages' overdue tasks and timers, and then one pass over the connections. */
static bool admit_in_lap(void)
{
    static bool is_in_lap;
    static struct conn *cursor;
    for (;;) {
        if (!is_in_lap) {
            is_in_lap = rt_gates.has_waiting_input;
            rt_gates.has_waiting_input = false;
            if (rt_tasks_run_event() || rt_timers_fire_by(rt_control.clock.now_ns))
                return true;
            if (!is_in_lap)
                return false;
        }
        while ((cursor = rt_conn_after(cursor))) {
            if (cursor->waits_for_input_gate) {
                cursor->waits_for_input_gate = false;
                glue_streams->mark_ready(cursor);
                return true;
            }
        }
        is_in_lap = false;
    }
}

bool rt_gates_admit_next(void)
{
    if (rt_gates.owes_settings) {
        rt_gates.owes_settings = false;
        rt_hook_all(HOOK_SETTINGS);
        return true;
    }
    if (admit_in_lap())
        return true;
    if (!rt_gates.owes_notice)
        return false;
    rt_gates.owes_notice = false;
    rt_notice_receive();
    return true;
}
