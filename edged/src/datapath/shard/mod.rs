//! A *shard* is one version of one chain on one worker. `Shard` is all that the worker sees of it.
//!
//! Each kind of event has a module that handles it, and each module uses only those in later rows:
//!
//! | Module | Job |
//! | --- | --- |
//! | `departure`, `arrival`, `machines` | Instances that go to another daemon, and that come from one |
//! | `maintenance`, `housekeeping` | The work at the end of a round |
//! | `turn`, `egress`, `calls`, `host_calls` | An instance's turn on the core, and the messages that leave it |
//! | `ingress`, `streams`, `timers` | A packet, data on a socket, and an instance's timer |
//! | `fence` | In a host pool, turns away the calls and ends the instances of other hosts' keys |
//! | `lifecycle`, `notice`, `stopping` | Owns the instances. Admits, starts, wakes and ends them for the handlers above. |
//! | the rest | Parts with one job each, such as `flows`, `run_queue` and `accounting` |

mod accounting;
mod arrival;
mod backends;
mod calls;
mod capture;
mod closed_flows;
mod departure;
mod egress;
mod fence;
mod flows;
mod host_calls;
mod housekeeping;
mod ingress;
mod keys;
mod lifecycle;
mod log;
mod machines;
mod maintenance;
mod notice;
mod pending_calls;
mod responses;
mod run_queue;
mod scope;
mod settings;
pub(super) mod socket_limits;
mod stopping;
mod streams;
mod timers;
mod turn;
mod versions;

pub use arrival::{Imported, Refusal, Terms};
pub use departure::{Choice, Filter};
pub use versions::Standing;

use super::context::{Handle, Stop, StopPhase, WorkerContext};
use super::instances::parking::{self, EvictionCandidate, Overdraft};
use super::instances::{BacklogKind, InstanceId, Notice};
use crate::chain::Chain;
use crate::keys::Key;
use crate::services::call::Wake;
use crate::telemetry::access_log::Sender;
use crate::tenancy::budget::Pressure;
use flows::{FlowId, ShardFlows};
use ingress::Ingress;
use keys::InstanceKeys;
use lifecycle::{End, Lifecycle};
use log::ShardLog;
use maintenance::Maintenance;
use pending_calls::PendingCalls;
use pool::WarmPool;
use pool::pipeline::Pipeline;
use pool::scheduler::Job;
use scope::Scope;
use std::{io, sync::Arc};
use strum::VariantArray;
use switch::lookup::{ClientKey, Hint, Subscribers};
use switch::{Arrival, Gateway, Payload};
use turn::Turn;

/// A key that has an instance.
#[derive(Clone, Copy)]
pub struct LiveKey {
    pub key: Key,
    pub is_parked: bool,
    /// For a session, when it expires, in seconds since 1970; otherwise 0.
    pub expires_s: u64,
    /// How long ago the instance last had any input.
    pub idle_ns: u64,
}

/// Whether an instance that is told to end first gets the notice that it has asked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Warning {
    Give,
    Skip,
}

pub struct Shard {
    lifecycle: Lifecycle,
    ingress: Ingress,
    maintenance: Maintenance,
    log: ShardLog,
}

impl Shard {
    /// The most instances that one worker can have of this chain. The extra one is for a shared
    /// instance's successor, which may start while the old instance is still finishing.
    pub fn capacity(chain: &Chain) -> usize {
        chain.max_instances().min(chain.tenant.quota.instances.unwrap_or(usize::MAX)) + 1
    }

    /// A bound on the address space that `new` reserves.
    pub fn tables_size(chain: &Chain) -> usize {
        const BYTES_PER_ENTRY: usize = 1 << 10;
        let keys = if chain.manifest.is_keyed() { Self::capacity(chain) } else { 0 };
        (Self::capacity(chain) + ShardFlows::max_extra_flows(chain)) * BYTES_PER_ENTRY
            + keys * InstanceKeys::BYTES_PER_INSTANCE
    }

    /// Allocates all that the shard will need, so it must not be called on a worker. `slot` is the
    /// shard's index in the worker with the index `worker`. `pool` is that worker's warm
    /// pool. With `wake`, other threads wake that worker.
    pub fn new(
        chain: Arc<Chain>,
        slot: usize,
        worker: usize,
        pool: WarmPool,
        subscribers: Arc<Subscribers>,
        access_log: Option<Sender>,
        wake: Wake,
    ) -> io::Result<Self> {
        let capacity = Self::capacity(&chain);
        let scope = Scope { chain, slot, worker };
        let pending_calls = PendingCalls::new(&scope, capacity, wake)?;
        Ok(Self {
            ingress: Ingress::new(&scope.chain)?,
            maintenance: Maintenance::default(),
            log: ShardLog::new(scope.clone()),
            lifecycle: Lifecycle::new(
                scope,
                capacity,
                pool,
                subscribers,
                pending_calls,
                access_log,
            ),
        })
    }

    pub fn chain(&self) -> &Chain {
        &self.lifecycle.scope.chain
    }

    pub fn standing(&self) -> &Standing {
        &self.lifecycle.standing
    }

    /// Takes the version's new standing (whether it is the newest, draining or ending) and
    /// subscribers. The caller must still hold the old subscribers, since a worker may not free
    /// memory.
    pub fn update(
        &mut self,
        standing: Standing,
        subscribers: &Arc<Subscribers>,
        context: &mut WorkerContext,
    ) {
        if std::mem::replace(&mut self.lifecycle.standing, standing) != standing {
            self.maintenance.restart_sweep();
        }
        self.lifecycle.set_subscribers(subscribers, context);
    }

    /// Whether this version, which is not the newest, has the flow or the client of an arrival (a
    /// packet, datagram or connection). A shared instance keeps only its flows.
    ///
    /// The newest version may tell clients apart in another way, so an arrival on one of this
    /// version's flows is given the client key of that flow's instance.
    pub fn has_flow_or_client(&self, arrival: &mut Arrival) -> bool {
        let Lifecycle { instances, flows, .. } = &self.lifecycle;
        let is_new_connection = arrival.role == Arrival::ACCEPTED;
        if !is_new_connection && let Some(flow) = flows.table.find(&arrival.key) {
            arrival.client = instances[flows.table[flow].instance].client;
            return true;
        }
        if self.chain().is_shared() || (is_new_connection && arrival.client.is_flow()) {
            return false;
        }
        instances.find(&arrival.client).is_some()
    }

    /// Adds the keys of the instances from id `first` on to `keys`, as far as its capacity goes.
    /// Returns the id at which to go on, if there may be more.
    pub fn list_keys(&self, first: InstanceId, keys: &mut Vec<LiveKey>) -> Option<InstanceId> {
        let now_ns = pool::clock::now_ns();
        let end = first + (keys.capacity() - keys.len()) as InstanceId;
        for id in first..end {
            if let Some(instance) = self.lifecycle.instances.get(id)
                && let Some(key_use) = self.lifecycle.keys.get(id)
                && instance.has_started()
                && !instance.is_closing()
            {
                keys.push(LiveKey {
                    key: key_use.key,
                    is_parked: !instance.has_sandboxes(),
                    expires_s: key_use.expires_s,
                    idle_ns: now_ns.saturating_sub(instance.last_seen_ns),
                });
            }
        }
        self.lifecycle.keys.get(end).map(|_| end)
    }

    /// Has a client's instance end, and returns whether there was one. The client's next arrival gets
    /// a new instance.
    pub fn dismiss(
        &mut self,
        client: &ClientKey,
        warning: Warning,
        context: &mut WorkerContext,
    ) -> bool {
        let Lifecycle { instances, flows, .. } = &mut self.lifecycle;
        let Some(id) = instances.find(client).filter(|&id| instances[id].has_started()) else {
            return false;
        };
        flows.disown_client(instances, id);
        instances[id].is_dismissed = true;
        if warning == Warning::Skip {
            instances[id].notice = Notice::Given { until_ns: 0 };
        }
        timers::fire(&mut self.lifecycle, id, context);
        true
    }

    /// Takes the shard's instances a step toward the host's stop. Returns whether any holds it up.
    pub fn approach_stop(&mut self, stop: Stop, context: &mut WorkerContext) -> bool {
        let lifecycle = &mut self.lifecycle;
        let is_finishing = stop.phase == StopPhase::Finishing;
        if is_finishing && lifecycle.scope.chain.manifest.is_middlebox() {
            return false;
        }
        let mut is_busy = is_finishing && self.ingress.has_waiting_clients(&lifecycle.instances);
        for id in 0..lifecycle.instances.highest_id().map_or(0, |highest| highest + 1) {
            if lifecycle.instances.get(id).is_some() {
                is_busy |= lifecycle.approach_stop(id, stop, context);
            }
        }
        is_busy
    }

    /// Takes a packet, a datagram, a new connection or a call.
    pub fn on_arrival(
        &mut self,
        arrival: Arrival,
        payload: Payload,
        hint: &mut Hint,
        context: &mut WorkerContext,
    ) {
        self.ingress.receive(&mut self.lifecycle, arrival, payload, hint, context);
    }

    /// Takes the oldest arrival out of the backlogs, for a reload.
    pub fn pop_backlogged<'a>(&mut self, scratch: &'a mut [u8]) -> Option<(Arrival, Payload<'a>)> {
        let backlogs = &mut self.ingress.backlogs;
        let &kind = BacklogKind::VARIANTS.iter().find(|&&kind| !backlogs[kind].is_empty())?;
        backlogs[kind].peek().zip(backlogs[kind].pop(scratch))
    }

    /// Passes on whatever the socket of one of the shard's flows has for its instance.
    pub fn on_stream_ready(
        &mut self,
        stream: u32,
        flow: FlowId,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        streams::feed(&mut self.lifecycle, &self.log, stream, flow, context, scratch);
    }

    pub fn on_timer(&mut self, id: InstanceId, context: &mut WorkerContext) {
        timers::fire(&mut self.lifecycle, id, context);
    }

    /// Schedules an instance whose microVM has something to say. The event may have outlived the
    /// instance.
    pub fn on_micro_vm_event(&mut self, id: InstanceId, context: &mut WorkerContext) {
        if self.lifecycle.instances.get(id).is_some()
            && let Some(pipeline) = self.lifecycle.instances[id].location.sandboxes_mut()
        {
            pipeline.expect_output();
            if self.lifecycle.must_rest(id) {
                timers::fire(&mut self.lifecycle, id, context); // which puts off all but an answer
            } else {
                self.lifecycle.enqueue(id, context);
            }
        }
    }

    /// Gives an instance the turn for which its job was just taken from the scheduler.
    pub fn run_turn(
        &mut self,
        job: &Job<Handle>,
        gateway: &mut dyn Gateway,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        let Self { lifecycle, ingress, log, .. } = self;
        Turn { job, lifecycle, backlogs: &mut ingress.backlogs, log, gateway, context, scratch }
            .run();
    }

    /// In place of `run_turn`, empties the instance's first inbox without entering a sandbox. This
    /// is for benchmarks of ingress alone.
    pub fn skip_turn(&mut self, job: &Job<Handle>, context: &mut WorkerContext) {
        let Lifecycle { instances, run_queue, .. } = &mut self.lifecycle;
        run_queue.begin_turn(instances, job, context.now_ns);
        let instance = &mut instances[job.item.instance];
        run_queue.abandon_messages(instance, context);
        if let Some(pipeline) = instance.location.sandboxes_mut() {
            pipeline.inbox(0).rewind();
        }
    }

    /// Whether the instance's last turn ended in the middle of a message.
    pub fn was_preempted(&self, id: InstanceId) -> bool {
        self.lifecycle.instances[id].location.sandboxes().is_some_and(Pipeline::is_preempted)
    }

    /// Ends the shard's round: charges the shard `message_ns` for each of its messages through the
    /// gateway, and does some maintenance. Returns whether there is more maintenance to do at once.
    pub fn maintain(
        &mut self,
        message_ns: u64,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) -> bool {
        self.lifecycle.cpu.charge_gateway_messages(message_ns);
        let stopwatch = self.lifecycle.cpu.start_stopwatch();
        let has_more =
            self.maintenance.run(&mut self.lifecycle, &mut self.ingress, context, scratch);
        self.lifecycle.cpu.stop_stopwatch(stopwatch);
        has_more
    }

    /// Whether another thread has given `maintain` something to do: new spares, answers to host
    /// calls, or memory pressure.
    pub fn needs_maintenance(&self) -> bool {
        self.lifecycle.pool.has_new()
            || self.lifecycle.pending_calls.has_answers()
            || self.maintenance.fence.is_due(&self.lifecycle)
            || self.chain().tenant.pressure() >= Pressure::Tight
    }

    /// Whether another thread is at work on a host call of one of the shard's instances.
    pub fn awaits_answers(&self) -> bool {
        self.lifecycle.pending_calls.is_waiting()
    }

    /// Whether any instance is waiting for sandboxes, if only to handle a close or a timer.
    pub fn needs_sandboxes(&self) -> bool {
        let instances = &self.lifecycle.instances;
        self.ingress.has_waiting_clients(instances)
            || housekeeping::has_work(instances, &self.ingress)
    }

    /// Whether the worker can let go of the shard: only its maintenance timer still refers to it.
    pub fn is_empty(&self) -> bool {
        self.lifecycle.instances.is_empty() && !self.needs_sandboxes()
    }

    /// If the tenant's or the host's memory is over its limit, returns the idle instance that is
    /// the first to give memory up. Unless `may_end_for_host`, no instance is ended for the host's
    /// limit alone.
    pub fn next_to_evict(&self, may_end_for_host: bool) -> Option<EvictionCandidate> {
        let tenant = &self.chain().tenant;
        let overdraft = if tenant.pressure() < Pressure::Over {
            return None;
        } else if tenant.is_over_own_memory() {
            Overdraft::Tenant
        } else if may_end_for_host {
            Overdraft::Host
        } else {
            Overdraft::HostBriefly
        };
        parking::next_to_evict(&self.lifecycle.instances, overdraft)
    }

    /// Frees memory in the way that loses least: parks an idle instance, or else fails a connection
    /// with large buffers, or else ends the instance that `next_to_evict` chose.
    pub fn evict(&mut self, id: InstanceId, context: &mut WorkerContext) {
        let Lifecycle { instances, pool, .. } = &mut self.lifecycle;
        let arena = &mut context.resources.arena;
        let has_freed_memory = parking::park_for_memory(instances, pool, arena)
            || context.network.streams.shed_buffers();
        if !has_freed_memory {
            self.lifecycle.end(id, End::Evicted, context);
        }
        self.lifecycle.report_memory();
    }
}
