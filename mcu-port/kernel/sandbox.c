/* Manages a group's memory, runs the group, and serves its system calls (call.h). Nothing that the
 * group has written is trusted. */
#include "call.h"
#include "kernel.h"

/* The frame that the processor pushes for an exception, and pops to enter a group. */
enum {
    FRAME_WORDS = 8,
    FRAME_PC = 6,
    FRAME_STATUS = 7,
    THUMB = 1 << 24
};

static uint64_t used_ns[GROUPS]; /* in this turn */
static uint16_t has_overrun;     /* a bit for each group */

void sandbox_restore(int index)
{
    const struct group *group = &groups[index];
    memset(group->ram, 0, (size_t)(group->ram_end - group->ram));
    memcpy(group->state, group->globals, group->globals_len);
}

/* Swaps the client in RAM with the one that is parked in this slot. Only a group's state outlasts a
 * yield, so the rest of its RAM is wiped. */
void sandbox_swap(int slot)
{
    for (const struct group *group = groups; group < groups + GROUPS; group++) {
        size_t words = (size_t)((uint32_t *)group->ram_end - group->state);
        uint32_t *parked = group->parked + (size_t)(slot - 1) * words;
        memset(group->ram, 0, (size_t)((uint8_t *)group->state - group->ram));
        for (size_t i = 0; i < words; i++) {
            uint32_t word = parked[i];
            parked[i] = group->state[i];
            group->state[i] = word;
        }
    }
}

/* cpu_limit covers all that one packet or timer leads to, so two groups cannot loop together. */
void sandbox_new_turn(void)
{
    memset(used_ns, 0, sizeof used_ns);
    has_overrun = 0;
}

bool sandbox_has_time(int index)
{
    return !(has_overrun >> index & 1);
}

void sandbox_put(int index, struct abi_header header, const void *data)
{
    struct abi_header *inbox = (void *)(groups[index].control + 1);
    *inbox = header;
    memcpy(inbox + 1, data, header.len);
}

static bool is_within(uintptr_t at, size_t len, const uint8_t *start, const uint8_t *end)
{
    return at >= (uintptr_t)start && at <= (uintptr_t)end && len <= (uintptr_t)end - at;
}

static bool is_in_group(const struct group *group, uintptr_t at, size_t len)
{
    return !len || is_within(at, len, group->ram, group->ram_end) ||
           is_within(at, len, group->flash, group->flash_end);
}

/* Returns false, for its caller to return. */
static bool report_crash(int index, const struct context *context, const char *why,
                         uint32_t address)
{
    const struct group *group = &groups[index];
    print("error: stage ");
    print_stage(index, group->control->stage);
    print(" ");
    print(why);
    if (address) {
        print(" at 0x");
        print_number(address, 16);
    }
    if (is_in_group(group, (uintptr_t)context->stack, 4 * FRAME_WORDS)) {
        print(", in code at 0x");
        print_number(context->stack[FRAME_PC], 16);
    }
    print("\n");
    add_count(CRASHED, 1);
    return false;
}

/* Enters the group on an empty stack. Returns true when it yields, or false if it crashes. */
static bool run_until_yield(int index, uint64_t start_ns)
{
    const struct group *group = &groups[index];
    struct context context = {.stack = (uint32_t *)group->control - FRAME_WORDS};
    memset(context.stack, 0, 4 * FRAME_WORDS);
    context.stack[FRAME_PC] = group->entry & ~1u;
    context.stack[FRAME_STATUS] = THUMB;
    for (;;) {
        int cause = cpu_enter(&context);
        uint64_t now = board_now_ns();
        uint32_t address = 0;
        struct abi_header header;
        if (cause != CPU_CALL && cause != CPU_TICK) {
            const char *why = cpu_fault(&address);
            return report_crash(index, &context, why, address);
        }
        if (used_ns[index] + now - start_ns > CPU_LIMIT_NS) {
            has_overrun |= 1 << index;
            return report_crash(index, &context, "ran past its cpu_limit without yielding", 0);
        }
        if (cause == CPU_TICK)
            continue;
        switch (context.r4) {
        case CALL_YIELD:
            return true;
        case CALL_TIME:
            context.r4 = (uint32_t)now;
            context.r5 = (uint32_t)(now >> 32);
            break;
        case CALL_SEND:
            address = context.r5;
            if (!is_in_group(group, address, sizeof header))
                return report_crash(index, &context, "sent what is not its own", address);
            memcpy(&header, (void *)address, sizeof header);
            address = context.r6;
            if (!is_in_group(group, address, header.len))
                return report_crash(index, &context, "sent what is not its own", address);
            context.r4 = (uint32_t)instance_handle_output(index, header, (void *)address);
            break;
        default:
            return report_crash(index, &context, "aborted", 0);
        }
    }
}

bool sandbox_run(int index)
{
    uint64_t start_ns = board_now_ns(), wall_ns = board_wall_ns ? board_wall_ns() : 0;
    /* A group's ticks are CALL_TIME's nanoseconds, so the scale is 1. */
    groups[index].control->clock = (struct abi_clock){start_ns, wall_ns, 1ull << 32};
    cpu_protect(&groups[index]);
    cpu_tick(true);
    bool has_yielded = run_until_yield(index, start_ns);
    cpu_tick(false);
    used_ns[index] += board_now_ns() - start_ns;
    return has_yielded;
}
