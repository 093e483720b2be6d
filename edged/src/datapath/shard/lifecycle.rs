//! The steps of an instance's life: it is admitted, given sandboxes, scheduled, parked and ended.
//!
//! The module `instances` decides what is to happen. `Lifecycle` carries that out, and keeps the
//! warm pool, the flows, the scheduler, the timers and the tenant's accounts in step with the
//! instance table.

use super::accounting::{CpuAccount, MemoryAccount};
use super::flows::ShardFlows;
use super::keys::InstanceKeys;
use super::pending_calls::PendingCalls;
use super::responses::Responses;
use super::run_queue::{Reason, RunQueue};
use super::scope::Scope;
use super::settings::SubscriberSettings;
use super::versions::Standing;
use crate::datapath::context::{KeyedCall, WorkerContext};
use crate::datapath::instances::admission::{self, Effort};
use crate::datapath::instances::pool_policy::{Demand, PoolLimits, PoolPolicy};
use crate::datapath::instances::{
    Attachment, InstanceId, InstanceTable, Notice, State, Transit, parking,
};
use crate::keys::{self, KeyUse};
use crate::telemetry::access_log::Sender;
use crate::telemetry::counters::Count;
use mma::abi::{self, Header};
use pool::WarmPool;
use pool::pipeline::{NEVER, Pipeline};
use rand::RngExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use switch::lookup::Subscribers;
use switch::{Arrival, Dropped};

/// The outcome of an instance's request for sandboxes.
#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    /// The instance has sandboxes.
    Ready,
    MustWait,
    /// Waiting would not help.
    Refused(Dropped),
    /// The instance runs on the host with this number.
    Moved(u16),
}

/// Why an instance ends.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// The packets that it was admitted for were dropped before it got sandboxes.
    NeverStarted,
    /// It asked to end, or the one flow that it existed for has ended.
    Exited,
    /// Its client was silent for too long, or its version is ending.
    Expired,
    /// Its memory was needed.
    Evicted,
    Crashed,
    /// Another daemon has it, or has kept it.
    Departed,
}

pub struct Lifecycle {
    pub scope: Scope,
    /// Whether this version of the chain is the newest, draining or ending.
    pub standing: Standing,
    /// Whether a reload holds every instance: see `departure`.
    pub is_all_held: bool,
    /// Whether any instance has ever moved away and left its flows here.
    pub has_forwarded: bool,
    pub instances: InstanceTable,
    pub keys: InstanceKeys,
    pub flows: ShardFlows,
    pub responses: Responses,
    pub run_queue: RunQueue,
    pub pool: WarmPool,
    pub pool_policy: PoolPolicy,
    pub settings: SubscriberSettings,
    pub pending_calls: PendingCalls,
    pub cpu: CpuAccount,
    memory: MemoryAccount,
    /// The instances that have started since `take_recent_starts`.
    recent_starts: usize,
    /// The instance that `borrow_sandboxes` woke last.
    last_borrower: Option<InstanceId>,
}

impl Drop for Lifecycle {
    fn drop(&mut self) {
        for pipeline in self.instances.drain_sandboxes() {
            self.pool.destroy(pipeline);
        }
    }
}

impl Lifecycle {
    pub fn new(
        scope: Scope,
        capacity: usize,
        pool: WarmPool,
        subscribers: Arc<Subscribers>,
        pending_calls: PendingCalls,
        access_log: Option<Sender>,
    ) -> Self {
        let chain = &scope.chain;
        let groups = chain.templates.len();
        let limits = PoolLimits {
            warm: chain.share_of(chain.warm_target(), chain.place(scope.worker)),
            max_in_sandboxes: chain.max_in_sandboxes(chain.place(scope.worker)),
            chain_parks: chain.can_park(),
            spare_size: chain.spare_size,
            prefers_parking: chain.has_linux_layer() || chain.manifest.is_keyed(),
        };
        scope.counters().add(Count::Created, pool.ready() * groups);
        let mut lifecycle = Self {
            standing: Standing::alone(scope.slot),
            is_all_held: false,
            has_forwarded: false,
            instances: InstanceTable::new(capacity, chain.overhead),
            keys: InstanceKeys::new(chain, capacity),
            flows: ShardFlows::new(chain.clone(), capacity),
            responses: Responses::new(scope.clone(), access_log),
            run_queue: RunQueue::new(scope.clone()),
            pool,
            pool_policy: PoolPolicy::new(limits),
            settings: SubscriberSettings::new(subscribers, groups),
            pending_calls,
            cpu: CpuAccount::new(scope.clone()),
            memory: MemoryAccount::new(scope.clone()),
            recent_starts: 0,
            last_borrower: None,
            scope,
        };
        lifecycle.report_memory();
        lifecycle
    }

    pub fn report_memory(&mut self) {
        self.memory.report(&self.instances, &self.pool);
    }

    pub fn take_recent_starts(&mut self) -> usize {
        std::mem::take(&mut self.recent_starts)
    }

    /// Adds a `Waiting` instance for a new client, unless that would pass a limit of the worker,
    /// the chain or the tenant. In a `per-key` chain, `call` has the client's key.
    pub fn admit(
        &mut self,
        arrival: &Arrival,
        call: Option<&KeyedCall>,
        context: &mut WorkerContext,
    ) -> Result<InstanceId, Dropped> {
        let chain = &self.scope.chain;
        if context.resources.room_for_instances == 0 {
            return Err(Dropped::MaxClients);
        }
        if chain.manifest.is_keyed() != call.is_some() {
            return Err(Dropped::NoChain); // the call was made for a version of another kind
        }
        chain.admit(arrival, call.is_some_and(|call| call.is_new_session != 0), context.now_ns)?;
        context.resources.room_for_instances -= 1;
        let address = if chain.is_shared() { None } else { Some(arrival.key.client_address()) };
        let id = self.instances.insert(arrival.client, address);
        if let Some(call) = call {
            self.keys.insert(id, call.key_use);
            if let Some(store) = self.pending_calls.store() {
                store.begin(id);
            }
        }
        Ok(id)
    }

    /// Tries to get an instance sandboxes, by starting or waking it if need be. If the instance had
    /// none before and gets some, the caller must `enqueue` it. `for_newcomer` is how hard to try
    /// if the instance has not started yet.
    pub fn request_sandboxes(
        &mut self,
        id: InstanceId,
        for_newcomer: Effort,
        context: &mut WorkerContext,
    ) -> Readiness {
        let instance = &self.instances[id];
        if instance.has_sandboxes() {
            return Readiness::Ready;
        }
        let chain = &self.scope.chain;
        if !instance.has_started() && !chain.tenant.has_room_for(chain.spare_size) {
            return Readiness::Refused(Dropped::Memory);
        }
        let queued_jobs = context.scheduling.scheduler.len();
        let max_fresh = admission::max_fresh(&self.instances, chain.has_linux_layer(), queued_jobs);
        let effort = admission::allowed_effort(&self.instances, id, for_newcomer, max_fresh);
        if effort != Effort::None {
            let stopwatch = self.cpu.start_stopwatch();
            let is_attached = self.obtain_and_attach(id, effort, context);
            self.cpu.stop_stopwatch(stopwatch);
            if is_attached {
                return Readiness::Ready;
            }
        }
        if self.pool_policy.is_exhausted(&self.instances) {
            return Readiness::Refused(Dropped::PoolMax);
        }
        Readiness::MustWait
    }

    /// Like `request_sandboxes`, but for housekeeping (a parked instance's close or timer), which
    /// must not make the warm pool grow.
    pub fn borrow_sandboxes(&mut self, id: InstanceId, context: &mut WorkerContext) -> Readiness {
        if self.instances[id].has_sandboxes() {
            return Readiness::Ready;
        }
        let demand = Demand { has_housekeeping: true, ..self.demand_at_rest() };
        let wanted = self.pool_policy.spares_wanted(&self.instances, demand);
        let arena = &mut context.resources.arena;
        match parking::borrow_sandboxes(&mut self.instances, &mut self.pool, arena, wanted) {
            Some(pipeline) => {
                self.attach(id, pipeline, context);
                self.last_borrower = Some(id);
                Readiness::Ready
            }
            None => Readiness::MustWait,
        }
    }

    /// Whether the instance that housekeeping woke last is still waiting for a turn.
    pub fn is_last_borrower_queued(&self) -> bool {
        let borrower = self.last_borrower.and_then(|id| self.instances.get(id));
        borrower.is_some_and(|instance| instance.state().is_in_scheduler())
    }

    /// Wakes up to `limit` of the `ParkedBlocked` instances, oldest first.
    pub fn wake_blocked(&mut self, limit: usize, context: &mut WorkerContext) {
        for _ in 0..limit {
            let Some(id) = self.instances.oldest(State::ParkedBlocked) else { return };
            if !self.obtain_and_attach(id, Effort::ParkAnother, context) {
                return;
            }
        }
    }

    /// Returns whether there were sandboxes to be had.
    fn obtain_and_attach(
        &mut self,
        id: InstanceId,
        effort: Effort,
        context: &mut WorkerContext,
    ) -> bool {
        let arena = &mut context.resources.arena;
        let obtained =
            parking::obtain_sandboxes(&mut self.instances, &mut self.pool, arena, effort);
        let Some(pipeline) = obtained else { return false };
        self.attach(id, pipeline, context);
        true
    }

    /// Starts or wakes an instance in these sandboxes.
    fn attach(&mut self, id: InstanceId, mut pipeline: Pipeline, context: &mut WorkerContext) {
        let was_blocked = self.instances[id].state() == State::ParkedBlocked;
        pipeline.set_middlebox(self.scope.chain.manifest.is_middlebox());
        pipeline.set_clock(self.instances[id].clock);
        let resources = &mut context.resources;
        let attachment = self.instances.attach(id, pipeline, context.now_ns);

        let instance = &mut self.instances[id];
        match attachment {
            Attachment::Started => {
                let settings = self.settings.of(instance);
                instance.settings.revision = settings.revision;
                if let Some(pipeline) = instance.location.sandboxes_mut() {
                    if let Some(KeyUse { key, .. }) = self.keys.get(id) {
                        let header =
                            Header { kind: key.kind() as u8, ..Header::new(abi::EVENT_KEY, 0) };
                        let groups = 0..self.scope.chain.templates.len();
                        // The inboxes are empty, so the key fits.
                        let _ = pipeline.push_to_groups(groups, header, |_| key.text().as_bytes());
                    }
                    pipeline.start(settings.by_group, || resources.entropy.random());
                }
                self.recent_starts += 1;
                self.scope.counters().add(Count::Started, 1);
            }
            Attachment::Woken { idle_since_ns } => {
                instance.settings.is_outdated = self.settings.have_changed_for(instance);
                self.settings.send_if_outdated(instance);
                self.pool_policy.note_wake(idle_since_ns, context.now_ns);
                self.scope.counters().add(Count::Woken, 1);
            }
        }
        self.report_memory();
        if was_blocked {
            self.run_queue.schedule(&mut self.instances, id, Reason::Woken, context);
        }
    }

    /// The demand for spares while nothing is waiting for sandboxes.
    pub fn demand_at_rest(&self) -> Demand {
        let chain = &self.scope.chain;
        Demand {
            possible_newcomers: chain
                .max_instances()
                .saturating_sub(chain.instance_count.load(Relaxed)),
            is_draining: self.standing.is_draining,
            has_waiting_clients: false,
            has_housekeeping: false,
        }
    }

    /// Makes sure that an instance with new work gets a turn.
    pub fn enqueue(&mut self, id: InstanceId, context: &mut WorkerContext) {
        self.run_queue.enqueue(&mut self.instances, id, Reason::Woken, context);
    }

    /// Takes the answers that other threads have made to host calls. It charges their time, and gets
    /// each instance that is still there a turn, in which it is given its answers.
    pub fn collect_answers(&mut self, context: &mut WorkerContext) {
        while let Some(returned) = self.pending_calls.collect(self.scope.counters()) {
            self.cpu.charge_other_thread(returned.cost_ns);
            if let Some(id) = returned.instance {
                self.enqueue(id, context);
            }
        }
    }

    /// Leaves a parked instance, which has only a close or a timer to handle, for housekeeping to
    /// wake.
    pub fn defer(&mut self, id: InstanceId, context: &mut WorkerContext) {
        self.instances.defer(id);
        super::timers::set(self, id, self.expiry_ns(id), context);
    }

    /// Takes the chain's new subscribers, and sends changed settings to the instances that have
    /// sandboxes. A parked instance gets its new settings when it wakes.
    pub fn set_subscribers(&mut self, subscribers: &Arc<Subscribers>, context: &mut WorkerContext) {
        if !self.settings.replace(subscribers) {
            return;
        }
        let Some(highest_id) = self.instances.highest_id() else { return };
        for id in 0..=highest_id {
            let Some(instance) = self.instances.get(id) else { continue };
            if instance.has_sandboxes() && self.settings.have_changed_for(instance) {
                let instance = &mut self.instances[id];
                instance.settings.is_outdated = true;
                self.settings.send_if_outdated(instance);
                self.enqueue(id, context);
            }
        }
    }

    /// Whether an instance is to end because its tenant has asked for that, or because its version of
    /// the chain has been replaced or removed.
    pub fn is_unwanted(&self, id: InstanceId) -> bool {
        let (instance, chain) = (&self.instances[id], &self.scope.chain);
        let is_long_lived = chain.is_shared() || chain.manifest.is_keyed();
        instance.is_dismissed || self.standing.wants_to_end(instance, is_long_lived)
    }

    /// When an instance is ended, unless its client sends more. One that wants notice first is not
    /// ended before it has had that, unless its version is ending.
    pub fn expiry_ns(&self, id: InstanceId) -> u64 {
        match self.instances[id].notice {
            _ if self.standing.is_ending => 0,
            Notice::NotWanted => self.idle_expiry_ns(id),
            Notice::Wanted => NEVER,
            Notice::Given { until_ns } => until_ns,
        }
    }

    /// When an instance has been idle for too long: 0 if it is unwanted, `NEVER` if its chain has no
    /// idle timeout.
    pub fn idle_expiry_ns(&self, id: InstanceId) -> u64 {
        if self.is_unwanted(id) {
            return 0;
        }
        let instance = &self.instances[id];
        let manifest = &self.scope.chain.manifest;
        let Some(idle_timeout_ns) = manifest.idle_timeout_ns else { return NEVER };
        if instance.flows.connections > 0 {
            instance.last_seen_ns + manifest.connection_timeout_ns
        } else {
            instance.last_seen_ns + idle_timeout_ns
        }
    }

    /// Ends an instance that is not in the scheduler, and releases all that it holds.
    pub fn end(&mut self, id: InstanceId, why: End, context: &mut WorkerContext) {
        let counters = self.scope.counters();
        let is_elsewhere =
            matches!(self.instances[id].transit, Transit::Arriving(_) | Transit::Moved(_));
        let why = if is_elsewhere { End::Departed } else { why };
        match why {
            End::NeverStarted => {}
            End::Departed => self.flows.table.forget_sequences(&self.instances[id].flows),
            End::Exited => counters.add(Count::Exited, 1),
            End::Expired => counters.add(Count::Expired, 1),
            End::Evicted => counters.add(Count::Evicted, 1),
            End::Crashed => {
                let flows = &self.instances[id].flows;
                counters.add(Count::Crashed, 1);
                counters.add(Count::CrashedConnections, flows.connections - flows.backends);
            }
        }
        self.flows.disown_client(&mut self.instances, id);
        let instance = &mut self.instances[id];
        self.run_queue.abandon_messages(instance, context);
        self.pending_calls.forget(id);
        if let Some((store, key_use)) = self.pending_calls.store().zip(self.keys.get(id))
            && instance.has_started()
        {
            let idle_ns = context.now_ns.saturating_sub(instance.last_seen_ns);
            store.end(id, key_use, keys::time_s_before(idle_ns));
        }
        self.flows.abort_all(&mut instance.flows, context);
        match self.instances.remove(id, &mut context.resources.arena) {
            Some(pipeline) if why == End::Crashed => self.pool.destroy(pipeline),
            Some(pipeline) => self.pool.give_back(pipeline),
            None => {}
        }
        context.scheduling.timers.cancel(self.scope.handle(id));
        context.resources.room_for_instances += 1;
        self.last_borrower.take_if(|borrower| *borrower == id); // a newcomer may get this id
        self.scope.chain.release();
    }
}
