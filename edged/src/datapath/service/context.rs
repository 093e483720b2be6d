//! What the services of one worker have in common.

use super::deadlines::Stamps;
use super::sockets::MAX_STREAMS;
use crate::datapath::worker::{Common, Room};
use crate::telemetry::log_queue::LogQueue;
use crate::tenancy::budget::Pressure;
use anyhow::Result;
use hashbrown::DefaultHashBuilder;
use mma::abi::REPLY;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use pool::{arena::ParkingArena, clock, pipeline::NEVER, scheduler::Scheduler};
use priority_queue::PriorityQueue;
use rand::SeedableRng;
use rand::rngs::{StdRng, SysRng};
use std::os::fd::BorrowedFd;
use std::{cmp::Reverse, sync::Arc};
use switch::wire::{Bytes, cookie::Cookies};
use switch::{Arrival, FlowKey, Gateway, Reset, Route, stream::Streams, tap::Tap};

/// Past this many in a round, resets and challenges are left out: the client's next packet gets one.
const MAX_ANSWERS: usize = 1024;

/// Reading this much of a stream costs the gateway about as much as a message does.
pub const STREAM_BYTES_AS_MESSAGE: usize = 4096;

/// An instance, as its worker names it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle {
    pub slot: usize,
    pub instance: u32,
}

impl Handle {
    /// Stands for the chain's pool in the timers.
    pub const POOL: u32 = u32::MAX;

    /// Its name in epoll, where the numbers below 2^32 are the gateway's and the streams'.
    fn token(self) -> u64 {
        (self.slot as u64 + 1) << 32 | u64::from(self.instance)
    }

    pub fn of_token(token: u64) -> Option<Self> {
        Some(Self { slot: (token >> 32).checked_sub(1)? as usize, instance: token as u32 })
    }
}

pub struct WorkerContext {
    pub now_ns: u64,
    pub scheduler: Scheduler<Handle>,
    pub timers: PriorityQueue<Handle, Reverse<u64>, DefaultHashBuilder>,
    pub entropy: StdRng,
    pub log_queue: LogQueue,
    pub tap: Tap,
    pub epoll: Arc<Epoll>,
    pub streams: Streams,
    pub(super) stamps: Stamps,
    pub(super) arena: ParkingArena,
    pub(super) cookies: Cookies,
    resets: Vec<Reset>,
    challenges: Vec<(FlowKey, Route, Bytes<72>)>,
    /// For how many more instances the tables above have room.
    pub(super) room: usize,
    /// The worst that a service met in this round.
    pub pressure: Pressure,
    /// Until then, sandboxes that no client is using give their descriptors up.
    pub(super) descriptors_short_until_ns: u64,
    /// When a guest was last preempted.
    pub preempted_ns: Option<u64>,
    /// A microVM was given work in this round, and may need this core.
    pub make_way: bool,
    /// The kernel may have more events than this round took, and live clients may be among them.
    pub has_unread_events: bool,
    /// The messages that the gateway has handled in this round, for any chain or none. Each
    /// `STREAM_BYTES_AS_MESSAGE` that it read from a socket count as one more.
    pub gateway_messages: u64,
}

impl WorkerContext {
    pub fn new(common: &Common, log_queue: LogQueue) -> Result<Self> {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let Room { instances: room, versions, tenants, has_streams, .. } = common.room;
        Ok(Self {
            now_ns: clock::now_ns(),
            scheduler: Scheduler::with_room(tenants, room),
            // At most half full, its hash table never grows.
            timers: PriorityQueue::with_capacity_and_default_hasher(2 * (room + versions) + 2),
            entropy: StdRng::try_from_rng(&mut SysRng)?,
            log_queue,
            tap: common.taps.tap()?,
            streams: Streams::new(if has_streams { MAX_STREAMS } else { 1 }, epoll.clone())?,
            epoll,
            stamps: Stamps::default(),
            arena: ParkingArena::new(common.memory.limit.saturating_mul(2))?,
            cookies: Cookies::default(),
            resets: Vec::with_capacity(MAX_ANSWERS),
            challenges: Vec::with_capacity(MAX_ANSWERS),
            room,
            pressure: Pressure::None,
            descriptors_short_until_ns: 0,
            preempted_ns: None,
            make_way: false,
            has_unread_events: false,
            gateway_messages: 0,
        })
    }

    /// Asks for one event. If that fails, the instance's timer still brings it back.
    pub(super) fn watch(&mut self, fd: BorrowedFd, handle: Handle) {
        let mut event =
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, handle.token());
        let _ = self.epoll.modify(fd, &mut event).or_else(|_| self.epoll.add(fd, event));
        self.make_way = true;
    }

    pub fn reset(&mut self, reset: Option<Reset>) {
        self.resets.extend(reset.filter(|_| self.resets.len() < MAX_ANSWERS));
    }

    /// Answers a SYN with a cookie.
    pub(super) fn challenge(&mut self, arrival: &Arrival, syn: &[u8]) {
        let answer = self
            .cookies
            .challenge(arrival, syn, self.now_ns)
            .filter(|_| self.challenges.len() < MAX_ANSWERS);
        self.challenges.extend(answer.map(|answer| (arrival.key, arrival.route, answer)));
    }

    pub fn has_answers(&self) -> bool {
        self.resets.len() + self.challenges.len() > 0
    }

    pub fn send_answers(&mut self, gateway: &mut dyn Gateway) {
        self.resets.drain(..).for_each(|reset| gateway.reset(&reset));
        for (key, route, answer) in self.challenges.drain(..) {
            let _ = gateway.send(&key, &route, REPLY, &answer);
        }
    }

    pub fn set_timer(&mut self, handle: Handle, due_ns: u64) {
        if due_ns == NEVER {
            self.timers.remove(&handle);
        } else {
            self.timers.push(handle, Reverse(due_ns));
        }
    }
}
