/* The board has no random generator, no calendar and no storage. It borrows those of the machine
 * that runs QEMU, through Arm's semihosting, which QEMU refuses to unprivileged code. */
#include "board.h"
#include <string.h>

enum {
    OPEN = 1,
    CLOSE = 2,
    WRITE = 5,
    READ = 6,
    TIME = 0x11
};
enum {
    READING = 1,
    WRITING = 5,
    ADDING = 11
}; /* fopen's "rb", "wb" and "a+b" */

static int call(int operation, const uintptr_t *arguments)
{
    register int r0 __asm__("r0") = operation;
    register const uintptr_t *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

/* Returns how many bytes were not moved, or -1. */
static int transfer(const char *name, int mode, const void *data, size_t len)
{
    int file = call(OPEN, (uintptr_t[]){(uintptr_t)name, (uintptr_t)mode, strlen(name)});
    if (file < 0)
        return -1;
    uintptr_t arguments[] = {(uintptr_t)file, (uintptr_t)data, len};
    int left = call(mode == WRITING ? WRITE : READ, arguments);
    return call(CLOSE, arguments) ? -1 : left;
}

bool board_entropy(void *to, size_t len)
{
    return transfer("/dev/urandom", READING, to, len) == 0;
}

uint64_t board_wall_ns(void)
{
    return (uint32_t)call(TIME, NULL) * 1000000000ull;
}

bool board_load(int copy, void *to, size_t len)
{
    return transfer(copy ? "ledger.1" : "ledger.0", ADDING, memset(to, 0, len), len) >= 0;
}

bool board_store(int copy, const void *from, size_t len)
{
    return transfer(copy ? "ledger.1" : "ledger.0", WRITING, from, len) == 0;
}
