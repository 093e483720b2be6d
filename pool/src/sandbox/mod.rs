//! `Sandbox`, the interface that every isolation implements: a protection domain that holds one
//! group.
//!
//! `process` and `kvm` implement it here, and `crate::microvm` for
//! the microVMs. The first two run only within a call to `run`, on the worker's core. A microVM
//! runs on its own threads, so its `run` returns `Outcome::Pending` and is polled.

#[cfg(target_arch = "x86_64")]
pub(crate) mod kvm;
pub(crate) mod process;

pub use crate::error::Error;

use crate::arena::{LINE, LineVisitor};
use crate::microvm::RunningVm;
use crate::slice::{Slice, Stop};
use crate::{Crash, Fault};
use mma::{Descriptors, Mailbox};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{io, os::fd::BorrowedFd, time::Duration};

/// How long a guest gets to fault after `Sandbox::interrupt`.
pub const INTERRUPT_GRACE: Duration = Duration::from_millis(200);

/// The longest that a guest may take to yield, in real time. A microVM can hang without using the
/// processor, so `cpu_limit` alone would not stop it.
pub fn wall_clock_limit(cpu_limit: Duration) -> Duration {
    cpu_limit * 16 + Duration::from_secs(10)
}

/// One isolated copy of a group. The code inside it is the *guest*, and is not trusted. A guest
/// *yields* when it gives the processor back to the host.
pub trait Sandbox: Send {
    /// The host's ends of the guest's rings.
    fn mailbox(&mut self) -> &mut Mailbox;

    /// Finishes any setup that has to happen on the thread that will run the sandbox, and returns
    /// whether there was any. `run` does this too if need be, but then a client waits for it.
    fn prime(&mut self) -> bool {
        false
    }

    /// Whether an idle sandbox is known to be dead, as after the kernel's OOM killer chose it.
    fn is_lost(&mut self) -> bool;

    /// Lets the guest work on its inbox, or resume where it was preempted. The calling thread's
    /// `Tick` must be running: it is a periodic timer signal, and the first tick after `budget`
    /// preempts the guest.
    fn run(&mut self, budget: Duration) -> Outcome;

    /// For a microVM, the descriptors to poll after `Outcome::Pending`. Call `run` again when
    /// either is readable.
    fn fds(&self) -> Option<[BorrowedFd<'_>; 2]> {
        None
    }

    /// Whether the guest can have output at any time. Then `fds` are polled after a yield too.
    fn speaks_unasked(&self) -> bool {
        false
    }

    /// Blocks until one of `fds` is readable, or for `timeout`. Without `fds` it returns at once.
    fn wait(&self, timeout: Duration) {
        if let Some(fds) = self.fds() {
            let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
            let _ = poll(&mut fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), timeout);
        }
    }

    /// Asks a guest that is still running (`Outcome::Pending`) to fault, so that it reports a
    /// backtrace. Returns whether the request was sent.
    fn interrupt(&mut self) -> bool {
        false
    }

    /// Collects the guest's stage and backtrace for a report on `fault`. The sandbox must then be
    /// dropped.
    fn crash_report(&mut self, fault: Fault) -> Crash;

    /// Resets the sandbox to its snapshot. After `Stop::Failed`, the sandbox must be dropped.
    fn recycle(&mut self, slice: &mut Slice) -> Result<(), Stop>;

    /// Frees the memory of a sandbox that is about to be dropped.
    fn free_memory(&mut self, _slice: &mut Slice) -> Result<(), Stop> {
        Ok(())
    }

    /// Sets the priority of a guest that runs on its own threads. Other guests ignore it.
    fn set_priority(&mut self, _priority: Priority) {}

    /// For a reload: describes a microVM for `Template::take_over`. It must have yielded, and its
    /// rings must be empty.
    fn hand_over(&self, _files: &mut Descriptors) -> io::Result<RunningVm> {
        Err(io::Error::other("only a microVM can be handed over running"))
    }

    /// The bytes of writable memory that the sandbox had to itself when the host last looked.
    fn size(&self) -> usize {
        0
    }

    /// Brings `size` up to date.
    fn measure(&mut self) {}

    /// For parking: passes `visit` each 64-byte line of a yielded guest's memory that differs from
    /// the snapshot. Fails if `visit` refuses a line, or the sandbox cannot be parked. `next_page`
    /// is 0 at first, and keeps the position between slices.
    fn visit_changes(
        &mut self,
        _next_page: &mut u32,
        _slice: &mut Slice,
        _visit: LineVisitor,
    ) -> Result<(), Stop> {
        Err(Stop::Failed)
    }

    /// For resuming: writes a line that `visit_changes` found in a sandbox of the same template.
    /// After `Stop::SliceEnded`, the line has not been written.
    fn patch(
        &mut self,
        _address: usize,
        _line: &[u8; LINE],
        _slice: &mut Slice,
    ) -> Result<(), Stop> {
        Err(Stop::Failed)
    }
}

/// A microVM's priority in Linux's scheduler.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Priority {
    /// The same as the daemon's.
    Normal,
    Lowest,
}

/// How a call to `Sandbox::run` ended.
#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The guest gave the core back, and has no state left in its registers or on its stack.
    Yielded,
    /// The guest was stopped in mid-run. Holds the processor time that it used, or zero if that was
    /// not measured.
    Preempted(Duration),
    /// The guest is still running on its own threads. Holds the processor time that it has used
    /// since the last call.
    Pending(Duration),
    Faulted(Fault),
}
