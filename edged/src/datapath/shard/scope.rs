//! The facts about a shard that never change, and that all of its parts need: which chain it runs,
//! and where.

use crate::chain::Chain;
use crate::datapath::context::Handle;
use crate::datapath::instances::InstanceId;
use crate::telemetry::counters::Counters;
use std::sync::Arc;

#[derive(Clone)]
pub struct Scope {
    /// One version of a chain. Each deploy loads a new version, which gets shards of its own.
    pub chain: Arc<Chain>,
    /// The shard's index in its worker's table of shards. A version has the same slot in every
    /// worker, so a packet that is handed to another worker can name its version by slot.
    pub slot: usize,
    /// The index of the shard's worker.
    pub worker: usize,
}

impl Scope {
    /// The chain's counters for this worker.
    pub fn counters(&self) -> &Counters {
        &self.chain.counters[self.worker]
    }

    /// Names one of this shard's instances to the worker's scheduler, timers and epoll.
    pub fn handle(&self, instance: InstanceId) -> Handle {
        Handle { slot: self.slot, instance }
    }

    /// The time that the chain allows for a message, from its arrival. `None` if it sets no
    /// deadline.
    pub fn deadline_ns(&self) -> Option<u64> {
        self.chain.manifest.deadline_ns
    }
}
