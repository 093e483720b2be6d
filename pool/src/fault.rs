//! The ways in which a guest can fail, and the crash report that the host makes of a failure.

use mma::{Corrupt, abi};

/// Why a guest was ended. Each message completes a sentence whose subject is the guest.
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
    #[error("touched more memory than the chain's `memory` allows")]
    OutOfMemory,
    #[error("touched memory in more separate places than the chain's `memory` allows")]
    Scattered,
    #[error("damaged its rings: {0}")]
    Ring(#[from] Corrupt),
    #[error("yielded without taking its messages")]
    Stalled,
    #[error("flooded its link to the host")]
    Flood,
    #[error("exited, or its kernel shut down")]
    ShutDown,
    #[error("no longer listens on its port")]
    NotListening,
    #[error("lost its sandbox, which was killed or could not be entered")]
    Lost,
}

impl Fault {
    /// Classifies a forbidden access: one in the unmapped gap below the stack is a stack overflow.
    pub(crate) fn at_address(address: u64) -> Self {
        const STACK_GUARD: std::ops::Range<usize> = abi::IMAGE_END..abi::STACK;
        if STACK_GUARD.contains(&(address as usize)) { Self::Stack } else { Self::Memory(address) }
    }
}

/// A fault, and the address of the instruction that caused it.
pub(crate) struct FaultSite {
    pub fault: Fault,
    pub instruction: u64,
}

impl FaultSite {
    /// For a forbidden system call, which is reported with the address after its instruction.
    pub fn of_system_call(return_address: u64) -> Self {
        Self { fault: Fault::SystemCall, instruction: return_address.saturating_sub(1) }
    }
}

/// A backtrace: code addresses, innermost first, padded with zeros.
pub type Frames = [u64; abi::LINK_FRAMES];

/// A crash report. `stage` and `frames` come from the guest, so they may be false.
#[derive(Clone, Copy, Debug)]
pub struct Crash {
    pub fault: Fault,
    /// The index, within its group, of the stage that was running.
    pub stage: u32,
    pub frames: Frames,
}

/// The vectors of the x86-64 exceptions that are told apart.
pub(crate) mod vector {
    pub const DIVIDE_ERROR: usize = 0;
    pub const DEBUG: usize = 1;
    pub const BREAKPOINT: usize = 3;
    pub const INVALID_OPCODE: usize = 6;
    pub const GENERAL_PROTECTION: usize = 13;
    pub const PAGE_FAULT: usize = 14;
    pub const X87_ERROR: usize = 16;
    pub const SIMD_ERROR: usize = 19;
}

/// Classifies an x86-64 exception's vector, or one of the `CAUSE_` numbers that `abi.h` adds.
/// `address` is what a page fault tried to access.
pub(crate) fn fault_from_vector(cause: u64, address: u64) -> Fault {
    match cause as usize {
        vector::DIVIDE_ERROR | vector::X87_ERROR | vector::SIMD_ERROR => Fault::Arithmetic,
        vector::PAGE_FAULT => Fault::at_address(address),
        vector::DEBUG | vector::BREAKPOINT | vector::INVALID_OPCODE => Fault::Instruction,
        abi::CAUSE_SYSTEM_CALL => Fault::SystemCall,
        abi::CAUSE_PROBE => Fault::CpuLimit,
        _ => Fault::Protection,
    }
}
