//! Tenants' quotas, and the accounting that enforces them.
//!
//! A control thread reads the quotas (`quota`, `machine_memory`) and registers each tenant. From
//! then on the workers do the accounting (`tenant`, `budget`, `rate`), in atomics that they all
//! share.

pub(crate) mod budget;
pub(crate) mod machine_memory;
pub mod quota;
pub(crate) mod rate;
pub mod tenant;
