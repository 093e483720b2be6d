//! A shard's work at the end of each round: resetting used sandboxes, serving the backlogs (the
//! packets that wait for sandboxes), parking idle instances and sizing the warm pool. Each round
//! does only a little, to keep rounds short.

use super::fence::Sweep;
use super::housekeeping::{self, Housekeeping};
use super::ingress::Ingress;
use super::lifecycle::Lifecycle;
use super::timers;
use crate::datapath::context::{Handle, WorkerContext};
use crate::datapath::instances::pool_policy::{Demand, Headroom, STARTS_PER_ROUND};
use crate::datapath::instances::{InstanceId, State};
use crate::telemetry::counters::Count;
use pool::pipeline::NEVER;

/// When a version of a chain ends, each round ends the instances among this many ids of its table.
/// The limit spares other chains the wait for a million instances to end.
const SWEPT_PER_ROUND: usize = 64;
/// While instances wait for the access log's writer, its queue is looked at this often.
const ACCESS_LOG_POLL_NS: u64 = 1_000_000;
/// The most of those instances that one round schedules again.
const RESUMED_PER_ROUND: usize = 256;

#[derive(Default)]
pub struct Maintenance {
    housekeeping: Housekeeping,
    pub fence: Sweep,
    /// The next id that `end_unwanted` looks at.
    sweep_position: usize,
}

impl Maintenance {
    /// Has `end_unwanted` look at every instance again.
    pub fn restart_sweep(&mut self) {
        self.sweep_position = 0;
    }

    /// Does one round's maintenance. Returns true if there is more to do at once; otherwise the
    /// shard's maintenance timer says when there will be.
    pub fn run(
        &mut self,
        lifecycle: &mut Lifecycle,
        ingress: &mut Ingress,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) -> bool {
        let is_sweeping =
            self.end_unwanted(lifecycle, context) | self.fence.run(lifecycle, context);

        lifecycle.collect_answers(context);
        // Clients wait while a shard is held, so all that can be is left for later.
        if !lifecycle.is_all_held {
            lifecycle.pool.reset_one();
            lifecycle.pool.free_one();
        }
        let created = lifecycle.pool.collect() * lifecycle.scope.chain.templates.len();
        lifecycle.scope.counters().add(Count::Created, created);

        if !lifecycle.is_all_held {
            self.housekeeping.run(lifecycle, ingress, context, scratch);
        }
        lifecycle.wake_blocked(STARTS_PER_ROUND, context);
        ingress.retry_backlogs(lifecycle, context, scratch);
        let backlog_due_ns = ingress.expire_backlogs(lifecycle, context, scratch);

        let has_waiting_clients = ingress.has_waiting_clients(&lifecycle.instances);
        let has_housekeeping = housekeeping::has_work(&lifecycle.instances, ingress);
        // To prime a spare is to give it its first run, so that no client has to wait for that.
        let is_priming = !has_waiting_clients && lifecycle.pool.prime_one();
        let demand = Demand { has_waiting_clients, has_housekeeping, ..lifecycle.demand_at_rest() };
        let large_due_ns = lifecycle.pool.shed_large(context.now_ns);
        let log_due_ns = resume_after_access_log(lifecycle, context);
        let due_ns = park_and_resize(lifecycle, demand, context)
            .min(backlog_due_ns)
            .min(large_due_ns)
            .min(log_due_ns);
        context.scheduling.timers.set(Handle::for_maintenance(lifecycle.scope.slot), due_ns);

        if lifecycle.is_all_held {
            return lifecycle.instances.count(State::ParkedBlocked) > 0
                && lifecycle.pool.spare() > 0;
        }
        let has_sandboxes_to_give =
            lifecycle.pool.ready() > 0 || lifecycle.instances.has_parkable();
        is_sweeping
            || is_priming
            || lifecycle.pool.has_work()
            || due_ns <= context.now_ns
            || (has_sandboxes_to_give && (has_waiting_clients || has_housekeeping))
    }

    /// Ends a few of the instances that a draining or ending version no longer wants, and returns
    /// whether there may be more. An instance that is in the scheduler ends after its turn instead.
    fn end_unwanted(&mut self, lifecycle: &mut Lifecycle, context: &mut WorkerContext) -> bool {
        let (standing, chain) = (lifecycle.standing, &lifecycle.scope.chain);
        let has_unwanted =
            standing.is_ending || (standing.is_draining && chain.manifest.is_keyed());
        if standing.is_draining && chain.is_shared() {
            // A shared instance may lose its last flow at any time, so it is checked in every
            // round.
            self.sweep_position = 0;
        } else if !has_unwanted {
            return false;
        }
        let capacity = lifecycle.instances.capacity();
        let start = self.sweep_position;
        self.sweep_position = capacity.min(start + SWEPT_PER_ROUND);
        for id in start as InstanceId..self.sweep_position as InstanceId {
            if lifecycle.instances.get(id).is_some() && lifecycle.is_unwanted(id) {
                timers::fire(lifecycle, id, context); // an unwanted instance counts as expired
            }
        }
        !lifecycle.instances.is_empty() && self.sweep_position < capacity
    }
}

/// Schedules the instances that wait for the access log's writer, if that has made room or is stuck.
/// Returns the time at which to try again.
fn resume_after_access_log(lifecycle: &mut Lifecycle, context: &mut WorkerContext) -> u64 {
    for _ in 0..RESUMED_PER_ROUND {
        let Some(id) = lifecycle.instances.oldest(State::AwaitingAccessLog) else { return NEVER };
        if lifecycle.responses.must_wait(context.now_ns) {
            return context.now_ns + ACCESS_LOG_POLL_NS;
        }
        lifecycle.enqueue(id, context);
    }
    context.now_ns
}

/// Applies the warm pool's policy. Returns the time at which to apply it again.
fn park_and_resize(lifecycle: &mut Lifecycle, demand: Demand, context: &mut WorkerContext) -> u64 {
    lifecycle.report_memory();
    let Lifecycle { scope, instances, pool, pool_policy, .. } = lifecycle;
    let headroom = Headroom {
        memory_pressure: scope.chain.tenant.pressure(),
        memory_for_spares: scope.chain.tenant.room_for_spares(),
        is_short_of_descriptors: context.now_ns < context.network.descriptors_short_until_ns,
    };
    context.round.pressure = context.round.pressure.max(headroom.memory_pressure);
    let arena = &mut context.resources.arena;
    let due_ns = pool_policy.maintain(pool, instances, arena, demand, headroom, context.now_ns);
    lifecycle.report_memory();
    due_ns
}
