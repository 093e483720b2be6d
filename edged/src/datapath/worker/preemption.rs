//! Chooses the period of the tick, the signal that preempts a guest which does not yield.
//!
//! Each tick leaves the caches cold, so the period is as long as the chains' deadlines allow, and
//! shorter only while some guest needs preempting.

use crate::datapath::context::LastPreemptions;
use pool::pipeline::SLICE;
use std::time::Duration;

/// The tick fires this many times within the shortest deadline, as far as these bounds allow.
const TICKS_PER_DEADLINE: u64 = 10;
const MIN_PERIOD_NS: u64 = 250_000;
const MAX_PERIOD_NS: u64 = 8_000_000;
/// For `BUSY_FOR_NS` after a stage was preempted, the period is at most `BUSY_PERIOD_NS`. A
/// program's slice is longer, so after one of those it need only be a little over that slice.
const BUSY_PERIOD_NS: u64 = 1_000_000;
const BUSY_PROGRAM_PERIOD_NS: u64 = 3_000_000;
const BUSY_FOR_NS: u64 = 10_000_000_000;

pub struct Preemption {
    /// The period while guests yield by themselves.
    pub quiet_period_ns: u64,
    /// Whether the worker asks Linux for priority over guests that run as processes, because one of
    /// those could make a chain miss its deadline.
    pub needs_priority: bool,
}

impl Default for Preemption {
    fn default() -> Self {
        Self { quiet_period_ns: MAX_PERIOD_NS, needs_priority: false }
    }
}

impl Preemption {
    pub fn new(shortest_deadline_ns: Option<u64>, needs_priority: bool) -> Self {
        let period_ns = shortest_deadline_ns.map_or(MAX_PERIOD_NS, |ns| ns / TICKS_PER_DEADLINE);
        Self { quiet_period_ns: period_ns.clamp(MIN_PERIOD_NS, MAX_PERIOD_NS), needs_priority }
    }

    /// How long a program may run before a tick preempts it: a quarter of the longest period. Most
    /// of a program's requests take longer than a stage's slice, and each that is preempted lets
    /// another push its pages out of the cache.
    pub fn program_slice(&self) -> Duration {
        Duration::from_nanos(self.quiet_period_ns / 4).max(SLICE)
    }

    pub fn period(&self, last: LastPreemptions, now_ns: u64) -> Duration {
        let is_recent = |then_ns: Option<u64>| then_ns.is_some_and(|it| now_ns < it + BUSY_FOR_NS);
        let limit_ns = if is_recent(last.of_stage_ns) {
            BUSY_PERIOD_NS
        } else if is_recent(last.of_program_ns) {
            BUSY_PROGRAM_PERIOD_NS
        } else {
            MAX_PERIOD_NS
        };
        Duration::from_nanos(self.quiet_period_ns.min(limit_ns))
    }
}
