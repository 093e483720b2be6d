//! All that runs on a worker thread. Once a worker serves, none of this code allocates or blocks.

pub(crate) mod arrival_queue;
pub(crate) mod handoff;
pub(crate) mod service;
pub(crate) mod worker;
