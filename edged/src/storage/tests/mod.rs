//! Tests of real stores, with their threads and files, in which a `Rig` stands in for a worker.

mod model;
mod rig;
mod rules;
