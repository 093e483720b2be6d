//! A worker: one thread on one core, which owns its instances and runs their sandboxes.
//!
//! All its memory is reserved before the loop starts.

mod dispatch;
mod offline;

pub use offline::Offline;

use crate::allocations::on_huge_pages;
use crate::budget::Pressure;
use crate::chain::Chain;
use crate::counters::Counters;
use crate::handoff::Handoff;
use crate::log::Notes;
use crate::service::{Agenda, Handle, Service};
use crate::steering::Steering;
use crate::tallies::Tallies;
use crate::tenant::Tenants;
use ahash::RandomState;
use anyhow::Result;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::epoll::{EpollEvent, EpollFlags, EpollTimeout};
use nix::unistd::Pid;
use pool::{Isolation, Tick, clock};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use switch::lookup::{Hint, Lookup};
use switch::{Arrival, Gateway, stream::Streams, tap::Taps};

/// After a packet, a worker polls for this long before it sleeps.
const POLL_NS: u64 = 2_000_000;
/// A round of turns is cut short after this long or this many, to look for new packets.
const ROUND_NS: u64 = 500_000;
const ROUND_TURNS: usize = 4096;
/// The tick's period is a tenth of the shortest deadline within these bounds, and no round is longer.
const TICK_NS: (u64, u64) = (250_000, 1_000_000);
/// While memory is short, all workers are told so this often, and each frees so many instances a round.
const SWEEP_EVERY_NS: u64 = 50_000_000;
const FREED_IN_ROUND: usize = 16;
const BELL: u64 = u64::MAX;

/// What all workers share. They write to nothing in it but their own counters.
pub struct Common {
    pub chains: Arc<[Arc<Chain>]>,
    pub tenants: Tenants,
    /// For drops that belong to no chain.
    pub counters: Vec<Counters>,
    pub hasher: RandomState,
    pub steering: Steering,
    pub tallies: Arc<Tallies>,
    pub taps: Arc<Taps>,
    pub stop: AtomicBool,
}

impl Common {
    /// A worker's place among a chain's. They begin with a different worker for each chain.
    pub fn place(&self, chain: usize, worker: usize) -> usize {
        let workers = self.counters.len();
        (worker + workers - chain % workers) % workers
    }

    fn owner(&self, arrival: &Arrival, receiver: usize) -> usize {
        let (workers, chain) = (self.counters.len(), arrival.chain as usize);
        if workers == 1 {
            return 0;
        }
        let spread = self.chains[chain].spread();
        if arrival.role == Arrival::ACCEPTED && arrival.client.is_flow() && spread == workers {
            return receiver;
        }
        (chain + self.hasher.hash_one((arrival.chain, arrival.client)) as usize % spread) % workers
    }
}

pub struct Worker {
    index: usize,
    common: Arc<Common>,
    gateway: Box<dyn Gateway>,
    lookup: Lookup,
    handoff: Handoff,
    services: Services,
    agenda: Agenda,
    scratch: Vec<u8>,
    tick_ns: u64,
    sweep_ns: u64,
    over_since_ns: Option<u64>,
}

/// Remembers which were used, so that a round's cost does not depend on how many are idle.
struct Services {
    all: Vec<Service>,
    touched: VecDeque<usize>,
    is_touched: Vec<bool>,
}

impl Services {
    fn get(&mut self, chain: usize) -> &mut Service {
        if !std::mem::replace(&mut self.is_touched[chain], true) {
            self.touched.push_back(chain);
        }
        &mut self.all[chain]
    }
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
        all: Vec<Service>,
        notes: Notes,
    ) -> Result<Self> {
        let agenda = Agenda::new(&common, notes)?;
        let has_middlebox = common.chains.iter().any(|chain| chain.manifest.is_middlebox());
        let shortest_ns = common.chains.iter().filter_map(|chain| chain.manifest.deadline_ns).min();
        agenda.epoll.add(&handoff.bell.fd, EpollEvent::new(EpollFlags::EPOLLIN, BELL))?;
        for (token, fd) in (0..).zip(gateway.fds()) {
            agenda.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        }
        let services = Services {
            touched: VecDeque::with_capacity(all.len()),
            is_touched: vec![false; all.len()],
            all,
        };
        Ok(Self {
            index,
            lookup: on_huge_pages(has_middlebox, || Lookup::new(common.steering.policy())),
            common,
            gateway,
            handoff,
            services,
            agenda,
            scratch: vec![0; mma::abi::MAX_LEN],
            tick_ns: (shortest_ns.unwrap_or(u64::MAX) / 10).clamp(TICK_NS.0, TICK_NS.1),
            sweep_ns: 0,
            over_since_ns: None,
        })
    }

    pub fn serve(&mut self, cpu: usize) -> Result<()> {
        pin_to(cpu)?;
        let mut tick = Tick::new()?;
        tick.period = Duration::from_nanos(self.tick_ns);
        let chains = || self.common.chains.iter();
        if chains().any(|chain| chain.manifest.deadline_ns.is_some())
            && chains().any(|chain| chain.isolation == Isolation::Process)
        {
            tick.insist();
        }
        let mut poll_until_ns = 0;
        crate::allocations::watch_this_thread(true);
        while !self.common.stop.load(Relaxed) {
            let may_sleep = self.agenda.now_ns >= poll_until_ns && !self.has_work();
            if self.receive(may_sleep, &mut tick)? {
                poll_until_ns = self.agenda.now_ns + POLL_NS;
            }
            self.work(&mut tick)?;
            if std::mem::take(&mut self.agenda.make_way) {
                poll_until_ns = 0;
            }
        }
        crate::allocations::watch_this_thread(false);
        Ok(())
    }

    fn work(&mut self, tick: &mut Tick) -> Result<()> {
        self.fire_timers();
        self.feed_streams();
        self.take_turns(tick)?;
        self.feed_streams();
        self.flush();
        self.tend();
        let pressure = std::mem::replace(&mut self.agenda.pressure, Pressure::None);
        self.reclaim(pressure);
        Ok(())
    }

    fn has_work(&self) -> bool {
        !self.agenda.scheduler.is_empty()
            || self.agenda.streams.stirred() > 0
            || self.agenda.has_answers()
            || !self.services.touched.is_empty()
    }

    fn next_timer_ns(&self) -> Option<u64> {
        let due = [
            self.agenda.timers.peek().map(|(_, due)| due.0),
            self.agenda.streams.next_deadline_ns(),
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
        let mut timeout = EpollTimeout::ZERO;
        if may_sleep && self.handoff.set_asleep(true) {
            tick.stop()?;
            timeout = self.time_to_next_timer();
        }
        let mut events = [EpollEvent::empty(); 64];
        let count = self.agenda.epoll.wait(&mut events, timeout).unwrap_or(0);
        if may_sleep {
            self.handoff.set_asleep(false);
        }
        self.agenda.now_ns = clock::now_ns();

        let mut any = false;
        for event in &events[..count] {
            if event.data() == BELL {
                self.answer_bell();
            } else if let Some(stream) = Streams::of_token(event.data()) {
                self.agenda.streams.notice(stream, event.events(), self.agenda.now_ns);
                any = true;
            } else if let Some(handle) = Handle::of_token(event.data()) {
                self.services.get(handle.chain).nudge(handle.instance, &mut self.agenda);
            } else {
                any |= self.dispatch(event.data() as usize);
            }
        }
        self.handoff.flush();
        any |= self.handoff.receive(&mut self.scratch, |arrival, data| {
            self.services.get(arrival.chain as usize).arrive(
                *arrival,
                data,
                &mut Hint::default(),
                &mut self.agenda,
            )
        });
        Ok(any)
    }

    /// Another thread has made sandboxes or a new policy, or is short of memory.
    fn answer_bell(&mut self) {
        let _ = self.handoff.bell.fd.read();
        let policy = self.common.steering.newer_than(self.lookup.policy());
        for (chain, service) in self.services.all.iter_mut().enumerate() {
            if let Some(policy) = &policy {
                service.adopt(&policy.subscribers[chain], &mut self.agenda);
            }
            if service.has_news() && !std::mem::replace(&mut self.services.is_touched[chain], true)
            {
                self.services.touched.push_back(chain);
            }
        }
        policy.into_iter().for_each(|policy| self.lookup.adopt(policy));
    }

    fn feed_streams(&mut self) {
        for _ in 0..self.agenda.streams.stirred() {
            if let Some((stream, owner)) = self.agenda.streams.next_stirred(&mut self.scratch) {
                self.services.get(owner.chain).feed(
                    stream,
                    owner.flow,
                    &mut self.agenda,
                    &mut self.scratch,
                );
            }
        }
    }

    fn flush(&mut self) {
        self.agenda.send_answers(&mut *self.gateway);
        self.gateway.flush(&mut |reason| self.common.counters[self.index].drop(reason));
    }

    fn fire_timers(&mut self) {
        let now_ns = self.agenda.now_ns;
        self.agenda.streams.expire(now_ns);
        while let Some((handle, _)) = self.agenda.timers.pop_if(|_, due| due.0 <= now_ns) {
            let service = self.services.get(handle.chain);
            if handle.instance != Handle::POOL {
                service.wake(handle.instance, &mut self.agenda);
            }
        }
    }

    fn take_turns(&mut self, tick: &mut Tick) -> Result<()> {
        let end_ns = self.agenda.now_ns + ROUND_NS.min(self.tick_ns);
        for turn in 0..ROUND_TURNS {
            let Some(job) = self.agenda.scheduler.pop(self.agenda.now_ns) else { break };
            if turn == 0 {
                tick.start()?;
                self.agenda.now_ns = clock::now_ns();
            } else if self.services.all[job.item.chain].was_preempted(job.item.instance) {
                self.flush(); // replies are not to wait for a whole slice
                self.agenda.now_ns = clock::now_ns();
            }
            self.services.get(job.item.chain).run(
                &job,
                &mut *self.gateway,
                &mut self.agenda,
                &mut self.scratch,
            );
            if self.agenda.now_ns > end_ns {
                break;
            }
        }
        Ok(())
    }

    /// Has every worker give up its spares, and then frees idle instances while that is not enough.
    fn reclaim(&mut self, pressure: Pressure) {
        if pressure >= Pressure::Tight && self.agenda.now_ns >= self.sweep_ns {
            self.sweep_ns = self.agenda.now_ns + SWEEP_EVERY_NS;
            self.handoff.ring_all();
        }
        let (now_ns, host) = (self.agenda.now_ns, self.common.tenants.memory.pressure());
        self.over_since_ns = (host >= Pressure::Over).then(|| self.over_since_ns.unwrap_or(now_ns));
        // By then the other workers have parked what they can, and held tenants to their own quotas.
        let has_waited =
            self.over_since_ns.is_some_and(|since_ns| now_ns > since_ns + 2 * SWEEP_EVERY_NS);
        let may_evict = has_waited || host >= Pressure::WellOver;
        for _ in 0..if pressure >= Pressure::Over { FREED_IN_ROUND } else { 0 } {
            let all = self.services.all.iter().enumerate();
            let next = all
                .filter_map(|(chain, service)| Some((service.next_to_give_way(may_evict)?, chain)));
            let Some(((_, id), chain)) = next.min() else { break };
            self.services.get(chain).give_way(id, &mut self.agenda);
        }
    }

    fn tend(&mut self) {
        for _ in 0..self.services.touched.len() {
            let Some(chain) = self.services.touched.pop_front() else { break };
            self.services.is_touched[chain] = false;
            if self.services.all[chain].tend(&mut self.agenda, &mut self.scratch) {
                self.services.get(chain);
            }
        }
    }
}
