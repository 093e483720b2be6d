//! What every isolation offers: a protection domain that holds one group.

pub(crate) mod kvm;
pub(crate) mod process;
mod spawn;

use mma::{Corrupt, Mailbox};
use std::{io, time::Duration};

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
}

pub trait Sandbox: Send {
    fn mailbox(&mut self) -> &mut Mailbox;

    /// Lets the guest work on its inbox, or go on from where it was preempted. The calling thread's
    /// `Tick` must be running: the first tick past `budget` preempts.
    fn run(&mut self, budget: Duration) -> Outcome;

    /// Says where the guest is, for a report on `fault`. The sandbox can only be dropped after this.
    fn autopsy(&mut self, fault: Fault) -> Crash;

    /// Makes the sandbox equal to a new one. If it returns false, drop the sandbox.
    fn recycle(&mut self) -> bool;
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Yielded,
    /// It has live registers. The time is what it used of the processor, as far as that is known.
    Preempted(Duration),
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
pub type Frames = [u64; 16];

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
