//! How a chain's clients and limits are divided among the workers.
//!
//! A chain is served by a row of consecutive workers, whose length is its *spread*. The row starts
//! at `Chain::number`, modulo the number of workers, so that chains that use few workers do not all
//! use the same ones. A worker's *place* is its position in that row. With 4 workers, chain 3 and a
//! spread of 2, worker 3 has place 0, worker 0 has place 1, and the other two have places that get
//! nothing.
//!
//! Workers call these methods, `owning_worker` for every packet, so they neither allocate nor
//! block.

use super::Chain;
use ahash::RandomState;
use switch::Arrival;

impl Chain {
    fn workers(&self) -> usize {
        self.counters.len()
    }

    /// How many workers serve the chain. Each needs sandboxes of its own, so there are no more such
    /// workers than `pool.max`.
    pub(crate) fn spread(&self) -> usize {
        if self.is_shared() { 1 } else { self.workers().min(self.manifest.pool.max) }
    }

    /// The place of the worker with this index.
    pub(crate) fn place(&self, worker: usize) -> usize {
        let workers = self.workers();
        let first = self.number as usize % workers;
        (worker + workers - first) % workers
    }

    /// The index of the worker that has the instance of the arrival's client. `receiver` is the
    /// worker that read the arrival. All versions of a chain with the same `spread` give the same
    /// answer.
    pub(crate) fn owning_worker(
        &self,
        arrival: &Arrival,
        receiver: usize,
        hasher: &RandomState,
    ) -> usize {
        let workers = self.workers();
        let spread = self.spread();
        // An accepted connection that gets an instance to itself can stay where it was accepted.
        let may_stay = arrival.role == Arrival::ACCEPTED && arrival.client.is_flow();
        if workers == 1 || (may_stay && spread == workers) {
            return receiver;
        }
        let place = hasher.hash_one((self.number, arrival.client)) as usize % spread;
        (self.number as usize + place) % workers
    }

    /// The share of `total` that falls to the worker at `place`. The first places get the
    /// remainder.
    pub(crate) fn share_of(&self, total: usize, place: usize) -> usize {
        let spread = self.spread();
        if place >= spread {
            0
        } else if place < total % spread {
            total / spread + 1
        } else {
            total / spread
        }
    }

    /// The most instances that the worker at `place` may have in sandboxes, as opposed to parked.
    pub(crate) fn max_in_sandboxes(&self, place: usize) -> usize {
        if self.can_park() {
            self.share_of(self.manifest.pool.max, place).min(self.max_instances())
        } else {
            self.max_instances()
        }
    }
}
