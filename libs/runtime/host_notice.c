/* The notice that the host gives before it ends an idle instance, and the stages' on_idle hooks. */
#include "gates.h"

#define MAX_STAGES 16 /* in a group, as many as a uint16_t has bits */

bool rt_has_notice;

/* Only fwp_set_on_idle_ refers to the hooks, so a group without any has no room for them. */
static void (*hooks[MAX_STAGES])(void);
static void (*run_hooks)(void);

static void call_hook(void *unused)
{
    (void)unused;
    hooks[rt_control.stage]();
}

static void call_hooks(void)
{
    for (uint32_t stage = 0; stage < glue_stages; stage++)
        if (hooks[stage])
            rt_callback(stage, 0, call_hook, NULL);
}

void fwp_set_on_idle_(void (*on_idle)(void))
{
    if (rt_started)
        rt_crash("the idle hook must be set in init");
    hooks[rt_control.stage] = on_idle;
    run_hooks = call_hooks;
}

void rt_notice_ask(void)
{
    if (run_hooks)
        rt_outbox_put((struct abi_header){.event = ABI_EVENT_IDLE}, NULL);
}

void rt_notice_receive(void)
{
    if (rt_has_notice)
        return;
    if (rt_gates.held_stages) {
        rt_gates.owes_notice = true;
        return;
    }
    rt_has_notice = true;
    if (run_hooks)
        run_hooks();
    if (rt_on_client_gone)
        rt_on_client_gone();
    rt_wind_down();
}
