//! Starts a `process` sandbox's process, at a cost that does not grow with the daemon's memory or
//! descriptors.
//!
//! As with `vfork`, the child shares the daemon's memory until it executes the program from
//! `lockdown`. At first the child shares the descriptor table too, so the seccomp listener that the
//! child makes ends up in the daemon.

use super::{filters, lockdown};
use crate::error::{Error, Step};
use crate::headroom;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sched::{self, CloneFlags, CpuSet};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigSet};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{self, Pid};
use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::{Mutex, PoisonError};

/// A sandbox's process, which is killed and reaped when this is dropped.
pub struct Child {
    pub pid: Pid,
    /// The seccomp listener, on which the process's yields arrive.
    pub listener: OwnedFd,
}

impl Child {
    /// Whether the process has ended. It is not reaped, so its pid cannot be reused before the
    /// drop.
    pub fn has_ended(&self) -> bool {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(self.pid), flags) != Ok(WaitStatus::StillAlive)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = signal::kill(self.pid, signal::SIGKILL);
        while waitpid(self.pid, None) == Err(Errno::EINTR) {}
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    /// The CPU to pin the process to.
    pub cpu: Option<usize>,
    pub is_debuggable: bool,
}

/// The descriptors through which a child gets its files.
struct Handover<Fd> {
    program: Fd,
    memory: Fd,
    snapshot: Fd,
    files: Fd,
}

/// Descriptors that are opened for the first sandbox, while low numbers are free, and reused
/// for every later one. A child copies the descriptor table only up to these, and so needs no room
/// for the daemon's thousands.
static HANDOVER_FDS: Mutex<Option<Handover<OwnedFd>>> = Mutex::new(None);

/// A sandbox's whole command line.
pub const NAME: &std::ffi::CStr = c"edgectl-sandbox";
const CHILD_STACK_SIZE: usize = 64 << 10;
/// The stack on which each child runs until it executes its program.
static CHILD_STACK: Mutex<[u8; CHILD_STACK_SIZE]> = Mutex::new([0; CHILD_STACK_SIZE]);

/// Starts a process that executes `program`, with the other files at the descriptors that `lockdown`
/// names. The process is killed when the calling thread ends.
pub fn spawn(
    program: &File,
    memory: &File,
    snapshot: Option<&File>,
    files: Option<&File>,
    options: Options,
) -> Result<Child, Error> {
    let mut handover = HANDOVER_FDS.lock().unwrap_or_else(PoisonError::into_inner);
    let low = match &mut *handover {
        Some(claimed) => claimed,
        unclaimed => {
            let claim = || program.try_clone().map(OwnedFd::from).step("claim a descriptor");
            unclaimed.insert(Handover {
                program: claim()?,
                memory: claim()?,
                snapshot: claim()?,
                files: claim()?,
            })
        }
    };
    unistd::dup3(program, &mut low.program, OFlag::O_CLOEXEC).step("pass the program")?;
    unistd::dup3(memory, &mut low.memory, OFlag::O_CLOEXEC).step("pass the memory")?;
    if let Some(snapshot) = snapshot {
        unistd::dup3(snapshot, &mut low.snapshot, OFlag::O_CLOEXEC).step("pass the snapshot")?;
    }
    if let Some(files) = files {
        unistd::dup3(files, &mut low.files, OFlag::O_CLOEXEC).step("pass the files")?;
    }

    // The child reports back by writing to these two, in the memory that it shares.
    let mut listener = None;
    let mut failure = None;
    let fds = Handover {
        program: low.program.as_raw_fd(),
        memory: low.memory.as_raw_fd(),
        snapshot: low.snapshot.as_raw_fd(),
        files: low.files.as_raw_fd(),
    };
    let child = Box::new(|| {
        let Err(error) = become_sandbox(&fds, options, &mut listener);
        failure = Some(error);
        1
    });
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK | CloneFlags::CLONE_FILES;
    let mut stack = CHILD_STACK.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: this thread is suspended until the child has executed or ended, and the child only
    // makes system calls.
    let pid = unsafe { sched::clone(child, &mut *stack, flags, Some(libc::SIGCHLD)) };
    // Overwrite the other descriptors, which would otherwise keep their files alive after the
    // sandbox.
    for descriptor in [&mut low.memory, &mut low.snapshot, &mut low.files] {
        let _ = unistd::dup3(program, descriptor, OFlag::O_CLOEXEC);
    }
    let pid = pid.step("start a process")?;

    // SAFETY: the child made this descriptor in the table that it shared with this process.
    let child = listener.map(|fd| Child { pid, listener: unsafe { OwnedFd::from_raw_fd(fd) } });
    match (child, failure) {
        (Some(child), None) => Ok(child),
        (child, failure) => {
            // Dropping a `Child` reaps the process. Without one, that is done here.
            if child.is_none() {
                let _ = waitpid(pid, None);
            }
            failure.map_or(Err(Errno::ECHILD).step("start a process"), Err)
        }
    }
}

/// The child's side of `spawn`, which returns only if it fails. It runs in the daemon's memory, so
/// it must not allocate.
fn become_sandbox(
    &Handover { program, memory, snapshot, files }: &Handover<RawFd>,
    Options { cpu, is_debuggable }: Options,
    listener: &mut Option<RawFd>,
) -> Result<Infallible, Error> {
    let mut blocked = SigSet::all();
    for signal in lockdown::SIGNALS {
        blocked.remove(signal);
    }
    if is_debuggable {
        blocked.remove(signal::SIGINT); // with which gdb interrupts
        // Where Yama is on, it would let only the daemon attach. Elsewhere this fails.
        // SAFETY: the option takes a number.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
    }
    blocked.thread_set_mask().step("block signals")?;
    // Should the daemon die before this, the first yield finds no listener and the process ends.
    prctl::set_pdeathsig(signal::SIGKILL).step("tie a process to the daemon")?;
    prctl::set_no_new_privs().step("give up privileges")?;
    unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0)).step("leave the terminal's group")?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0).step("turn core files off")?;
    if let Some(cpu) = cpu {
        let mut cpus = CpuSet::new();
        cpus.set(cpu)
            .and_then(|()| sched::sched_setaffinity(Pid::from_raw(0), &cpus))
            .step("pin a process")?;
    }

    let filter = filters::NOTIFY_FILTER;
    let filter = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    let arguments = [NAME.as_ptr(), ptr::null()];
    // SAFETY: every pointer is to a live value of the type that the call takes. Descriptors are
    // only changed once the table is the child's own.
    unsafe {
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let fd = libc::syscall(libc::SYS_seccomp, mode, flags, &filter);
        *listener =
            Some(Errno::result(fd).step("install a seccomp filter with a listener")? as RawFd);
        // This call gives the child a descriptor table of its own, with only the low descriptors.
        let first_unwanted = program.max(memory).max(snapshot).max(files) + 1;
        let closed = libc::syscall(
            libc::SYS_close_range,
            first_unwanted,
            u32::MAX,
            libc::CLOSE_RANGE_UNSHARE,
        );
        Errno::result(closed).step("close descriptors (this needs Linux 5.9)")?;
        Errno::result(libc::dup2(memory, lockdown::MEMORY_FD)).step("pass the memory")?;
        Errno::result(libc::dup2(snapshot, lockdown::SNAPSHOT_FD)).step("pass the snapshot")?;
        Errno::result(libc::dup2(files, lockdown::FILES_FD)).step("pass the files")?;
        headroom::prefer_as_oom_victim();
        let no_environment = &arguments[1]; // a list with only its closing null
        libc::syscall(
            libc::SYS_execveat,
            program,
            c"".as_ptr(),
            &arguments,
            no_environment,
            libc::AT_EMPTY_PATH,
        );
    }
    Err(Errno::last()).step("execute the loader from memory")
}
