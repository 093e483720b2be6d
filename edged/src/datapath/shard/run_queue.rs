//! Puts a shard's instances in the worker's scheduler, and counts the deadlines that they meet and
//! miss.

use super::scope::Scope;
use crate::datapath::context::{Handle, WorkerContext};
use crate::datapath::instances::{Instance, InstanceId, InstanceTable, deadlines};
use crate::telemetry::counters::Count;
use pool::pipeline::NEVER;
use pool::scheduler::{Class, Job};

/// Why an instance is put in the scheduler.
#[derive(Clone, Copy)]
pub enum Reason {
    /// The instance has new work, or has got the sandboxes that its work was waiting for.
    Woken,
    /// A backend has sent its first data since the client's at `asked_ns`, or another chain has
    /// passed that data on.
    Answered { asked_ns: u64 },
    /// A turn ended before the work did. The instance keeps `since_ns`, when it began to wait.
    Unfinished { since_ns: u64, was_preempted: bool },
}

pub struct RunQueue {
    scope: Scope,
    /// Whether the last instance to run in the foreground had waited for longer than the chain's
    /// deadline. The foreground is all but the scheduler's background class, which has the
    /// instances that have *overrun*: stayed at work for too long on one message.
    was_late: bool,
}

impl RunQueue {
    pub fn new(scope: Scope) -> Self {
        Self { scope, was_late: false }
    }

    /// Whether the chain is failing to keep up with its deadline on this worker.
    pub fn is_behind(&self, instances: &InstanceTable) -> bool {
        self.was_late && instances.count_in_foreground() > 0
    }

    /// Makes sure that an instance with new work gets a turn.
    pub fn enqueue(
        &mut self,
        instances: &mut InstanceTable,
        id: InstanceId,
        reason: Reason,
        context: &mut WorkerContext,
    ) {
        if instances[id].state().has_turn_coming() || !instances[id].transit.may_run() {
            return;
        }
        if self.was_late && instances.count_in_foreground() == 0 {
            self.was_late = false; // the chain has caught up
        }
        self.schedule(instances, id, reason, context);
    }

    /// Gives the scheduler a job for an instance that has none.
    pub fn schedule(
        &self,
        instances: &mut InstanceTable,
        id: InstanceId,
        reason: Reason,
        context: &mut WorkerContext,
    ) {
        let now_ns = context.now_ns;
        let (since_ns, was_preempted) = match reason {
            Reason::Woken | Reason::Answered { .. } => (now_ns, false),
            Reason::Unfinished { since_ns, was_preempted } => (since_ns, was_preempted),
        };
        let instance = &instances[id];
        let deadline_ns = self.scope.deadline_ns();
        let mut class = deadlines::class(instance, deadline_ns, was_preempted, now_ns);
        if let (Reason::Answered { asked_ns }, None) = (reason, deadline_ns) {
            class = deadlines::class_of_answer(class, asked_ns, now_ns);
        }
        let job = Job {
            item: self.scope.handle(id),
            tenant: self.scope.chain.tenant.index,
            class,
            since_ns: since_ns.max(deadlines::release_time_ns(instance, now_ns)),
        };
        instances.mark_scheduled(id);
        context.scheduling.scheduler.push(job, now_ns);
    }

    /// Records that the worker has taken a job from the scheduler, and how long the job waited
    /// there.
    pub fn begin_turn(&mut self, instances: &mut InstanceTable, job: &Job<Handle>, now_ns: u64) {
        let id = job.item.instance;
        instances.begin_turn(id);
        if let Some(deadline_ns) = self.scope.deadline_ns()
            && let Class::Due(_) = job.class
            && let Some(pipeline) = instances[id].location.sandboxes()
        {
            // Time that the instance itself spent running is not time that it waited.
            let running_ns = pipeline.busy_time().as_nanos() as u64;
            self.was_late = now_ns.saturating_sub(job.since_ns + running_ns) > deadline_ns;
        }
    }

    /// After a turn, counts the messages that the turn finished, and decides whether the instance
    /// has overrun.
    pub fn end_turn(&self, instance: &mut Instance, is_idle: bool, context: &mut WorkerContext) {
        let inherited_due_ns = instance.causes.current.due_ns;
        let Some(pipeline) = instance.location.sandboxes_mut() else { return };
        let counters = self.scope.counters();
        let deadline_ns = self.scope.deadline_ns();
        let arrival_times = &mut context.scheduling.arrival_times;
        // A program takes a message from its inbox before it has begun to work on it.
        let is_at_work = self.scope.chain.has_linux_layer() && pipeline.is_preempted();
        let mut is_finished = |end| is_idle || (!is_at_work && pipeline.has_finished(end));
        while let Some(stamp) = arrival_times.pop_if(&mut instance.unfinished, &mut is_finished) {
            let latency_ns = context.now_ns.saturating_sub(stamp.time_ns);
            let messages = stamp.messages as usize;
            counters.record_latency(latency_ns, messages);
            match deadline_ns.map_or(NEVER, |ns| stamp.time_ns + ns).min(inherited_due_ns) {
                NEVER => {}
                due_ns if context.now_ns <= due_ns => counters.add(Count::DeadlinesMet, messages),
                _ => counters.add(Count::DeadlinesMissed, messages),
            }
        }

        if is_idle {
            instance.has_overrun = false;
            instance.causes.finish();
            return;
        }
        let busy = pipeline.busy_time();
        if deadlines::has_overrun(instance, busy, deadline_ns, context.now_ns) {
            if !instance.has_overrun {
                counters.add(Count::Overruns, 1);
            }
            instance.has_overrun = true;
            if let Some(pipeline) = instance.location.sandboxes_mut() {
                pipeline.lower_priority();
            }
        }
    }

    /// Forgets the messages that an instance will never finish. Each has missed its deadline.
    pub fn abandon_messages(&self, instance: &mut Instance, context: &mut WorkerContext) {
        let arrival_times = &mut context.scheduling.arrival_times;
        while let Some(stamp) = arrival_times.pop_if(&mut instance.unfinished, |_| true) {
            if self.scope.deadline_ns().is_some() {
                self.scope.counters().add(Count::DeadlinesMissed, stamp.messages as usize);
            }
        }
    }
}
