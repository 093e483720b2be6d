//! The commands by which a reload stops a worker, and takes and gives back the packets, connections
//! and calls that no instance has had yet.

use super::Worker;
use crate::datapath::shard::Shard;
use mma::abi;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::ops::Range;
use std::os::fd::AsFd;
use switch::lookup::Hint;
use switch::{Arrival, Incoming, Payload};

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Serving,
    /// It reads no port and no listening socket, and holds every instance.
    Settling,
    /// It only runs commands.
    Frozen,
}

/// The argument of `Worker::set_activity`.
#[derive(Clone)]
pub struct ActivityUpdate {
    pub activity: Activity,
    /// The versions whose instances stay held while the worker serves.
    pub held_slots: Vec<usize>,
}

/// A packet, datagram, connection or call that is on its way to an instance.
pub struct Undelivered {
    pub arrival: Arrival,
    pub connection: Option<Incoming>,
    /// Where its data is in `UndeliveredPage::data`.
    pub data: Range<usize>,
    /// It is a connection whose PROXY header has yet to be read.
    pub needs_header: bool,
}

/// The argument of `Worker::take_undelivered`, which fills it within its capacity, and of
/// `Worker::give_undelivered`.
#[derive(Default)]
pub struct UndeliveredPage {
    pub items: Vec<Undelivered>,
    pub data: Vec<u8>,
}

impl UndeliveredPage {
    /// Whether the page can take the longest packet.
    pub fn has_room(&self) -> bool {
        self.items.len() < self.items.capacity()
            && self.data.len() + abi::MAX_LEN <= self.data.capacity()
    }

    pub fn push(&mut self, arrival: Arrival, payload: Payload, needs_header: bool) {
        let data = self.data.len()..self.data.len() + payload.data.len();
        self.data.extend_from_slice(payload.data);
        self.items.push(Undelivered {
            arrival,
            connection: payload.connection,
            data,
            needs_header,
        });
    }
}

impl Worker {
    pub fn set_activity(&mut self, update: &mut ActivityUpdate) {
        self.activity = update.activity;
        for slot in 0..self.shards.slot_count() {
            let is_held = self.activity != Activity::Serving || update.held_slots.contains(&slot);
            if let Some(shard) = self.shards.activate(slot) {
                shard.hold_all(is_held);
            }
        }
        if self.activity == Activity::Serving {
            self.context.network.streams.resume_put_off();
        }
        self.dispatch_calls();
        self.flush();
    }

    /// Closes this daemon's copies of the sockets that its successor has.
    pub fn close_streams(&mut self, (): &mut ()) {
        self.context.network.streams.close_sockets();
    }

    /// A frozen worker's whole round.
    pub(super) fn await_command(&mut self) {
        let mut waker = [PollFd::new(self.handoff.waker.fd.as_fd(), PollFlags::POLLIN)];
        if poll(&mut waker, PollTimeout::NONE).is_ok() {
            self.on_wakeup();
        }
    }

    /// Empties the backlogs, the rings from other workers, and the list of connections that wait for
    /// a header. All workers must be frozen. If the page is left with room, there is no more.
    pub fn take_undelivered(&mut self, page: &mut UndeliveredPage) {
        for slot in 0..self.shards.slot_count() {
            while page.has_room()
                && self.shards.get(slot).is_some_and(Shard::needs_sandboxes)
                && let Some(shard) = self.shards.activate(slot)
                && let Some((arrival, payload)) = shard.pop_backlogged(&mut self.scratch)
            {
                page.push(arrival, payload, false);
            }
        }
        while page.has_room()
            && let Some((arrival, payload)) = self.handoff.pop(&mut self.scratch)
        {
            page.push(arrival, payload, false);
        }
        while page.has_room()
            && let Some(pending) = self.context.network.awaiting_header.pop_expired(u64::MAX)
        {
            let connection = Some(Incoming::Socket(pending.connection));
            page.push(pending.arrival, Payload { data: &[], connection }, true);
        }
    }

    /// Delivers what `take_undelivered` took, in this daemon or in its successor. Each item must be
    /// for an instance that this worker owns.
    pub fn give_undelivered(&mut self, page: &mut UndeliveredPage) {
        self.context.now_ns = pool::clock::now_ns();
        for Undelivered { arrival, connection, data, needs_header } in page.items.drain(..) {
            match connection {
                Some(Incoming::Socket(socket)) if needs_header => {
                    self.split().1.accept_proxied(arrival, socket);
                }
                connection => {
                    let payload = Payload { data: &page.data[data], connection };
                    let no_hint = &mut Hint::default();
                    let result = self.shards.deliver(arrival, payload, no_hint, &mut self.context);
                    if let Err(reason) = result {
                        self.shared.counters[self.index].count_drop(reason);
                    }
                }
            }
        }
        self.handoff.flush();
    }
}
