//! What every isolation offers: a protection domain that holds one group.

pub(crate) mod headroom;
#[cfg(target_arch = "x86_64")]
pub(crate) mod kvm;
pub(crate) mod lockdown;
pub(crate) mod process;
mod spawn;

use crate::arena::LINE;
use mma::{Corrupt, Mailbox};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{SysconfVar, sysconf};
use std::{io, os::fd::BorrowedFd, time::Duration};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Isolation {
    Process,
    Kvm,
    Firecracker,
    Unikraft,
}

impl Isolation {
    pub fn is_micro_vm(self) -> bool {
        match self {
            Self::Process | Self::Kvm => false,
            Self::Firecracker | Self::Unikraft => true,
        }
    }

    /// Refuses a processor or a size of page that it is not made for.
    pub fn check_machine(self) -> Result<(), Error> {
        let page = sysconf(SysconfVar::PAGE_SIZE).step("read the size of a page")?.unwrap_or(0);
        let cause = if self != Self::Process && !cfg!(target_arch = "x86_64") {
            let arch = std::env::consts::ARCH;
            format!("{self} needs x86-64, and this machine is {arch}\nUse `isolation: process`.")
        } else if page as usize != mma::abi::PAGE {
            let kib = page >> 10;
            format!("this kernel's pages are {kib} KiB\nBoot a kernel that has 4 KiB pages.")
        } else {
            return Ok(());
        };
        Err(io::Error::other(cause)).step("make a sandbox")
    }
}

/// How long a guest gets to answer `Sandbox::interrupt`.
pub const INTERRUPT_GRACE: Duration = Duration::from_millis(200);

/// A microVM can fail to yield without using the processor, so the wall clock bounds it too.
pub fn longest_wait(cpu_limit: Duration) -> Duration {
    cpu_limit * 16 + Duration::from_secs(10)
}

pub type Keep<'a> = &'a mut dyn FnMut(u32, &[u8; LINE]) -> bool;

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
    fn autopsy(&mut self, fault: Fault) -> Crash;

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
    fn changes(&mut self, _keep: Keep) -> bool {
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

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("overflowed its stack")]
    Stack,
    #[error("made a forbidden memory access at {0:#x}")]
    Memory(u64),
    #[error("made a system call, which a stage may not do")]
    SystemCall,
    #[error("aborted, or ran an illegal instruction")]
    Instruction,
    #[error("ran a privileged instruction, or used a wild pointer")]
    Protection,
    #[error("divided by zero, or overflowed in a division")]
    Arithmetic,
    #[error("ran past its cpu_limit without yielding")]
    CpuLimit,
    #[error("damaged its rings: {0}")]
    Ring(#[from] Corrupt),
    #[error("yielded without taking its messages")]
    Stalled,
    #[error("flooded its link to the host")]
    Flood,
    #[error("lost its sandbox, which was killed or could not be entered")]
    Lost,
}

impl Fault {
    pub(crate) fn at_address(address: u64) -> Self {
        const GUARD: std::ops::Range<usize> = mma::abi::IMAGE_END..mma::abi::STACK;
        if GUARD.contains(&(address as usize)) { Self::Stack } else { Self::Memory(address) }
    }
}

/// Code addresses, innermost first, then zeros.
pub type Frames = [u64; mma::abi::LINK_FRAMES];

/// Apart from the fault, this is the guest's own word.
#[derive(Clone, Copy, Debug)]
pub struct Crash {
    pub fault: Fault,
    pub stage: u32,
    pub frames: Frames,
}

#[derive(Debug, thiserror::Error)]
#[error("could not {step}: {cause}")]
pub struct Error {
    step: &'static str,
    cause: io::Error,
}

pub(crate) trait Step<T> {
    fn step(self, step: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error { step, cause: cause.into() })
    }
}
