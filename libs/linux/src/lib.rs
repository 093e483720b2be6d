//! The Linux layer: runs one unmodified x86-64 Linux program inside a sandbox, and answers its
//! system calls there. The layer is as untrusted as the program, and shares its memory. It has what
//! any guest has, rings and a yield, and one host call that changes the guest's own pages.
//!
//! The layer is an event handler, like a stage. The program's threads are fibers, whose registers
//! are in the layer's memory while they wait. So a snapshot or a parked instance is only memory.
//!
//! A system call that has to wait returns `WAIT`, after noting what it waits for. When its thread is
//! woken, the call is made again from the start. So the layer needs only one stack.
//!
//! | Module | Job |
//! | --- | --- |
//! | `host` | The rings, the clock, and the ways in and out of the layer |
//! | `kernel` | All of the state, and the loop that runs threads |
//! | `startup` | The settings; starting the program, and warming it up |
//! | `syscalls` | The table of system calls |
//! | `loader` | ELF files, `execve` and the vDSO |
//! | `memory` | The program's address space, and access to it |
//! | `threads` | Threads, futexes, signals and timers |
//! | `fs` | The file system: the image's tree, and the instance's changes to it |
//! | `storage` | Keeping `/data` in the key's store |
//! | `files` | Descriptors and open files, reading and writing, `poll` and `epoll` |
//! | `net` | Sockets, and the chain's connections |
//! | `process` | The process's identity, its limits and its end |
//! | `instance` | The instance's key, and notice of its end |

#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod files;
mod fs;
mod host;
mod instance;
mod kernel;
mod loader;
mod memory;
mod net;
mod process;
mod startup;
mod storage;
mod syscalls;
mod threads;

pub use host::crash;
pub use memory::heap::Heap;

use ::syscalls::Errno;

/// A system call's result.
type Result<T = usize> = core::result::Result<T, Errno>;

/// The call has to wait. If a signal's handler runs meanwhile, `SA_RESTART` decides whether the call
/// fails with `EINTR`.
const WAIT: Errno = Errno::ERESTARTSYS;
/// The same, for a call that fails with `EINTR` after any handler.
const WAIT_UNLESS_SIGNALLED: Errno = Errno::ERESTARTNOHAND;
/// The call has to wait for the key or its store. As with a disk, no signal interrupts that.
const WAIT_FOR_STORE: Errno = Errno::ERESTARTNOINTR;

/// Fails with `error` unless `condition` holds.
fn require(condition: bool, error: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(error) }
}
