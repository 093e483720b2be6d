//! Builds the executable of a `process` sandbox, and the system calls that lock the process down.
//!
//! The executable is the trampoline (the host's code for entering and leaving the guest), the image
//! and a table of system calls. At boot the trampoline makes those calls, which unmap everything
//! else, map the guest's memory, drop all privileges and install the strict filter. The trampoline
//! then yields, which gives the processor back to the daemon. All of this happens before the
//! image's first instruction.

use super::ProcessConfig;
use super::filters::strict_filter;
use crate::fault::FaultSite;
use crate::memory::file::MemoryFile;
use crate::program::{Program, Region, Trampoline, read_only_regions};
use crate::{Fault, Files, Image, Layout, arch};
use libc::c_int;
use mma::abi::{self, PAGE};
use nix::sys::signal::Signal::{self, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU};

/// The system call that stands for a yield. The daemon answers it, so the kernel never runs it.
///
/// It has to be a call that a container's seccomp profile allows, because an outer filter's refusal
/// outranks a notification. Nothing else may make it between the first filter and the first yield.
pub const YIELD: u32 = libc::SYS_getppid as u32;
/// The descriptors at which the new process finds its memory file, a shared snapshot's file, and a
/// program's files.
pub const MEMORY_FD: c_int = 0;
pub const SNAPSHOT_FD: c_int = 1;
pub const FILES_FD: c_int = 2;
/// Where the host leaves a list of `Remap`s for the trampoline: in the stack, which holds no state
/// once a guest has yielded. The list ends with a `source` of 0, whose `len` is a receipt that the
/// trampoline gives back.
pub const REMAP_LIST: usize = abi::CONTROL - PAGE;
/// Where the host leaves the `Remap` that answers a fault: in a part of the control block's page
/// that the guest has no use for.
pub const FAULT_REMAP: usize = abi::CONTROL + 0x100;
/// Where the trampoline has the kernel write the set of blocked signals.
pub const BLOCKED_SIGNALS: usize = FAULT_REMAP + 0x40;
/// The signal that the host sends to learn where a preempted guest is: for a crash report, or to
/// interrupt a program.
pub const PROBE: Signal = SIGXCPU;
/// The signals that the trampoline handles. All others are blocked.
pub const SIGNALS: [Signal; 7] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, PROBE];
/// The offset of `si_addr` in `siginfo_t`.
pub const FAULT_ADDRESS: usize = 16;

/// How far after the table of boot-time system calls the structures go that they point to.
const CALL_STRUCTURES: usize = 0x800;

/// Where the calls go that differ between a group's sandboxes, and then their strict filter. The
/// host wipes this page before the guest first runs.
pub const OWN_CALLS: usize = abi::CONTROL - PAGE;
const OWN_FILTER: usize = OWN_CALLS + 0x400;

const SHARED: usize = (libc::MAP_SHARED | libc::MAP_FIXED) as usize;

// Linux's own numbers, which the `libc` crate lacks.
const SA_RESTORER: c_int = 0x0400_0000;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const KERNEL_SIGSET_SIZE: usize = 8;

/// The addresses that matter to the daemon in one layout's trampoline, and in its process.
#[derive(Clone, Copy)]
pub struct Sites {
    pub layout: Layout,
    /// After the yield. This instruction and the next are the two that may make the `YIELD` call.
    pub resume: u64,
    /// After the report of a fault.
    pub faulted: u64,
    /// Where the memory file and the snapshot's file are mapped, with no access. The process keeps
    /// no descriptor, so it maps parts of the files by duplicating these mappings.
    pub memory_source: usize,
    pub snapshot_source: usize,
}

/// Returns a variant of the trampoline and its label `faulted`, from the labels of `trampoline.s`.
macro_rules! variant {
    ($layout:expr, $name:literal) => {{
        unsafe extern "C" {
            #[link_name = concat!($name, "_faulted")]
            safe static FAULTED: u8;
        }
        (crate::program::trampoline!($layout, $name), &raw const FAULTED)
    }};
}

fn labels(layout: Layout) -> (Trampoline, *const u8) {
    match layout {
        #[cfg(target_arch = "x86_64")]
        Layout::Linux => variant!(layout, "edged_linux_process"),
        _ => variant!(layout, "edged_process"),
    }
}

/// The trampoline of `process`.
pub fn trampoline(layout: Layout) -> Trampoline {
    labels(layout).0
}

pub fn sites(layout: Layout) -> Sites {
    let (trampoline, faulted) = labels(layout);
    let unused = if layout == Layout::Linux { abi::FILES + Files::MAX_SIZE } else { 0 };
    Sites {
        layout,
        resume: trampoline.address(trampoline.resume),
        faulted: trampoline.address(faulted),
        memory_source: unused + (1 << 32),
        snapshot_source: unused + (2 << 32),
    }
}

/// A row of a table of calls: a number and six arguments. The number 0 ends the table, and its
/// argument is the address of the next table, or 0.
fn call(number: libc::c_long, arguments: &[usize]) -> [usize; 7] {
    let mut row = [number as usize, 0, 0, 0, 0, 0, 0];
    row[1..][..arguments.len()].copy_from_slice(arguments);
    row
}

/// Turns `program`, the trampoline and image as `Trampoline::program` laid them out, into an ELF
/// executable: adds the header, and the system calls to make at boot.
pub fn executable(mut program: Program, image: &Image, memory_size: usize) -> Vec<u8> {
    let layout = image.layout;
    let trampoline = trampoline(layout);
    put_elf_header(&mut program, image, trampoline.address(trampoline.boot));

    // First the structures that the calls point to. Each `put` returns the next one's address.
    let fault_stack = layout.isolation_data() + CALL_STRUCTURES;
    // A `stack_t`: the base, flags and size.
    let action = program.put(fault_stack, &[abi::FAULT_STACK, 0, abi::DATA - abi::FAULT_STACK]);
    // Two of the kernel's `sigaction`: the handler, flags, restorer and mask. The first blocks every
    // signal, so a second fault kills the process. The trampoline relies on that to end itself, and
    // to keep its key out of other signals' frames. The second action blocks nothing, and is for
    // the signals whose handler never returns.
    let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART | SA_RESTORER) as u64;
    let handler = trampoline.address(trampoline.handler);
    let trap_action = program.put(action, &[handler, flags, handler, u64::MAX]);
    let capability_header =
        program.put(trap_action, &[handler, flags | libc::SA_NODEFER as u64, handler, 0]);
    // The header of `capset`: a version, and pid 0. The zeros after it are the empty capability
    // sets.
    let no_capabilities = program.put(capability_header, &[CAPABILITY_VERSION_3, 0]);

    // The rest of a program's memory is mapped a window at a time.
    let memory_size = if layout == Layout::Linux { abi::WINDOW_SIZE } else { memory_size };
    let end = abi::STACK + memory_size;
    let writable = (libc::PROT_READ | libc::PROT_WRITE) as usize;
    let mut calls = vec![
        // Above the guest's memory are the stack and the vDSO that the kernel mapped.
        call(libc::SYS_munmap, &[end, arch::process::user_space_end() - end]),
        call(libc::SYS_mmap, &[abi::STACK, memory_size, writable, SHARED, MEMORY_FD as usize]),
        call(libc::SYS_capset, &[capability_header, no_capabilities]),
        call(libc::SYS_prctl, &[libc::PR_SET_THP_DISABLE as usize, 1]),
        call(libc::SYS_sigaltstack, &[fault_stack]),
    ];
    for signal in SIGNALS {
        let never_returns = signal == SIGTRAP || (signal == SIGSYS && layout == Layout::Linux);
        let action = if never_returns { trap_action } else { action };
        calls.push(call(libc::SYS_rt_sigaction, &[signal as usize, action, 0, KERNEL_SIGSET_SIZE]));
    }
    calls.push(call(0, &[OWN_CALLS]));
    program.put(layout.isolation_data(), &calls);
    program.bytes
}

/// Writes the last of a new process's calls into its memory. `shared_size` is the size of a shared
/// snapshot's file, or 0. `key` is what the strict filter asks of the calls that remap.
pub fn put_own_calls(memory: &MemoryFile, config: &ProcessConfig, shared_size: usize, key: u64) {
    let ProcessConfig { sites, files, is_debuggable, .. } = config;
    let filter = strict_filter(sites, key);
    memory.write(OWN_FILTER, filter);
    // A `sock_fprog`: the length, and the instructions.
    let filter_header = OWN_FILTER + size_of_val(&filter);
    memory.write(filter_header, [filter.len(), OWN_FILTER]);

    let mut calls = Vec::new();
    if !is_debuggable {
        // This also keeps the user's other processes from attaching, or reading the memory.
        calls.push(call(libc::SYS_prctl, &[libc::PR_SET_DUMPABLE as usize, 0]));
    }
    let mut map = |address, size, protection: c_int, fd: c_int| {
        calls
            .push(call(libc::SYS_mmap, &[address, size, protection as usize, SHARED, fd as usize]));
    };
    if shared_size > 0 || files.is_some() {
        map(sites.memory_source, memory.map.len(), libc::PROT_NONE, MEMORY_FD);
    }
    if shared_size > 0 {
        map(sites.snapshot_source, shared_size, libc::PROT_NONE, SNAPSHOT_FD);
    }
    if let Some(files) = files {
        map(abi::FILES, files.size(), libc::PROT_READ, FILES_FD);
    }
    calls.push(call(libc::SYS_close_range, &[0, u32::MAX as usize]));
    calls
        .push(call(libc::SYS_seccomp, &[libc::SECCOMP_SET_MODE_FILTER as usize, 0, filter_header]));
    calls.push(call(0, &[0]));
    for (index, row) in calls.into_iter().enumerate() {
        memory.write(OWN_CALLS + index * size_of_val(&row), row);
    }
}

fn put_elf_header(program: &mut Program, image: &Image, entry: u64) {
    const HEADER: usize = size_of::<libc::Elf64_Ehdr>();
    const SEGMENT: usize = size_of::<libc::Elf64_Phdr>();
    let regions = read_only_regions(image);
    let segments = regions.len() as u16 + 1;
    // e_ident: 64-bit, little-endian, version 1
    let mut at = program.put(image.layout.start(), b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0");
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
        let offset = range.start - image.layout.start();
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
