//! Tenants' quotas, and the accounting that enforces them.

pub(crate) mod budget;
pub(crate) mod machine_memory;
pub(crate) mod rate;
pub mod tenant;
