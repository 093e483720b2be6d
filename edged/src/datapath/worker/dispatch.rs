//! What a gateway has received: looked up, and given to its instance or to the worker that has it.

use super::{Common, Services, Worker};
use crate::datapath::handoff::Handoff;
use crate::datapath::service::WorkerContext;
use switch::lookup::{Lookup, Verdict};
use switch::{Arrival, Connection, Dropped, FlowKey, Payload, Sink};

struct Dispatch<'a> {
    index: usize,
    common: &'a Common,
    lookup: &'a mut Lookup,
    handoff: &'a mut Handoff,
    services: &'a mut Services,
    context: &'a mut WorkerContext,
    any: bool,
}

impl Worker {
    /// Takes a batch from one of the gateway's descriptors. Returns whether any of it is to go on.
    pub(super) fn dispatch(&mut self, descriptor: usize) -> bool {
        let Self { index, common, gateway, lookup, handoff, services, context, .. } = self;
        let now_ns = context.now_ns;
        let mut dispatch =
            Dispatch { index: *index, common, lookup, handoff, services, context, any: false };
        gateway.receive(descriptor, now_ns, &mut dispatch);
        dispatch.any
    }
}

impl Dispatch<'_> {
    /// Returns false if the arrival is for no chain.
    fn steer(&mut self, arrival: &mut Arrival, mut payload: Payload) -> bool {
        self.context.gateway_messages += 1;
        let entry = self.lookup.find(arrival, payload.data, self.context.now_ns);
        match &entry.verdict {
            Verdict::Chain(target) => {
                (arrival.chain, arrival.slot, arrival.client) =
                    (target.chain, target.slot, target.client)
            }
            Verdict::Pass => {
                self.any |= arrival.key.is_through();
                return false;
            }
            &Verdict::Drop(reason) => {
                self.count(reason, 1);
                return true;
            }
        }
        (self.any, arrival.time_ns) = (true, self.context.now_ns);
        let chain = self.services.peek(arrival.slot as usize).map(|service| &service.chain);
        let owner =
            chain.map_or(self.index, |chain| chain.owner(arrival, self.index, &self.common.hasher));
        if owner == self.index {
            if let Err(reason) =
                self.services.arrive(*arrival, payload, &mut entry.hint, self.context)
            {
                self.count(reason, 1);
            }
        } else if let Err(reason) = self.handoff.send(owner, arrival, &mut payload) {
            chain.inspect(|chain| chain.counters[self.index].drop(reason));
        }
        true
    }
}

impl Sink for Dispatch<'_> {
    fn take(&mut self, arrival: &mut Arrival, data: &[u8]) -> bool {
        self.steer(arrival, data.into())
    }

    fn accept(&mut self, arrival: &mut Arrival, connection: Connection) {
        if !self.steer(arrival, Payload { data: &[], connection: Some(connection) }) {
            self.count(Dropped::Unclaimed, 1);
        }
    }

    fn may_want(&self, addresses: &FlowKey) -> bool {
        self.lookup.may_want(addresses)
    }

    fn lets_pass(&mut self, frame: [&[u8]; 2], direction: u8) -> bool {
        let checked = self.lookup.check(&frame, direction, self.context.now_ns);
        checked.inspect_err(|&reason| self.count(reason, 1)).is_ok()
    }

    fn count(&mut self, reason: Dropped, times: usize) {
        self.context.gateway_messages += times as u64;
        self.common.counters[self.index].drop_many(reason, times);
    }
}
