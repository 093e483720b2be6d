//! Which chain a shard runs and where: the facts that never change, and that all of its parts need.

use crate::chain::Chain;
use crate::datapath::context::Handle;
use crate::datapath::instances::InstanceId;
use crate::telemetry::counters::Counters;
use std::sync::Arc;

#[derive(Clone)]
pub struct Scope {
    pub chain: Arc<Chain>,
    /// The shard's index in its worker. A version has the same slot in every worker.
    pub slot: usize,
    pub worker: usize,
}

impl Scope {
    /// The chain's counters for this worker.
    pub fn counters(&self) -> &Counters {
        &self.chain.counters[self.worker]
    }

    pub fn handle(&self, instance: InstanceId) -> Handle {
        Handle { slot: self.slot, instance }
    }

    pub fn deadline_ns(&self) -> Option<u64> {
        self.chain.manifest.deadline_ns
    }
}
