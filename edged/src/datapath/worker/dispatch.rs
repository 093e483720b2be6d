//! Looks up the chain and client of each packet that the gateway receives, and gives the packet to
//! its shard, on this worker or on the one that owns the client's instance.

use super::{Shards, SharedState, Worker};
use crate::datapath::context::WorkerContext;
use crate::datapath::handoff::Handoff;
use crate::datapath::shard::Shard;
use switch::lookup::{Lookup, Verdict};
use switch::{Arrival, Connection, Dropped, FlowKey, Gateway, Incoming, Payload, Sink};

/// The parts of a worker that a packet needs, borrowed apart from the gateway that is receiving it.
pub(super) struct Dispatch<'a> {
    pub worker: usize,
    pub shared: &'a SharedState,
    pub lookup: &'a mut Lookup,
    handoff: &'a mut Handoff,
    pub shards: &'a mut Shards,
    pub context: &'a mut WorkerContext,
    /// Whether any packet was for a chain, or is passing between the clients' link and the uplink.
    had_traffic: bool,
}

impl Worker {
    /// Borrows the gateway, and the parts that take what the gateway receives.
    pub(super) fn split(&mut self) -> (&mut dyn Gateway, Dispatch<'_>) {
        let Self { index, shared, gateway, lookup, handoff, shards, context, .. } = self;
        let dispatch = Dispatch {
            worker: *index,
            shared,
            lookup,
            handoff,
            shards,
            context,
            had_traffic: false,
        };
        (&mut **gateway, dispatch)
    }

    /// Takes a batch from the gateway's port or listening socket whose index is `descriptor`.
    /// Returns whether any packet was for a chain, or is passing from one link to the other.
    pub(super) fn dispatch(&mut self, descriptor: usize) -> bool {
        let (gateway, mut dispatch) = self.split();
        gateway.receive(descriptor, dispatch.context.now_ns, &mut dispatch);
        dispatch.had_traffic
    }
}

impl Dispatch<'_> {
    /// Does `steer` for a connection, which is refused if no chain takes it.
    pub(super) fn steer_connection(
        &mut self,
        arrival: &mut Arrival,
        connection: Connection,
        from_balancer: Option<FlowKey>,
    ) {
        let payload = Payload { data: &[], connection: Some(Incoming::Socket(connection)) };
        if !self.steer(arrival, payload, from_balancer.as_ref()) {
            self.count(Dropped::Unclaimed, 1);
        }
    }

    /// Sends an arrival (a packet, datagram or connection) where the lookup says. Returns false if
    /// the lookup neither gives it to a chain nor drops it, which leaves it to the gateway.
    ///
    /// If the arrival's addresses are from a PROXY header, `from_balancer` is the socket's own flow.
    fn steer(
        &mut self,
        arrival: &mut Arrival,
        mut payload: Payload,
        from_balancer: Option<&FlowKey>,
    ) -> bool {
        self.context.round.gateway_messages += 1;
        let entry = self.lookup.find(arrival, payload.data, self.context.now_ns);
        match &entry.verdict {
            Verdict::Chain(target) => {
                arrival.chain = target.chain;
                arrival.slot = target.slot;
                arrival.client = target.client;
            }
            Verdict::Pass => {
                self.had_traffic |= arrival.key.is_through();
                return false;
            }
            &Verdict::Drop(reason) => {
                if reason == Dropped::NoChain && arrival.chain != Arrival::UNCLAIMED {
                    self.shared.awaited.add(arrival.chain);
                }
                self.count(reason, 1);
                return true;
            }
        }
        self.had_traffic = true;
        arrival.time_ns = self.context.now_ns;

        let chain = self.shards.get(arrival.slot as usize).map(Shard::chain);
        // A plugin may have chosen another chain than the one that believed the header.
        if let Some(socket_flow) = from_balancer
            && !chain.is_some_and(|chain| chain.trusts_header_from(socket_flow))
        {
            self.count(Dropped::NoChain, 1);
            return true;
        }
        let owner = chain.map_or(self.worker, |chain| {
            chain.owning_worker(arrival, self.worker, &self.shared.hasher)
        });
        if owner == self.worker {
            if let Err(reason) =
                self.shards.deliver(*arrival, payload, &mut entry.hint, self.context)
            {
                self.count(reason, 1);
            }
        } else if let Err(reason) = self.handoff.send(owner, arrival, &mut payload)
            && let Some(chain) = chain
        {
            chain.counters[self.worker].count_drop(reason);
        }
        true
    }
}

impl Sink for Dispatch<'_> {
    fn take(&mut self, arrival: &mut Arrival, data: &[u8]) -> bool {
        self.steer(arrival, data.into(), None)
    }

    fn accept(&mut self, arrival: &mut Arrival, connection: Connection) {
        if self.expects_header(arrival) {
            self.accept_proxied(*arrival, connection);
        } else {
            self.steer_connection(arrival, connection, None);
        }
    }

    fn may_want(&self, addresses: &FlowKey) -> bool {
        self.lookup.may_want(addresses)
    }

    fn lets_pass(&mut self, frame: [&[u8]; 2], direction: u8) -> bool {
        let checked = self.lookup.check_frame(&frame, direction, self.context.now_ns);
        checked.inspect_err(|&reason| self.count(reason, 1)).is_ok()
    }

    fn count(&mut self, reason: Dropped, times: usize) {
        self.context.round.gateway_messages += times as u64;
        self.shared.counters[self.worker].count_drops(reason, times);
    }
}
