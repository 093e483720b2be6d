//! Housekeeping: waking parked instances for work that no client is waiting on, which is a
//! connection's close or a timer.
//!
//! Thousands of those can come at once. The instances are woken a few in each round, in sandboxes
//! that exist already, so that other clients are not delayed and the warm pool grows little.

use super::ingress::Ingress;
use super::lifecycle::{Lifecycle, Readiness};
use crate::datapath::context::WorkerContext;
use crate::datapath::instances::pool_policy::STARTS_PER_ROUND;
use crate::datapath::instances::{BacklogKind, InstanceTable, State};

/// How many instances are woken in a round in which no client is waiting.
const WAKES_PER_QUIET_ROUND: usize = 2;
/// While clients are waiting, one instance is woken this often.
const BUSY_WAKE_INTERVAL_NS: u64 = 1_000_000;
/// How long the next wake waits for the last woken instance to finish its work. Without the wait,
/// slow instances would pile up in their sandboxes, which the warm pool would then replace. Without
/// a limit to it, one busy instance could hold up all the others.
const MAX_WAIT_FOR_LAST_NS: u64 = 20_000_000;
/// Each instance that starts earns one more wake, up to this many in a round, so that closes keep
/// pace with new connections.
const MAX_EARNED_WAKES: usize = 2 * STARTS_PER_ROUND;

#[derive(Default)]
pub struct Housekeeping {
    last_wake_ns: u64,
    /// The `ParkedDeferred` instances and the backlog of closing packets take turns to go first.
    is_turn_of_deferred: bool,
}

/// Whether any instance is waiting to be woken by housekeeping.
pub fn has_work(instances: &InstanceTable, ingress: &Ingress) -> bool {
    instances.count(State::ParkedDeferred) > 0 || !ingress.backlogs[BacklogKind::Closing].is_empty()
}

impl Housekeeping {
    /// Wakes as many instances as this round allows.
    pub fn run(
        &mut self,
        lifecycle: &mut Lifecycle,
        ingress: &mut Ingress,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        let earned_wakes = lifecycle.take_recent_starts().min(MAX_EARNED_WAKES);
        if !has_work(&lifecycle.instances, ingress) {
            return;
        }
        let is_busy =
            ingress.has_waiting_clients(&lifecycle.instances) || context.round.has_unread_events;
        let one_after = |wait_ns| usize::from(context.now_ns >= self.last_wake_ns + wait_ns);
        let free_wakes = if lifecycle.is_last_borrower_queued() {
            one_after(MAX_WAIT_FOR_LAST_NS)
        } else if is_busy {
            one_after(BUSY_WAKE_INTERVAL_NS)
        } else {
            WAKES_PER_QUIET_ROUND
        };

        for _ in 0..earned_wakes + free_wakes {
            self.last_wake_ns = context.now_ns;
            self.is_turn_of_deferred = !self.is_turn_of_deferred;
            let has_woken_one = (self.is_turn_of_deferred && wake_deferred(lifecycle, context))
                || ingress.deliver_close(lifecycle, context, scratch)
                || wake_deferred(lifecycle, context);
            if !has_woken_one {
                break;
            }
        }
    }
}

/// Wakes the oldest `ParkedDeferred` instance. Returns false if there is none, or no sandboxes for
/// it.
fn wake_deferred(lifecycle: &mut Lifecycle, context: &mut WorkerContext) -> bool {
    let Some(id) = lifecycle.instances.oldest(State::ParkedDeferred) else { return false };
    if lifecycle.borrow_sandboxes(id, context) != Readiness::Ready {
        return false;
    }
    lifecycle.flows.resume_stalled_streams(&mut lifecycle.instances[id], context);
    lifecycle.enqueue(id, context);
    true
}
