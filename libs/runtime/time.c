/* Clocks and timers. The host gives the time on each entry, and the processor's counter carries it
 * on from there. The host keeps one timer for the whole group. */
#include "runtime.h"

static uint64_t entry_ticks, latest_ns;
static uint64_t host_timer_ns = NEVER; /* the wake-up that the host holds */
static bool wake_soon;

void rt_time_enter(void)
{
    entry_ticks = platform_ticks();
}

static uint64_t since_entry_ns(void)
{
    uint64_t ticks = platform_ticks() - entry_ticks, scale = rt_control.clock.ns_per_tick;
    return (ticks >> 24) * scale / 256 + ((ticks & 0xffffff) * scale >> 32);
}

uint64_t fwp_now_ns(void)
{
    uint64_t now = rt_control.clock.now_ns + since_entry_ns();
    return latest_ns = now > latest_ns ? now : latest_ns;
}

uint64_t fwp_wall_ns(void)
{
    return rt_control.clock.wall_ns + since_entry_ns();
}

/* A timer holds its due time plus one, so that 0 means unset. */
static uint64_t saturating_add(uint64_t time, uint64_t delay)
{
    return delay < NEVER - time ? time + delay : NEVER;
}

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

void rt_timers_fire(void)
{
    uint64_t now = fwp_now_ns();
    host_timer_ns = NEVER;
    for (uint32_t stage = 0; stage < glue_stages; stage++) {
        if (glue_timers[stage] && glue_timers[stage] <= now) {
            glue_timers[stage] = 0;
            rt_hook(stage, HOOK_TIMER, 0);
        }
    }
}

void rt_wake_soon(void)
{
    wake_soon = true;
}

void rt_timers_report(void)
{
    /* A wake-up for on_drain stands until it has come. */
    uint64_t next = wake_soon || host_timer_ns == 0 ? 0 : NEVER;
    for (uint32_t stage = 0; stage < glue_stages; stage++)
        if (glue_timers[stage] && glue_timers[stage] < next)
            next = glue_timers[stage];
    wake_soon = false;
    if (rt_started && next != host_timer_ns) {
        struct abi_header header = {.event = ABI_EVENT_TIMER, .len = sizeof next};
        if (rt_outbox_put(header, &next) == FWP_OK)
            host_timer_ns = next;
    }
}
