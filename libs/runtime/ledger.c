/* The calls with which the `caplets` stage uses the host's ledger of durable counters (see struct
 * abi_ask), and reports the requests that it refuses. That stage is alone in its group, and so is
 * stage 0. */
#include "runtime.h"

static void (*answer_handler)(const struct abi_ask *);

bool rt_ledger_ask(const struct abi_ask *ask, void (*on_answer)(const struct abi_ask *))
{
    answer_handler = on_answer;
    struct abi_header header = {.event = ABI_EVENT_LEDGER, .len = sizeof *ask};
    return rt_outbox_put(header, ask) == FWP_OK;
}

void rt_ledger_answer(const void *bytes)
{
    struct abi_ask ask;
    __builtin_memcpy(&ask, bytes, sizeof ask);
    rt_control.stage = 0;
    if (answer_handler)
        answer_handler(&ask);
    rt_control.stage = glue_stages;
}

void rt_report_refusal(int reason)
{
    rt_outbox_put(
        (struct abi_header){.kind = (uint8_t)reason, .event = ABI_EVENT_DROPPED, .conn = 1}, NULL);
}
