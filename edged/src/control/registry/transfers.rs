//! What a reload or a move needs of the registry: commands for the workers, and versions that come
//! from another daemon.

use super::entry::State;
use super::{ChainRegistry, Version};
use crate::chain::Chain;
use crate::datapath::worker::{CommandQueue, Worker};
use anyhow::{Result, ensure};
use bytemuck::Zeroable;
use pool::clock;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};
use switch::Arrival;
use switch::lookup::ClientKey;

/// A version's `State`, as a daemon hands it to its successor.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SavedState {
    Waiting,
    Serving,
    Draining { until_ns: u64, is_provisional: bool },
}

impl Version {
    pub(crate) fn slot(&self) -> usize {
        self.slot
    }

    /// `None` for a version that is ending.
    pub(crate) fn saved_state(&self) -> Option<SavedState> {
        Some(match self.state {
            State::Waiting => SavedState::Waiting,
            State::Serving => SavedState::Serving,
            State::Draining { until, is_provisional } => {
                let left_ns = until.saturating_duration_since(Instant::now()).as_nanos() as u64;
                SavedState::Draining { until_ns: clock::now_ns() + left_ns, is_provisional }
            }
            State::Ending => return None,
        })
    }

    /// The workers learn of this by `ChainRegistry::put_all_in_force`.
    pub(crate) fn restore_state(&mut self, saved: SavedState) {
        self.state = match saved {
            SavedState::Waiting => State::Waiting,
            SavedState::Serving => State::Serving,
            SavedState::Draining { until_ns, is_provisional } => {
                let left = Duration::from_nanos(until_ns.saturating_sub(clock::now_ns()));
                State::Draining { until: Instant::now() + left, is_provisional }
            }
        };
    }
}

impl ChainRegistry {
    pub(crate) fn workers(&self) -> usize {
        self.command_queues.len()
    }

    /// Has each worker run `command` on its own element of `arguments`, and returns those.
    pub(crate) fn command<T: Send + 'static>(
        &mut self,
        arguments: impl IntoIterator<Item = T>,
        command: fn(&mut Worker, &mut T),
    ) -> Vec<T> {
        CommandQueue::run_on_each(&mut self.command_queues, arguments, command)
    }

    /// The worker that is to own a client's instance, which was on `senders_worker` before.
    pub(crate) fn owner_of(&self, chain: &Chain, client: ClientKey, senders_worker: u32) -> usize {
        // In socket mode a connection's own instance stays wherever it was accepted.
        let is_connection = client.is_tcp_flow() && self.listeners.mode.is_sockets();
        let role = if is_connection { Arrival::ACCEPTED } else { Arrival::OPENS };
        self.owner_of_arrival(chain, &Arrival { client, role, ..Arrival::zeroed() }, senders_worker)
    }

    pub(crate) fn owner_of_arrival(&self, chain: &Chain, arrival: &Arrival, worker: u32) -> usize {
        chain.owning_worker(arrival, worker as usize % self.workers(), &self.shared.hasher)
    }

    /// Fails while the versions, the listeners and the steering must stay as they are.
    pub(super) fn check_can_change(&self) -> Result<()> {
        ensure!(!self.is_handing_over, "a reload is under way");
        Ok(())
    }

    /// Tells the workers of every version's state, and has them listen for what the versions claim.
    pub(crate) fn put_all_in_force(&mut self) -> Result<()> {
        let live = self.live_versions();
        let claimants: Vec<_> = live.iter().map(|chain| super::Claimant::of(chain)).collect();
        let table = self.claim_table(&[], &claimants)?;
        let bound = self.listeners.bind(&table, self.workers())?;
        self.publish(self.chains.keys().copied().collect::<Vec<_>>());
        self.listeners.apply(&table, bound, &mut self.command_queues)
    }
}
