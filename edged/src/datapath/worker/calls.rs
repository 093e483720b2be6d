//! Takes the calls that a worker's instances have opened to their callees' shards, on this worker or
//! on the one that owns the callee's instance.

use super::Worker;
use crate::bundle::manifest::Sharing;
use crate::datapath::context::Outgoing;
use switch::lookup::{ClientKey, Hint};
use switch::{Dropped, Incoming, Payload};

impl Worker {
    /// A call that cannot be delivered is dropped, which resets its pipe.
    pub(super) fn dispatch_calls(&mut self) {
        while let Some(call) = self.context.calls.outgoing.pop_front() {
            if let Err(reason) = self.dispatch_call(call) {
                self.shared.counters[self.index].count_drop(reason);
            }
        }
        self.handoff.flush();
    }

    fn dispatch_call(&mut self, call: Outgoing) -> Result<(), Dropped> {
        let Outgoing { mut arrival, keyed, end, serial } = call;
        self.context.round.gateway_messages += 1;
        let chain = self.shards.get(arrival.slot as usize).ok_or(Dropped::NoChain)?.chain();
        arrival.client = match (&keyed, chain.manifest.instance) {
            (Some(_), _) => arrival.client,
            (None, Sharing::Shared) => ClientKey::of_shared(),
            (None, Sharing::PerClient) => ClientKey::of_address(&arrival.key),
            (None, Sharing::PerFlow | Sharing::PerKey) => ClientKey::of_call(serial),
        };
        let owner = chain.owning_worker(&arrival, self.index, &self.shared.hasher);
        let data = keyed.as_ref().map_or(&[][..], bytemuck::bytes_of);
        let mut payload = Payload { data, connection: Some(Incoming::Call(end)) };
        if owner == self.index {
            self.shards.deliver(arrival, payload, &mut Hint::default(), &mut self.context)
        } else {
            self.handoff.send(owner, &arrival, &mut payload)
        }
    }

    /// Queues the streams whose pipes have news, and returns whether there were any.
    pub(super) fn answer_doorbell(&mut self) -> bool {
        let doorbell = &self.handoff.doorbells[self.index];
        let has_rung = doorbell.has_rung();
        if has_rung {
            doorbell.answer(|stream| self.context.network.streams.notice_pipe(stream));
        }
        has_rung
    }
}
