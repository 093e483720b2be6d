//! The table of a shard's instances, and the policies that decide what becomes of each: admission,
//! parking, deadlines and the size of the warm pool.
//!
//! Nothing here calls the kernel or reads a clock. The time is an argument, and sandboxes are
//! behind the traits in `sandboxes`, so `tests` can drive all of it with fakes.

pub mod admission;
pub mod arrival_times;
pub mod cause;
pub mod deadlines;
mod id_set;
mod instance;
pub mod parking;
pub mod pool_policy;
mod sandboxes;
mod state;
mod table;
#[cfg(test)]
mod tests;

pub use instance::{BacklogKind, BacklogPosition, Instance, InstanceId, Notice, Transit};
pub use state::State;
pub use table::{Attachment, InstanceTable};
