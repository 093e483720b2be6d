// The trampoline: the host's code in every sandbox. It is copied to {code}.
//
//   _start    A guest jumps here to yield.
//   _resume   The host resumes the guest here. This wipes the registers, and enters the image.
//   _boot     A new sandbox starts here.
//   _handler  Reports a fault, in the arguments of a yield.
//   .Lremap   Maps a copy of a shared snapshot's pages in their place, or the reverse.
//
// A guest may jump to any instruction of it. All that matters is that a yield only counts from the
// one marked below, because what follows that instruction wipes the processor's state; and that the
// calls in .Lremap need a key in x5, which is in a register only while no guest code can run.

.macro set register, value
    movz \register, (\value) & 0xffff
    movk \register, (\value) >> 16, lsl 16
.endm

.pushsection .rodata.trampoline, "a"
.arch_extension sve
.balign 4
.globl edged_process_start, edged_process_resume, edged_process_features, edged_process_boot
.globl edged_process_handler, edged_process_faulted, edged_process_end
edged_process_start:
.Lstart:
    mov x0, 0                           // no fault
.Lreport:
    set x8, {yield_number}
    svc 0                               // the yield, which also ends SME's streaming mode
edged_process_resume:
    mov w9, 0                           // the host puts the processor's features here
edged_process_features:
    mov x5, x0                          // the daemon's answer: 0, or the key
    tbnz x0, 63, .Ldie
    tbz w9, {poe}, 1f
    mov x0, 7                           // key 0 allows everything
    msr s3_3_c10_c2_4, x0               // POR_EL0
    isb
1:  tbz w9, {sme}, 1f
    msr s3_3_c4_c2_2, xzr               // SVCR: turning ZA and ZT0 on again zeroes them
    msr s3_3_c13_c0_5, xzr              // TPIDR2_EL0
1:  tbz w9, {fpmr}, 1f
    msr s3_3_c4_c4_2, xzr               // FPMR
1:  tbz w9, {dit}, 1f
    msr s3_3_c4_c2_5, xzr               // DIT
1:  tbz w9, {ssbs}, 1f
    msr s3_3_c4_c2_6, xzr               // SSBS: of its two values, the one that speculates less
1:  tbz w9, {tco}, 1f
    msr s3_3_c4_c2_7, xzr               // TCO
1:  tbz w9, {sve}, 1f
    // Older kernels do not promise that a system call zeroes SVE's predicate registers.
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
    pfalse p\n\().b
    .endr
    wrffr p0.b
1:  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    movi v\n\().2d, 0                   // this also zeroes the rest of SVE's longer register
    .endr
    msr fpcr, xzr
    msr fpsr, xzr
    msr nzcv, xzr
    msr tpidr_el0, xzr
    set x0, {stack_top}
    mov sp, x0
    cbnz x5, .Lremap_list
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30
    mov x\n, 0
    .endr
    b .Lstart + {image} - {code}

edged_process_boot:
    // Makes the host's lists of system calls. The last call installs the filter that forbids them.
    set x19, {calls}
2:  ldr x8, [x19]
    ldp x0, x1, [x19, 8]
    ldp x2, x3, [x19, 24]
    ldp x4, x5, [x19, 40]
    svc 0
    tbnz x0, 63, .Lrefused
    ldr x8, [x19, 56]!
    cbnz x8, 2b
    ldr x19, [x19, 8]                   // a list ends with the address of the next, or 0
    cbnz x19, 2b
    // Takes the first page faults now, so that no client waits for them: reads each page in the
    // list, and writes to it if it is writable.
    set x19, {touches}
    set x20, {stack}
3:  ldr w0, [x19], 4
    cbz w0, .Lreport                    // the list's end: yield, with x0 = 0 for no fault
    ldrb w1, [x0]
    cmp x0, x20
    b.lo 3b
    strb w1, [x0]
    b 3b

.Lrefused:                              // reports the negated error, and the call's number
    mov x1, x8
    b .Lreport

.Lremap_list:                           // does the host's list of remappings, and yields again
    set x19, {remap_list}
4:  ldp x0, x1, [x19]                   // at the list's end, x1 is its receipt
    cbz x0, 5f
    bl .Lremap
    add x19, x19, 32
    b 4b
5:  mov x5, 0
    b .Lstart

.Lremap:                                // x19: a `Remap`, x5: the key
    ldp x0, x2, [x19]
    mov x1, 0                           // an old size of 0 leaves the source mapped
    mov x3, {remap_flags}
    ldr x4, [x19, 16]
    mov x8, {sys_mremap}
    svc 0
    tbnz x0, 63, .Ldie
    mov x1, x2
    ldr x2, [x19, 24]
    mov x8, {sys_mprotect}
    svc 0
    tbnz x0, 63, .Ldie
    ret

edged_process_handler:                  // x0: signal, x1: siginfo_t, x2: ucontext_t
    ldr x1, [x1, {fault_address}]
    ldr x3, [x2, {saved_x29}]
    ldr x2, [x2, {saved_pc}]
    set x8, {yield_number}
    svc 0                               // the report
edged_process_faulted:
    // The daemon answers, with the key, only the first write to a shared page. A guest can forge
    // that report, but SIGSEGV is blocked only if the kernel has just called the handler. So the
    // frame that sigreturn gets is always the kernel's own.
    subs x5, x0, 0
    b.le .Ldie
    mov x0, 0
    mov x1, 0
    set x2, {blocked_signals}
    mov x3, 8
    mov x8, {sys_sigprocmask}
    svc 0
    cbnz x0, .Ldie
    ldr x0, [x2]
    tbz x0, {sigsegv} - 1, .Ldie
    set x19, {fault_remap}
    bl .Lremap
    str xzr, [x19]                      // the source tells what earlier clients wrote to
    mov x8, {sys_sigreturn}
    svc 0
.Ldie:                                  // if the handler's report fails too, a second fault kills
    udf 0
edged_process_end:
.arch_extension nosve
.purgem set
.popsection
