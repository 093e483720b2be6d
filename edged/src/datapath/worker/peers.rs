//! A worker's dealings with the `peers` thread, in a host pool: the calls and packets that come from
//! other hosts, and the end of a round that has given that thread work.

use super::{POLL_NS, Worker};
use crate::datapath::context::peer_port::{Batch, Packet, PeerPort, Tunnelled};
use crate::keys::SpacesByChain;
use mma::Doorbell;
use std::sync::Arc;
use switch::lookup::Hint;
use switch::{Dropped, Sink};

/// The argument of `Worker::update_peer_port`.
pub struct PeerPortUpdate {
    /// The worker's port, the first time.
    pub port: Option<Box<PeerPort>>,
    /// The new key spaces on the way in, and the old ones on the way back.
    pub spaces: Arc<SpacesByChain>,
}

impl Worker {
    /// Each worker's doorbell, and then that of the `peers` thread.
    pub fn doorbells(&self) -> Arc<[Doorbell]> {
        self.handoff.doorbells.clone()
    }

    pub fn update_peer_port(&mut self, update: &mut PeerPortUpdate) {
        let own = &mut self.context.calls.peers;
        if own.is_none() {
            *own = update.port.take();
        }
        if let Some(port) = own {
            std::mem::swap(&mut port.spaces, &mut update.spaces);
        }
    }

    /// Takes all that the `peers` thread has queued. That thread must be paused.
    pub fn drain_peer_port(&mut self, (): &mut ()) {
        while self.receive_from_peers() {}
    }

    #[inline]
    pub(super) fn has_input_from_peers(&mut self) -> bool {
        self.context.calls.peers.as_mut().is_some_and(|port| port.has_input())
    }

    /// Takes a batch of calls and packets, and returns whether there were any.
    #[inline]
    pub(super) fn receive_from_peers(&mut self) -> bool {
        let has_input = self.has_input_from_peers();
        if has_input {
            let mut scratch = std::mem::take(&mut self.scratch);
            self.receive_forwarded_calls(&mut scratch);
            self.receive_tunnelled_packets(&mut scratch);
            self.scratch = scratch;
            self.handoff.flush();
        }
        has_input
    }

    fn receive_forwarded_calls(&mut self, scratch: &mut [u8]) {
        while let Some(port) = &mut self.context.calls.peers
            && let Some((arrival, payload)) = port.calls.pop(scratch)
        {
            port.calls.release();
            self.context.round.gateway_messages += 1;
            let no_hint = &mut Hint::default();
            if let Err(reason) = self.shards.deliver(arrival, payload, no_hint, &mut self.context) {
                self.shared.counters[self.index].count_drop(reason);
            }
        }
    }

    fn receive_tunnelled_packets(&mut self, scratch: &mut [u8]) {
        let mut batch = Batch::default();
        while let Some(port) = &mut self.context.calls.peers
            && let Some(packet) = port.packets.pop(scratch)
        {
            let has_room = batch.add(&packet);
            if let Err(reason) = self.take_tunnelled(packet) {
                self.shared.counters[self.index].count_drop(reason);
            }
            if !has_room {
                break;
            }
        }
    }

    fn take_tunnelled(&mut self, packet: Packet) -> Result<(), Dropped> {
        let Packet { kind, mut arrival, data, .. } = packet;
        let (gateway, mut dispatch) = self.split();
        match kind {
            Tunnelled::ToInstance if !dispatch.take(&mut arrival, data) => Err(Dropped::Unclaimed),
            Tunnelled::ToInstance => Ok(()),
            // The gateway checks the packet against its flow, as it does for a local guest.
            Tunnelled::ToClient => {
                gateway.send(&arrival.key, &arrival.route, arrival.direction, data).map(drop)
            }
            Tunnelled::Reset => {
                dispatch.context.network.replies.reject(&arrival);
                Ok(())
            }
        }
    }

    /// Wakes the `peers` thread if this round has given it work.
    #[inline]
    pub(super) fn flush_peers(&mut self) {
        if let Some(port) = &mut self.context.calls.peers {
            let has_rung = self.handoff.doorbells.last().is_some_and(Doorbell::has_rung);
            port.flush(has_rung, self.context.now_ns);
        }
    }

    /// Whether the `peers` thread has lately had work from this worker. It may then need this core, so
    /// the worker is to sleep when it is idle, instead of polling.
    #[inline]
    pub(super) fn is_forwarding(&self) -> bool {
        let port = self.context.calls.peers.as_ref();
        port.is_some_and(|port| self.context.now_ns < port.last_output_ns + POLL_NS)
    }
}
