//! A worker: one thread, pinned to one core, which owns its instances and runs their sandboxes
//! there.
//!
//! Each pass of its loop is a *round*: receive a batch of events, give instances turns, send their
//! replies, and do a little maintenance. All its memory is reserved before the loop starts, or
//! comes to it ready-made with a command.

mod calls;
mod carried;
mod commands;
mod dispatch;
mod events;
mod exports;
mod imports;
mod instances;
mod machines;
mod offline;
mod pausing;
mod peers;
mod preemption;
mod proxied;
mod reclaim;
mod shards;
mod stopping;

pub use super::context::{Callee, StopPhase};
pub use carried::{AnswerPage, AnswerRange, PacketState};
pub use commands::{CommandQueue, GatewayUpdate, PolicyUpdate, ShardSlot, VersionUpdate};
pub use exports::{BYTES_PER_COMMAND, CopiedSets, Member, Party, Patience, StreamPage};
pub use imports::{Import, NewStream, Newcomer, StreamImport, StreamOwner};
pub use instances::{EndInstance, InstancePage};
pub use machines::{MachineLoan, NewMachines};
pub use offline::Offline;
pub use pausing::{Activity, ActivityUpdate, UndeliveredPage};
pub use peers::PeerPortUpdate;
pub use stopping::StopStep;

use super::awaited::AwaitedChains;
use super::context::{
    Calls, Handle, InstanceResources, Network, Round, STREAM_BYTES_PER_MESSAGE, Scheduling,
    Telemetry, WorkerContext,
};
use super::handoff::Handoff;
use super::shard::Shard;
use crate::chain::Chain;
use crate::process::allocations::{Watch, on_huge_pages};
use crate::telemetry::access_log::AccessLogs;
use crate::telemetry::counters::Counters;
use crate::telemetry::flow_statistics::FlowStatistics;
use crate::telemetry::log_queue::LogQueue;
use crate::tenancy::budget::Budget;
use crate::tenancy::tenant::MAX_TENANTS;
use ahash::RandomState;
use anyhow::Result;
use events::{Ports, WAKER_TOKEN};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::epoll::{EpollEvent, EpollFlags};
use nix::unistd::Pid;
use pool::{Tick, clock};
use preemption::Preemption;
use reclaim::Reclaimer;
use shards::Shards;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use switch::lookup::Lookup;
use switch::{Gateway, tap::Taps};

/// After a packet, a worker polls for this long before it sleeps.
const POLL_NS: u64 = 2_000_000;
/// The turns of one round stop after this long, or after one tick (the period of the preemption
/// signal) if that is shorter, so that the worker can look for new packets.
const MAX_ROUND_NS: u64 = 500_000;
const TURNS_PER_ROUND: usize = 4096;
/// The most timers that fire in one round, so that clients need not wait for thousands at once.
const TIMERS_PER_ROUND: usize = 256;

/// The sizes of a worker's tables. They are reserved as addresses, and take memory only as they
/// fill.
#[derive(Clone, Copy)]
pub struct TableSizes {
    pub instances: usize,
    /// The most versions of chains, and so of shards, at one time.
    pub versions: usize,
    pub tenants: usize,
    /// Whether any chain may have TCP sockets to clients or backends.
    pub has_streams: bool,
}

impl TableSizes {
    /// For a host that can be given any chain later.
    pub fn for_any() -> Self {
        Self { instances: 1 << 20, versions: 16_384, tenants: MAX_TENANTS, has_streams: true }
    }

    /// For a host that will only ever have these chains.
    pub fn for_only(chains: &[Chain]) -> Self {
        /// The limit for all chains together, unless one alone may have more.
        const MAX_INSTANCES: usize = 1 << 22;
        let total: usize = chains.iter().map(Shard::capacity).sum();
        let largest = chains.iter().map(Shard::capacity).max().unwrap_or(0);
        Self {
            instances: total.min(MAX_INSTANCES).max(largest),
            versions: chains.len(),
            tenants: chains.len(),
            has_streams: chains.iter().any(Chain::has_streams),
        }
    }
}

/// What all workers share with each other and with the control threads.
pub struct SharedState {
    pub table_sizes: TableSizes,
    /// The memory budget of all tenants together.
    pub memory: Arc<Budget>,
    /// For each worker, the counts of drops that belong to no chain.
    pub counters: Vec<Counters>,
    /// For each worker, how many times it has answered its `Waker`. The health check watches these.
    pub heartbeats: Vec<AtomicU64>,
    /// The keyed hash by which all workers agree on the owner of a client's instance.
    pub hasher: RandomState,
    pub flow_statistics: Arc<FlowStatistics>,
    pub access_logs: AccessLogs,
    pub taps: Arc<Taps>,
    pub awaited: AwaitedChains,
    /// Tells the workers to return from `serve`.
    pub stop: AtomicBool,
}

pub struct Worker {
    index: usize,
    shared: Arc<SharedState>,
    pub commands: Arc<CommandQueue>,
    gateway: Box<dyn Gateway>,
    ports: Ports,
    lookup: Lookup,
    handoff: Handoff,
    shards: Shards,
    context: WorkerContext,
    preemption: Preemption,
    reclaimer: Reclaimer,
    activity: Activity,
    /// Room for the longest message, for code that has to copy one out of a ring.
    scratch: Vec<u8>,
}

fn pin_to(cpu: usize) -> nix::Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    sched_setaffinity(Pid::from_raw(0), &cpus)
}

impl Worker {
    pub fn new(
        index: usize,
        shared: Arc<SharedState>,
        gateway: Box<dyn Gateway>,
        handoff: Handoff,
        log_queue: LogQueue,
    ) -> Result<Self> {
        let sizes = shared.table_sizes;
        let context = WorkerContext {
            now_ns: clock::now_ns(),
            scheduling: Scheduling::new(sizes.tenants, sizes.versions, sizes.instances),
            resources: InstanceResources::new(sizes.instances, shared.memory.limit)?,
            network: Network::new(sizes.has_streams)?,
            calls: Calls::new(sizes.has_streams, handoff.doorbells.clone())?,
            telemetry: Telemetry { log_queue, tap: shared.taps.tap()? },
            round: Round::default(),
            stop: None,
        };
        let wakeups = EpollEvent::new(EpollFlags::EPOLLIN, WAKER_TOKEN);
        context.network.epoll.add(&handoff.waker.fd, wakeups)?;
        Ok(Self {
            index,
            shared,
            commands: Arc::new(CommandQueue::new(handoff.waker.clone())),
            ports: Ports::of(&*gateway)?,
            gateway,
            lookup: on_huge_pages(true, Lookup::default),
            handoff,
            shards: Shards::new(sizes.versions),
            context,
            preemption: Preemption::default(),
            reclaimer: Reclaimer::default(),
            activity: Activity::Serving,
            scratch: vec![0; mma::abi::MAX_LEN],
        })
    }

    /// Runs rounds on this thread, pinned to `cpu`, until `SharedState::stop` is set.
    pub fn serve(&mut self, cpu: usize) -> Result<()> {
        pin_to(cpu)?;
        let mut tick = Tick::new()?;
        let mut poll_until_ns = 0;
        let _allocations = Watch::start();
        while !self.shared.stop.load(Relaxed) {
            if self.activity == Activity::Frozen {
                tick.stop()?;
                self.await_command();
                continue;
            }
            let may_sleep = self.context.now_ns >= poll_until_ns && !self.has_work();
            let had_traffic = self.receive(may_sleep, &mut tick)?;
            if had_traffic {
                poll_until_ns = self.context.now_ns + POLL_NS;
            }
            if self.activity != Activity::Frozen {
                self.run_round(&mut tick)?;
            }
            if std::mem::take(&mut self.context.round.has_woken_micro_vm) || self.is_forwarding() {
                poll_until_ns = 0;
            }
        }
        Ok(())
    }

    fn has_work(&self) -> bool {
        !self.context.scheduling.scheduler.is_empty()
            || self.context.network.streams.ready_count() > 0
            || self.handoff.doorbells[self.index].has_rung()
            || !self.context.network.replies.is_empty()
            || self.shards.has_active()
            || self.context.resources.arena.needs_sweep()
    }

    /// All of a round that comes after receiving.
    fn run_round(&mut self, tick: &mut Tick) -> Result<()> {
        let start_ns = self.context.now_ns;
        self.fire_timers();
        self.feed_streams();
        let turns_ns = self.take_turns(tick)?;
        self.context.network.streams.send_batch();
        self.feed_streams(); // the turns have made room in inboxes, and have written to sockets
        self.flush();
        let message_ns = self.gateway_time_per_message(start_ns, turns_ns);
        self.shards.maintain_active(|shard| {
            shard.maintain(message_ns, &mut self.context, &mut self.scratch)
        });
        if !self.context.calls.outgoing.is_empty() {
            self.dispatch_calls();
        }
        self.reclaimer.run(&mut self.shards, &self.handoff, &self.shared.memory, &mut self.context);
        self.context.resources.arena.sweep();
        self.flush_peers();
        Ok(())
    }

    fn fire_timers(&mut self) {
        let now_ns = self.context.now_ns;
        self.context.network.streams.expire(now_ns);
        self.expire_headers();
        for _ in 0..TIMERS_PER_ROUND {
            let Some(handle) = self.context.scheduling.timers.pop_due(now_ns) else { break };
            // For a maintenance timer, activating the shard is all that is needed.
            if let Some(shard) = self.shards.activate(handle.slot)
                && !handle.is_for_maintenance()
            {
                shard.on_timer(handle.instance, &mut self.context);
            }
        }
    }

    /// Passes on what each ready stream has received.
    fn feed_streams(&mut self) {
        self.feed_pipes();
        self.feed_first(self.context.network.streams.ready_count());
    }

    fn feed_pipes(&mut self) {
        self.answer_doorbell();
        self.feed_first(self.context.network.streams.ready_pipe_count());
    }

    fn feed_first(&mut self, count: usize) {
        for _ in 0..count {
            self.context.round.gateway_messages += 1;
            if let Some((stream, owner)) = self.context.network.streams.pop_ready(&mut self.scratch)
                && let Some(shard) = self.shards.activate(owner.slot)
            {
                shard.on_stream_ready(stream, owner.flow, &mut self.context, &mut self.scratch);
            }
        }
    }

    /// Gives instances turns, in the scheduler's order. Returns how long the turns took.
    fn take_turns(&mut self, tick: &mut Tick) -> Result<u64> {
        let end_ns = self.context.now_ns + MAX_ROUND_NS.min(self.preemption.quiet_period_ns);
        let mut turns_ns = 0;
        for turn in 0..TURNS_PER_ROUND {
            let scheduling = &mut self.context.scheduling;
            let Some(job) = scheduling.scheduler.pop(self.context.now_ns) else { break };
            let Handle { slot, instance } = job.item;
            if turn == 0 {
                tick.set_period(
                    self.preemption.period(scheduling.last_preemptions, self.context.now_ns),
                )?;
                tick.start()?;
                self.context.now_ns = clock::now_ns();
            } else if self.shards.get(slot).is_some_and(|shard| shard.was_preempted(instance)) {
                // This turn will probably take a whole time slice, so the replies so far are sent
                // first.
                self.context.network.streams.send_batch();
                self.flush();
                self.context.now_ns = clock::now_ns();
            }
            if let Some(shard) = self.shards.activate(slot) {
                let start_ns = self.context.now_ns;
                shard.run_turn(&job, &mut *self.gateway, &mut self.context, &mut self.scratch);
                turns_ns += self.context.now_ns - start_ns;
            }
            if !self.context.calls.outgoing.is_empty() {
                self.dispatch_calls();
            }
            self.feed_pipes(); // so that a call and its answer take their turns in this same round
            if self.context.now_ns > end_ns {
                break;
            }
        }
        Ok(turns_ns)
    }

    /// Sends the packets that are waiting to leave.
    fn flush(&mut self) {
        self.context
            .network
            .replies
            .send(&mut *self.gateway, self.context.calls.peers.as_deref_mut());
        self.gateway.flush(&mut |reason| self.shared.counters[self.index].count_drop(reason));
    }

    /// What one message through the gateway cost in the round that began at `start_ns`. All of the
    /// round's time so far, but for the turns, counts as the gateway's.
    fn gateway_time_per_message(&mut self, start_ns: u64, turns_ns: u64) -> u64 {
        let discarded_bytes = self.context.network.streams.take_discarded();
        let messages = std::mem::take(&mut self.context.round.gateway_messages)
            + (discarded_bytes / STREAM_BYTES_PER_MESSAGE) as u64;
        if messages == 0 {
            return 0;
        }
        clock::now_ns().saturating_sub(start_ns + turns_ns) / messages
    }
}
