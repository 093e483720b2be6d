/* All of the unikernel that runs in ring 0: the boot from the PVH protocol to user mode, the idle
 * halt, and the forwarding of exceptions to link_fault. A software hypervisor emulates each ring 0
 * instruction, slowly and without SSE, so the driver and everything else is in ring 3.
 *
 * Ring 3 calls ring 0 by running `hlt`, which raises a general protection fault. The handler tells
 * the two calls (`switch_tables` and `machine_wait`) apart by the faulting address. */
#include "abi.h"
#include "machine.h"

/* Selectors in the GDT below. */
#define KERNEL_CODE 0x10
#define KERNEL_DATA 0x18
#define USER_DATA 0x2b
#define USER_CODE 0x33
#define TASK 0x40
#define SAVED_RIP (KERNEL_STACK - 40)    /* where an exception pushes the interrupted address */

.intel_syntax noprefix

.section .note.pvh, "a", @note
    .balign 4
    .long 4, 8, 18                      /* XEN_ELFNOTE_PHYS32_ENTRY */
    .asciz "Xen"
    .quad ABI_IMAGE

.macro write_msr index, low, high=0
    mov ecx, \index
    mov eax, \low
    mov edx, \high
    wrmsr
.endm

.macro write_port port, value
    mov al, \value
    out \port, al
.endm

.section .entry, "ax"
.code32
.globl platform_entry
platform_entry:
start:
    mov esi, [ebx + 24]                 /* the command line */
    mov dword ptr [0xfee000f0], 0x1ff   /* the local APIC only passes on the PIC's interrupts */
    mov dword ptr [0xfee00350], 0x700
    lgdt [gdt_pointer]
    mov eax, 0x620                      /* OSXMMEXCPT, OSFXSR, PAE */
    mov cr4, eax
    mov eax, offset boot_tables
    mov cr3, eax
    write_msr 0xc0000080, 0x901         /* EFER: NXE, LME, SCE */
    mov eax, 0x80010033                 /* PG, WP, NE, ET, MP, PE */
    mov cr0, eax
    .byte 0xea                          /* a far jump */
    .long long_mode
    .word KERNEL_CODE

.code64
long_mode:
    mov eax, KERNEL_DATA
    mov ss, eax
    mov esp, KERNEL_STACK
    lidt [idt_pointer]
    mov eax, TASK
    ltr ax
    /* STAR, LSTAR and FMASK: a `syscall` lands on `system_call`, which faults. */
    write_msr 0xc0000081, 0, KERNEL_CODE
    write_msr 0xc0000082, "offset system_call"
    write_msr 0xc0000084, 0x47700
    /* AVX, as under `kvm`. It needs XSAVE turned on, though nothing here saves a register. */
    mov eax, 1
    cpuid
    bt ecx, 26                          /* XSAVE */
    jnc 1f
    mov rax, cr4
    or eax, 1 << 18                     /* OSXSAVE */
    mov cr4, rax
    mov eax, 0xd
    xor ecx, ecx
    cpuid
    and eax, 7                          /* x87, SSE and AVX, as far as the processor has them */
    xor ecx, ecx
    xor edx, edx
    xsetbv
1:
    /* Let ring 3 set its thread pointer. */
    mov eax, 7
    xor ecx, ecx
    cpuid
    bt ebx, 0                           /* FSGSBASE */
    jnc 1f
    mov rax, cr4
    or eax, 1 << 16                     /* FSGSBASE */
    mov cr4, rax
1:
    /* The two PICs: vectors from 32 on, automatic end of interrupt, and the timer's line masked. */
    write_port 0x20, 0x11
    write_port 0x21, 32
    write_port 0x21, 4
    write_port 0x21, 3
    write_port 0xa0, 0x11
    write_port 0xa1, 40
    write_port 0xa1, 2
    write_port 0xa1, 3
    write_port 0x21, 0x1b
    write_port 0xa1, 0x01
    mov edi, esi
    mov eax, offset map_and_switch
    mov ebx, offset constants_end + ABI_PAGE
    mov ecx, 2                          /* no interrupts yet */

to_user:                                /* at rax, with the stack at rbx and the flags in rcx */
    push USER_DATA
    push rbx
    push rcx
    push USER_CODE
    push rax
    iretq

map_and_switch:                         /* in ring 3 */
    call map_memory
    mov edi, eax
switch_tables:
    hlt

.globl machine_wait
machine_wait:                           /* in ring 3 */
    hlt
    ret

system_call:
    ud2

/* Sets the zero flag if no frame is waiting: if the receive queue's used index is net_taken. */
.macro compare_queue
    push rax
    movzx eax, word ptr [net_receive + ABI_PAGE + 2]
    cmp ax, [net_taken]
    pop rax
.endm

/* For machine_wait, halts unless an interrupt has come or a frame is waiting, and returns past the
 * `hlt`. For switch_tables, loads the new page tables and enters machine_start. Any other fault is
 * reported. */
protection_fault:
    cmp qword ptr [SAVED_RIP], offset machine_wait
    jne 2f
    cmp byte ptr [net_interrupted], 0
    jne 1f
    compare_queue
    jne 1f
    sti
    hlt
    cli
1:  add rsp, 8
    inc qword ptr [rsp]
    iretq
2:  cmp qword ptr [SAVED_RIP], offset switch_tables
    jne exceptions + 13 * 8
    mov eax, TOP_TABLE
    mov cr3, rax
    mov eax, offset machine_start
    mov ebx, ABI_CONTROL - 8
    mov ecx, 0x202
    jmp to_user

/* A frame that comes while a stage is running can only be the host's probe, so report it. */
interrupt:
    mov byte ptr [net_interrupted], 1
    cmp byte ptr [link_running], 0
    je 1f
    compare_queue
    je 1f
    mov edi, ABI_CAUSE_PROBE
    jmp report
1:  iretq

.balign 8
/* A stub for each exception, which puts the vector in rdi and jumps to `report`. */
exceptions:
.set vector, 0
.rept 32
    .byte 0x6a, vector, 0x5f, 0xe9      /* push, pop rdi, jump: eight bytes */
    .long report - . - 4
    .set vector, vector + 1
.endr

report:                                 /* calls link_fault in ring 3, on the fault stack */
    mov rsi, cr2
    mov rdx, [SAVED_RIP]
    cmp rdx, offset system_call
    jne 1f
    mov edi, ABI_CAUSE_SYSTEM_CALL
    lea rdx, [rcx - 1]
1:  mov r8, rbp
    mov eax, offset fault_in_user
    mov ebx, ABI_DATA - 8
    mov ecx, 0x202
    mov byte ptr [link_running], 0
    jmp to_user
fault_in_user:
    mov rcx, r8
    jmp link_fault

.globl platform_yield
platform_yield:
    mov esp, ABI_CONTROL - 8
    xor ebp, ebp
    jmp link_yield

/* An IDT entry. The tables are in this section because a gate holds its handler's address in
 * pieces, and the assembler can only split an address that it knows. */
.macro gate handler, stack
    .word (ABI_IMAGE + \handler - start) & 0xffff, KERNEL_CODE, 0x8e00 + \stack, ABI_IMAGE >> 16
    .quad 0
.endm

.balign 16
gdt:
    .quad 0, 0, 0x00af9b000000ffff, 0x00cf93000000ffff, 0, 0x00cff3000000ffff, 0x00affb000000ffff, 0
    .word 103, (ABI_IMAGE + task - start) & 0xffff, 0x8900 + (ABI_IMAGE >> 16), 0
    .quad 0
idt:
.set vector, 0
.rept 32
    .if vector == 13
    gate protection_fault, 1
    .else
    gate (exceptions+vector*8), 1
    .endif
    .set vector, vector + 1
.endr
.rept 16
    gate interrupt, 0
.endr
task:
    .long 0
    .quad KERNEL_STACK, 0, 0, 0, KERNEL_STACK, 0, 0, 0, 0, 0, 0, 0
    .word 0, 104
gdt_pointer:
    .word idt - gdt - 1
    .long gdt
idt_pointer:
    .word task - idt - 1
    .quad idt

/* Until map_memory has run: the first 2 GiB, one to one, open to everything. */
.section .rodata.boot_tables, "a"
.balign ABI_PAGE
boot_tables:
    .quad 1f + 0x27
.balign ABI_PAGE
1:  .quad 2f + 0x27, 2f + ABI_PAGE + 0x27
.balign ABI_PAGE
2:
.set page, 0
.rept 1024
    .quad page << 21 | 0xe7
    .set page, page + 1
.endr
