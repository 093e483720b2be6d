# The trampoline: the host's code in every sandbox. It is copied to {code}, and finds its constants
# at {data}. It is assembled twice: for `process`, and for `kvm`.
#
#   _start    A guest jumps here to yield.
#   _resume   The host resumes the guest here. This wipes the registers, and enters the image.
#   _boot     A new sandbox starts here.
#   _handler  `process`: reports a fault, in the arguments of a yield.
#   _remap    `process`: maps a copy of a shared snapshot's pages in their place, or the reverse.
#   _vectors  `kvm`: where exceptions and system calls halt.
#
# A guest may jump to any byte of it. All that matters is that a yield only counts from the one
# instruction marked below, because what follows that instruction wipes the processor's state; and
# that the calls in _remap need a key in r9, which is in a register only while no guest code can run.

.macro trampoline name, is_process
.globl \name\()_start, \name\()_resume, \name\()_features, \name\()_boot, \name\()_end
\name\()_start:
.if \is_process
    xor edi, edi                        # no fault
\name\()_report:
    mov eax, {yield_number}
    syscall                             # the yield
.else
    mov byte ptr [{doorbell}], al       # the yield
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
    xrstor64 [{data}]                   # this area's header puts each in its initial state
.if \is_process
    test r9, r9
    jnz \name\()_remap_list
.endif
    .irp register, eax, ebx, ecx, edx, esi, edi, ebp, r8d, r9d, r10d, r11d, r12d, r13d, r14d, r15d
    xor \register, \register
    .endr
    push rax                            # where a call would have left its return address
    jmp \name\()_start + {image} - {code}

\name\()_boot:
.if \is_process
    # Makes the host's lists of system calls. The last call installs the filter that forbids them.
    mov ebx, {calls}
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
    mov ebx, {touches}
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
    mov ebx, {remap_list}
6:  cmp qword ptr [rbx], 0
    je 7f
    call \name\()_remap
    add ebx, 32
    jmp 6b
7:  mov rsi, [rbx + 8]                  # the list's receipt
    xor r9d, r9d
    jmp \name\()_start

\name\()_remap:                         # rbx: a `Remap`, r9: the key
    mov rdi, [rbx]
    xor esi, esi                        # an old size of 0 leaves the source mapped
    mov rdx, [rbx + 8]
    mov r10d, {remap_flags}
    mov r8, [rbx + 16]
    mov eax, {sys_mremap}
    syscall
    test rax, rax
    js \name\()_die
    mov rdi, r8
    mov rsi, rdx
    mov rdx, [rbx + 24]
    mov eax, {sys_mprotect}
    syscall
    test rax, rax
    js \name\()_die
    ret

.globl \name\()_handler, \name\()_faulted
\name\()_handler:                       # edi: signal, rsi: siginfo_t, rdx: ucontext_t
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
    # The daemon answers, with the key, only the first write to a shared page. A guest can forge that
    # report, but SIGSEGV is blocked only if the kernel has just called the handler. So the frame
    # that sigreturn gets is always the kernel's own.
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
    mov ebx, {fault_remap}
    call \name\()_remap
    mov qword ptr [rbx], 0              # the source tells what earlier clients wrote to
    pop rax                             # the handler's return address
    mov eax, {sys_sigreturn}
    syscall
\name\()_die:                           # if the handler's report fails too, a second fault kills
    hlt
.else
.globl \name\()_vectors
\name\()_vectors:                       # all of ring 0: a hlt for each exception, and for syscall
    .fill 33, 1, 0xf4
.endif
\name\()_end:
.endm

.pushsection .rodata.trampoline, "a"
trampoline edged_process, 1
trampoline edged_kvm, 0
.popsection
