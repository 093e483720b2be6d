/* Clocks and timers. The host gives the time on each entry into the guest, and the processor's
 * counter measures the time since. Each stage has a timer, and the host keeps one for the whole
 * group, which is set to the earliest of them. */
#include "gates.h"

static uint64_t entry_ticks, latest_ns;
static uint64_t host_timer_ns = NEVER; /* when the host's timer is due */
static bool wake_soon;
uint16_t rt_clock_readers;

void rt_time_enter(void)
{
    entry_ticks = platform_ticks();
}

static uint64_t since_entry_ns(void)
{
#ifndef ON_BOARD
    if (!rt_started)
        rt_clock_readers |= (uint16_t)(1u << rt_control.stage);
#endif
    uint64_t ticks = platform_ticks() - entry_ticks, scale = rt_control.clock.ns_per_tick;
    /* ticks * scale / 2^32, in two parts so that the product does not overflow. */
    return (ticks >> 24) * scale / 256 + ((ticks & 0xffffff) * scale >> 32);
}

uint64_t fwp_now_ns(void)
{
    uint64_t now = rt_control.clock.now_ns + since_entry_ns();
    latest_ns = now > latest_ns ? now : latest_ns;
    return latest_ns;
}

uint64_t fwp_wall_ns(void)
{
    return rt_control.clock.wall_ns + since_entry_ns();
}

static uint64_t saturating_add(uint64_t time, uint64_t delay)
{
    return delay < NEVER - time ? time + delay : NEVER;
}

/* A stage's timer holds its due time plus one, so that 0 means unset. In on_init it holds only the
 * delay plus one, to which rt_timers_start adds the time at which the instance starts. */
void fwp_set_timer(uint64_t delay_ns)
{
    glue_timers[rt_control.stage] = saturating_add((rt_started ? fwp_now_ns() : 0) + 1, delay_ns);
}

void fwp_cancel_timer(void)
{
    glue_timers[rt_control.stage] = 0;
}

void rt_timers_start(void)
{
    latest_ns = 0; /* the snapshot may come from another boot */
    for (uint32_t stage = 0; stage < glue_stages; stage++)
        if (glue_timers[stage])
            glue_timers[stage] = saturating_add(fwp_now_ns(), glue_timers[stage]);
}

bool rt_timers_fire_by(uint64_t time_ns)
{
    bool has_fired = false;
    for (uint32_t stage = 0; stage < glue_stages; stage++) {
        if (glue_timers[stage] && glue_timers[stage] <= time_ns && !rt_is_stage_held(stage)) {
            glue_timers[stage] = 0;
            rt_hook(stage, HOOK_TIMER, 0);
            has_fired = true;
        }
    }
    return has_fired;
}

void rt_timers_fire(void)
{
    host_timer_ns = NEVER;
    rt_timers_fire_by(fwp_now_ns());
}

/* Whether the stage's timer is due, and waits only for the input gate to open. */
static bool is_timer_held(uint32_t stage)
{
    return rt_is_stage_held(stage) && glue_timers[stage] <= rt_control.clock.now_ns;
}

void rt_wake_soon(void)
{
    wake_soon = true;
}

/* At the end of an entry: tells the host when to wake the group, if that has changed. */
void rt_timers_report(void)
{
    /* An immediate wake-up, which is time 0, stays requested until it has come. */
    uint64_t next = wake_soon || host_timer_ns == 0 ? 0 : NEVER;
    for (uint32_t stage = 0; stage < glue_stages; stage++)
        if (glue_timers[stage] && glue_timers[stage] < next && !is_timer_held(stage))
            next = glue_timers[stage];
#ifndef ON_BOARD
    if (glue_streams && rt_tasks_due_ns() < next)
        next = rt_tasks_due_ns();
#endif
    wake_soon = false;
    if (rt_started && next != host_timer_ns) {
        struct abi_header header = {.event = ABI_EVENT_TIMER, .len = sizeof next};
        if (rt_outbox_put(header, &next) == FWP_OK)
            host_timer_ns = next;
    }
}
