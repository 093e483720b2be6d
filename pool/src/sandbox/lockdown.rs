//! The program that a `process` sandbox executes: it strips its own address space, locks itself
//! down and yields, all before the first instruction of the image.

use crate::program::{PROGRAM, Program, SETUP, Trampoline, read_only_ranges};
use crate::{Fault, Image, arch};
use libc::{c_int, sock_filter};
use mma::abi::{self, PAGE};
use nix::sys::signal::Signal::{self, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU};
use std::mem::offset_of;

/// The system call that stands for a yield. The daemon answers it, so the kernel never runs it.
///
/// It has to be a call that a container's seccomp profile allows, because an outer filter's refusal
/// outranks a notification. Nothing else may make it between `NOTIFY_FILTER` and the first yield.
pub const YIELD: u32 = libc::SYS_getppid as u32;
pub const MEMORY_FD: c_int = 0;
/// Sent by the host to learn where a preempted guest is.
pub const PROBE: Signal = SIGXCPU;
pub const SIGNALS: [Signal; 7] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, PROBE];
/// The offset of `si_addr` in `siginfo_t`.
pub const FAULT_ADDRESS: usize = 16;

unsafe extern "C" {
    safe static edged_process_start: u8;
    safe static edged_process_resume: u8;
    safe static edged_process_features: u8;
    safe static edged_process_boot: u8;
    safe static edged_process_handler: u8;
    safe static edged_process_end: u8;
}

const fn load(offset: usize) -> sock_filter {
    sock_filter {
        code: (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16,
        jt: 0,
        jf: 0,
        k: offset as u32,
    }
}

const fn unless_equal(k: u32, skip: u8) -> sock_filter {
    sock_filter { code: (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16, jt: 0, jf: skip, k }
}

const fn verdict(k: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k }
}

/// Installed first, to make the listener. The stricter of two filters wins.
pub const NOTIFY_FILTER: [sock_filter; 5] = [
    // This value is not used. Linux emulates each new filter for every system call, to cache the
    // calls that are always allowed. A load of anything but the number or the architecture ends
    // that at once, and leaves nothing to try for the next filter either.
    load(offset_of!(libc::seccomp_data, instruction_pointer)),
    load(offset_of!(libc::seccomp_data, nr)),
    unless_equal(YIELD, 1),
    verdict(libc::SECCOMP_RET_USER_NOTIF),
    verdict(libc::SECCOMP_RET_ALLOW),
];

/// Lets only the yield through, and only from the trampoline's one instruction in 64-bit mode.
fn strict_filter(resume: u32) -> [u64; 10] {
    let instruction = offset_of!(libc::seccomp_data, instruction_pointer);
    [
        load(offset_of!(libc::seccomp_data, arch)),
        unless_equal(arch::process::AUDIT_ARCH, 7),
        load(offset_of!(libc::seccomp_data, nr)),
        unless_equal(YIELD, 5),
        load(instruction),
        unless_equal(resume, 3),
        load(instruction + 4),
        unless_equal(0, 1),
        verdict(libc::SECCOMP_RET_ALLOW),
        verdict(libc::SECCOMP_RET_TRAP),
    ]
    .map(|f| {
        u64::from(f.code) | u64::from(f.jt) << 16 | u64::from(f.jf) << 24 | u64::from(f.k) << 32
    })
}

pub fn trampoline() -> Trampoline {
    Trampoline {
        start: &edged_process_start,
        features: &edged_process_features,
        end: &edged_process_end,
    }
}

/// Completes what `trampoline` made of the image.
pub fn executable(mut program: Program, image: &Image, memory_size: usize) -> Vec<u8> {
    let trampoline = trampoline();
    put_elf_header(&mut program, image, trampoline.address(&edged_process_boot));

    // The calls' arguments, after the calls themselves.
    let filter = strict_filter(trampoline.address(&edged_process_resume) as u32);
    let filter_at = SETUP + 0x800;
    let filter_header = program.put(filter_at, &filter);
    let fault_stack = program.put(filter_header, &[filter.len(), filter_at]);
    let action = program.put(fault_stack, &[abi::FAULT_STACK, 0, abi::DATA - abi::FAULT_STACK]);
    const SA_RESTORER: c_int = 0x0400_0000;
    let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | SA_RESTORER) as u64;
    let handler = trampoline.address(&edged_process_handler);
    // The handler never returns, so its signal stays blocked, and a second such fault kills the
    // process. The trampoline relies on that to end itself. Only a trap may come again.
    let trap_action = program.put(action, &[handler, flags, handler, 0]);
    let no_capabilities =
        program.put(trap_action, &[handler, flags | libc::SA_NODEFER as u64, handler, 0]);
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    program.put(no_capabilities, &[CAPABILITY_VERSION_3]);

    let end = abi::STACK + memory_size;
    let writable = (libc::PROT_READ | libc::PROT_WRITE) as usize;
    let shared = (libc::MAP_SHARED | libc::MAP_FIXED) as usize;
    let mut next = SETUP;
    let mut call = |number: libc::c_long, arguments: &[usize]| {
        let first_argument = program.put(next, &[number]);
        program.put(first_argument, arguments);
        next = first_argument + 6 * size_of::<usize>();
    };
    call(libc::SYS_munmap, &[end, arch::process::user_space_end() - end]); // the kernel's stack and the vDSO
    call(libc::SYS_mmap, &[abi::STACK, memory_size, writable, shared, MEMORY_FD as usize]);
    call(libc::SYS_close_range, &[0, u32::MAX as usize]);
    call(libc::SYS_capset, &[no_capabilities, no_capabilities + 8]);
    call(libc::SYS_prctl, &[libc::PR_SET_DUMPABLE as usize, 0]);
    call(libc::SYS_sigaltstack, &[fault_stack]);
    let seccomp = libc::SECCOMP_SET_MODE_FILTER as usize;
    for signal in SIGNALS {
        let action = if signal == SIGTRAP { trap_action } else { action };
        call(libc::SYS_rt_sigaction, &[signal as usize, action, 0, 8]);
    }
    call(libc::SYS_seccomp, &[seccomp, 0, filter_header]);
    program.0
}

fn put_elf_header(program: &mut Program, image: &Image, entry: u64) {
    const HEADER: usize = size_of::<libc::Elf64_Ehdr>();
    const SEGMENT: usize = size_of::<libc::Elf64_Phdr>();
    let ranges = read_only_ranges(image);
    let mut at = program.put(PROGRAM, b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0");
    at = program.put(at, &[libc::ET_EXEC, arch::ELF_MACHINE.0, 1, 0]);
    at = program.put(at, &[entry, HEADER as u64, 0]);
    at = program.put(at, &[0, 0, HEADER as u16, SEGMENT as u16, ranges.len() as u16 + 1, 0, 0, 0]);
    for (range, executable) in ranges {
        let flags = libc::PF_R | if executable { libc::PF_X } else { 0 };
        at = program.put(at, &[libc::PT_LOAD, flags]);
        at = program
            .put(at, &[range.start - PROGRAM, range.start, 0, range.len(), range.len(), PAGE]);
    }
    // Without this, older kernels make all that is readable executable.
    program.put(at, &[libc::PT_GNU_STACK, libc::PF_R | libc::PF_W]);
}

/// What the trampoline's signal handler reported, and the instruction that is to blame.
pub fn fault(signal: c_int, address: u64, instruction: u64) -> (Fault, u64) {
    match Signal::try_from(signal) {
        Ok(SIGSYS) => (Fault::SystemCall, instruction.saturating_sub(1)),
        Ok(SIGSEGV | SIGBUS) => (Fault::at_address(address), instruction),
        Ok(SIGFPE) => (Fault::Arithmetic, instruction),
        _ => (Fault::Instruction, instruction),
    }
}
