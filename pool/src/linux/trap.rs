//! Decides what happens when a program's sandbox stops other than by yielding.
//!
//! | The guest | What the host does |
//! | --- | --- |
//! | touched a page that its protections allow | gives it the page, and lets it try again |
//! | made the host call | applies its protections, and zeroes the pages that it names |
//! | faulted in the program, or ran for long there | enters the layer, which sends a signal or switches threads |
//! | faulted in the layer or the trampoline | ends it |
//!
//! A guest can forge all that is reported here, which affects only its own memory and registers.

use crate::Fault;
use crate::fault::Fault::Lost;
use crate::memory::{Memory, PageCopies};
use mma::abi::{self, Trap};
use std::time::Duration;

/// A program is interrupted each time that it has run for this long without yielding.
pub(crate) const THREAD_SLICE: Duration = Duration::from_millis(2);
/// The length of the instruction at `abi::LINUX_CALL`, which faults.
pub(crate) const CALL_LENGTH: usize = 7;

/// What a page fault tried to do, from x86-64's error code.
pub(crate) fn access(error_code: u64) -> usize {
    const WRITE: u64 = 1 << 1;
    const FETCH: u64 = 1 << 4;
    let access = if error_code & FETCH != 0 {
        libc::PROT_EXEC
    } else if error_code & WRITE != 0 {
        libc::PROT_WRITE
    } else {
        libc::PROT_READ
    };
    access as usize
}

/// Handles a trap. Returns the address at which the guest carries on, with its other registers as
/// they were, once the stale pages are mapped. A `signal` of 0 is the end of a thread's slice.
pub(crate) fn handle<C: PageCopies>(memory: &mut Memory<C>, trap: Trap) -> Result<usize, Fault> {
    let Trap { signal, address, access, instruction } = trap;
    let is_page_fault = signal == libc::SIGSEGV as usize;
    if is_page_fault && instruction == abi::LINUX_CALL {
        host_call(memory)?;
        return Ok(instruction + CALL_LENGTH);
    }
    if is_page_fault && memory.give_page(address, access as libc::c_int)? {
        return Ok(instruction);
    }
    if !(abi::LINUX_START..abi::LINUX_END).contains(&instruction) {
        memory.file.write(abi::CONTROL + abi::TRAP, trap);
        return Ok(abi::LINUX_IMAGE + abi::ENTRY_INTERRUPT);
    }
    match signal as libc::c_int {
        0 => Ok(instruction), // the layer is not interrupted, and looks at the clock by itself
        libc::SIGSEGV | libc::SIGBUS => Err(Fault::Memory(address as u64)),
        libc::SIGSYS => Err(Fault::SystemCall),
        _ => Err(Fault::Instruction),
    }
}

/// Does what `abi::LINUX_CALL` asks. Doing that twice has the same effect as doing it once.
pub(crate) fn host_call<C: PageCopies>(memory: &mut Memory<C>) -> Result<(), Fault> {
    const DISCARD: usize = abi::CONTROL + abi::DISCARD;
    memory.read_protections()?;
    let [start, end]: [usize; 2] = memory.file.read(DISCARD).ok_or(Lost)?;
    let done = memory.discard(start..end).map_err(|_| Lost)?;
    memory.file.write(DISCARD, done);
    Ok(())
}
