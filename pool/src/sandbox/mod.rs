//! What every isolation offers: a protection domain that holds one group.

#[cfg(target_arch = "x86_64")]
pub(crate) mod kvm;
pub(crate) mod lockdown;
pub(crate) mod process;
mod spawn;

pub use crate::error::Error;

use crate::arena::{LINE, LineVisitor};
use crate::{Crash, Fault};
use mma::Mailbox;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{os::fd::BorrowedFd, time::Duration};

/// How long a guest gets to answer `Sandbox::interrupt`.
pub const INTERRUPT_GRACE: Duration = Duration::from_millis(200);

/// A microVM can fail to yield without using the processor, so the wall clock bounds it too.
pub fn wall_clock_limit(cpu_limit: Duration) -> Duration {
    cpu_limit * 16 + Duration::from_secs(10)
}

pub trait Sandbox: Send {
    fn mailbox(&mut self) -> &mut Mailbox;

    /// Does what is left of making the sandbox, on the thread that will run it. `run` does that too
    /// if need be, but then a client waits for it. Returns whether anything was left.
    fn prime(&mut self) -> bool {
        false
    }

    /// Whether a sandbox at rest is known to be dead, as after the kernel killed it for its memory.
    fn is_lost(&mut self) -> bool;

    /// Lets the guest work on its inbox, or go on from where it was preempted. The calling thread's
    /// `Tick` must be running: the first tick past `budget` preempts.
    fn run(&mut self, budget: Duration) -> Outcome;

    /// After `Outcome::Pending`, run it again when one of these is readable.
    fn fds(&self) -> Option<[BorrowedFd<'_>; 2]> {
        None
    }

    /// Blocks until then, or for `timeout`.
    fn wait(&self, timeout: Duration) {
        if let Some(fds) = self.fds() {
            let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
            let _ = poll(&mut fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), timeout);
        }
    }

    /// Asks a guest that is pending to fault, so that it tells where it is. Returns whether it may.
    fn interrupt(&mut self) -> bool {
        false
    }

    /// Says where the guest is, for a report on `fault`. The sandbox can only be dropped after this.
    fn crash_report(&mut self, fault: Fault) -> Crash;

    /// Makes the sandbox equal to a new one. If it returns false, drop the sandbox.
    fn recycle(&mut self) -> bool;

    /// Whether the host's scheduler is to treat a guest that runs by itself as usual, or as the least.
    fn favour(&mut self, _is_favoured: bool) {}

    /// The memory that the guest can write, as far as the host knows it to be in use.
    fn size(&self) -> usize {
        0
    }

    /// Brings `size` up to date.
    fn measure(&mut self) {}

    /// Gives `keep` each line of a yielded guest's memory that differs from the snapshot, with its
    /// offset, for as long as that returns true. Returns whether it got all of them.
    fn changes(&mut self, _keep: LineVisitor) -> bool {
        false
    }

    /// Writes a line that `changes` gave, of another sandbox of the same template.
    fn patch(&mut self, _offset: u32, _line: &[u8; LINE]) {}
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Yielded,
    /// It has live registers. The time is what it used of the processor, as far as that is known.
    Preempted(Duration),
    /// It runs on by itself. The time is what it has used since the last call.
    Pending(Duration),
    Faulted(Fault),
}
