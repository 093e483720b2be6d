//! A worker: one thread on one core, which owns its instances and runs their sandboxes.
//!
//! All its memory is reserved before the loop starts, or comes to it ready-made with an order.

mod commands;
mod dispatch;
mod offline;
mod services;

pub use commands::{CommandQueue, GatewayUpdate, PolicyUpdate, ServiceSlot, VersionUpdate};
pub use offline::Offline;

use crate::chain::Chain;
use crate::datapath::handoff::Handoff;
use crate::datapath::service::{Handle, STREAM_BYTES_AS_MESSAGE, Service, WorkerContext};
use crate::process::allocations::{Watch, on_huge_pages};
use crate::telemetry::counters::Counters;
use crate::telemetry::flow_statistics::FlowStatistics;
use crate::telemetry::log_queue::LogQueue;
use crate::tenancy::budget::{Budget, Pressure};
use crate::tenancy::tenant::MAX_TENANTS;
use ahash::RandomState;
use anyhow::Result;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::epoll::{EpollEvent, EpollFlags, EpollTimeout};
use nix::unistd::Pid;
use pool::{Tick, clock};
use services::Services;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use switch::lookup::{Hint, Lookup};
use switch::{Gateway, stream::Streams, tap::Taps};

/// After a packet, a worker polls for this long before it sleeps.
const POLL_NS: u64 = 2_000_000;
/// While it polls ports that it can peek at, it asks the kernel about the rest only this often.
const ASK_EVERY_NS: u64 = 50_000;
/// A round of turns is cut short after this long or this many, to look for new packets.
const ROUND_NS: u64 = 500_000;
const ROUND_TURNS: usize = 4096;
/// The tick's period is a tenth of the shortest deadline within these bounds, and no round is longer.
const TICK_NS: (u64, u64) = (250_000, 8_000_000);
/// An interrupt leaves the caches cold, so ticks are rare while guests yield. For a while after one
/// was preempted, their period is at most this.
const BUSY_TICK_NS: u64 = 1_000_000;
const BUSY_FOR_NS: u64 = 10_000_000_000;
/// While memory is short, all workers are told so this often, and each frees so many instances a round.
const SWEEP_EVERY_NS: u64 = 50_000_000;
const FREED_IN_ROUND: usize = 16;
/// So many instances' timers fire in a round, so that thousands at once hold up no client.
const TIMERS_IN_ROUND: usize = 256;
const BELL: u64 = u64::MAX;

/// What a worker's tables are made for. They take memory only as they fill.
#[derive(Clone, Copy)]
pub struct Room {
    pub instances: usize,
    pub versions: usize,
    pub tenants: usize,
    pub has_streams: bool,
}

impl Room {
    pub fn for_any() -> Self {
        Self { instances: 1 << 20, versions: 16_384, tenants: MAX_TENANTS, has_streams: true }
    }

    pub fn for_only(chains: &[Chain]) -> Self {
        /// Of all chains together, unless one alone may have more.
        const MAX_INSTANCES: usize = 1 << 22;
        let each = || chains.iter().map(Service::capacity);
        Self {
            instances: each().fold(each().sum::<usize>().min(MAX_INSTANCES), usize::max),
            versions: chains.len(),
            tenants: chains.len(),
            has_streams: chains.iter().any(Chain::has_streams),
        }
    }
}

/// What all workers share. They write to nothing in it but their own counters.
pub struct Common {
    pub room: Room,
    pub memory: Arc<Budget>,
    /// For drops that belong to no chain.
    pub counters: Vec<Counters>,
    /// For each worker, how often it has answered its bell.
    pub heartbeats: Vec<AtomicU64>,
    pub hasher: RandomState,
    pub flow_statistics: Arc<FlowStatistics>,
    pub taps: Arc<Taps>,
    pub stop: AtomicBool,
}

pub struct Worker {
    index: usize,
    common: Arc<Common>,
    gateway: Box<dyn Gateway>,
    ports: Vec<OwnedFd>,
    /// Whether the ports are open, and show their frames without a system call.
    may_peek: bool,
    ask_ns: u64,
    lookup: Lookup,
    handoff: Handoff,
    pub commands: Arc<CommandQueue>,
    services: Services,
    context: WorkerContext,
    scratch: Vec<u8>,
    tick_ns: u64,
    /// Whether a deadline could be held up by a guest's process.
    insists: bool,
    sweep_ns: u64,
    over_since_ns: Option<u64>,
}

fn pin_to(cpu: usize) -> nix::Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    sched_setaffinity(Pid::from_raw(0), &cpus)
}

impl Worker {
    pub fn new(
        index: usize,
        common: Arc<Common>,
        gateway: Box<dyn Gateway>,
        handoff: Handoff,
        log_queue: LogQueue,
    ) -> Result<Self> {
        let context = WorkerContext::new(&common, log_queue)?;
        context.epoll.add(&handoff.waker.fd, EpollEvent::new(EpollFlags::EPOLLIN, BELL))?;
        Ok(Self {
            index,
            lookup: on_huge_pages(true, Lookup::default),
            services: Services::new(common.room.versions),
            commands: Arc::new(CommandQueue::new(handoff.waker.clone())),
            ports: gateway
                .fds()
                .iter()
                .map(|fd| fd.try_clone_to_owned())
                .collect::<Result<_, _>>()?,
            may_peek: false,
            ask_ns: 0,
            common,
            gateway,
            handoff,
            context,
            scratch: vec![0; mma::abi::MAX_LEN],
            tick_ns: TICK_NS.1,
            insists: false,
            sweep_ns: 0,
            over_since_ns: None,
        })
    }

    pub fn serve(&mut self, cpu: usize) -> Result<()> {
        pin_to(cpu)?;
        let mut tick = Tick::new()?;
        let mut poll_until_ns = 0;
        let _watch = Watch::start();
        while !self.common.stop.load(Relaxed) {
            let may_sleep = self.context.now_ns >= poll_until_ns && !self.has_work();
            if self.receive(may_sleep, &mut tick)? {
                poll_until_ns = self.context.now_ns + POLL_NS;
            }
            self.work(&mut tick)?;
            if std::mem::take(&mut self.context.make_way) {
                poll_until_ns = 0;
            }
        }
        Ok(())
    }

    fn work(&mut self, tick: &mut Tick) -> Result<()> {
        let start_ns = self.context.now_ns;
        self.fire_timers();
        self.feed_streams();
        let turns_ns = self.take_turns(tick)?;
        self.feed_streams();
        self.flush();
        self.tend(start_ns + turns_ns);
        let pressure = std::mem::replace(&mut self.context.pressure, Pressure::None);
        self.reclaim(pressure);
        Ok(())
    }

    fn has_work(&self) -> bool {
        !self.context.scheduler.is_empty()
            || self.context.streams.stirred() > 0
            || self.context.has_answers()
            || self.services.touched() > 0
    }

    fn next_timer_ns(&self) -> Option<u64> {
        let due = [
            self.context.timers.peek().map(|(_, due)| due.0),
            self.context.streams.next_deadline_ns(),
        ];
        due.into_iter().flatten().min()
    }

    fn time_to_next_timer(&self) -> EpollTimeout {
        self.next_timer_ns().map_or(EpollTimeout::NONE, |due| {
            let milliseconds = due.saturating_sub(clock::now_ns()).div_ceil(1_000_000);
            EpollTimeout::try_from(milliseconds).unwrap_or(EpollTimeout::MAX)
        })
    }

    /// Moves a batch into inboxes, and returns whether any packet was for a chain.
    fn receive(&mut self, may_sleep: bool, tick: &mut Tick) -> Result<bool> {
        let needs_kernel = may_sleep || self.context.now_ns >= self.ask_ns;
        let mut any = match self.may_peek && !needs_kernel && self.context.streams.is_empty() {
            true => self.peek_at_ports(),
            false => self.ask_kernel(may_sleep, tick)?,
        };
        self.handoff.flush();
        any |= self.handoff.receive(&mut self.scratch, |arrival, payload| {
            self.context.gateway_messages += 1;
            if let Err(reason) =
                self.services.arrive(arrival, payload, &mut Hint::default(), &mut self.context)
            {
                self.common.counters[self.index].drop(reason);
            }
        });
        Ok(any)
    }

    fn peek_at_ports(&mut self) -> bool {
        self.context.now_ns = clock::now_ns();
        let mut any = false;
        for index in 0..self.ports.len() {
            any |= self.gateway.peek(index) == Some(true) && self.dispatch(index);
        }
        any
    }

    fn ask_kernel(&mut self, may_sleep: bool, tick: &mut Tick) -> Result<bool> {
        let mut timeout = EpollTimeout::ZERO;
        if may_sleep && self.handoff.set_asleep(true) {
            tick.stop()?;
            timeout = self.time_to_next_timer();
        }
        let mut events = [EpollEvent::empty(); 64];
        let count = self.context.epoll.wait(&mut events, timeout).unwrap_or(0);
        if may_sleep {
            self.handoff.set_asleep(false);
        }
        self.context.has_unread_events = count == events.len();
        self.context.now_ns = clock::now_ns();
        self.ask_ns = self.context.now_ns + ASK_EVERY_NS;

        let mut any = false;
        for event in &events[..count] {
            if event.data() == BELL {
                self.answer_bell();
                if self.insists {
                    tick.insist();
                }
            } else if let Some(stream) = Streams::of_token(event.data()) {
                self.context.streams.notice(stream, event.events(), self.context.now_ns);
                any = true;
            } else if let Some(handle) = Handle::of_token(event.data()) {
                if let Some(service) = self.services.get(handle.slot) {
                    service.nudge(handle.instance, &mut self.context);
                }
            } else {
                any |= self.dispatch(event.data() as usize);
            }
        }
        Ok(any)
    }

    /// Another thread has made sandboxes, has an order, or is short of memory.
    fn answer_bell(&mut self) {
        let _ = self.handoff.waker.fd.read();
        self.common.heartbeats[self.index].fetch_add(1, Relaxed);
        self.run_command();
        self.services.touch_those(Service::has_news);
    }

    fn feed_streams(&mut self) {
        for _ in 0..self.context.streams.stirred() {
            self.context.gateway_messages += 1;
            if let Some((stream, owner)) = self.context.streams.next_stirred(&mut self.scratch)
                && let Some(service) = self.services.get(owner.slot)
            {
                service.feed(stream, owner.flow, &mut self.context, &mut self.scratch);
            }
        }
    }

    fn flush(&mut self) {
        self.context.send_answers(&mut *self.gateway);
        self.gateway.flush(&mut |reason| self.common.counters[self.index].drop(reason));
    }

    fn fire_timers(&mut self) {
        let now_ns = self.context.now_ns;
        self.context.streams.expire(now_ns);
        for _ in 0..TIMERS_IN_ROUND {
            let Some((handle, _)) = self.context.timers.pop_if(|_, due| due.0 <= now_ns) else {
                break;
            };
            if let Some(service) = self.services.get(handle.slot)
                && handle.instance != Handle::POOL
            {
                service.wake(handle.instance, &mut self.context);
            }
        }
    }

    /// Returns how long the turns took.
    fn take_turns(&mut self, tick: &mut Tick) -> Result<u64> {
        let end_ns = self.context.now_ns + ROUND_NS.min(self.tick_ns);
        let mut turns_ns = 0;
        for turn in 0..ROUND_TURNS {
            let Some(job) = self.context.scheduler.pop(self.context.now_ns) else { break };
            if turn == 0 {
                let is_busy = self
                    .context
                    .preempted_ns
                    .is_some_and(|ns| self.context.now_ns < ns + BUSY_FOR_NS);
                let period = if is_busy { self.tick_ns.min(BUSY_TICK_NS) } else { self.tick_ns };
                tick.set_period(Duration::from_nanos(period))?;
                tick.start()?;
                self.context.now_ns = clock::now_ns();
            } else if self
                .services
                .peek(job.item.slot)
                .is_some_and(|it| it.was_preempted(job.item.instance))
            {
                self.flush(); // replies are not to wait for a whole slice
                self.context.now_ns = clock::now_ns();
            }
            if let Some(service) = self.services.get(job.item.slot) {
                let start_ns = self.context.now_ns;
                service.run(&job, &mut *self.gateway, &mut self.context, &mut self.scratch);
                turns_ns += self.context.now_ns - start_ns;
            }
            if self.context.now_ns > end_ns {
                break;
            }
        }
        Ok(turns_ns)
    }

    /// Has every worker give up its spares, and then frees idle instances while that is not enough.
    fn reclaim(&mut self, pressure: Pressure) {
        if pressure >= Pressure::Tight && self.context.now_ns >= self.sweep_ns {
            self.sweep_ns = self.context.now_ns + SWEEP_EVERY_NS;
            self.handoff.ring_all();
        }
        let (now_ns, host) = (self.context.now_ns, self.common.memory.pressure());
        self.over_since_ns = (host >= Pressure::Over).then(|| self.over_since_ns.unwrap_or(now_ns));
        // By then the other workers have parked what they can, and held tenants to their own quotas.
        let has_waited =
            self.over_since_ns.is_some_and(|since_ns| now_ns > since_ns + 2 * SWEEP_EVERY_NS);
        let may_evict = has_waited || host >= Pressure::WellOver;
        for _ in 0..if pressure >= Pressure::Over { FREED_IN_ROUND } else { 0 } {
            let next = self
                .services
                .iter()
                .filter_map(|(slot, service)| Some((service.next_to_give_way(may_evict)?, slot)));
            let Some(((_, id), slot)) = next.min() else { break };
            if let Some(service) = self.services.get(slot) {
                service.give_way(id, &mut self.context);
            }
        }
    }

    /// The time since `since_ns` was the gateway's. Each service is charged its messages' part of that.
    fn tend(&mut self, since_ns: u64) {
        let discarded = self.context.streams.take_discarded();
        self.context.gateway_messages += (discarded / STREAM_BYTES_AS_MESSAGE) as u64;
        let message_ns = match std::mem::take(&mut self.context.gateway_messages) {
            0 => 0,
            messages => clock::now_ns().saturating_sub(since_ns) / messages,
        };
        self.services.tend(|service| {
            service.charge_gateway_time(message_ns);
            service.tend(&mut self.context, &mut self.scratch)
        });
    }
}
