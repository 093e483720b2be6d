# The layer's entries, at the offsets that abi.h gives, and its way back into the program. Every
# entry runs the layer on the fault stack. The host never interrupts the layer's own code.

.pushsection .entry, "ax"
.globl layer_entry
layer_entry:                            # from the trampoline
    mov esp, {stack_top}
    call {on_entry}

.org layer_entry + {interrupt}, 0xcc
    jmp .Linterrupt

.org layer_entry + {signal}, 0xcc       # Linux has saved the registers, on the fault stack
    jmp {on_signal}

.org layer_entry + {syscall}, 0xcc
    mov [{saved_stack}], rsp
    mov esp, {stack_top}
    push r11                            # `syscall` left the flags there
    mov rcx, [{trap_instruction}]
    mov byte ptr [{is_syscall}], 1
    jmp .Lsave
.globl layer_stub_entry
layer_stub_entry:                       # a system call from a patched site. rcx: where it returns to
    mov [{trap_instruction}], rcx
    mov [{saved_stack}], rsp
    mov esp, {stack_top}
    pushfq
    mov byte ptr [{is_syscall}], 1
    jmp .Lsave
.Linterrupt:
    mov [{saved_stack}], rsp
    mov esp, {stack_top}
    pushfq
    mov byte ptr [{is_syscall}], 0
.Lsave:                                 # completes a `Registers`, and puts an XSAVE area below it
    push qword ptr [{trap_instruction}]
    push qword ptr [{saved_stack}]
    .irp register, rcx, rax, rdx, rbx, rbp, rsi, rdi, r15, r14, r13, r12, r11, r10, r9, r8
    push \register
    .endr
    cld
    mov rdi, rsp
    sub rsp, {vector_size}
    and rsp, -64
    .irp offset, 512, 520, 528, 536, 544, 552, 560, 568
    mov qword ptr [rsp + \offset], 0    # XSAVE writes only a part of the header
    .endr
    mov eax, {vector_parts}
    xor edx, edx
    xsave64 [rsp]
    mov rsi, rsp
    movzx edx, byte ptr [{is_syscall}]
    call {on_trap}

.globl layer_resume
layer_resume:                           # rdi: a `Registers` on the fault stack, rsi: an XSAVE area
    mov eax, {vector_parts}
    xor edx, edx
    xrstor64 [rsi]
    mov rsp, rdi
    .irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx
    pop \register
    .endr
    pop qword ptr [{saved_stack}]
    pop qword ptr [{saved_instruction}]
    popfq
    mov rsp, [{saved_stack}]
    jmp qword ptr [{saved_instruction}]
.popsection
