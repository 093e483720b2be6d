//! One version of a chain on one worker: its instances, their flows, and its share of the warm pool.

mod admission;
mod backlog;
mod context;
mod deadlines;
mod egress;
mod flows;
mod housekeeping;
mod ingress;
mod parking;
mod settings;
mod sockets;
mod supply;
mod turn;
mod versions;

pub use context::{Handle, STREAM_BYTES_AS_MESSAGE, WorkerContext};
pub use versions::Standing;

use crate::chain::Chain;
use crate::telemetry::counters::{Count, Counters};
use crate::tenancy::budget::Usage;
use crate::tenancy::rate::RateLimit;
use ahash::RandomState;
use backlog::{Backlogs, Queue};
use deadlines::{Held, Pace};
use housekeeping::Housekeeping;
use mma::abi;
use parking::{Rest, Resting};
use pool::WarmPool;
use pool::pipeline::{NEVER, Parked, Pipeline};
use pool::scheduler::Job;
use slab::Slab;
use std::net::IpAddr;
use std::{io, sync::Arc};
use switch::lookup::{ClientKey, Subscribers};
use switch::{FlowTable, Flows, Index};

/// Flows beyond each instance's first.
const SPARE_FLOWS: usize = abi::SHARED_CONNS;
const SPARE_FLOWS_THROUGH: usize = 1 << 17;
/// In one client's instance of a middlebox.
const FLOWS_THROUGH: usize = 4096;

struct LogLimits {
    lines: RateLimit,
    crashes: RateLimit,
    /// By group, so that a tenant's cannot use up the operator's.
    flow_statistics: Vec<RateLimit>,
}

impl LogLimits {
    fn allow_line(&self, chain: &Chain, now_ns: u64) -> bool {
        self.lines.allow(now_ns) && chain.tenant.allows_line(now_ns)
    }

    fn allow_crash(&self, chain: &Chain, now_ns: u64) -> bool {
        self.crashes.allow(now_ns) && chain.tenant.allows_crash(now_ns)
    }
}

/// In this order, what each packet needs lies together at the start.
#[repr(C)]
struct Instance {
    client: ClientKey,
    /// With neither this nor `parked`, it is waiting for its first sandboxes.
    pipeline: Option<Pipeline>,
    flows: Flows,
    held: Held,
    started_ns: u64,
    last_seen_ns: u64,
    /// The number of its last packet in a backlog, and which of them that is.
    held_until: u64,
    held_in: Queue,
    delivered: usize,
    /// Its client has sent more than one packet, or has proved its address.
    is_established: bool,
    /// It is in the scheduler, or is `Rest::Wanting`.
    queued: bool,
    /// It has had no turn in its present sandboxes.
    is_fresh: bool,
    rest: Option<Rest>,
    /// It is in the background until it is next idle.
    overran: bool,
    /// It takes no more flows, and ends once it has no TCP connection and nothing left to do.
    closing: bool,
    /// A stream found no room in its inbox.
    starved: bool,
    /// Whether newer settings of its subscriber's may be due, and the revision that it has, or 0.
    outdated: bool,
    revision: u32,
    /// Of its first flow, unless it is shared.
    address: Option<IpAddr>,
    idle_since_ns: u64,
    /// The memory of its sandboxes or its diff, and how long it has run since that was measured.
    size: usize,
    unmeasured_ns: u64,
    parked: Option<Parked>,
}

impl Instance {
    fn new(client: ClientKey, address: Option<IpAddr>) -> Self {
        Self {
            client,
            pipeline: None,
            flows: Flows::default(),
            held: Held::default(),
            started_ns: 0,
            last_seen_ns: 0,
            held_until: 0,
            held_in: Queue::Started,
            delivered: 0,
            is_established: false,
            queued: false,
            is_fresh: false,
            rest: None,
            overran: false,
            closing: false,
            starved: false,
            outdated: false,
            revision: 0,
            address,
            idle_since_ns: 0,
            size: 0,
            unmeasured_ns: 0,
            parked: None,
        }
    }

    fn has_started(&self) -> bool {
        self.pipeline.is_some() || self.parked.is_some()
    }
}

pub struct Service {
    pub chain: Arc<Chain>,
    pub standing: Standing,
    /// While it is ending, the next instance to end.
    swept: usize,
    slot: usize,
    worker: usize,
    /// Among the chain's workers.
    place: usize,
    instances: Slab<Instance>,
    by_client: Index,
    hasher: RandomState,
    flows: FlowTable,
    pool: WarmPool,
    warm: usize,
    /// Instances that have not started, and those that are fresh.
    waiting: usize,
    fresh: usize,
    backlogs: Backlogs,
    housekeeping: Housekeeping,
    /// Its messages through the gateway in this round, and the gateway's time that the scheduler has
    /// not been told of.
    gateway_messages: u64,
    gateway_owed_ns: u64,
    resting: Resting,
    pace: Pace,
    /// SYNs that may be taken on trust, if the chain can do with cookies instead. Each comes back
    /// when its handshake is complete.
    trust: Option<RateLimit>,
    /// The sum of the instances' sizes, and what the tenant's budget was last told.
    size: usize,
    usage: Usage,
    log_limits: LogLimits,
    subscribers: Arc<Subscribers>,
}

impl Drop for Service {
    fn drop(&mut self) {
        for pipeline in self.instances.drain().filter_map(|instance| instance.pipeline) {
            self.pool.destroy(pipeline);
        }
        self.chain.tenant.account(self.usage, Usage::default());
    }
}

impl Service {
    /// The most instances that one worker can have of this chain.
    pub fn capacity(chain: &Chain) -> usize {
        chain.max_instances().min(chain.tenant.quota.instances.unwrap_or(usize::MAX)) + 1
    }

    /// A bound on the address space that `new` takes.
    pub fn tables_size(chain: &Chain) -> usize {
        const FOR_EACH_ENTRY: usize = 1 << 10;
        let spare = if chain.manifest.is_middlebox() { SPARE_FLOWS_THROUGH } else { SPARE_FLOWS };
        (Self::capacity(chain) + spare) * FOR_EACH_ENTRY
    }

    pub fn new(
        chain: Arc<Chain>,
        slot: usize,
        worker: usize,
        pool: WarmPool,
        subscribers: Arc<Subscribers>,
    ) -> io::Result<Self> {
        let capacity = Self::capacity(&chain);
        let (per_instance, spare) = match (chain.is_shared(), chain.manifest.is_middlebox()) {
            (true, _) => (abi::SHARED_CONNS, SPARE_FLOWS),
            (false, true) => (FLOWS_THROUGH, SPARE_FLOWS_THROUGH),
            (false, false) => (abi::CLIENT_CONNS, SPARE_FLOWS),
        };
        let log_limits = LogLimits {
            lines: RateLimit::new(100, 500),
            crashes: RateLimit::new(100, 500),
            flow_statistics: chain
                .templates
                .iter()
                .map(|_| RateLimit::new(100_000, 8192))
                .collect(),
        };
        let mut service = Self {
            trust: chain.takes_cookies().then(|| RateLimit::new(2, 64)),
            place: chain.place(worker),
            backlogs: Backlogs::new(&chain.tenant)?,
            chain,
            standing: Standing::alone(slot),
            swept: 0,
            slot,
            worker,
            instances: Slab::with_capacity(capacity),
            by_client: Index::new(capacity),
            hasher: RandomState::new(),
            flows: FlowTable::new(capacity, per_instance, spare),
            warm: pool.ready(),
            pool,
            waiting: 0,
            fresh: 0,
            housekeeping: Housekeeping::default(),
            gateway_messages: 0,
            gateway_owed_ns: 0,
            resting: Resting::new(capacity),
            pace: Pace::default(),
            size: 0,
            usage: Usage::default(),
            log_limits,
            subscribers,
        };
        service.counters().add(Count::Created, service.warm * service.chain.templates.len());
        service.publish_levels();
        Ok(service)
    }

    fn counters(&self) -> &Counters {
        &self.chain.counters[self.worker]
    }

    fn handle(&self, instance: u32) -> Handle {
        Handle { slot: self.slot, instance }
    }

    /// Has the client's next packet start a fresh instance.
    fn detach(&mut self, id: u32) {
        let instance = &mut self.instances[id as usize];
        if !std::mem::replace(&mut instance.closing, true) {
            self.flows.detach(&instance.flows);
            self.by_client.remove(id);
        }
    }

    /// The instance must not be in the scheduler.
    fn remove(&mut self, id: u32, context: &mut WorkerContext) {
        self.detach(id);
        self.set_rest(id, None);
        self.abandon_messages(id, context);
        let mut instance = self.instances.remove(id as usize);
        while let Some(flow) = instance.flows.oldest().next() {
            flows::close(&mut self.flows, &mut instance.flows, flow, true, context);
            flows::forget(&mut self.flows, &mut instance.flows, flow, &self.chain.tenant);
        }
        match (instance.pipeline, instance.parked) {
            (Some(pipeline), _) => self.pool.give_back(pipeline),
            (_, Some(parked)) => {
                context.arena.clear(parked.diff, |_, _| {});
                self.resting.parked -= 1;
            }
            _ => self.waiting -= 1,
        }
        self.size -= instance.size;
        context.set_timer(self.handle(id), NEVER);
        context.room += 1;
        self.chain.release();
    }

    /// Forgets the messages that an instance which was taken from the scheduler has not seen.
    pub fn discard(&mut self, job: &Job<Handle>, context: &mut WorkerContext) {
        let id = job.item.instance;
        self.begin_turn(job, context.now_ns);
        self.abandon_messages(id, context);
        let instance = &mut self.instances[id as usize];
        instance.queued = false;
        instance.pipeline.iter_mut().for_each(|pipeline| pipeline.inbox(0).rewind());
    }
}
