//! A packet's way in: to its flow, its instance and the first group's inbox.

use super::backlog::Queue;
use super::housekeeping::is_closing_packet;
use super::parking::Claim;
use super::{Service, WorkerContext, sockets};
use crate::telemetry::counters::Count;
use mma::Full;
use mma::abi::{self, Header};
use switch::lookup::Hint;
use switch::stream::{Account, Charge, Owner};
use switch::wire::cookie;
use switch::{Arrival, Dropped, Flow, Payload};

/// The most packets that pass from an instance that has ended to its successor.
const MAX_SALVAGE: usize = 64;

impl Service {
    pub fn arrive(
        &mut self,
        mut arrival: Arrival,
        mut payload: Payload,
        hint: &mut Hint,
        context: &mut WorkerContext,
    ) {
        for (address, lines) in hint.addresses.into_iter().zip([2, 2, 1, 3, 4]) {
            (0..lines).for_each(|line| pool::prefetch(address + 64 * line));
        }
        self.counters().add(Count::MessagesIn, usize::from(arrival.role != Arrival::ACCEPTED));
        self.counters().add(Count::BytesIn, payload.data.len());
        self.gateway_messages += 1;
        let taken = self.take(&mut arrival, &mut payload, hint, context);
        taken.unwrap_or_else(|reason| self.refuse(&arrival, reason, context));
    }

    fn take(
        &mut self,
        arrival: &mut Arrival,
        payload: &mut Payload,
        hint: &mut Hint,
        context: &mut WorkerContext,
    ) -> Result<(), Dropped> {
        let flow = self.find_flow(arrival, hint.flow, context);
        if flow.is_none() && self.challenges(arrival, payload.data, context) {
            return Ok(());
        }
        self.check_load(arrival, flow.is_some(), context.now_ns)?;
        if let Some(connection) = &payload.connection {
            sockets::check_connection(&self.chain.tenant, connection, context)?;
        }
        let id = self.find_or_admit(arrival, flow, context)?;
        if arrival.role == Arrival::OPENS && self.is_swamped(id, context.now_ns) {
            return Err(Dropped::Overload);
        }
        let (has_moved, is_held) =
            (self.instances[id as usize].pipeline.is_none(), self.is_held(id));
        let claim = if has_moved && self.is_waiting() { Claim::Nothing } else { Claim::Spare };
        let must_queue = is_held || (has_moved && is_closing_packet(arrival, payload.data));
        match if must_queue { Ok(false) } else { self.house(id, claim, context) } {
            Ok(true) => {}
            housed => return self.hold_for(id, housed.map(drop), (arrival, payload), context),
        }
        if let Some(flow) =
            flow.filter(|&flow| has_moved || flow != hint.flow || hint.addresses[0] == 0)
        {
            *hint = self.hint(id, flow, arrival.direction);
        }
        self.deliver(id, flow, arrival, payload, context)
    }

    /// Among many instances none of these is in the cache, and each leads to the next.
    fn hint(&mut self, id: u32, flow: u32, direction: u8) -> Hint {
        let instance = &mut self.instances[id as usize];
        let inner = instance.pipeline.as_mut().map(|it| it.addresses(it.entrance(direction)));
        let [slot, inbox, group] = inner.unwrap_or_default();
        let (instance, own) = ((&raw const *instance).addr(), (&raw const self.flows[flow]).addr());
        Hint { flow, addresses: [slot, inbox, group, instance, own] }
    }

    pub(super) fn refuse(&self, arrival: &Arrival, reason: Dropped, context: &mut WorkerContext) {
        self.counters().drop(reason);
        // A packet that only came at a bad moment will come again.
        let may_pass = match reason {
            Dropped::RingFull | Dropped::BacklogFull | Dropped::BacklogTimeout => true,
            Dropped::Overload | Dropped::PacketQuota | Dropped::NewClientQuota => true,
            Dropped::PoolMax => arrival.role == Arrival::CONTINUES,
            _ => false,
        };
        context.reset(arrival.reset().filter(|_| !may_pass));
    }

    pub(super) fn find_flow(
        &mut self,
        arrival: &Arrival,
        guess: u32,
        context: &mut WorkerContext,
    ) -> Option<u32> {
        let flow = self
            .flows
            .find_near(&arrival.key, guess)
            .filter(|_| arrival.role != Arrival::ACCEPTED)?;
        let id = self.flows[flow].instance;
        let instance = &mut self.instances[id as usize];
        if instance.client == arrival.client {
            return Some(flow);
        }
        // The lookup has given the flow to another client.
        super::flows::close(&mut self.flows, &mut instance.flows, flow, true, context);
        self.enqueue(id, context);
        None
    }

    pub(super) fn deliver(
        &mut self,
        id: u32,
        flow: Option<u32>,
        arrival: &Arrival,
        payload: &mut Payload,
        context: &mut WorkerContext,
    ) -> Result<(), Dropped> {
        let pushed = self.push(id, flow, arrival, payload, context);
        self.enqueue(id, context);
        pushed
    }

    fn push(
        &mut self,
        id: u32,
        flow: Option<u32>,
        arrival: &Arrival,
        payload: &mut Payload,
        context: &mut WorkerContext,
    ) -> Result<(), Dropped> {
        let (data, is_new) = (payload.data, flow.is_none());
        let flow = flow.map_or_else(|| self.open_counted(id, arrival, context), Ok)?;
        if arrival.key.is_tcp() {
            self.follow_handshake(flow, is_new, arrival);
        }
        let instance = &mut self.instances[id as usize];
        // An ICMP error comes from elsewhere on the path, and says nothing of the client.
        if arrival.role != Arrival::COMPLAINS {
            instance.last_seen_ns = context.now_ns;
            self.flows.touch(&mut instance.flows, flow, arrival.route, context.now_ns);
        }
        if let Some(connection) = payload.connection.take() {
            let (owner, charge) =
                (Owner { slot: self.slot, flow }, Charge::new(self.chain.tenant.clone()));
            self.flows[flow].stream = Some(context.streams.adopt(connection, owner, charge));
        } else {
            let (pipeline, direction) =
                (instance.pipeline.as_mut().ok_or(Dropped::InstanceEnded)?, arrival.direction);
            let header =
                Header { direction, ..Header::new(abi::EVENT_DATA, self.flows[flow].conn) };
            let group = pipeline.entrance(direction);
            let inbox = pipeline.inbox(group);
            if is_new && arrival.role == Arrival::PROVES {
                let syn = cookie::syn_of(&arrival.key, data).ok_or(Dropped::Malformed)?;
                inbox
                    .push(Header { more: 1, ..header }, &[&syn])
                    .map_err(|Full| Dropped::RingFull)?;
            }
            inbox.push(header, &[data]).map_err(|Full| Dropped::RingFull)?;
            let end = if group == 0 { inbox.pushed() } else { pipeline.inbox(0).pushed() };
            context.stamps.add(&mut instance.held, &self.chain, arrival.time_ns, end);
        }
        instance.is_established |=
            instance.delivered > 0 || matches!(arrival.role, Arrival::ACCEPTED | Arrival::PROVES);
        instance.delivered += 1;
        Ok(())
    }

    /// Opens a flow. A TCP connection counts toward the tenant's quota until its socket is closed, or
    /// in packet mode until its flow is forgotten.
    fn open_counted(
        &mut self,
        id: u32,
        arrival: &Arrival,
        context: &mut WorkerContext,
    ) -> Result<u32, Dropped> {
        if arrival.role == Arrival::CONTINUES {
            return Err(Dropped::NoFlow);
        }
        if !arrival.key.is_tcp() {
            return self.open(id, arrival, context);
        }
        self.chain.tenant.count_connection()?;
        self.open(id, arrival, context).inspect_err(|_| self.chain.tenant.release_connection())
    }

    /// The instance's least recently used flow makes room if need be, unless a TCP connection ends in it.
    fn open(
        &mut self,
        id: u32,
        arrival: &Arrival,
        context: &mut WorkerContext,
    ) -> Result<u32, Dropped> {
        self.retire_due(id, context);
        let instance = &mut self.instances[id as usize];
        instance.last_seen_ns = context.now_ns;
        let is_at_limit = instance.flows.connections - instance.flows.backends
            >= self.chain.manifest.max_connections
            || (arrival.role == Arrival::ACCEPTED && !context.streams.has_room());
        let has_room = self.flows.has_room(&instance.flows);
        let may_go = |flow: &Flow| {
            !flow.key.is_tcp() && (arrival.direction == abi::FORWARD || !flow.is_lasting())
        };
        let displaced =
            instance.flows.oldest().find(|&oldest| !has_room && may_go(&self.flows[oldest]));
        if (arrival.key.is_tcp() && is_at_limit) || (!has_room && displaced.is_none()) {
            return Err(Dropped::MaxConnections);
        }
        if displaced.is_some_and(|oldest| !self.retire(id, oldest, context)) {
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
    pub(super) fn salvage(
        &mut self,
        id: u32,
        crashed_on_first: bool,
        now_ns: u64,
        scratch: &mut [u8],
    ) {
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
        // They keep their age, or those of a flood that crashes each instance would never get too old.
        let (client, time_ns) = (instance.client, instance.held.since_ns().unwrap_or(now_ns));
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
                    self.backlogs[Queue::Newcomers].hold(
                        &Arrival {
                            client,
                            time_ns,
                            ..Arrival::new(self.chain.number, key, route, Arrival::OPENS)
                        },
                        &mut Payload::from(&*message.read(scratch)),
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
