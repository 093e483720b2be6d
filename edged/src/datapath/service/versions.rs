//! A service among the other versions of its chain: whose a client is, and how a version ends.

use super::{Service, WorkerContext};
use switch::Arrival;

/// So many instances are ended in a round, so that other chains do not wait for a million.
const ENDED_IN_ROUND: usize = 64;

#[derive(Clone, Copy)]
pub struct Standing {
    /// The slots of the version that takes new clients, and of the next older one that serves.
    pub newest: usize,
    pub older: Option<usize>,
    /// It will take no new client again, so it keeps no spares.
    pub is_draining: bool,
    pub is_ending: bool,
}

impl Standing {
    pub fn alone(slot: usize) -> Self {
        Self { newest: slot, older: None, is_draining: false, is_ending: false }
    }
}

impl Service {
    /// Whether the flow is one of its own, or the client is. A shared instance keeps only its flows.
    pub fn keeps(&self, arrival: &mut Arrival) -> bool {
        if let Some(flow) =
            self.flows.find(&arrival.key).filter(|_| arrival.role != Arrival::ACCEPTED)
        {
            // The newest version may tell clients apart in another way.
            arrival.client = self.instances[self.flows[flow].instance as usize].client;
            return true;
        }
        let is_new_connection = arrival.client.is_flow() && arrival.role == Arrival::ACCEPTED;
        !self.chain.is_shared() && !is_new_connection && self.find_client(&arrival.client).is_some()
    }

    pub(super) fn is_unwanted(&self, id: u32) -> bool {
        let instance = &self.instances[id as usize];
        let is_deserted = || instance.has_started() && instance.flows.oldest().next().is_none();
        self.standing.is_ending
            || self.standing.is_draining && self.chain.is_shared() && is_deserted()
    }

    /// Ends a few of the instances that are unwanted, and returns whether there may be more. One
    /// that is in the scheduler ends after its turn.
    pub(super) fn sweep(&mut self, context: &mut WorkerContext) -> bool {
        if self.standing.is_draining && self.chain.is_shared() {
            self.swept = 0;
        } else if !self.standing.is_ending {
            return false;
        }
        let end = self.instances.capacity().min(self.swept + ENDED_IN_ROUND);
        for id in std::mem::replace(&mut self.swept, end)..end {
            if self.instances.contains(id) && self.is_unwanted(id as u32) {
                self.wake(id as u32, context);
            }
        }
        !self.instances.is_empty() && end < self.instances.capacity()
    }

    /// Whether nothing else in the worker refers to it, its pool's timer aside.
    pub fn is_empty(&self) -> bool {
        self.instances.is_empty() && !self.needs_sandboxes()
    }
}
