//! Tests of real stores, with their threads and files, in which a `Rig` stands in for a worker.

mod deferred;
mod memory_bucket;
mod model;
mod pool_damage;
mod pool_model;
mod pool_rig;
mod pool_rules;
mod rig;
mod rules;
