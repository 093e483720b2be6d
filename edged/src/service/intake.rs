//! A packet's way in: to its flow, its instance and the first group's inbox.

use super::{Agenda, Instance, Service, flows};
use crate::counters::Count;
use crate::instance::Pipeline;
use mma::Full;
use mma::abi::{self, Header};
use rand::RngExt;
use switch::lookup::Hint;
use switch::{Arrival, Dropped, Flow, Flows, stream::Owner};

/// The most packets that pass from an instance that has ended to its successor.
const MAX_SALVAGE: usize = 64;
const ROTATE_EVERY_NS: u64 = 5_000_000;

const _: () = assert!(size_of::<Arrival>() + 40 + u16::MAX as usize <= abi::MAX_LEN);

/// Splits what a backlog or another worker passed on.
pub fn unpack(bytes: &[u8]) -> (Arrival, &[u8]) {
    let (arrival, data) = bytes.split_at(size_of::<Arrival>());
    (bytemuck::pod_read_unaligned(arrival), data)
}

impl Service {
    pub fn arrive(&mut self, arrival: &Arrival, data: &[u8], hint: &mut Hint, agenda: &mut Agenda) {
        for (address, lines) in hint.addresses.into_iter().zip([2, 1, 4, 4, 2]) {
            (0..lines).for_each(|line| pool::prefetch(address + 64 * line));
        }
        self.counters().add(Count::MessagesIn, usize::from(arrival.role != Arrival::ACCEPTED));
        self.counters().add(Count::BytesIn, data.len());
        let taken = self.find_or_admit(arrival, hint.flow, agenda).and_then(|(id, flow)| {
            if let Some(flow) = flow.filter(|&flow| flow != hint.flow || hint.addresses[0] == 0) {
                *hint = self.hint(id, flow, arrival.direction);
            }
            let may_start = self.backlog.popped == self.backlog.pushed;
            let is_held = self.instances[id as usize].held_until > self.backlog.popped;
            if !is_held && self.has_sandboxes(id, may_start, agenda) {
                return self.deliver(id, flow, arrival, data, agenda);
            }
            self.hold_for(id, arrival, data, agenda)
        });
        taken.unwrap_or_else(|reason| self.refuse(arrival, reason, agenda));
    }

    /// Among many instances none of these is in the cache, and each leads to the next.
    fn hint(&mut self, id: u32, flow: u32, direction: u8) -> Hint {
        let instance = &mut self.instances[id as usize];
        let mut addresses =
            [0, 0, (&raw const *instance).addr(), (&raw const self.flows[flow]).addr(), 0];
        if let Some(pipeline) = &mut instance.pipeline {
            let group = if direction == abi::FORWARD { 0 } else { pipeline.sandboxes.len() - 1 };
            addresses[1] = (&raw const pipeline.sandboxes[group]).addr();
            let inbox = pipeline.inbox(group);
            (addresses[0], addresses[4]) = (inbox.first_slot(), (&raw const *inbox).addr());
        }
        Hint { flow, addresses }
    }

    fn refuse(&self, arrival: &Arrival, reason: Dropped, agenda: &mut Agenda) {
        self.counters().drop(reason);
        let reset = arrival.refuse();
        // A packet that only found no room will come again.
        agenda.reset(reset.filter(|_| !matches!(reason, Dropped::RingFull | Dropped::BacklogFull)));
    }

    fn hold_for(
        &mut self,
        id: u32,
        arrival: &Arrival,
        data: &[u8],
        agenda: &mut Agenda,
    ) -> Result<(), Dropped> {
        let held = self.hold(arrival, data);
        let instance = &mut self.instances[id as usize];
        match held {
            Ok(()) => instance.held_until = self.backlog.pushed,
            Err(_) if instance.held_until <= self.backlog.popped => self.remove(id, agenda),
            Err(_) => {}
        }
        held
    }

    fn hold(&mut self, arrival: &Arrival, data: &[u8]) -> Result<(), Dropped> {
        let tail = &mut self.backlog.tail;
        let _ = tail.sync();
        tail.push(Header::default(), &[bytemuck::bytes_of(arrival), data])
            .map_err(|Full| Dropped::BacklogFull)?;
        tail.publish();
        self.backlog.pushed += 1;
        Ok(())
    }

    /// Starts waiting instances in the order in which they came, as far as there are sandboxes.
    pub(super) fn replay_backlog(&mut self, agenda: &mut Agenda, scratch: &mut [u8]) {
        if self.backlog.popped == self.backlog.pushed {
            return;
        }
        let _ = self.backlog.head.sync();
        let (first, end) = (self.backlog.popped, self.backlog.pushed);
        let mut rotating = false;
        while self.backlog.popped < end {
            let Ok(Some(message)) = self.backlog.head.peek() else { break };
            let (arrival, data) = unpack(message.read(scratch));
            let found = self.find_or_admit(&arrival, 0, agenda);
            let stuck = found.is_ok_and(|(id, _)| !self.has_sandboxes(id, !rotating, agenda));
            if let (true, false, Ok((id, _))) = (stuck, rotating, found) {
                // Those that did start must not wait behind the rest for their later packets. So go
                // round the whole backlog, but not for each of many quick sandboxes.
                rotating = self.backlog.popped > first && agenda.now_ns >= self.backlog.rotate_ns;
                if !rotating {
                    let held_until = &mut self.instances[id as usize].held_until;
                    *held_until = (*held_until).max(self.backlog.popped + 1);
                    break;
                }
                self.backlog.rotate_ns = agenda.now_ns + ROTATE_EVERY_NS;
            }
            self.backlog.head.pop();
            self.backlog.head.release();
            self.backlog.popped += 1;
            let taken = found.and_then(|(id, flow)| match stuck {
                true => self.hold_for(id, &arrival, data, agenda),
                false => self.deliver(id, flow, &arrival, data, agenda),
            });
            taken.unwrap_or_else(|reason| self.refuse(&arrival, reason, agenda));
        }
        if self.backlog.popped == self.backlog.pushed {
            self.backlog.head.rewind();
            self.backlog.tail.rewind();
        }
    }

    /// Returns the packet's instance, and its flow if it has one yet.
    fn find_or_admit(
        &mut self,
        arrival: &Arrival,
        guess: u32,
        agenda: &mut Agenda,
    ) -> Result<(u32, Option<u32>), Dropped> {
        let client = arrival.client;
        if let Some(flow) =
            self.flows.find_near(&arrival.key, guess).filter(|_| arrival.role != Arrival::ACCEPTED)
        {
            let id = self.flows[flow].instance;
            let instance = &mut self.instances[id as usize];
            if instance.client == client {
                return Ok((id, Some(flow)));
            }
            // The lookup has given the flow to another client.
            flows::close(&mut self.flows, &mut instance.flows, flow, true, agenda);
            self.enqueue(id, agenda);
        }
        if !matches!(arrival.role, Arrival::OPENS | Arrival::ACCEPTED) {
            return Err(Dropped::NoFlow);
        }
        let hash = self.hasher.hash_one(client);
        if let Some(&id) =
            self.by_client.find(hash, |&id| self.instances[id as usize].client == client)
        {
            // The same ports again, before the instance has been told that they were closed.
            if !client.is_flow() || self.instances[id as usize].delivered == 0 {
                return Ok((id, None));
            }
            self.detach(id);
        }
        self.chain.admit(arrival.direction == abi::REPLY && client.subscriber == 0)?;
        let id = self.instances.insert(Instance {
            client,
            address: (!self.chain.is_shared()).then(|| arrival.key.client_address()),
            revision: 0,
            outdated: false,
            flows: Flows::default(),
            pipeline: None,
            last_seen_ns: 0,
            held_until: 0,
            delivered: 0,
            queued: false,
            closing: false,
            starved: false,
        }) as u32;
        self.by_client.insert_unique(hash, id, |&id| {
            self.hasher.hash_one(self.instances[id as usize].client)
        });
        self.waiting += 1;
        Ok((id, None))
    }

    /// Starts the instance if it has not started, it is its turn, and sandboxes are ready.
    fn has_sandboxes(&mut self, id: u32, may_start: bool, agenda: &mut Agenda) -> bool {
        if self.instances[id as usize].pipeline.is_some() {
            return true;
        }
        let Some(mut sandboxes) = may_start.then(|| self.pool.take()).flatten() else {
            return false;
        };
        let instance = &mut self.instances[id as usize];
        let settings;
        (instance.revision, settings) = super::settings::of(&self.subscribers, &instance.client);
        for sandbox in &mut sandboxes {
            sandbox.mailbox().is_middlebox = self.chain.manifest.is_middlebox();
        }
        instance.pipeline = Some(Pipeline::start(sandboxes, settings, || agenda.entropy.random()));
        self.waiting -= 1;
        self.counters().add(Count::Started, 1);
        true
    }

    fn deliver(
        &mut self,
        id: u32,
        flow: Option<u32>,
        arrival: &Arrival,
        data: &[u8],
        agenda: &mut Agenda,
    ) -> Result<(), Dropped> {
        self.enqueue(id, agenda);
        let flow = flow.map_or_else(|| self.open(id, arrival, agenda), Ok)?;
        let instance = &mut self.instances[id as usize];
        // An ICMP error comes from elsewhere on the path, and says nothing of the client.
        if arrival.role != Arrival::COMPLAINS {
            instance.last_seen_ns = agenda.now_ns;
            self.flows.touch(&mut instance.flows, flow, arrival.route, agenda.now_ns);
        }
        if let Some(socket) = arrival.socket() {
            self.flows[flow].stream =
                Some(agenda.streams.adopt(socket, Owner { chain: self.index, flow }));
        } else {
            let (pipeline, direction) =
                (instance.pipeline.as_mut().ok_or(Dropped::InstanceEnded)?, arrival.direction);
            let group = if direction == abi::FORWARD { 0 } else { pipeline.sandboxes.len() - 1 };
            let header =
                Header { direction, ..Header::new(abi::EVENT_DATA, self.flows[flow].conn) };
            pipeline.inbox(group).push(header, &[data]).map_err(|Full| Dropped::RingFull)?;
        }
        instance.delivered += 1;
        Ok(())
    }

    /// The instance's least recently used flow makes room if need be, unless a TCP connection ends in it.
    fn open(&mut self, id: u32, arrival: &Arrival, agenda: &mut Agenda) -> Result<u32, Dropped> {
        self.retire_due(id, agenda);
        let instance = &mut self.instances[id as usize];
        instance.last_seen_ns = agenda.now_ns;
        let is_at_limit = instance.flows.connections - instance.flows.backends
            >= self.chain.manifest.max_connections
            || (arrival.role == Arrival::ACCEPTED && !agenda.streams.has_room());
        let has_room = self.flows.has_room(&instance.flows);
        let may_go = |flow: &Flow| {
            !flow.key.is_tcp() && (arrival.direction == abi::FORWARD || !flow.is_lasting())
        };
        let displaced =
            instance.flows.oldest().find(|&oldest| !has_room && may_go(&self.flows[oldest]));
        if (arrival.key.is_tcp() && is_at_limit) || (!has_room && displaced.is_none()) {
            return Err(Dropped::MaxConnections);
        }
        if displaced.is_some_and(|oldest| !self.retire(id, oldest, agenda)) {
            return Err(Dropped::RingFull);
        }
        let instance = &mut self.instances[id as usize];
        let pipeline = instance.pipeline.as_mut().ok_or(Dropped::InstanceEnded)?;
        let (conn, peer) =
            (self.flows.next_conn(&instance.flows, id), arrival.key.peer(&arrival.route));
        pipeline
            .tell(0..self.chain.entrances(), Header::new(abi::EVENT_OPEN, conn), |_| {
                bytemuck::bytes_of(&peer)
            })
            .map_err(|Full| Dropped::RingFull)?;
        Ok(self.flows.add(&mut instance.flows, id, conn, arrival.key))
    }

    /// Passes the packets that an ending instance never began on to the client's next one.
    ///
    /// They are read back from the guest's inbox, so it may have changed them; but only into what
    /// the client could have sent itself. A shared instance has many clients, so it passes none on;
    /// a TCP connection cannot go on in another instance; and a middlebox fails closed.
    pub(super) fn salvage(&mut self, id: u32, crashed_on_first: bool, scratch: &mut [u8]) {
        let instance = &mut self.instances[id as usize];
        let Some(pipeline) = &mut instance.pipeline else { return };
        let mut unread = pipeline.inbox(0).unconsumed();
        let is_packet =
            |header: &Header| (header.event, header.direction) == (abi::EVENT_DATA, abi::FORWARD);
        // Each instance uses up at least one packet, or a chain that ends at once would never rest.
        let mut skip = crashed_on_first || {
            let (mut again, mut count) = (pipeline.inbox(0).unconsumed(), 0);
            while let Ok(Some(message)) = again.peek() {
                count += usize::from(is_packet(&message.header));
                again.pop();
            }
            count >= instance.delivered
        };
        let client = instance.client;
        let mut allowance = if self.chain.is_shared() || self.chain.manifest.is_middlebox() {
            0
        } else {
            MAX_SALVAGE.min(instance.delivered.saturating_sub(1))
        };
        while let Ok(Some(message)) = unread.peek() {
            if is_packet(&message.header) && !std::mem::take(&mut skip) {
                let flow = self
                    .flows
                    .find_conn(id, message.header.conn)
                    .filter(|&flow| allowance > 0 && !self.flows[flow].key.is_tcp());
                allowance = allowance.saturating_sub(1);
                let held = flow.ok_or(Dropped::InstanceEnded).and_then(|flow| {
                    let (key, route) = (self.flows[flow].key, self.flows[flow].route);
                    self.hold(
                        &Arrival {
                            client,
                            ..Arrival::new(self.index as u32, key, route, Arrival::OPENS)
                        },
                        message.read(scratch),
                    )
                });
                if let Err(reason) = held {
                    self.counters().drop(reason);
                }
            }
            unread.pop();
        }
    }
}
