/* System calls from instructions that the layer has replaced, since they ran before the snapshot.
 */
#include "cases.h"

/* Each makes a call with three arguments. It then adds what it had left below the stack pointer, in
 * r8 and in xmm15, which comes to 0. With a number below 0, it jumps past the `syscall`. */
long padded(long, long, long, long number), compared(long, long, long, long number),
    bare(long, long, long, long number);
extern const uint8_t padded_site[], compared_site[], bare_site[];
__asm__(".macro call_site name, comparison, filler\n"
        ".text; .fill 160, 1, 0x90; .balign 32, 0x90\n"
        ".globl \\name, \\name\\()_site\n"
        "\\name: mov %rcx, %rax; movq $-5, -8(%rsp); mov $2, %r8d; mov $3, %ecx\n"
        "movq %rcx, %xmm15; test %rax, %rax; js 1f\n"
        "\\name\\()_site: syscall\n"
        "1: cmp $\\comparison, %rax\n"
        "movq %xmm15, %rcx; add %rcx, %rax; add %r8, %rax; add -8(%rsp), %rax; ret\n"
        ".fill 8, 1, \\filler; .balign 16, \\filler; .fill 160, 1, 0x90\n"
        ".endm\n"
        "call_site padded, 0, 0xcc; call_site compared, -4096, 0x90; call_site bare, 0, 0x90");

static long (*const calls[])(long, long, long, long) = {padded, compared, bare};
static int ends[2];

__attribute__((constructor)) static void use_each_site(void)
{
    for (size_t i = 0; i < COUNT(calls); i++)
        calls[i](0, 0, 0, SYS_sched_yield);
}

static void write_a_byte(int signal, siginfo_t *info, void *context)
{
    const uint8_t *site = (uint8_t *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    SHOW(site == padded_site || site == compared_site || site == bare_site);
    write(ends[1], "x", 1);
}

CASE(replaced_system_calls)
{
    pipe(ends);
    handle(SIGALRM, write_a_byte, SA_RESTART);
    for (size_t i = 0; i < COUNT(calls); i++) {
        SHOW(calls[i](99, 0, 0, SYS_close));
        SHOW(calls[i](0, 0, 0, -7));
        ualarm(100000, 0);
        SHOW(calls[i](ends[0], (long)buffer, 9, SYS_read));
    }
}
