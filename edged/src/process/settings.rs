//! Settings of the daemon's process as a whole: its limits, its heap and its signal stacks.

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet};
use nix::unistd::Pid;
use pool::{Isolation, Template};

/// Sets the process's limits, heap and reserves. Returns the CPUs on which the process may run.
pub(crate) fn prepare() -> Result<Vec<usize>> {
    // A core file of this process or of a Firecracker would hold keys.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // Each sandbox takes two or three descriptors.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
    // With SIGXFSZ ignored, a write past `ulimit -f` returns an error and does not end the process.
    // SAFETY: no handler is installed.
    unsafe { signal::signal(signal::SIGXFSZ, SigHandler::SigIgn) }?;
    tune_heap();
    // The first check also maps the ballast: address space that the allocator frees when it runs
    // out.
    pool::reserve::check_address_space(0).context("cannot set memory aside")?;
    // The first `process` sandbox reserves low descriptor numbers, so one is made before any socket
    // can take them.
    let _ = Template::probe(Isolation::Process);
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect())
}

/// Has glibc use one arena, and give every large block a mapping of its own.
///
/// By default glibc gives threads arenas of their own, and once a large block has been freed it
/// serves later large blocks from those arenas. Each deploy would then leave memory behind that no
/// budget counts. And `calloc` would write zeros to tables that are meant to take only address
/// space until they are used. Workers do not allocate, so one arena costs no speed.
fn tune_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both settings take a number.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Gives the heap's free pages back to the kernel.
pub(crate) fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` changes only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Stops Rust's runtime from mapping a signal stack for each new thread. Must run before `main`.
///
/// The runtime wants that stack to report a stack overflow, and aborts the process if the mapping
/// fails. It maps none if SIGSEGV and SIGBUS already have handlers when it starts.
pub extern "C" fn forgo_signal_stacks() {
    /// The handler is removed as it is called, so the fault comes again and ends the process.
    extern "C" fn fault_again(_: libc::c_int) {}
    let handler = SigHandler::Handler(fault_again);
    let action = SigAction::new(handler, SaFlags::SA_RESETHAND, SigSet::empty());
    for signal in [signal::SIGSEGV, signal::SIGBUS] {
        // SAFETY: the handler does nothing.
        let _ = unsafe { signal::sigaction(signal, &action) };
    }
}
