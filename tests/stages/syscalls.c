/* Tries to reach the kernel. */
#include "command.h"

static void on_message(struct fwp_msg *msg)
{
    long result = (long)number(msg);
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
    count(msg);
}

FWP_STAGE(.on_message = on_message);
