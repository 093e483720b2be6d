//! What the daemon records about its traffic: counters, the log and flow statistics.
//!
//! Workers write to `counters` and push onto `log_queue`, without allocating or blocking. The `log`
//! thread drains the queue into `log` and `flow_statistics`, the `printer` thread copies the log to
//! standard error, and the control socket's threads read the counters, the log and the statistics.

pub(crate) mod counters;
pub(crate) mod flow_statistics;
pub(crate) mod log;
pub(crate) mod log_queue;
