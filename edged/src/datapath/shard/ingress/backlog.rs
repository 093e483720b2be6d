//! Queues for the *arrivals* (packets and connections) whose instances have no sandboxes: an
//! instance that has not started yet, or one that has started and is parked.
//!
//! A backlog is first in, first out, with one exception. An instance that gets sandboxes may have
//! more packets further back in the queue. These *stragglers* may overtake other instances'
//! packets: see `Backlog::begin_rotation`.

use crate::datapath::arrival_queue::{self, Receiver, Sender};
use crate::datapath::context::KeyedCall;
use crate::datapath::instances::{BacklogKind, BacklogPosition, Instance};
use crate::tenancy::tenant::Tenant;
use mma::Full;
use std::ops::{Index, IndexMut};
use std::{io, sync::Arc};
use strum::EnumCount;
use switch::stream::Account;
use switch::wire::ip::Ip;
use switch::{Arrival, Dropped, Payload};

/// The ring slots of one backlog, which come to 1 MiB.
const SLOTS: usize = 16_384;
/// The least time between two rotations of a backlog.
const ROTATION_INTERVAL_NS: u64 = 5_000_000;

pub struct Backlog {
    tail: Sender,
    head: Receiver,
    /// The connections that wait here count toward this tenant's quota.
    tenant: Arc<Tenant>,
    /// How many arrivals have ever been pushed, and popped.
    pushed: u64,
    popped: u64,
    /// Whether an instance that has got its sandboxes still has packets further back in the queue.
    has_stragglers: bool,
    next_rotation_ns: u64,
}

impl Backlog {
    fn new(tenant: &Arc<Tenant>) -> io::Result<Self> {
        let (tail, head) = arrival_queue::channel(SLOTS)?;
        Ok(Self {
            tail,
            head,
            tenant: tenant.clone(),
            pushed: 0,
            popped: 0,
            has_stragglers: false,
            next_rotation_ns: 0,
        })
    }

    pub fn len(&self) -> u64 {
        self.pushed - self.popped
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether less than a sixteenth of the ring is free. That room is kept for the clients that
    /// are admitted already.
    pub fn is_nearly_full(&self) -> bool {
        self.tail.used_slots() > SLOTS - SLOTS / 16
    }

    /// Queues an arrival, and takes the payload's connection if it has one.
    pub fn push(&mut self, arrival: &Arrival, payload: &mut Payload) -> Result<(), Dropped> {
        let is_connection = payload.connection.is_some();
        self.tail.push(arrival, payload).map_err(|Full| Dropped::BacklogFull)?;
        self.tail.publish();
        self.pushed += 1;
        if is_connection {
            self.tenant.count_waiting_connection();
        }
        Ok(())
    }

    pub fn peek(&mut self) -> Option<Arrival> {
        self.head.sync();
        self.head.peek()
    }

    /// The data of the arrival that `peek` returned, if that is a call to a `per-key` chain.
    pub fn peek_keyed_call(&mut self) -> Option<KeyedCall> {
        self.head.peek_keyed_call()
    }

    /// Removes the arrival that `peek` returned, and gives its payload.
    pub fn pop<'a>(&mut self, scratch: &'a mut [u8]) -> Option<Payload<'a>> {
        let (_, payload) = self.head.pop(scratch)?;
        self.head.release();
        self.tail.sync();
        self.popped += 1;
        if self.is_empty() {
            arrival_queue::rewind(&mut self.tail, &mut self.head);
        }
        if payload.connection.is_some() {
            self.tenant.release_connection();
        }
        Some(payload)
    }

    /// Records that an instance which now has sandboxes has packets further back in the queue.
    pub fn note_straggler(&mut self) {
        self.has_stragglers = true;
    }

    /// Returns whether to rotate the queue now, although the arrival at its head must go on
    /// waiting.
    ///
    /// A *rotation* pops every arrival, delivers those whose instances have sandboxes, and pushes
    /// the rest again. It spares stragglers the wait behind other clients. It also reads the whole
    /// queue, so there is at most one every `ROTATION_INTERVAL_NS`.
    pub fn begin_rotation(&mut self, now_ns: u64) -> bool {
        if !self.has_stragglers || now_ns < self.next_rotation_ns {
            return false;
        }
        self.has_stragglers = false;
        self.next_rotation_ns = now_ns + ROTATION_INTERVAL_NS;
        true
    }
}

/// A shard's backlogs, one of each kind.
pub struct Backlogs([Backlog; BacklogKind::COUNT]);

impl Backlogs {
    pub fn new(tenant: &Arc<Tenant>) -> io::Result<Self> {
        Ok(Self([Backlog::new(tenant)?, Backlog::new(tenant)?, Backlog::new(tenant)?]))
    }

    /// Whether a packet of the instance's is still queued. Its later packets must then queue behind
    /// that one, to stay in order.
    pub fn has_packet_of(&self, instance: &Instance) -> bool {
        // Each backlog numbers its arrivals from 1, so those up to `popped` have left it. An
        // instance keeps the number of its latest arrival.
        instance.backlog.number > self[instance.backlog.kind].popped
    }

    /// Queues an arrival for an instance, in the backlog that suits the two.
    pub fn push_for(
        &mut self,
        instance: &mut Instance,
        arrival: &Arrival,
        payload: &mut Payload,
    ) -> Result<(), Dropped> {
        let kind = if self.has_packet_of(instance) {
            instance.backlog.kind
        } else if !instance.has_started() {
            BacklogKind::Newcomers
        } else if is_bare_close(arrival, payload.data) {
            BacklogKind::Closing
        } else {
            BacklogKind::Started
        };
        self[kind].push(arrival, payload)?;
        // A close has no data to keep in order, so the client's later packets need not wait for it.
        if kind != BacklogKind::Closing {
            instance.backlog = BacklogPosition { kind, number: self[kind].pushed };
        }
        Ok(())
    }

    /// Records that the arrival at the head of a backlog, whose number is `popped + 1`, belongs to
    /// this instance, so that the instance's later packets queue behind it. `push_for` normally
    /// records that, but cannot if the instance was admitted only after the arrival was queued.
    pub fn claim_head(&self, kind: BacklogKind, instance: &mut Instance) {
        if !self.has_packet_of(instance) {
            instance.backlog = BacklogPosition { kind, number: self[kind].popped + 1 };
        }
    }
}

impl Index<BacklogKind> for Backlogs {
    type Output = Backlog;

    fn index(&self, kind: BacklogKind) -> &Backlog {
        &self.0[kind as usize]
    }
}

impl IndexMut<BacklogKind> for Backlogs {
    fn index_mut(&mut self, kind: BacklogKind) -> &mut Backlog {
        &mut self.0[kind as usize]
    }
}

/// Whether a packet is a FIN or an RST with no data, on a TCP connection to a service. `is_tcp` is
/// false for TCP that only passes through a middlebox.
pub fn is_bare_close(arrival: &Arrival, packet: &[u8]) -> bool {
    const FIN_OR_RST: u8 = 0b101;
    if !arrival.key.is_tcp() {
        return false;
    }
    let Ok((ip, _)) = Ip::parse(packet) else { return false };
    // Bytes 12 and 13 of a TCP header hold its length, in words of 4 bytes, and its flags.
    let Some(&[data_offset, flags]) = ip.payload.get(12..14) else { return false };
    let header_len = usize::from(data_offset >> 4) * 4;
    flags & FIN_OR_RST != 0 && header_len == ip.payload.len()
}
