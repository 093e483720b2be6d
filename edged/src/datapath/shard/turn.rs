//! An instance's turn on the worker's core, and what becomes of the instance afterwards.

use super::egress::Egress;
use super::fence;
use super::ingress::{self, Backlogs, FirstPacket};
use super::lifecycle::{End, Lifecycle};
use super::log::{Origin, ShardLog};
use super::run_queue::Reason;
use super::timers;
use crate::datapath::context::{Handle, LastPreemptions, WorkerContext};
use crate::datapath::instances::admission::Effort;
use crate::datapath::instances::cause::Cause;
use crate::datapath::instances::{InstanceId, Notice, deadlines};
use crate::telemetry::counters::Count;
use crate::telemetry::log_queue::Event;
use crate::tenancy::budget::Pressure;
use pool::pipeline::{Limits, Pipeline, Progress, SLICE};
use pool::scheduler::Job;
use pool::slice::Stop;
use pool::{Fault, clock};
use std::time::Duration;
use switch::{Dropped, Gateway};

/// How often a microVM that has not answered is checked against its `cpu_limit`.
const MICRO_VM_CHECK_NS: u64 = 20_000_000;
/// An instance's memory is measured each time that it has run for this long.
const MEASURE_EVERY_NS: u64 = 200_000;
/// An instance that is at work may outlast its expiry (its idle timeout) by this many times the
/// `cpu_limit` of all its groups. The factor allows for its sharing the core with other instances.
const GRACE_FACTOR: u64 = 16;

/// All that a turn works on.
pub struct Turn<'a> {
    pub job: &'a Job<Handle>,
    pub lifecycle: &'a mut Lifecycle,
    pub backlogs: &'a mut Backlogs,
    pub log: &'a ShardLog,
    pub gateway: &'a mut dyn Gateway,
    pub context: &'a mut WorkerContext,
    pub scratch: &'a mut [u8],
}

/// What the guests did in a turn.
struct Outcome {
    progress: Progress,
    has_asked_to_end: bool,
}

impl Turn<'_> {
    /// Runs the instance whose job was just taken from the scheduler, and charges its tenant for
    /// that.
    pub fn run(mut self) {
        let id = self.job.item.instance;
        let start_ns = self.context.now_ns;
        let debt = self.lifecycle.cpu.begin_turn();
        self.lifecycle.request_sandboxes(id, Effort::ParkAnother, self.context);
        self.lifecycle.run_queue.begin_turn(&mut self.lifecycle.instances, self.job, start_ns);

        if !self.lifecycle.instances[id].has_sandboxes() {
            // The instance is blocked until maintenance finds it sandboxes, or until it expires.
            timers::set(self.lifecycle, id, self.lifecycle.expiry_ns(id), self.context);
        } else if self.lifecycle.responses.must_wait(start_ns) {
            self.lifecycle.instances.mark_awaiting_access_log(id); // until maintenance finds room
        } else {
            self.prepare(id);
            // The lease is checked after all input is in the inboxes, so none can be from after it.
            if self.lifecycle.keys.may_run(id) {
                let outcome = self.run_guests(id);
                self.context.now_ns = clock::now_ns();
                self.conclude(id, outcome, self.context.now_ns - start_ns);
            } else {
                fence::end(self.lifecycle, id, self.context);
            }
        }
        self.lifecycle.cpu.add_indirect_debt(self.lifecycle.responses.take_cost_ns());

        let now_ns = self.context.now_ns;
        let charge_ns = self.lifecycle.cpu.end_turn(debt, self.job.class, now_ns - start_ns);
        self.context.scheduling.scheduler.charge(self.job, charge_ns, now_ns);
    }

    /// Adds the host's own messages to the inboxes: flows that have ended, changed settings, answers
    /// to host calls, and the notice of the instance's end.
    fn prepare(&mut self, id: InstanceId) {
        let Lifecycle { instances, flows, settings, pending_calls, .. } = &mut *self.lifecycle;
        // While a microVM is at work its flows stay open: even a late reply needs its flow.
        let pipeline = instances[id].location.sandboxes();
        if pipeline.is_none_or(|pipeline| pipeline.pending_fds().next().is_none()) {
            flows.retire_expired(instances, id, self.context);
        }
        settings.send_if_outdated(&mut instances[id]);
        pending_calls.deliver(id, &mut instances[id]);
        self.lifecycle.give_notice_if_due(id, self.context.now_ns);
    }

    /// Lets the guests work through their inboxes. What they send leaves through an `Egress`.
    fn run_guests(&mut self, id: InstanceId) -> Outcome {
        let Lifecycle { scope, instances, keys, flows, responses, cpu, pending_calls, .. } =
            &mut *self.lifecycle;
        let chain = &scope.chain;
        let instance = &mut instances[id];
        let arrived_ns = instance.unfinished.since_ns().unwrap_or(self.context.now_ns);
        let due_ns = deadlines::due_ns(instance, scope.deadline_ns(), arrived_ns);
        let cause = Cause { due_ns, ..instance.causes.current };
        let Some(pipeline) = instance.location.sandboxes_mut() else {
            return Outcome { progress: Progress::Idle, has_asked_to_end: true };
        };
        if let Err(stop) = pipeline.prepare_to_run(&mut self.context.resources.arena) {
            let progress = match stop {
                // A long wake is scheduled as a long run is, so that other clients can pass it.
                Stop::SliceEnded => Progress::Busy { preempted: true },
                Stop::Failed => Progress::Crashed { group: 0, fault: Fault::Lost },
            };
            return Outcome { progress, has_asked_to_end: false };
        }
        pipeline.fire_timers(self.context.now_ns);

        // Under a deadline, messages that came much later wait for a turn of their own.
        let batch_end = if scope.deadline_ns().is_some() && !chain.isolation.is_micro_vm() {
            self.context.scheduling.arrival_times.batch_end(&instance.unfinished)
        } else {
            None
        };
        let last_slice =
            if chain.has_linux_layer() { self.context.scheduling.program_slice } else { SLICE };
        let mut egress = Egress {
            scope,
            instance: id,
            started_ns: instance.started_ns,
            client: instance.address,
            key_use: keys.get(id),
            cause,
            notice: &mut instance.notice,
            flows,
            own_flows: &mut instance.flows,
            pending_calls,
            own_pending_calls: &mut instance.pending_calls,
            calls_taken: 0,
            log: self.log,
            responses,
            captured_place: self.context.telemetry.tap.point().place_in(chain.number),
            gateway: self.gateway,
            context: self.context,
            scratch: self.scratch,
            has_asked_to_end: false,
            closed_client: None,
            sent: 0,
        };
        let cpu_limit = Duration::from_nanos(chain.manifest.cpu_limit_ns);
        let progress = pipeline.advance(Limits { cpu_limit, last_slice }, batch_end, &mut egress);
        let Egress { has_asked_to_end, closed_client, sent, .. } = egress;

        self.gateway.end_turn(&mut |reason| scope.counters().count_drop(reason));
        cpu.count_gateway_messages(sent);
        self.context.round.gateway_messages += sent;
        let mut has_asked_to_end = has_asked_to_end || pipeline.has_exited();
        // An instance that exists for one connection, and has closed it, need not be told of that.
        if let Some(flow) = closed_client
            && progress == Progress::Idle
            && instance.client.is_flow()
            && instance.flows.connections == 1
        {
            flows.free(&mut instance.flows, flow);
            has_asked_to_end = true;
        }
        Outcome { progress, has_asked_to_end }
    }

    /// Moves the instance from `Running` to its next state, or ends it.
    fn conclude(&mut self, id: InstanceId, outcome: Outcome, turn_ns: u64) {
        let is_idle = outcome.progress == Progress::Idle;
        self.lifecycle.run_queue.end_turn(&mut self.lifecycle.instances[id], is_idle, self.context);
        let has_outgrown_memory = self.measure_memory(id, turn_ns);
        let Lifecycle { instances, flows, .. } = &mut *self.lifecycle;
        if outcome.has_asked_to_end {
            instances[id].has_asked_to_end = true;
            flows.disown_client(instances, id);
        }
        flows.resume_stalled_streams(&mut instances[id], self.context);
        if let Some(fds) = instances[id].location.sandboxes_mut().and_then(Pipeline::output_fds) {
            for fd in fds {
                self.context.network.watch_micro_vm(fd, self.job.item);
            }
            self.context.round.has_woken_micro_vm = true;
        }

        self.lifecycle.give_grace_for_writes(id, !is_idle, self.context.now_ns);
        match outcome.progress {
            Progress::Crashed { group, fault } => self.end_crashed(id, group, fault),
            Progress::Idle if self.has_finished_closing(id) => {
                self.salvage(id, FirstPacket::Innocent);
                let had_notice =
                    matches!(self.lifecycle.instances[id].notice, Notice::Given { .. });
                self.lifecycle.end(
                    id,
                    if had_notice { End::Expired } else { End::Exited },
                    self.context,
                );
            }
            _ if has_outgrown_memory => self.lifecycle.end(id, End::Evicted, self.context),
            _ if self.is_out_of_grace(id) => self.lifecycle.end(id, End::Expired, self.context),
            Progress::Idle => self.become_idle(id),
            Progress::Pending => self.await_micro_vm(id),
            Progress::Busy { preempted } => self.schedule_again(id, preempted),
            Progress::DroppedToBreakDeadlock => {
                self.lifecycle.scope.counters().count_drop(Dropped::RingFull);
                self.lifecycle.enqueue(id, self.context);
            }
        }
    }

    /// Measures the instance's memory if that is due. Returns true if the instance has grown while
    /// its tenant or the host is far over its memory limit. Then it is evicted, even if it is at
    /// work.
    fn measure_memory(&mut self, id: InstanceId, turn_ns: u64) -> bool {
        let instances = &mut self.lifecycle.instances;
        let instance = &mut instances[id];
        instance.unmeasured_ns += turn_ns;
        if instance.unmeasured_ns < MEASURE_EVERY_NS {
            return false;
        }
        instance.unmeasured_ns = 0;
        let size_before = instance.size();
        let Some(pipeline) = instance.location.sandboxes_mut() else { return false };
        let guest_memory = pipeline.measure();
        instances.set_guest_memory(id, guest_memory);
        let has_grown = instances[id].size() > size_before;
        self.lifecycle.report_memory();
        has_grown && self.lifecycle.scope.chain.tenant.pressure() == Pressure::FarOver
    }

    /// Whether an idle instance is closing (it takes no new flows) and has nothing left to do. A
    /// stage timer at time 0 is a guest's request for one more turn.
    fn has_finished_closing(&self, id: InstanceId) -> bool {
        let instance = &self.lifecycle.instances[id];
        let is_done = |pipeline: &Pipeline| {
            let is_stopping = self.lifecycle.is_stopping(id, self.context.now_ns);
            pipeline.has_exited()
                || (instance.flows.connections == 0 && pipeline.wake_ns() > 0 && !is_stopping)
        };
        instance.is_closing() && instance.location.sandboxes().is_none_or(is_done)
    }

    /// Whether an instance has been expired for longer than it needs to finish. Its timer does not
    /// end it while it is in the scheduler, where new work may put it again after every turn.
    fn is_out_of_grace(&self, id: InstanceId) -> bool {
        let chain = &self.lifecycle.scope.chain;
        let had_notice = matches!(self.lifecycle.instances[id].notice, Notice::Given { .. });
        let grace_ns = if self.lifecycle.standing.is_ending || had_notice {
            0
        } else if chain.is_debuggable {
            return false;
        } else {
            GRACE_FACTOR * chain.manifest.cpu_limit_ns * chain.templates.len() as u64
        };
        self.context.now_ns >= self.lifecycle.expiry_ns(id).saturating_add(grace_ns)
    }

    /// Lets the instance rest, unless it has yet to be told of a closed flow, new settings or an
    /// answer.
    fn become_idle(&mut self, id: InstanceId) {
        if let Some(stop) = self.context.stop {
            // A client's next request could otherwise come before the drain looks again.
            self.lifecycle.close_idle_connections(id, stop, self.context);
        }
        let instance = &self.lifecycle.instances[id];
        // A flow that is closed already has the expiry 0.
        let has_closed_flow = self.lifecycle.flows.next_expiry_ns(instance) == 0;
        if has_closed_flow
            || instance.settings.is_outdated
            || self.lifecycle.pending_calls.has_undelivered(id)
        {
            return self.lifecycle.enqueue(id, self.context);
        }
        timers::set_for_idle(self.lifecycle, id, self.context);
        let chain_parks = self.lifecycle.pool_policy.limits.chain_parks;
        self.lifecycle.instances.mark_idle(id, chain_parks, self.context.now_ns);
    }

    fn await_micro_vm(&mut self, id: InstanceId) {
        let handle = self.job.item;
        self.lifecycle.instances.mark_awaiting_micro_vm(id);
        if let Some(pipeline) = self.lifecycle.instances[id].location.sandboxes() {
            for fd in pipeline.pending_fds() {
                self.context.network.watch_micro_vm(fd, handle);
                self.context.round.has_woken_micro_vm = true;
            }
        }
        timers::set(self.lifecycle, id, self.context.now_ns + MICRO_VM_CHECK_NS, self.context);
    }

    fn schedule_again(&mut self, id: InstanceId, was_preempted: bool) {
        let Lifecycle { scope, instances, run_queue, .. } = &mut *self.lifecycle;
        if was_preempted {
            scope.counters().add(Count::Preemptions, 1);
            let LastPreemptions { of_stage_ns, of_program_ns } =
                &mut self.context.scheduling.last_preemptions;
            let last_ns = if scope.chain.has_linux_layer() { of_program_ns } else { of_stage_ns };
            *last_ns = Some(self.context.now_ns);
        }
        let reason = Reason::Unfinished { since_ns: self.job.since_ns, was_preempted };
        run_queue.schedule(instances, id, reason, self.context);
    }

    fn end_crashed(&mut self, id: InstanceId, group: usize, fault: Fault) {
        self.salvage(id, if group == 0 { FirstPacket::CausedCrash } else { FirstPacket::Innocent });
        let instance = &mut self.lifecycle.instances[id];
        let origin = Origin { group, client: instance.address };
        if let Some(pipeline) = instance.location.sandboxes_mut()
            && let Err(reason) = self.log.crash(
                origin,
                || Event::Crash(pipeline.crash_report(group, fault)),
                self.context,
            )
        {
            self.lifecycle.scope.counters().count_drop(reason);
        }
        self.lifecycle.end(id, End::Crashed, self.context);
    }

    /// Passes the datagrams that an ending instance has not read on to the client's next instance.
    fn salvage(&mut self, id: InstanceId, first_packet: FirstPacket) {
        let now_ns = self.context.now_ns;
        ingress::salvage(self.lifecycle, self.backlogs, id, first_packet, now_ns, self.scratch);
    }
}
