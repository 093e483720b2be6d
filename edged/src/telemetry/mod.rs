//! Counters, the log, flow statistics and captures.

pub(crate) mod counters;
pub(crate) mod flow_statistics;
pub(crate) mod log;
pub(crate) mod log_queue;
