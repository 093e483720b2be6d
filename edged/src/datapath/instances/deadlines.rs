//! Deadline policy: how urgent an instance is for the scheduler, and when it has *overrun*: stayed
//! at work for so long that it drops to the scheduler's background class, until it is next idle.
//!
//! `deadline_ns` is the chain's `deadline`, if it has one: the time allowed from a message's
//! arrival.

use super::instance::Instance;
use super::sandboxes::Sandboxes;
use pool::pipeline::NEVER;
use pool::scheduler::{Class, IMPLICIT_DEADLINE_NS};
use std::time::Duration;

/// A longer deadline is scheduled as this one, which is within the reach of the scheduler's wheel.
const HORIZON_NS: u64 = 1_000_000_000;
/// The most by which a backend's answer passes other work, so that a slow backend's is not overdue.
const MAX_HEAD_START_NS: u64 = IMPLICIT_DEADLINE_NS / 2;
/// In a chain without a deadline, the processor time that one message may take before it overruns.
const DEFAULT_ALLOWANCE: Duration = Duration::from_millis(25);

/// When the clock starts for the deadline of an instance's next turn: when its oldest unfinished
/// message arrived. A newcomer's wait for sandboxes is left out, so that the newcomer does not get
/// ahead of other clients.
pub fn release_time_ns<S: Sandboxes>(instance: &Instance<S>, now_ns: u64) -> u64 {
    match instance.unfinished.since_ns() {
        Some(arrived_ns) => arrived_ns.max(instance.started_ns),
        None => now_ns,
    }
}

/// The scheduler's class for an instance's next turn.
pub fn class<S: Sandboxes>(
    instance: &Instance<S>,
    deadline_ns: Option<u64>,
    was_preempted: bool,
    now_ns: u64,
) -> Class {
    if instance.has_overrun {
        return Class::Background;
    }
    let released_ns = release_time_ns(instance, now_ns);
    match due_ns(instance, deadline_ns, released_ns) {
        NEVER if was_preempted => Class::Unfinished,
        NEVER => Class::Due(released_ns + IMPLICIT_DEADLINE_NS),
        due_ns => Class::Due(due_ns.min(released_ns + HORIZON_NS)),
    }
}

/// When a message that arrived at `arrived_ns` is due, by the chain's own deadline or by that of the
/// chain which called it, whichever is earlier. It is `NEVER` if neither has one.
pub fn due_ns<S: Sandboxes>(
    instance: &Instance<S>,
    deadline_ns: Option<u64>,
    arrived_ns: u64,
) -> u64 {
    deadline_ns.map_or(NEVER, |ns| arrived_ns + ns).min(instance.causes.current.due_ns)
}

/// The class of a turn for a backend's answer or a call, in a chain without a deadline. It keeps the place of
/// the client's message at `asked_ns`, and so passes newer requests while its instance's pages are
/// still in the processor's cache.
pub fn class_of_answer(class: Class, asked_ns: u64, now_ns: u64) -> Class {
    let released_ns = asked_ns.max(now_ns.saturating_sub(MAX_HEAD_START_NS));
    match class {
        Class::Due(due_ns) => Class::Due(due_ns.min(released_ns + IMPLICIT_DEADLINE_NS)),
        _ => class,
    }
}

/// Whether the instance's oldest unfinished message has missed its deadline.
pub fn is_late<S: Sandboxes>(
    instance: &Instance<S>,
    deadline_ns: Option<u64>,
    now_ns: u64,
) -> bool {
    match (instance.unfinished.since_ns(), deadline_ns) {
        (Some(arrived_ns), Some(deadline_ns)) => now_ns > arrived_ns + deadline_ns,
        _ => false,
    }
}

/// Whether an instance that is still at work after a turn has overrun. `busy` is the processor time
/// that it has spent on its present message beyond one time slice.
pub fn has_overrun<S: Sandboxes>(
    instance: &Instance<S>,
    busy: Duration,
    deadline_ns: Option<u64>,
    now_ns: u64,
) -> bool {
    let allowance = if is_late(instance, deadline_ns, now_ns) {
        Duration::ZERO
    } else {
        deadline_ns.map_or(DEFAULT_ALLOWANCE, Duration::from_nanos)
    };
    instance.has_overrun || busy > allowance
}
