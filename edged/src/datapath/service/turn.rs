//! An instance's turn on the processor, its timers, and its end.

use super::egress::Egress;
use super::parking::{Claim, MAX_OWED_NS, Rest};
use super::{Handle, Service, WorkerContext};
use crate::telemetry::counters::Count;
use crate::telemetry::log_queue::{Event, LogRecord};
use crate::tenancy::budget::Pressure;
use pool::pipeline::{NEVER, Pipeline, Progress};
use pool::scheduler::{Class, Job};
use pool::{Fault, clock};
use std::time::Duration;
use switch::{Dropped, Gateway};

/// How often a microVM that has not answered is held to its `cpu_limit`.
const PENDING_CHECK_NS: u64 = 20_000_000;
/// An instance's memory is measured each time that it has run for this long.
const MEASURE_EVERY_NS: u64 = 200_000;

impl Service {
    /// Runs an instance that was just taken from the scheduler, and charges its tenant for that.
    pub fn run(
        &mut self,
        job: &Job<Handle>,
        gateway: &mut dyn Gateway,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        let (id, start_ns) = (job.item.instance, context.now_ns);
        let owed_ns = self.resting.owed_ns;
        let is_housed = self.house(id, Claim::Idle, context) == Ok(true);
        self.begin_turn(job, start_ns);
        if is_housed {
            self.take_turn(job, gateway, context, scratch);
        } else {
            self.set_rest(id, Some(Rest::Wanting));
            context.set_timer(job.item, self.idle_end_ns(id));
        }
        // Any that is new was part of this turn.
        self.resting.owed_ns = if job.class == Class::Background { owed_ns } else { 0 };
        let used_ns = context.now_ns - start_ns + owed_ns - self.resting.owed_ns;
        self.counters().add(Count::CpuNs, used_ns as usize);
        let mut elsewhere_ns = 0;
        if job.class != Class::Background {
            elsewhere_ns = std::mem::take(&mut self.gateway_owed_ns);
            elsewhere_ns +=
                self.chain.ledger.as_ref().map_or(0, |(_, ledger)| ledger.take_cost_ns());
        }
        context.scheduler.charge(job, used_ns + elsewhere_ns.min(MAX_OWED_NS), context.now_ns);
    }

    /// Has the tenant's next turn pay for this round's messages through the gateway.
    pub fn charge_gateway_time(&mut self, message_ns: u64) {
        let used_ns = std::mem::take(&mut self.gateway_messages) * message_ns;
        self.gateway_owed_ns += used_ns;
        self.counters().add(Count::GatewayNs, used_ns as usize);
    }

    fn take_turn(
        &mut self,
        job: &Job<Handle>,
        gateway: &mut dyn Gateway,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        let (id, start_ns) = (job.item.instance, context.now_ns);
        // A microVM that is slower than the idle timeout still has a reply to send on its flow.
        let pipeline = self.instances[id as usize].pipeline.as_ref();
        if pipeline.is_none_or(|pipeline| pipeline.pending_fds().next().is_none()) {
            self.retire_due(id, context);
        }
        self.update_settings(id);
        let (progress, finished) = self.advance(id, gateway, context, scratch);
        context.now_ns = clock::now_ns();
        self.settle(id, progress == Progress::Idle, context);
        let is_too_large = self.has_outgrown_memory(id, context.now_ns - start_ns);
        self.instances[id as usize].queued = false;
        if finished {
            self.detach(id);
        }
        self.stir_starved_streams(id, context);
        match progress {
            Progress::Crashed(group, fault) => self.crash(id, group, fault, context, scratch),
            Progress::Idle if self.is_over(id) => {
                self.salvage(id, false, context.now_ns, scratch);
                self.end(id, Count::Exited, context);
            }
            _ if is_too_large => self.end(id, Count::Evicted, context),
            Progress::Idle if self.flow_end_ns(id) == 0 || self.instances[id as usize].outdated => {
                self.enqueue(id, context)
            }
            Progress::Idle => self.arm(id, context),
            _ if context.now_ns >= self.hard_end_ns(id) => self.end(id, Count::Expired, context),
            Progress::Pending => {
                let (handle, pipeline) = (self.handle(id), &self.instances[id as usize].pipeline);
                pipeline
                    .iter()
                    .flat_map(Pipeline::pending_fds)
                    .for_each(|fd| context.watch(fd, handle));
                context.set_timer(handle, context.now_ns + PENDING_CHECK_NS);
            }
            Progress::Busy { preempted } => {
                self.counters().add(Count::Preemptions, preempted.into());
                context.preempted_ns = preempted.then_some(context.now_ns).or(context.preempted_ns);
                self.schedule(id, job.since_ns, preempted, context);
            }
            Progress::Unjammed => {
                self.counters().drop(Dropped::RingFull);
                self.enqueue(id, context);
            }
        }
    }

    fn has_outgrown_memory(&mut self, id: u32, used_ns: u64) -> bool {
        let instance = &mut self.instances[id as usize];
        instance.unmeasured_ns += used_ns;
        let is_due = instance.unmeasured_ns >= MEASURE_EVERY_NS;
        let Some(pipeline) = instance.pipeline.as_mut().filter(|_| is_due) else { return false };
        let (before, size) = (instance.size, self.chain.overhead() + pipeline.measure());
        instance.unmeasured_ns = 0;
        self.resize(id, size);
        self.publish_levels();
        size > before && self.chain.tenant.pressure() == Pressure::FarOver
    }

    pub fn was_preempted(&self, id: u32) -> bool {
        self.instances[id as usize].pipeline.as_ref().is_some_and(Pipeline::is_preempted)
    }

    fn is_over(&self, id: u32) -> bool {
        let instance = &self.instances[id as usize];
        let is_drained =
            |pipeline: &Pipeline| instance.flows.connections == 0 && pipeline.wake_ns() > 0;
        instance.closing
            && instance
                .pipeline
                .as_ref()
                .is_none_or(|pipeline| pipeline.has_exited() || is_drained(pipeline))
    }

    /// Also returns whether the instance has asked to end.
    fn advance(
        &mut self,
        id: u32,
        gateway: &mut dyn Gateway,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) -> (Progress, bool) {
        let (handle, chain) = (self.handle(id), &*self.chain);
        let instance = &mut self.instances[id as usize];
        let Some(pipeline) = &mut instance.pipeline else { return (Progress::Idle, true) };
        let counters = &chain.counters[self.worker];
        pipeline.fire_timers(context.now_ns);
        let is_batched = chain.manifest.deadline_ns.is_some() && !chain.isolation.is_micro_vm();
        let batch_end = is_batched.then(|| context.stamps.batch_end(&instance.held)).flatten();
        let mut egress = Egress {
            chain,
            counters,
            handle,
            client: instance.address,
            table: &mut self.flows,
            flows: &mut instance.flows,
            limits: &self.log_limits,
            watched: context.tap.point().group_in(chain.number as usize),
            gateway,
            context,
            scratch,
            is_done: false,
            sent: 0,
        };
        let cpu_limit = Duration::from_nanos(chain.manifest.cpu_limit_ns);
        let progress = pipeline.advance(cpu_limit, batch_end, &mut egress);
        egress.gateway.end_turn(&mut |reason| counters.drop(reason));
        self.gateway_messages += egress.sent;
        egress.context.gateway_messages += egress.sent;
        (progress, egress.is_done || pipeline.has_exited())
    }

    fn crash(
        &mut self,
        id: u32,
        group: usize,
        fault: Fault,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        self.salvage(id, group == 0, context.now_ns, scratch);
        let instance = &mut self.instances[id as usize];
        let client = instance.address;
        if let Some(mut pipeline) = instance.pipeline.take() {
            self.waiting += 1;
            let logged = self.log_limits.allow_crash(&self.chain, context.now_ns) && {
                let event = Event::Crash(pipeline.autopsy(group, fault));
                context.log_queue.push(LogRecord { slot: self.slot, group, client, event })
            };
            if !logged {
                self.counters().drop(Dropped::LogLimit);
            }
            self.pool.destroy(pipeline);
        }
        self.end(id, Count::Crashed, context);
    }

    pub(super) fn end(&mut self, id: u32, how: Count, context: &mut WorkerContext) {
        self.counters().add(how, 1);
        self.remove(id, context);
    }

    pub(super) fn idle_end_ns(&self, id: u32) -> u64 {
        let (instance, manifest) = (&self.instances[id as usize], &self.chain.manifest);
        if self.is_unwanted(id) {
            return 0;
        }
        let is_connected = instance.flows.connections > 0;
        let timeout = manifest
            .idle_timeout_ns
            .map(|idle| if is_connected { manifest.connection_timeout_ns } else { idle });
        timeout.map_or(NEVER, |timeout| instance.last_seen_ns + timeout)
    }

    /// An instance that is at work may outlast its idle timeout, but only by enough to finish.
    fn hard_end_ns(&self, id: u32) -> u64 {
        const ALLOWANCE_FOR_SHARING_THE_CORE: u64 = 16;
        let grace = self.chain.manifest.cpu_limit_ns * self.chain.templates.len() as u64;
        let allowance = if self.standing.is_ending { 0 } else { ALLOWANCE_FOR_SHARING_THE_CORE };
        self.idle_end_ns(id).saturating_add(grace * allowance)
    }

    fn arm(&mut self, id: u32, context: &mut WorkerContext) {
        let instance = &self.instances[id as usize];
        let flow_end = self.flow_end_ns(id);
        let wake = instance.pipeline.as_ref().map_or(NEVER, |pipeline| pipeline.wake_ns());
        context.set_timer(self.handle(id), self.idle_end_ns(id).min(flow_end).min(wake));
        let rest = if instance.is_established { Rest::Idle } else { Rest::Passing };
        self.instances[id as usize].idle_since_ns = context.now_ns;
        self.set_rest(id, Some(if self.chain.parks() { rest } else { Rest::Kept }));
    }

    /// A microVM has something to say. The event may have outlived its instance.
    pub fn nudge(&mut self, id: u32, context: &mut WorkerContext) {
        if self.instances.get(id as usize).is_some_and(|instance| instance.pipeline.is_some()) {
            self.enqueue(id, context);
        }
    }

    /// Acts on an instance's timer. One that is in the scheduler sets it anew when it comes to rest.
    pub fn wake(&mut self, id: u32, context: &mut WorkerContext) {
        let instance = &self.instances[id as usize];
        if instance.queued && instance.rest != Some(Rest::Wanting) {
            return;
        }
        let pipeline = instance.pipeline.as_ref();
        if pipeline.is_some_and(|pipeline| pipeline.pending_fds().next().is_some()) {
            return self.enqueue(id, context);
        }
        if context.now_ns >= self.idle_end_ns(id) {
            return self.end(id, Count::Expired, context);
        }
        // A chain with a deadline has that for its stages' timers too.
        let has_deadline = self.chain.manifest.deadline_ns.is_some();
        match &instance.parked {
            Some(parked) if !has_deadline || parked.wake_ns > context.now_ns => {
                self.defer(id, context)
            }
            _ => self.enqueue(id, context),
        }
    }
}
