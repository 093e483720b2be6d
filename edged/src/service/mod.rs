//! One chain on one worker: its instances, their flows, and its share of the warm pool.

mod flows;
mod intake;
mod outlet;
mod settings;
mod turn;

pub use intake::unpack;

use crate::chain::Chain;
use crate::counters::{Count, Counters};
use crate::instance::{NEVER, Pipeline};
use crate::log::{Notes, RateLimit};
use ahash::RandomState;
use hashbrown::{DefaultHashBuilder, HashTable};
use mma::{Consumer, Producer, abi};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use pool::WarmPool;
use priority_queue::PriorityQueue;
use rand::rngs::StdRng;
use slab::Slab;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::{cmp::Reverse, collections::VecDeque, io, sync::Arc};
use switch::lookup::{ClientKey, Subscribers};
use switch::{FlowTable, Flows, Reset, stream::Streams, tap::Tap};

/// 1 MiB of packets may wait for sandboxes to be made.
const BACKLOG_SLOTS: usize = 16_384;
/// Flows beyond each instance's first.
const SPARE_FLOWS: usize = abi::SHARED_CONNS;
const SPARE_FLOWS_THROUGH: usize = 1 << 17;
/// In one client's instance of a middlebox.
const FLOWS_THROUGH: usize = 4096;

/// By group, so that a tenant's cannot use up the operator's.
type TallyLimit = [RateLimit<100_000, 8192>; crate::manifest::MAX_STAGES];

/// An instance, as its worker names it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle {
    pub chain: usize,
    pub instance: u32,
}

impl Handle {
    /// Stands for the chain's pool in the timers.
    pub const POOL: u32 = u32::MAX;

    /// Its name in epoll, where the numbers below 2^32 are the gateway's and the streams'.
    fn token(self) -> u64 {
        (self.chain as u64 + 1) << 32 | u64::from(self.instance)
    }

    pub fn of_token(token: u64) -> Option<Self> {
        Some(Self { chain: (token >> 32).checked_sub(1)? as usize, instance: token as u32 })
    }
}

/// What the services of one worker have in common.
pub struct Agenda {
    pub now_ns: u64,
    /// Instances with work to do. Those that were preempted wait behind all the others.
    pub runnable: VecDeque<Handle>,
    pub preempted: VecDeque<Handle>,
    pub timers: PriorityQueue<Handle, Reverse<u64>, DefaultHashBuilder>,
    pub entropy: StdRng,
    pub notes: Notes,
    pub tap: Tap,
    pub epoll: Arc<Epoll>,
    pub streams: Streams,
    /// For the gateway to send. Past its capacity they are left out: the client's next packet gets one.
    pub resets: Vec<Reset>,
    /// A microVM was given work in this round, and may need this core.
    pub make_way: bool,
}

impl Agenda {
    /// Asks for one event. If that fails, the instance's timer still brings it back.
    fn watch(&mut self, fd: BorrowedFd, handle: Handle) {
        let mut event =
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, handle.token());
        let _ = self.epoll.modify(fd, &mut event).or_else(|_| self.epoll.add(fd, event));
        self.make_way = true;
    }

    pub fn reset(&mut self, reset: Option<Reset>) {
        self.resets.extend(reset.filter(|_| self.resets.len() < self.resets.capacity()));
    }

    fn set_timer(&mut self, handle: Handle, due_ns: u64) {
        if due_ns == NEVER {
            self.timers.remove(&handle);
        } else {
            self.timers.push(handle, Reverse(due_ns));
        }
    }
}

/// In this order, what each packet needs lies together at the start.
#[repr(C)]
struct Instance {
    client: ClientKey,
    /// Of its first flow, unless it is shared.
    address: Option<IpAddr>,
    /// Of the subscriber's settings that it has, or 0; and whether newer ones may be due.
    revision: u32,
    outdated: bool,
    flows: Flows,
    last_seen_ns: u64,
    /// The number in the backlog of its last packet there. Later ones queue behind it.
    held_until: u64,
    delivered: usize,
    queued: bool,
    /// It takes no more flows, and ends once it has no TCP connection and nothing left to do.
    closing: bool,
    /// A stream found no room in its inbox.
    starved: bool,
    /// None while it waits for sandboxes.
    pipeline: Option<Pipeline>,
}

pub struct Service {
    chain: Arc<Chain>,
    index: usize,
    worker: usize,
    instances: Slab<Instance>,
    by_client: HashTable<u32>,
    hasher: RandomState,
    flows: FlowTable,
    pool: WarmPool,
    warm: usize,
    /// Instances without sandboxes.
    waiting: usize,
    backlog: Backlog,
    line_limit: RateLimit,
    crash_limit: RateLimit,
    tally_limit: TallyLimit,
    subscribers: Arc<Subscribers>,
}

/// Packets whose instances have no sandboxes yet, each after its `Arrival`.
struct Backlog {
    tail: Producer,
    head: Consumer,
    pushed: u64,
    popped: u64,
    /// When it may next be gone through from end to end.
    rotate_ns: u64,
}

impl Drop for Service {
    fn drop(&mut self) {
        for pipeline in self.instances.drain().filter_map(|instance| instance.pipeline) {
            self.pool.destroy(pipeline.sandboxes);
        }
    }
}

impl Service {
    /// The most instances that one worker can have of this chain.
    pub fn capacity(chain: &Chain) -> usize {
        chain.max_instances() + 1
    }

    pub fn new(
        chain: Arc<Chain>,
        index: usize,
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
        let (tail, head) = mma::channel(BACKLOG_SLOTS)?;
        let service = Self {
            chain,
            index,
            worker,
            instances: Slab::with_capacity(capacity),
            by_client: HashTable::with_capacity(2 * capacity + 2),
            hasher: RandomState::new(),
            flows: FlowTable::new(capacity, per_instance, spare),
            warm: pool.ready(),
            pool,
            waiting: 0,
            backlog: Backlog { tail, head, pushed: 0, popped: 0, rotate_ns: 0 },
            line_limit: RateLimit::default(),
            crash_limit: RateLimit::default(),
            tally_limit: TallyLimit::default(),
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
        Handle { chain: self.index, instance }
    }

    fn enqueue(&mut self, id: u32, agenda: &mut Agenda) {
        if !std::mem::replace(&mut self.instances[id as usize].queued, true) {
            agenda.runnable.push_back(self.handle(id));
        }
    }

    /// Has the client's next packet start a fresh instance.
    fn detach(&mut self, id: u32) {
        let instance = &mut self.instances[id as usize];
        if !std::mem::replace(&mut instance.closing, true) {
            self.flows.detach(&instance.flows);
            if let Ok(entry) = self
                .by_client
                .find_entry(self.hasher.hash_one(instance.client), |&other| other == id)
            {
                entry.remove();
            }
        }
    }

    /// The instance must not be in a run queue.
    fn remove(&mut self, id: u32, agenda: &mut Agenda) {
        self.detach(id);
        let mut instance = self.instances.remove(id as usize);
        while let Some(flow) = instance.flows.oldest().next() {
            flows::close(&mut self.flows, &mut instance.flows, flow, true, agenda);
            self.flows.remove(&mut instance.flows, flow);
        }
        match instance.pipeline {
            Some(pipeline) => self.pool.give_back(pipeline.sandboxes),
            None => self.waiting -= 1,
        }
        agenda.set_timer(self.handle(id), NEVER);
        self.chain.live.fetch_sub(1, Relaxed);
    }

    /// Does a little of what no client is waiting for, and returns whether there is more of it.
    pub fn tend(&mut self, agenda: &mut Agenda, scratch: &mut [u8]) -> bool {
        self.pool.reset_one();
        let created = self.pool.collect();
        self.counters().add(Count::Created, created * self.chain.templates.len());
        self.replay_backlog(agenda, scratch);
        let room = self.chain.max_instances().saturating_sub(self.chain.live.load(Relaxed));
        let due_ns = self.pool.steer(self.waiting + self.warm.min(room), agenda.now_ns);
        agenda.set_timer(self.handle(Handle::POOL), due_ns.unwrap_or(NEVER));
        self.publish_levels();
        self.pool.needs_reset()
    }

    /// Whether an instance is waiting for sandboxes.
    pub fn is_waiting(&self) -> bool {
        self.waiting > 0
    }

    /// Forgets the messages that an instance which was taken from a run queue has not seen.
    pub fn discard(&mut self, id: u32) {
        let instance = &mut self.instances[id as usize];
        instance.queued = false;
        instance.pipeline.iter_mut().for_each(|pipeline| pipeline.inbox(0).rewind());
    }

    pub fn has_new_sandboxes(&self) -> bool {
        self.pool.has_new()
    }

    fn publish_levels(&self) {
        self.counters().set(Count::Warm, self.pool.ready());
        self.counters().set(
            Count::Sandboxes,
            (self.pool.ready() + self.instances.len() - self.waiting) * self.chain.templates.len(),
        );
    }
}
