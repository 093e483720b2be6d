//! The daemon's process as a whole: its allocator, privileges, limits and runtime folder.
//!
//! The main thread uses most of this once, as the host starts. The allocator serves every thread,
//! and any thread but a worker may write to `stderr`. Nothing here depends on the rest of the
//! crate.

pub mod allocations;
pub(crate) mod folder_lock;
pub(crate) mod hold;
pub(crate) mod privileges;
pub(crate) mod settings;
pub mod stderr;
pub(crate) mod succession;
