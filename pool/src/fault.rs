//! The ways in which a guest can fail, and the crash report that the host makes of a failure.

use mma::{Corrupt, abi};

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

/// `cause` is an exception's vector, or one of those that `abi.h` adds.
pub(crate) fn fault_from_vector(cause: u64, address: u64) -> Fault {
    match cause as usize {
        0 | 16 | 19 => Fault::Arithmetic,
        14 => Fault::at_address(address),
        1 | 3 | 6 => Fault::Instruction,
        abi::CAUSE_SYSTEM_CALL => Fault::SystemCall,
        abi::CAUSE_PROBE => Fault::CpuLimit,
        _ => Fault::Protection,
    }
}
