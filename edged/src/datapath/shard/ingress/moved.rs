//! The packets of clients whose instances have moved to another host. Until the operator's route
//! follows, those still arrive here, and are passed on.

use crate::datapath::context::WorkerContext;
use crate::datapath::instances::{InstanceId, Transit};
use crate::datapath::shard::lifecycle::{End, Lifecycle, Readiness};
use switch::{Arrival, Dropped, Payload};

/// What is left of the arrival's instance, if that has moved. If its host has left the pool since, the
/// client is forgotten, and so gets a new instance here.
#[inline]
pub fn find(
    lifecycle: &mut Lifecycle,
    arrival: &Arrival,
    context: &mut WorkerContext,
) -> Option<InstanceId> {
    let id = lifecycle.has_forwarded.then(|| lifecycle.instances.find(&arrival.client))??;
    let Transit::Moved(peer) = lifecycle.instances[id].transit else { return None };
    if context.calls.peers.as_ref().is_some_and(|port| port.is_in_pool(peer)) {
        return Some(id);
    }
    lifecycle.end(id, End::Departed, context);
    None
}

/// What becomes of an arrival whose instance is held. `must_queue` is whether it has earlier packets to
/// wait for.
pub fn readiness(lifecycle: &Lifecycle, id: InstanceId, must_queue: bool) -> Readiness {
    match lifecycle.instances[id].transit {
        Transit::Moved(peer) if !must_queue && !lifecycle.is_all_held => Readiness::Moved(peer),
        _ => Readiness::MustWait,
    }
}

/// A socket or a call cannot follow its client.
pub fn forward(
    lifecycle: &mut Lifecycle,
    (id, peer): (InstanceId, u16),
    arrival: &Arrival,
    payload: &Payload,
    context: &mut WorkerContext,
) -> Result<(), Dropped> {
    if payload.connection.is_some() {
        return Err(Dropped::InstanceEnded);
    }
    lifecycle.instances[id].last_seen_ns = context.now_ns;
    // A packet that finds the ring full is lost, as on any network, and its connection is not reset.
    context.forward_packet(peer, arrival, payload.data).map_err(|_| Dropped::RingFull)
}
