//! Sandboxes: how they are made, run, reset and kept ready, and the scheduler that orders their
//! turns.
//!
//! In the order of a sandbox's life:
//!
//! - `image` checks a group's ELF file, and `program` lays it out with the trampoline, the host's
//!   code for entering and leaving a guest.
//! - `template` runs the group's `init` and keeps a snapshot of its `memory`.
//!   `named_snapshot` gives that to another daemon.
//! - `sandbox` is the interface of every `isolation`, and has `process` and `kvm`. `microvm` has
//!   `firecracker` and `unikraft`.
//! - `linux` is what those two add for a program.
//! - `pipeline` is one instance's sandboxes. `spawner` makes pipelines, within the limits of
//!   `reserve` and `headroom`, and `warm_pool` keeps them ready.
//! - `scheduler` chooses the instance that runs next, and `tick` preempts it.
//! - `arena` holds the memory of parked instances.
//! - `slice` bounds how long a reset, a park or a wake holds a worker.
//!
//! `arch` is the folder for this processor: `x86_64/` or `aarch64/`.

pub mod arena;
pub mod clock;
mod error;
mod fault;
mod headroom;
mod image;
mod init;
mod isolation;
mod linux;
pub mod list;
mod memory;
pub mod microvm;
mod named_snapshot;
mod owner;
pub mod pipeline;
mod program;
pub mod reserve;
pub mod sandbox;
pub mod scheduler;
pub mod slice;
mod spawner;
mod template;
mod tick;
mod warm_pool;

#[cfg(target_arch = "x86_64")]
#[path = "x86_64/mod.rs"]
mod arch;
#[cfg(target_arch = "aarch64")]
#[path = "aarch64/mod.rs"]
mod arch;

pub use arch::prefetch;
pub use fault::{Crash, Fault};
pub use image::{Image, ImageError};
pub use init::{InitError, LinuxSetup, Setup};
pub use isolation::Isolation;
pub use linux::Files;
pub use named_snapshot::NamedSnapshot;
pub use owner::Owner;
pub use program::Layout;
pub use sandbox::process::leaving::end_sandboxes_one_by_one;
pub use sandbox::{Outcome, Sandbox};
pub use spawner::Spawner;
pub use template::Template;
pub use tick::Tick;
pub use warm_pool::WarmPool;
