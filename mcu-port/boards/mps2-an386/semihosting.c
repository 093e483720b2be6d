/* The board has no random generator, no calendar and no storage. It borrows those of the machine
 * that runs QEMU, through Arm's semihosting, which QEMU refuses to unprivileged code. */
#include "board.h"
#include <string.h>

enum {
    SYS_OPEN = 1,
    SYS_CLOSE = 2,
    SYS_WRITE = 5,
    SYS_READ = 6,
    SYS_TIME = 0x11
};

/* The modes of SYS_OPEN. */
enum {
    MODE_READ = 1,            /* fopen's "rb" */
    MODE_WRITE = 5,           /* "wb" */
    MODE_READ_OR_CREATE = 11, /* "a+b" */
};

static int semihosting_call(int operation, const uintptr_t *arguments)
{
    register int r0 __asm__("r0") = operation;
    register const uintptr_t *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

/* Reads or writes the start of a file. Returns how many bytes were not transferred, or -1. */
static int transfer(const char *name, int mode, const void *data, size_t len)
{
    int file =
        semihosting_call(SYS_OPEN, (uintptr_t[]){(uintptr_t)name, (uintptr_t)mode, strlen(name)});
    if (file < 0)
        return -1;
    uintptr_t arguments[] = {(uintptr_t)file, (uintptr_t)data, len};
    int left = semihosting_call(mode == MODE_WRITE ? SYS_WRITE : SYS_READ, arguments);
    return semihosting_call(SYS_CLOSE, arguments) ? -1 : left;
}

bool board_entropy(void *to, size_t len)
{
    return transfer("/dev/urandom", MODE_READ, to, len) == 0;
}

uint64_t board_wall_ns(void)
{
    return (uint32_t)semihosting_call(SYS_TIME, NULL) * 1000000000ull;
}

bool board_load(int copy, void *to, size_t len)
{
    return transfer(copy ? "ledger.1" : "ledger.0", MODE_READ_OR_CREATE, memset(to, 0, len), len) >=
           0;
}

bool board_store(int copy, const void *from, size_t len)
{
    return transfer(copy ? "ledger.1" : "ledger.0", MODE_WRITE, from, len) == 0;
}
