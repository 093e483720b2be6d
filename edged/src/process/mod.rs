//! The daemon's process as a whole: its allocator, privileges, limits and runtime folder.

pub mod allocations;
pub(crate) mod folder_lock;
pub(crate) mod privileges;
pub(crate) mod settings;
pub mod stderr;
