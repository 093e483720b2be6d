//! Snapshots, the sandboxes that hold them, and the pool that keeps sandboxes ready.

pub mod clock;
mod image;
mod memory;
pub mod microvm;
pub mod sandbox;
mod snapshot;
mod template;
mod tick;
mod warm;

#[cfg(target_arch = "x86_64")]
#[path = "x86_64/mod.rs"]
mod arch;

pub use arch::prefetch;
pub use image::{Image, ImageError};
pub use sandbox::{Crash, Fault, Isolation, Outcome, Sandbox};
pub use template::{InitError, Setup, Template};
pub use tick::Tick;
pub use warm::{Keeper, Sandboxes, WarmPool};
