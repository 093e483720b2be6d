//! What the instance table and its policies need of sandboxes and of a warm pool.
//!
//! The daemon uses `Pipeline` and `WarmPool` from the `pool` crate. The tests use fakes.

use pool::WarmPool;
use pool::arena::ParkingArena;
use pool::pipeline::{Parked, Pipeline};
use pool::slice::Stop;

/// The sandboxes of one instance, one for each of its chain's groups.
pub trait Sandboxes {
    /// All that is left of an instance while it is parked.
    type Parked;
    /// Where the memory of parked instances is kept.
    type Arena;

    /// The bytes of memory that the guests use.
    fn size(&self) -> usize;
    /// Saves one more slice of the idle instance in the arena. After an error, the instance is still
    /// in these sandboxes, and `size` has been measured anew.
    fn park(&mut self, arena: &mut Self::Arena) -> Result<Self::Parked, Stop>;
    /// Gives a parked instance to these sandboxes, which must be new or reset. Its turns load it.
    fn resume(&mut self, parked: Self::Parked);
    /// Frees what an unfinished park or resume holds in the arena.
    fn abandon_transfer(&mut self, arena: &mut Self::Arena);
    /// Frees a parked instance that will never be resumed.
    fn discard(parked: Self::Parked, arena: &mut Self::Arena);
    /// The bytes that a parked instance takes in the arena.
    fn parked_size(parked: &Self::Parked) -> usize;
}

/// The spare sandboxes of one shard. A *spare* is a whole set, enough for one instance.
pub trait SparePool<S> {
    /// How many spares equal the snapshot, and so can be used at once.
    fn ready(&self) -> usize;
    /// How many spares are ready, or only need to be reset to the snapshot.
    fn spare(&self) -> usize;
    /// The least that `ready` has been since `restart_low_water`.
    fn low_water(&self) -> usize;
    fn restart_low_water(&mut self);
    fn take(&mut self) -> Option<S>;
    /// Takes back sandboxes that an instance has used.
    fn give_back(&mut self, sandboxes: S);
    /// Asks for enough new spares to reach `target`. Another thread makes them, so they come later.
    fn grow(&mut self, target: usize);
    /// Destroys up to `count` of the ready spares.
    fn shed(&mut self, count: usize);
}

impl Sandboxes for Pipeline {
    type Parked = Parked;
    type Arena = ParkingArena;

    fn size(&self) -> usize {
        Pipeline::size(self)
    }

    fn park(&mut self, arena: &mut ParkingArena) -> Result<Parked, Stop> {
        Pipeline::park(self, arena)
    }

    fn resume(&mut self, parked: Parked) {
        Pipeline::resume(self, parked);
    }

    fn abandon_transfer(&mut self, arena: &mut ParkingArena) {
        Pipeline::abandon_transfer(self, arena);
    }

    fn discard(parked: Parked, arena: &mut ParkingArena) {
        arena.discard(parked.diff);
    }

    fn parked_size(parked: &Parked) -> usize {
        parked.diff.size()
    }
}

impl SparePool<Pipeline> for WarmPool {
    fn ready(&self) -> usize {
        WarmPool::ready(self)
    }

    fn spare(&self) -> usize {
        WarmPool::spare(self)
    }

    fn low_water(&self) -> usize {
        WarmPool::low_water(self)
    }

    fn restart_low_water(&mut self) {
        WarmPool::restart_low_water(self);
    }

    fn take(&mut self) -> Option<Pipeline> {
        WarmPool::take(self)
    }

    fn give_back(&mut self, sandboxes: Pipeline) {
        WarmPool::give_back(self, sandboxes);
    }

    fn grow(&mut self, target: usize) {
        WarmPool::grow(self, target);
    }

    fn shed(&mut self, count: usize) {
        WarmPool::shed(self, count);
    }
}
