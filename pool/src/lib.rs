//! Snapshots, the sandboxes that hold them, the pool that keeps sandboxes ready, and the scheduler.

pub mod arena;
pub mod clock;
mod image;
mod init;
pub mod list;
mod memory;
pub mod microvm;
pub mod pipeline;
mod program;
pub mod reserve;
pub mod sandbox;
pub mod scheduler;
mod snapshot;
mod spawner;
mod template;
mod tick;
mod warm;

#[cfg(target_arch = "x86_64")]
#[path = "x86_64/mod.rs"]
mod arch;
#[cfg(target_arch = "aarch64")]
#[path = "aarch64/mod.rs"]
mod arch;

pub use arch::prefetch;
pub use image::{Image, ImageError};
pub use init::{InitError, Setup};
pub use sandbox::{Crash, Fault, Isolation, Outcome, Sandbox};
pub use spawner::{Owner, Spawner};
pub use template::Template;
pub use tick::Tick;
pub use warm::WarmPool;
