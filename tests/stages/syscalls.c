/* Tries to reach the kernel. */
#include "command.h"

static void on_message(struct fwp_msg *msg)
{
    long result = (long)number(msg);
#ifdef __aarch64__
    if (is(msg, "syscall"))
        __asm__ volatile("mov x8, %0; mov x0, 0; svc 0" : : "r"(result) : "x0", "x8"); /* svc */
    if (is(msg, "trampoline")) /* the host's own svc instruction, with another number */
        __asm__ volatile("mov x8, %0; mov x0, 0; br %1"
                         :
                         : "r"(result), "r"(0x40100cL)
                         : "x0", "x8");
    if (is(msg, "hypervisor"))
        __asm__ volatile("hvc 0");
    if (is(msg, "interrupts"))
        __asm__ volatile("msr daifset, 2");
    if (is(msg, "context")) /* SCXTNUM_EL0, which no reset wipes because Linux forbids it */
        __asm__ volatile("msr s3_3_c13_c0_7, %0" : : "r"(result));
    if (is(msg, "privileged"))
        __asm__ volatile("mrs %0, ttbr0_el1" : "=r"(result));
#else
    if (is(msg, "syscall"))
        __asm__ volatile("syscall" : "+a"(result) : "D"(0) : "rcx", "r11"); /* the system call */
    if (is(msg, "int80"))
        __asm__ volatile("int $0x80" : "+a"(result));
    if (is(msg, "vsyscall"))
        ((long (*)(void *))0xffffffffff600400)(NULL);
    if (is(msg, "trampoline")) /* the host's own syscall instruction, with another number */
        __asm__ volatile("xor %%edi, %%edi; jmp *%1" : : "a"(result), "b"(0x401007L) : "rdi");
    if (is(msg, "port"))
        __asm__ volatile("outb %al, $0x80");
    if (is(msg, "privileged"))
        __asm__ volatile("mov %%cr3, %0" : "=r"(result));
#endif
    count(msg);
}

FWP_STAGE(.on_message = on_message);
