//! The command by which a control thread takes a worker through the host's orderly stop.

use super::Worker;
use crate::datapath::context::{Stop, StopPhase};

/// The argument of `Worker::approach_stop`.
#[derive(Clone)]
pub struct StopStep {
    pub phase: StopPhase,
    /// Comes back as whether the worker has yet to finish that phase.
    pub is_busy: bool,
}

impl Worker {
    /// Enters a phase of the stop, or carries on with it.
    pub fn approach_stop(&mut self, step: &mut StopStep) {
        let since_ns = self.context.stop.map_or(self.context.now_ns, |stop| stop.since_ns);
        let stop = Stop { since_ns, phase: step.phase };
        self.context.stop = Some(stop);
        let slots = self.shards.iter().last().map_or(0, |(slot, _)| slot + 1);
        for slot in 0..slots {
            if let Some(shard) = self.shards.activate(slot) {
                step.is_busy |= shard.approach_stop(stop, &mut self.context);
            }
        }
        if step.phase == StopPhase::Finishing && !step.is_busy {
            let network = &self.context.network;
            step.is_busy =
                network.awaiting_header.count() > 0 || network.streams.has_undelivered_output();
        }
    }
}
