//! Each instance has one timer. For an idle instance it is set to the earliest of the instance's
//! expiry (its idle timeout), a flow's expiry and a stage's timer. For a parked instance that waits
//! to be woken it is set to the instance's expiry. For an instance that awaits a microVM, it is set
//! to the next check on the microVM.

use super::lifecycle::{End, Lifecycle};
use crate::datapath::context::WorkerContext;
use crate::datapath::instances::{InstanceId, Notice, State, Transit};
use pool::pipeline::NEVER;

/// The timer of an instance that is held is put off by this long at a time.
const HELD_RETRY_NS: u64 = 5_000_000;

/// Sets or moves an instance's timer. Most turns leave it as it was, which costs no lookup.
pub fn set(lifecycle: &mut Lifecycle, id: InstanceId, due_ns: u64, context: &mut WorkerContext) {
    if std::mem::replace(&mut lifecycle.instances[id].timer_ns, due_ns) != due_ns {
        context.scheduling.timers.set(lifecycle.scope.handle(id), due_ns);
    }
}

/// Sets the timer of an instance that is idle or parked, and has nothing to do.
pub fn set_for_idle(lifecycle: &mut Lifecycle, id: InstanceId, context: &mut WorkerContext) {
    let instance = &lifecycle.instances[id];
    let parked_ns = instance.location.parked().map_or(NEVER, |parked| parked.wake_ns);
    let stage_timer_ns = instance.location.sandboxes().map_or(parked_ns, |it| it.wake_ns());
    let wants_notice = instance.notice == Notice::Wanted;
    let expiry_ns =
        if wants_notice { lifecycle.idle_expiry_ns(id) } else { lifecycle.expiry_ns(id) };
    let due_ns = expiry_ns.min(lifecycle.flows.next_expiry_ns(instance)).min(stage_timer_ns);
    set(lifecycle, id, due_ns, context);
}

/// Acts on an instance's timer: ends the instance if it has expired, and otherwise gets it a turn.
pub fn fire(lifecycle: &mut Lifecycle, id: InstanceId, context: &mut WorkerContext) {
    lifecycle.instances[id].timer_ns = NEVER;
    let instance = &lifecycle.instances[id];
    if let Transit::Moved(_) = instance.transit {
        return match lifecycle.expiry_ns(id) {
            due_ns if due_ns > context.now_ns => set(lifecycle, id, due_ns, context),
            _ => lifecycle.end(id, End::Departed, context),
        };
    }
    if lifecycle.must_rest(id) && instance.state() != State::AwaitingMicroVm {
        return set(lifecycle, id, context.now_ns + HELD_RETRY_NS, context);
    }
    lifecycle.give_grace_for_writes(id, false, context.now_ns);
    let instance = &lifecycle.instances[id];
    if instance.state().is_in_scheduler() {
        return; // its turn sets the timer again
    }
    if instance.state() == State::AwaitingMicroVm {
        return lifecycle.enqueue(id, context);
    }
    if context.now_ns >= lifecycle.expiry_ns(id) {
        return lifecycle.end(id, End::Expired, context);
    }
    let Some(parked) = instance.location.parked() else {
        return lifecycle.enqueue(id, context);
    };
    // A chain's deadline also holds for its stages' timers. Any other timer can wait for
    // `housekeeping`, which wakes a few parked instances in each round.
    let is_stage_timer_due = parked.wake_ns <= context.now_ns;
    if is_stage_timer_due && lifecycle.scope.deadline_ns().is_some() {
        lifecycle.enqueue(id, context);
    } else {
        lifecycle.defer(id, context);
    }
}
