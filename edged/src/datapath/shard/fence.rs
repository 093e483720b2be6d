//! Keeps a `per-key` chain in a host pool from serving keys that its host does not own.
//!
//! A call is checked again where it would reach an instance, since its partition may have moved while
//! it was in a ring or a backlog. An instance is checked before each turn. And when the host loses a
//! partition, a sweep ends that partition's idle instances.

use super::lifecycle::{End, Lifecycle};
use super::timers;
use crate::datapath::context::peer_port::Diverted;
use crate::datapath::context::{KeyedCall, WorkerContext};
use crate::datapath::instances::{InstanceId, Notice};
use crate::keys::Key;
use std::sync::atomic::Ordering::Relaxed;
use switch::lookup::ClientKey;
use switch::{Arrival, Incoming};

/// How many ids of the instance table one round's sweep looks at.
const SWEPT_PER_ROUND: InstanceId = 256;

/// Whether a call for this key may go to an instance here. If so, the key has no instance left from an
/// earlier tenure.
pub fn admits(lifecycle: &mut Lifecycle, client: &ClientKey, context: &mut WorkerContext) -> bool {
    let Some(space) = &lifecycle.scope.chain.key_space else { return true };
    if space.local_epoch(Key::partition_of(client)).is_none() {
        return false;
    }
    if let Some(id) = lifecycle.instances.find(client) {
        end_if_stale(lifecycle, id, context);
    }
    true
}

/// Gives the `peers` thread a call that `admits` has turned away.
pub fn divert(
    lifecycle: &Lifecycle,
    arrival: &Arrival,
    call: KeyedCall,
    connection: Option<Incoming>,
    context: &mut WorkerContext,
) {
    let chain = &lifecycle.scope.chain;
    if let (Some(space), Some(port), Some(Incoming::Call(end))) =
        (&chain.key_space, &mut context.calls.peers, connection)
    {
        let (space, tenant) = (space.clone(), chain.tenant.clone());
        if let Err(reason) = port.divert(Diverted { space, tenant, client: arrival.key, call, end })
        {
            lifecycle.scope.counters().count_drop(reason);
        }
    }
}

/// Ends an instance in place of its turn. It has had no notice, and its connections are reset.
pub fn end(lifecycle: &mut Lifecycle, id: InstanceId, context: &mut WorkerContext) {
    if !lifecycle.instances[id].is_dismissed {
        count(lifecycle);
    }
    lifecycle.end(id, End::Expired, context);
}

fn count(lifecycle: &Lifecycle) {
    if let Some(space) = &lifecycle.scope.chain.key_space {
        space.counts.instances_fenced.fetch_add(1, Relaxed);
    }
}

/// An instance that is in the scheduler is ended when its turn comes.
pub fn end_if_stale(lifecycle: &mut Lifecycle, id: InstanceId, context: &mut WorkerContext) {
    if !lifecycle.keys.is_stale(id) {
        return;
    }
    let Lifecycle { instances, flows, keys, .. } = lifecycle;
    if !instances[id].has_started() {
        return keys.renew(id); // it has no state that could be out of date
    }
    flows.disown_client(instances, id);
    instances[id].notice = Notice::Given { until_ns: 0 };
    if !std::mem::replace(&mut instances[id].is_dismissed, true) {
        count(lifecycle);
    }
    timers::fire(lifecycle, id, context);
}

#[derive(Default)]
pub struct Sweep {
    /// The key space's `losses` when the last sweep began.
    losses: u64,
    /// The next id to look at, while a sweep is under way.
    position: Option<InstanceId>,
}

impl Sweep {
    pub fn is_due(&self, lifecycle: &Lifecycle) -> bool {
        lifecycle.scope.chain.key_space.as_ref().is_some_and(|space| space.losses() != self.losses)
    }

    /// Does one round's part, and returns whether there is more.
    pub fn run(&mut self, lifecycle: &mut Lifecycle, context: &mut WorkerContext) -> bool {
        let Some(space) = &lifecycle.scope.chain.key_space else { return false };
        let losses = space.losses();
        if std::mem::replace(&mut self.losses, losses) != losses {
            self.position = Some(0);
        }
        let Some(start) = self.position else { return false };
        let end = start + SWEPT_PER_ROUND;
        for id in start..end {
            if lifecycle.instances.get(id).is_some() {
                end_if_stale(lifecycle, id, context);
            }
        }
        self.position = lifecycle.instances.highest_id().filter(|&id| id >= end).map(|_| end);
        self.position.is_some()
    }
}
