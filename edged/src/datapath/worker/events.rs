//! The start of each round: the worker takes what has come from its ports (network interfaces), its
//! sockets, its microVMs and other threads. This is the only place where a worker sleeps.

use super::{Activity, Worker};
use crate::datapath::context::Handle;
use crate::datapath::shard::Shard;
use anyhow::Result;
use nix::sys::epoll::{EpollEvent, EpollTimeout};
use pool::{Tick, clock};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use switch::Gateway;
use switch::lookup::Hint;
use switch::proxy_protocol::Waiting;
use switch::stream::Streams;

/// While a worker polls its ports in memory, it calls epoll for everything else only this often.
const EPOLL_INTERVAL_NS: u64 = 50_000;
const EVENTS_PER_ROUND: usize = 64;
/// The epoll token of the worker's `Waker`. The token of a port or a listening socket is its index
/// in the gateway; streams, microVMs and connections that wait for a PROXY header make their own.
pub const WAKER_TOKEN: u64 = u64::MAX;

/// The ports of a gateway in packet mode. In socket mode there are none.
pub struct Ports {
    pub fds: Vec<OwnedFd>,
    /// The ports are open, and each has a ring in memory that shows new frames without a system
    /// call.
    pub may_peek: bool,
    next_epoll_ns: u64,
}

impl Ports {
    pub fn of(gateway: &dyn Gateway) -> io::Result<Self> {
        let fds =
            gateway.fds().iter().map(|fd| fd.try_clone_to_owned()).collect::<Result<_, _>>()?;
        Ok(Self { fds, may_peek: false, next_epoll_ns: 0 })
    }
}

impl Worker {
    /// Takes a batch of events. Returns whether there was traffic, after which more is likely.
    pub(super) fn receive(&mut self, may_sleep: bool, tick: &mut Tick) -> Result<bool> {
        let needs_epoll = may_sleep
            || !self.ports.may_peek
            || self.activity != Activity::Serving
            || self.context.now_ns >= self.ports.next_epoll_ns
            || !self.context.network.streams.is_empty();
        let had_traffic =
            if needs_epoll { self.poll_kernel(may_sleep, tick)? } else { self.peek_at_ports() };
        self.handoff.flush();
        if self.activity == Activity::Frozen {
            return Ok(false);
        }
        let had_handoffs = self.receive_handoffs();
        let had_calls = self.receive_from_peers() | self.answer_doorbell();
        Ok(had_traffic || had_handoffs || had_calls)
    }

    fn peek_at_ports(&mut self) -> bool {
        self.context.now_ns = clock::now_ns();
        let mut had_traffic = false;
        for index in 0..self.ports.fds.len() {
            if self.gateway.peek(index) == Some(true) {
                had_traffic |= self.dispatch(index);
            }
        }
        had_traffic
    }

    /// Takes the events that epoll has. If `may_sleep`, waits for the first, or until the next
    /// timer.
    fn poll_kernel(&mut self, may_sleep: bool, tick: &mut Tick) -> Result<bool> {
        let mut timeout = EpollTimeout::ZERO;
        if may_sleep
            && self.handoff.set_asleep(true)
            && !self.handoff.doorbells[self.index].has_rung()
            && !self.has_input_from_peers()
        {
            tick.stop()?;
            timeout = self.time_to_next_timer();
        }
        let mut events = [EpollEvent::empty(); EVENTS_PER_ROUND];
        // An error means that the tick, the preemption signal, interrupted the call.
        let count = self.context.network.epoll.wait(&mut events, timeout).unwrap_or(0);
        if may_sleep {
            self.handoff.set_asleep(false);
        }
        self.context.round.has_unread_events = count == events.len();
        self.context.now_ns = clock::now_ns();
        self.ports.next_epoll_ns = self.context.now_ns + EPOLL_INTERVAL_NS;

        let mut had_traffic = false;
        for event in &events[..count] {
            let token = event.data();
            if token == WAKER_TOKEN {
                self.on_wakeup();
                if self.preemption.needs_priority {
                    tick.raise_thread_priority();
                }
            } else if let Some(stream) = Streams::id_of_token(token) {
                self.context.network.streams.notice(stream, event.events(), self.context.now_ns);
                had_traffic = true;
            } else if let Some(id) = Waiting::id_of_token(token) {
                self.on_header_event(id, event.events());
                had_traffic = true;
            } else if let Some(handle) = Handle::from_token(token) {
                if let Some(shard) = self.shards.activate(handle.slot) {
                    shard.on_micro_vm_event(handle.instance, &mut self.context);
                }
            } else if self.activity == Activity::Serving {
                had_traffic |= self.dispatch(token as usize);
            }
        }
        Ok(had_traffic)
    }

    /// Takes the packets that other workers have received for this worker's instances.
    fn receive_handoffs(&mut self) -> bool {
        self.handoff.receive(&mut self.scratch, |arrival, payload| {
            self.context.round.gateway_messages += 1;
            let no_hint = &mut Hint::default();
            if let Err(reason) = self.shards.deliver(arrival, payload, no_hint, &mut self.context) {
                self.shared.counters[self.index].count_drop(reason);
            }
        })
    }

    /// Answers the `Waker`. Another thread may have made sandboxes, sent a command, run short of
    /// memory, or be checking that this worker is alive.
    pub(super) fn on_wakeup(&mut self) {
        let _ = self.handoff.waker.fd.read();
        self.shared.heartbeats[self.index].fetch_add(1, Relaxed);
        self.run_command();
        self.shards.activate_if(Shard::needs_maintenance);
    }

    pub(super) fn next_timer_ns(&self) -> Option<u64> {
        let own = self.context.scheduling.timers.next_due_ns();
        let of_streams = self.context.network.streams.next_deadline_ns();
        let of_headers = self.context.network.awaiting_header.next_deadline_ns();
        [own, of_streams, of_headers].into_iter().flatten().min()
    }

    fn time_to_next_timer(&self) -> EpollTimeout {
        let Some(due_ns) = self.next_timer_ns() else { return EpollTimeout::NONE };
        let milliseconds = due_ns.saturating_sub(clock::now_ns()).div_ceil(1_000_000);
        EpollTimeout::try_from(milliseconds).unwrap_or(EpollTimeout::MAX)
    }
}
