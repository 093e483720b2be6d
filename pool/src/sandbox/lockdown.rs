//! Builds the executable of a `process` sandbox, and its seccomp filters.
//!
//! The executable is the trampoline (the host's code for entering and leaving the guest), the image
//! and a table of system calls. At boot the trampoline makes those calls, which unmap everything
//! else, map the guest's memory, drop all privileges and install the strict filter. The trampoline
//! then yields, which gives the processor back to the daemon. All of this happens before the
//! image's first instruction.

use crate::fault::FaultSite;
use crate::program::{ISOLATION_DATA, PROGRAM, Program, Region, Trampoline, read_only_regions};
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
/// The descriptor at which the new process finds its memory file.
pub const MEMORY_FD: c_int = 0;
/// The signal that the host sends to learn where a preempted guest is, for a crash report.
pub const PROBE: Signal = SIGXCPU;
/// The signals that the trampoline handles. All others are blocked.
pub const SIGNALS: [Signal; 7] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, PROBE];
/// The offset of `si_addr` in `siginfo_t`.
pub const FAULT_ADDRESS: usize = 16;

/// Where the structures go that the boot-time system calls point to: after the table of calls.
const CALL_STRUCTURES: usize = ISOLATION_DATA + 0x800;

// Linux's own numbers, which the `libc` crate lacks.
const SA_RESTORER: c_int = 0x0400_0000;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const KERNEL_SIGSET_SIZE: usize = 8;

// Labels in `trampoline.s`.
unsafe extern "C" {
    safe static edged_process_start: u8;
    safe static edged_process_resume: u8;
    safe static edged_process_features: u8;
    safe static edged_process_boot: u8;
    safe static edged_process_handler: u8;
    safe static edged_process_end: u8;
}

/// A BPF instruction that loads the 32 bits at `offset` in `seccomp_data`.
const fn load(offset: usize) -> sock_filter {
    sock_filter {
        code: (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16,
        jt: 0,
        jf: 0,
        k: offset as u32,
    }
}

/// A BPF instruction that skips `skip` instructions, unless the last load gave `value`.
const fn skip_unless_equal(value: u32, skip: u8) -> sock_filter {
    sock_filter {
        code: (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16,
        jt: 0,
        jf: skip,
        k: value,
    }
}

/// A BPF instruction that ends the filter.
const fn verdict(action: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: action }
}

/// The first of a sandbox's two filters, which turns `YIELD` into a notification to the daemon.
/// `spawn` installs it to get the listener. This filter allows every other call, but
/// `strict_filter` later forbids them, and the stricter verdict wins.
pub const NOTIFY_FILTER: [sock_filter; 5] = [
    // This load is only for speed. Linux emulates each new filter for every system call number, to
    // cache the calls that are always allowed. A load of anything but the number or the
    // architecture ends each emulation at once, and leaves no call to emulate for the strict filter
    // either.
    load(offset_of!(libc::seccomp_data, instruction_pointer)),
    load(offset_of!(libc::seccomp_data, nr)),
    skip_unless_equal(YIELD, 1),
    verdict(libc::SECCOMP_RET_USER_NOTIF),
    verdict(libc::SECCOMP_RET_ALLOW),
];

/// The second filter. It allows only `YIELD`, in 64-bit mode, from the trampoline's one instruction
/// before the address `resume`. Any other call raises SIGSYS.
fn strict_filter(resume: u32) -> [u64; 10] {
    let instruction = offset_of!(libc::seccomp_data, instruction_pointer);
    // Each failed comparison skips to the last instruction.
    [
        load(offset_of!(libc::seccomp_data, arch)),
        skip_unless_equal(arch::process::AUDIT_ARCH, 7),
        load(offset_of!(libc::seccomp_data, nr)),
        skip_unless_equal(YIELD, 5),
        load(instruction), // the low half
        skip_unless_equal(resume, 3),
        load(instruction + 4), // the high half
        skip_unless_equal(0, 1),
        verdict(libc::SECCOMP_RET_ALLOW),
        verdict(libc::SECCOMP_RET_TRAP),
    ]
    .map(encode)
}

/// A BPF instruction as it lies in memory.
fn encode(sock_filter { code, jt, jf, k }: sock_filter) -> u64 {
    u64::from(code) | u64::from(jt) << 16 | u64::from(jf) << 24 | u64::from(k) << 32
}

/// The trampoline of `process`.
pub fn trampoline() -> Trampoline {
    Trampoline {
        start: &edged_process_start,
        features: &edged_process_features,
        end: &edged_process_end,
    }
}

/// Turns `program`, the trampoline and image as `Trampoline::program` laid them out, into an ELF
/// executable: adds the header, and the system calls to make at boot.
pub fn executable(mut program: Program, image: &Image, memory_size: usize) -> Vec<u8> {
    let trampoline = trampoline();
    put_elf_header(&mut program, image, trampoline.address(&edged_process_boot));

    // First the structures that the calls point to. Each `put` returns the next one's address.
    let filter = strict_filter(trampoline.address(&edged_process_resume) as u32);
    let filter_header = program.put(CALL_STRUCTURES, &filter);
    // A `sock_fprog`: the length, and the instructions.
    let fault_stack = program.put(filter_header, &[filter.len(), CALL_STRUCTURES]);
    // A `stack_t`: the base, flags and size.
    let action = program.put(fault_stack, &[abi::FAULT_STACK, 0, abi::DATA - abi::FAULT_STACK]);
    // Two of the kernel's `sigaction`: the handler, flags, restorer and mask. The handler never
    // returns, so its signal stays blocked, and a second such fault kills the process. The
    // trampoline relies on that to end itself. Only SIGTRAP may come again, so its action has
    // `SA_NODEFER`.
    let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | SA_RESTORER) as u64;
    let handler = trampoline.address(&edged_process_handler);
    let trap_action = program.put(action, &[handler, flags, handler, 0]);
    let capability_header =
        program.put(trap_action, &[handler, flags | libc::SA_NODEFER as u64, handler, 0]);
    // The header of `capset`: a version, and pid 0. The zeros after it are the empty capability
    // sets.
    let no_capabilities = program.put(capability_header, &[CAPABILITY_VERSION_3, 0]);

    // Then the table of calls. Each row is a number and six arguments, and the number 0 ends it.
    let end = abi::STACK + memory_size;
    let writable = (libc::PROT_READ | libc::PROT_WRITE) as usize;
    let shared = (libc::MAP_SHARED | libc::MAP_FIXED) as usize;
    let mut next = ISOLATION_DATA;
    let mut call = |number: libc::c_long, arguments: &[usize]| {
        let first_argument = program.put(next, &[number]);
        program.put(first_argument, arguments);
        next = first_argument + 6 * size_of::<usize>();
    };
    // Above the guest's memory are the stack and the vDSO that the kernel mapped.
    call(libc::SYS_munmap, &[end, arch::process::user_space_end() - end]);
    call(libc::SYS_mmap, &[abi::STACK, memory_size, writable, shared, MEMORY_FD as usize]);
    call(libc::SYS_close_range, &[0, u32::MAX as usize]);
    call(libc::SYS_capset, &[capability_header, no_capabilities]);
    call(libc::SYS_prctl, &[libc::PR_SET_DUMPABLE as usize, 0]);
    call(libc::SYS_sigaltstack, &[fault_stack]);

    for signal in SIGNALS {
        let action = if signal == SIGTRAP { trap_action } else { action };
        call(libc::SYS_rt_sigaction, &[signal as usize, action, 0, KERNEL_SIGSET_SIZE]);
    }
    call(libc::SYS_seccomp, &[libc::SECCOMP_SET_MODE_FILTER as usize, 0, filter_header]);
    program.0
}

fn put_elf_header(program: &mut Program, image: &Image, entry: u64) {
    const HEADER: usize = size_of::<libc::Elf64_Ehdr>();
    const SEGMENT: usize = size_of::<libc::Elf64_Phdr>();
    let regions = read_only_regions(image);
    let segments = regions.len() as u16 + 1;
    // e_ident: 64-bit, little-endian, version 1
    let mut at = program.put(PROGRAM, b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0");
    // e_type, e_machine, e_version (two halves)
    at = program.put(at, &[libc::ET_EXEC, arch::ELF_MACHINE.0, 1, 0]);
    // e_entry, e_phoff, e_shoff
    at = program.put(at, &[entry, HEADER as u64, 0]);
    // e_flags (two halves), e_ehsize, e_phentsize, e_phnum, and no sections
    at = program.put(at, &[0, 0, HEADER as u16, SEGMENT as u16, segments, 0, 0, 0]);
    for Region { range, is_executable } in regions {
        let flags = if is_executable { libc::PF_R | libc::PF_X } else { libc::PF_R };
        // p_type, p_flags
        at = program.put(at, &[libc::PT_LOAD, flags]);
        // p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align
        let offset = range.start - PROGRAM;
        at = program.put(at, &[offset, range.start, 0, range.len(), range.len(), PAGE]);
    }
    // Without this segment, older kernels make every readable page executable.
    program.put(at, &[libc::PT_GNU_STACK, libc::PF_R | libc::PF_W]);
}

/// Classifies what the trampoline's signal handler reported: the signal, its `si_addr`, and the
/// instruction pointer.
pub fn fault(signal: c_int, address: u64, instruction: u64) -> FaultSite {
    let fault = match Signal::try_from(signal) {
        Ok(SIGSYS) => return FaultSite::of_system_call(instruction),
        Ok(SIGSEGV | SIGBUS) => Fault::at_address(address),
        Ok(SIGFPE) => Fault::Arithmetic,
        _ => Fault::Instruction,
    };
    FaultSite { fault, instruction }
}
