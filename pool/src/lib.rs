//! Snapshots, the sandboxes that hold them, the pool that keeps sandboxes ready, and the scheduler.

pub mod arena;
pub mod clock;
mod error;
mod fault;
mod headroom;
mod image;
mod init;
mod isolation;
pub mod list;
mod memory;
pub mod microvm;
mod owner;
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
pub use fault::{Crash, Fault};
pub use image::{Image, ImageError};
pub use init::{InitError, Setup};
pub use isolation::Isolation;
pub use owner::Owner;
pub use sandbox::{Outcome, Sandbox};
pub use spawner::Spawner;
pub use template::Template;
pub use tick::Tick;
pub use warm::WarmPool;
