# The trampoline: the host's code in every sandbox. It is copied to the address `code`, and finds its
# constants and the image at fixed distances from there. It is assembled four times: for `process`
# and for `kvm`, each with stages and with the Linux layer.
#
#   _start    A guest jumps here to yield.
#   _resume   The host resumes the guest here. This wipes the registers, and enters the image.
#   _boot     A new sandbox starts here.
#   _handler  `process`: reports a fault, in the arguments of a yield.
#             `kvm`: where exceptions and system calls halt.
#   _remap    `process`: maps a copy of a shared snapshot's pages in their place, or the reverse.
#   _syscall  `kvm` with Linux: passes a system call on to the layer.
#
# A guest may jump to any byte of it. All that matters is that a yield only counts from the one
# instruction marked below, because what follows that instruction wipes the processor's state; and
# that the calls in _remap need a key in r9, which is in a register only while no guest code can run.

.macro trampoline name, is_process, is_linux, code
.globl \name\()_start, \name\()_resume, \name\()_features, \name\()_boot, \name\()_handler, \name\()_end
\name\()_start:
.if \is_process
    xor edi, edi                        # no fault
\name\()_report:
    mov eax, {yield_number}
    syscall                             # the yield
.else
    mov byte ptr [\code - {doorbell}], al # the yield
.endif
\name\()_resume:
    mov esp, {stack_top}
\name\()_stepped:                       # a trap flag that the guest left set fires here
    mov ebx, 0                          # the host puts the processor's features here
\name\()_features:
.if \is_process
    mov r9, rax                         # the daemon's answer: 0, or the key
    test rax, rax
    js \name\()_die
.endif
    xor eax, eax
    xor ecx, ecx
    xor edx, edx
    test ebx, {has_pkru}
    jz 1f
    wrpkru                              # first, because PKRU may forbid access to memory
1:  push 0x202                          # RFLAGS with only the interrupt flag set
    popfq
    .irp segment, ds, es, fs, gs        # load the selectors only if one is set: loads are slow
    mov esi, \segment
    or ecx, esi
    .endr
    jecxz 5f
    .irp segment, ds, es, fs, gs
    mov \segment, eax
    .endr
5:  test ebx, {has_fsgsbase}
    jz 2f
    wrfsbase rax
    wrgsbase rax
2:  dec eax                             # edx:eax = all ones: every enabled XSAVE component
    dec edx
    xrstor64 [\code + {data}]           # this area's header puts each in its initial state
.if \is_process
    test r9, r9
    jnz \name\()_remap_list
.endif
    .irp register, eax, ebx, ecx, edx, esi, edi, ebp, r8d, r9d, r10d, r11d, r12d, r13d, r14d, r15d
    xor \register, \register
    .endr
    push rax                            # where a call would have left its return address
    jmp \name\()_start + {image}

\name\()_boot:
.if \is_process
    # Makes the host's lists of system calls. The last call installs the filter that forbids them.
    mov ebx, \code + {calls}
3:  mov rax, [rbx]
    mov rdi, [rbx + 8]
    mov rsi, [rbx + 16]
    mov rdx, [rbx + 24]
    mov r10, [rbx + 32]
    mov r8, [rbx + 40]
    mov r9, [rbx + 48]
    add ebx, 56
    syscall
    test rax, rax
    js \name\()_refused
    cmp qword ptr [rbx], 0
    jne 3b
    mov rbx, [rbx + 8]                  # a list ends with the address of the next, or 0
    test rbx, rbx
    jnz 3b
.endif
    # Takes the first page faults now, so that no client waits for them: reads each page in the
    # list, and writes to it if it is writable.
    mov ebx, \code + {touches}
4:  mov eax, [rbx]
    add ebx, 4
    test eax, eax
    jz \name\()_start
    mov cl, [rax]
    cmp eax, {stack}
    jb 4b
    mov [rax], cl
    jmp 4b

.if \is_process
\name\()_refused:                       # reports the negated error, and the call's number
    mov rdi, rax
    mov rsi, [rbx - 56]
    jmp \name\()_report
\name\()_remap_list:                    # does the host's list of remappings, and yields again
    call \name\()_remap_all
    mov rsi, [rbx + 8]                  # the list's receipt
    xor r9d, r9d
    jmp \name\()_start

\name\()_remap_all:                     # r9: the key. Leaves rbx at the list's end.
    mov ebx, {remap_list}
6:  cmp qword ptr [rbx], 0
    je 7f
    call \name\()_remap
    add ebx, 32
    jmp 6b
7:  ret

\name\()_remap:                         # rbx: a `Remap`, r9: the key
    mov rdi, [rbx]
    xor esi, esi                        # an old size of 0 leaves the source mapped
    mov rdx, [rbx + 8]
    mov r10d, {remap_flags}
    mov r8, [rbx + 16]
    mov r12, [rbx + 24]                 # read now, since the order may cover its own page
    mov eax, {sys_mremap}
    syscall
    test rax, rax
    js \name\()_die
    mov rdi, r8
    mov rsi, rdx
    mov rdx, r12
    mov eax, {sys_mprotect}
    syscall
    test rax, rax
    js \name\()_die
    ret

.globl \name\()_faulted
\name\()_handler:                       # edi: signal, rsi: siginfo_t, rdx: ucontext_t
.if \is_linux
    # The kernel describes the last fault in every frame, and that may have been another client's.
    xor eax, eax
    xor r9d, r9d
    cmp edi, {sigsegv}
    cmove r9, [rdx + {saved_error}]
    mov [rdx + {saved_error}], rax
    mov [rdx + {saved_vector}], rax
    mov [rdx + {saved_cr2}], rax
    # These two signals block nothing, so the layer takes them and need not return. But no guest
    # code may see a frame of the trampoline's own registers, which can have the key.
    cmp edi, {sigsys}
    je 2f
    cmp edi, {sigtrap}
    jne 3f
2:  mov rax, [rdx + {saved_rip}]
    sub rax, \code
    cmp rax, {image}
    jae \name\()_start + {image} + {signal_entry}
3:
.endif
    mov r8, [rdx + {saved_rax}]
    mov r10, [rdx + {saved_rbp}]
    mov rdx, [rdx + {saved_rip}]
    mov rsi, [rsi + {fault_address}]
    lea rax, [rip + \name\()_stepped]
    cmp rdx, rax
    jne 8f
    cmp edi, {sigtrap}
    jne 8f
    # The guest yielded with the trap flag set. The trap may belong to the previous client, so it is
    # not reported. The registers that the kernel saved on the fault stack are that client's too, so
    # the stack is zeroed before the wipe starts again.
    mov edi, {fault_stack}
    mov ecx, {fault_stack_size}
    xor eax, eax
    rep stosb
    mov rax, r8
    jmp \name\()_resume
8:  mov eax, {yield_number}
    syscall                             # the report
\name\()_faulted:
    # The daemon answers, with the key, only a fault that the guest is to survive. A guest can forge
    # that report, but SIGSEGV is blocked only if the kernel has just called the handler. So the
    # frame that sigreturn gets is always the kernel's own.
    mov r9, rax
    test rax, rax
    jle \name\()_die
    xor edi, edi
    xor esi, esi
    mov edx, {blocked_signals}
    mov r10d, 8
    mov eax, {sys_sigprocmask}
    syscall
    test rax, rax
    jnz \name\()_die
    bt dword ptr [rdx], {sigsegv} - 1
    jnc \name\()_die
.if \is_linux
    call \name\()_remap_all
    mov rax, [rbx + 16]                 # the list's end says where the guest carries on
    mov [rsp + 8 + {saved_rip}], rax
    mov qword ptr [rbx + 24], 1         # tells the daemon that its answer was not lost
.else
    mov ebx, {fault_remap}
    call \name\()_remap
    mov qword ptr [rbx], 0              # the source tells what earlier clients wrote to
.endif
    pop rax                             # the handler's return address
    mov eax, {sys_sigreturn}
    syscall
\name\()_die:                           # if the handler's report fails too, a second fault kills
    hlt
.else
\name\()_handler:                       # ring 0: a hlt for each exception, and for syscall
    .fill 33, 1, 0xf4
.if \is_linux
.globl \name\()_syscall
\name\()_syscall:
    mov [{trap_instruction}], rcx
    mov ecx, cs                         # a software hypervisor comes here in user mode
    test cl, 3
    mov ecx, \code + {image} + {syscall_entry}
    jnz \name\()_start + {image} + {syscall_entry}
    sysretq
.endif
.endif
.if \is_linux
.org \name\()_start + {host_call}, 0xf4
    mov byte ptr [\code - {doorbell}], al
    ret
.endif
\name\()_end:
.endm

.pushsection .rodata.trampoline, "a"
trampoline edged_process, 1, 0, {stages_code}
trampoline edged_kvm, 0, 0, {stages_code}
trampoline edged_linux_process, 1, 1, {linux_code}
trampoline edged_linux_kvm, 0, 1, {linux_code}
.popsection
