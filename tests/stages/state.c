/* Holds a table of `pages` pages that init fills, and `blank` more that init leaves untouched. Its
 * commands write to them, list what differs from the snapshot, or attack the sharing. */
#include "command.h"
#include <runtime.h>
#include <signal.h>
#include <sys/syscall.h>

#define WORDS (ABI_PAGE / 8) /* in a page */

static volatile uint64_t *table;
static uint64_t filled_pages, all_pages;

static uint64_t original(uint64_t word)
{
    return word < filled_pages * WORDS ? word * 0x9e3779b97f4a7c15 | 1 : 0;
}

static void on_init(void)
{
    filled_pages = strtoull(fwp_setting("pages"), NULL, 10);
    all_pages = filled_pages + strtoull(fwp_setting("blank"), NULL, 10);
    /* A page at each end keeps the allocator's records off the table's pages. */
    table = (void *)(((uintptr_t)malloc((all_pages + 2) * ABI_PAGE) + ABI_PAGE) & -ABI_PAGE);
    for (uint64_t word = 0; word < filled_pages * WORDS; word++)
        table[word] = original(word);
}

/* Replies with how many words of these pages differ from the snapshot, and by how much in all. */
static void compare(uint32_t conn, uint64_t first, uint64_t end)
{
    uint64_t changed = 0, sum = 0;
    for (uint64_t word = first * WORDS; word < end * WORDS; word++) {
        uint64_t difference = table[word] - original(word);
        changed += difference != 0;
        sum += difference;
    }
    say(conn, "%lu %lu", changed, sum);
}

/* Makes a system call from `site`, which is such an instruction in the trampoline. */
static void call_at(uint64_t site, uint64_t number, const uint64_t *arguments)
{
#ifdef __aarch64__
    __asm__ volatile(
        "mov x8, %1; mov x9, %0; mov x10, %2; ldp x0, x1, [x10]; ldp x2, x3, [x10, 16];"
        "ldp x4, x5, [x10, 32]; br x9"
        :
        : "r"(site), "r"(number), "r"(arguments)
        : "x0", "x1", "x2", "x3", "x4", "x5", "x8", "x9", "x10", "memory");
#else
    __asm__ volatile("mov (%2), %%rdi; mov 8(%2), %%rsi; mov 16(%2), %%rdx; mov 24(%2), %%r10;"
                     "mov 32(%2), %%r8; mov 40(%2), %%r9; jmp *%0"
                     :
                     : "c"(site), "a"(number), "b"(arguments)
                     : "rdi", "rsi", "rdx", "r10", "r8", "r9", "memory");
#endif
}

#ifndef __aarch64__
/* Takes a real fault on `word`, and reports another at `site` with the stack pointer at the frame
 * that the real one left. If the trampoline returned through that frame, this would return. */
static void forge_fault(uint64_t site, volatile uint64_t *word)
{
    static volatile bool has_forged;
    *word = 1;
    if (has_forged)
        return;
    has_forged = true;
    /* The frame starts with an address in the trampoline, and a call has left another below it. */
    uint64_t *frame = (void *)ABI_FAULT_STACK;
    while (frame[0] / ABI_PAGE != ABI_YIELD / ABI_PAGE)
        frame++;
    frame++;
    __asm__ volatile("mov %1, %%rsp; jmp *%0"
                     :
                     : "c"(site), "b"(frame), "a"(SYS_getppid), "D"(SIGSEGV),
                       "S"(word + 100 * WORDS), "d"(ABI_IMAGE)
                     : "memory");
}
#endif

/* A message is a command letter, seven spare bytes, and 64-bit arguments. */
static void on_message(struct fwp_msg *msg)
{
    static uint64_t arguments[1000];
    size_t len = msg->len / 8 - 1;
    memcpy(arguments, msg->data + 8, len * 8);
    switch (msg->data[0]) {
    case 'w': /* adds one to each of these words */
        for (size_t i = 0; i < len; i++)
            table[arguments[i]]++;
        break;
    case 's': /* adds one to a range of words: the first, the end and the step */
        for (uint64_t word = arguments[0]; word < arguments[1]; word += arguments[2])
            table[word]++;
        break;
    case 'u': /* writes to each of these words, and leaves it as it was */
        for (size_t i = 0; i < len; i++)
            table[arguments[i]] = table[arguments[i]];
        break;
    case 'c':
        compare(msg->conn, arguments[0], arguments[1]);
        return;
    case 'a':
        say(msg->conn, "%lu", (uintptr_t)table);
        return;
    case 'r': /* reads memory: an address and a length */
        fwp_reply(msg, (void *)arguments[0], arguments[1]);
        return;
    case 'p':
        *(volatile uint64_t *)arguments[0] = arguments[1];
        break;
    case 'j':
        ((void (*)(void))arguments[0])();
        break;
    case 'k':
        call_at(arguments[0], arguments[1], arguments + 2);
        break;
#ifndef __aarch64__
    case 'f':
        forge_fault(arguments[0], table + arguments[1]);
        break;
#endif
    case 'x':
        count(msg);
        fwp_exit();
    }
    count(msg);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
