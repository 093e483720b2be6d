//! The chain registry's record of one chain: its versions, the state of each, and its subscribers.

use super::moves::Moves;
use crate::chain::Chain;
use crate::control::source::Source;
use crate::control::steering::Subscriptions;
use crate::datapath::shard::Standing;
use crate::datapath::worker::VersionUpdate;
use crate::telemetry::counters::Counters;
use std::sync::Arc;
use std::time::{Duration, Instant};
use switch::lookup::Subscribers;

/// The most versions of one chain that may drain at once. For each packet of the chain, a worker
/// asks every draining version whether it has the client.
const MAX_DRAINING: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    /// Loaded and warm, but without traffic.
    Waiting,
    /// Activated by `switch`, and not yet retired. It takes new clients unless a newer version is
    /// serving too.
    Serving,
    /// Retired. It keeps the clients that it has, until they leave or the time is up. A
    /// provisional time, as after the renewal of a certificate, yields to that of a later deploy.
    Draining { until: Instant, is_provisional: bool },
    /// The workers are ending its instances. After that, the version is freed.
    Ending,
}

pub(crate) struct Version {
    pub chain: Arc<Chain>,
    /// The index of the version's shard in every worker. It also names the version on the control
    /// socket.
    pub slot: usize,
    pub(super) state: State,
    /// The chain's subscribers, with their settings encoded for this version's stages.
    pub(super) subscribers: Arc<Subscribers>,
    /// How many workers have given back their shard for this version.
    pub(super) shards_removed: usize,
    /// `None` unless the host is managed.
    pub source: Option<Arc<Source>>,
    /// For a version that has another host's snapshots, and only the instances that have moved here
    /// from those: the slot of this host's own version of the same revision.
    pub host_slot: Option<usize>,
}

impl Version {
    fn is_draining(&self) -> bool {
        matches!(self.state, State::Draining { .. })
    }

    /// Whether the version is serving or draining, and so may have clients and get traffic.
    pub(super) fn is_live(&self) -> bool {
        self.state == State::Serving || self.is_draining()
    }
}

#[derive(Default)]
pub(crate) struct ChainEntry {
    /// A version goes to the end when it is added, and again when it is switched to.
    pub versions: Vec<Version>,
    pub(super) subscriptions: Arc<Subscriptions>,
    pub(super) moves: Moves,
    /// The sum of the counters of the versions that have been freed.
    pub freed_counters: Counters,
    /// What the access log's writer counts, for all versions.
    pub access_log_counters: Arc<Counters>,
}

impl ChainEntry {
    /// The versions that are serving or draining, oldest first.
    pub(crate) fn live_versions(&self) -> impl DoubleEndedIterator<Item = &Version> {
        self.versions.iter().filter(|version| version.is_live())
    }

    /// The version that takes new clients.
    pub(crate) fn newest(&self) -> Option<&Version> {
        self.live_versions().next_back()
    }

    pub(super) fn is_newest(&self, slot: usize) -> bool {
        self.newest().is_some_and(|newest| newest.slot == slot)
    }

    /// Makes the version at this index the newest.
    pub(super) fn switch_to(&mut self, index: usize) {
        let mut version = self.versions.remove(index);
        version.state = State::Serving;
        self.versions.push(version);
    }

    /// Lets the version at this index drain for up to `drain`. It ends at once instead if `drain`
    /// is zero, if it is neither serving nor draining, or if no newer version could take the new
    /// clients.
    pub(super) fn retire(&mut self, index: usize, drain: Duration, is_provisional: bool) {
        let is_newest = self.is_newest(self.versions[index].slot);
        let until = Instant::now() + drain;
        let Version { state, host_slot, .. } = self.versions[index];
        let is_replaced = state == State::Serving && !is_newest && host_slot.is_none();
        if is_replaced && !is_provisional {
            for older in &mut self.versions[..index] {
                if let State::Draining { until: own, is_provisional: true } = older.state {
                    older.state = State::Draining { until: own.min(until), is_provisional: false };
                }
            }
        }

        let version = &mut self.versions[index];
        version.state = if version.is_live() && !is_newest && !drain.is_zero() {
            State::Draining { until, is_provisional }
        } else {
            State::Ending
        };

        // Past the limit, the oldest draining versions end. With no version serving, all of them
        // do.
        let has_serving = self.versions.iter().any(|version| version.state == State::Serving);
        let limit = if has_serving { MAX_DRAINING } else { 0 };
        let draining = self.versions.iter_mut().filter(|version| version.is_draining());
        for version in draining.rev().skip(limit) {
            version.state = State::Ending;
        }
    }

    /// What the workers must know of each version. The versions still serving form a linked list,
    /// from the newest through `Standing::older`, along which a worker looks for the version that
    /// has a client.
    pub(super) fn version_updates(&self) -> Vec<VersionUpdate> {
        let newest_slot = self.newest().map(|newest| newest.slot);
        let mut previous_live = None;
        let mut updates = Vec::new();
        for version in &self.versions {
            let slot = version.slot;
            let mut older = None;
            if version.is_live() {
                older = previous_live;
                previous_live = Some(slot);
            }
            let is_ending = version.state == State::Ending;
            let standing = Standing {
                newest: newest_slot.unwrap_or(slot),
                older,
                is_draining: version.is_draining() || is_ending,
                is_ending,
            };
            updates.push(VersionUpdate {
                slot,
                standing,
                subscribers: version.subscribers.clone(),
            });
        }
        updates
    }
}
