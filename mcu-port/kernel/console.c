/* Lines for the operator: logs, crashes and counts. */
#include "kernel.h"

#define REPORT_EVERY_NS 1000000000

static uint32_t counts[COUNT_KINDS];
static uint64_t next_report_ns;
static bool has_new_counts;

void print(const char *text)
{
    while (*text)
        board_print(*text++);
}

/* Prints a stage's text as printable ASCII, so that it cannot end the line or steer a terminal. */
void print_sanitized(const char *text, size_t len)
{
    for (; len--; text++)
        board_print(*text >= ' ' && *text <= '~' ? *text : '?');
}

void print_number(uint32_t number, uint32_t base)
{
    if (number >= base)
        print_number(number / base, base);
    board_print("0123456789abcdef"[number % base]);
}

/* Prints one word of a list that is separated by spaces. */
static void print_word(const char *words, uint32_t index)
{
    for (; *words; words++)
        if (*words == ' ')
            index--;
        else if (!index)
            board_print(*words);
}

/* Prints a stage's name. `stage` is an index in the group, which the group wrote and so may be out
 * of range. */
void print_stage(int group, uint32_t stage)
{
    static const char names[] = STAGE_NAMES;
    print_word(names, groups[group].first_stage + (stage < groups[group].stages ? stage : 0));
}

void halt(const char *why)
{
    print("halted: ");
    print(why);
    print("\n");
    for (;;)
        cpu_wait(0);
}

void add_count(enum count which, uint32_t by)
{
    counts[which] += by;
    has_new_counts = true;
}

uint64_t console_maintain(void)
{
    static const char names[] = COUNT_NAMES;
    if (!has_new_counts || board_now_ns() < next_report_ns)
        return has_new_counts ? next_report_ns : NEVER;
    print("counts:");
    for (uint32_t i = 0; i < COUNT_KINDS; i++) {
        if (!counts[i])
            continue;
        print(i > FILTERED && i <= LAST_TOKEN_COUNT ? " token_" : " ");
        print_word(names, i);
        print("=");
        print_number(counts[i], 10);
    }
    print("\n");
    has_new_counts = false;
    next_report_ns = board_now_ns() + REPORT_EVERY_NS;
    return NEVER;
}
