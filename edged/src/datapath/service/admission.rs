//! What is turned away at the gateway, before any sandbox has spent time on it.

use super::backlog::Queue;
use super::{Instance, Service, WorkerContext};
use crate::telemetry::counters::Count;
use std::sync::atomic::Ordering::Relaxed;
use switch::{Arrival, Dropped, lookup::ClientKey};

impl Service {
    /// For a packet without a flow. Returns whether it was a SYN that has been answered with a cookie,
    /// and changes the role of one that shows a cookie.
    pub(super) fn challenges(
        &mut self,
        arrival: &mut Arrival,
        data: &[u8],
        context: &mut WorkerContext,
    ) -> bool {
        let Some(trust) = self.trust.as_ref().filter(|_| arrival.key.is_tcp()) else {
            return false;
        };
        if arrival.role == Arrival::CONTINUES
            && context.cookies.proves(&arrival.key, data, context.now_ns)
        {
            arrival.role = Arrival::PROVES;
        }
        if arrival.role != Arrival::OPENS || self.pace.is_behind() {
            return false;
        }
        // Those that may be spoofed can take no more than half of anything.
        let has_room = self.chain.live.load(Relaxed) < self.chain.max_instances().div_ceil(2);
        let is_roomy =
            self.chain.is_shared() || has_room && !self.chain.tenant.is_half_full(context.now_ns);
        if is_roomy && trust.allow(context.now_ns) {
            return false;
        }
        context.challenge(arrival, data);
        self.counters().add(Count::SynCookies, 1);
        true
    }

    pub(super) fn follow_handshake(&mut self, flow: u32, is_new: bool, arrival: &Arrival) {
        let flow = &mut self.flows[flow];
        if is_new {
            flow.is_half_open = arrival.role == Arrival::OPENS;
        } else if flow.is_half_open
            && arrival.role == Arrival::CONTINUES
            && flow.sequence == Some(arrival.sequence)
        {
            flow.is_half_open = false;
            self.trust.iter().for_each(|trust| trust.refund());
        }
    }

    /// A TCP connection that is open slows down by itself, so overload sheds only new ones.
    pub(super) fn check_load(
        &self,
        arrival: &Arrival,
        has_flow: bool,
        now_ns: u64,
    ) -> Result<(), Dropped> {
        if self.pace.is_behind() && matches!(arrival.role, Arrival::OPENS | Arrival::ACCEPTED) {
            return Err(Dropped::Overload);
        }
        self.chain.tenant.allows_packet(has_flow, now_ns).then_some(()).ok_or(Dropped::PacketQuota)
    }

    pub(super) fn find_client(&self, client: &ClientKey) -> Option<u32> {
        self.by_client
            .find(self.hasher.hash_one(client), |id| self.instances[id as usize].client == *client)
    }

    pub(super) fn find_or_admit(
        &mut self,
        arrival: &Arrival,
        flow: Option<u32>,
        context: &mut WorkerContext,
    ) -> Result<u32, Dropped> {
        if let Some(flow) = flow {
            return Ok(self.flows[flow].instance);
        }
        if !matches!(arrival.role, Arrival::OPENS | Arrival::ACCEPTED | Arrival::PROVES) {
            // The cookie that opens its connection may be in the backlog.
            let own =
                self.find_client(&arrival.client).filter(|_| arrival.role == Arrival::CONTINUES);
            return own.filter(|&id| self.is_held(id)).ok_or(Dropped::NoFlow);
        }
        let client = arrival.client;
        if let Some(id) = self.find_client(&client) {
            // The same ports again, before the instance has been told that they were closed.
            if !client.is_flow() || self.instances[id as usize].delivered == 0 {
                return Ok(id);
            }
            self.detach(id);
        }
        if arrival.key.is_tcp() && arrival.route.has_packets() {
            self.chain.tenant.check_connection()?;
        }
        if self.standing.is_ending {
            return Err(Dropped::NoChain);
        }
        if self.backlogs[Queue::Newcomers].is_nearly_full() {
            return Err(Dropped::BacklogFull);
        }
        let room = context.room.checked_sub(1).ok_or(Dropped::MaxClients)?;
        self.chain.admit(arrival, context.now_ns)?;
        let address = (!self.chain.is_shared()).then(|| arrival.key.client_address());
        let id = self.instances.insert(Instance::new(client, address)) as u32;
        self.by_client.insert(self.hasher.hash_one(client), id);
        (self.waiting, context.room) = (self.waiting + 1, room);
        Ok(id)
    }
}
