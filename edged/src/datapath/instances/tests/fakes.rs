//! Sandboxes and a warm pool that are only numbers.

use crate::datapath::instances::InstanceTable;
use crate::datapath::instances::parking::MAX_SIZE_WHEN_FULL;
use crate::datapath::instances::sandboxes::{Sandboxes, SparePool};
use bytemuck::Zeroable;
use pool::slice::Stop;
use switch::Arrival;
use switch::lookup::ClientKey;

pub type Table = InstanceTable<FakeSandboxes>;

pub const OVERHEAD: usize = 1000;
pub const SNAPSHOT_SIZE: usize = 100;
pub const PARKED_SIZE: usize = 10;
/// Sandboxes with more memory than this take several slices to park.
pub const MAX_QUICK_SIZE: usize = MAX_SIZE_WHEN_FULL / 2;
const SLICES_TO_PARK: usize = 3;
/// Sandboxes with more memory than this can be neither parked nor reused.
pub const MAX_REUSABLE_SIZE: usize = 2 * MAX_SIZE_WHEN_FULL;

pub fn client(number: u32) -> ClientKey {
    let mut key = ClientKey::zeroed();
    key.subscriber = number;
    key
}

pub fn arrival(client: ClientKey, role: u8) -> Arrival {
    Arrival { client, role, ..Zeroable::zeroed() }
}

/// The guest's whole state is a count of the messages that it has handled.
#[derive(Debug, PartialEq)]
pub struct FakeSandboxes {
    pub handled: u64,
    pub size: usize,
    /// How many slices an unfinished park has had.
    pub slices_saved: usize,
    /// The instance is still in the arena too, as it is until its first turn.
    pub is_resuming: bool,
}

impl FakeSandboxes {
    pub const NEW: Self =
        Self { handled: 0, size: SNAPSHOT_SIZE, slices_saved: 0, is_resuming: false };
}

#[derive(Clone)]
pub struct FakeParked {
    handled: u64,
}

#[derive(Default)]
pub struct FakeArena {
    pub parked: usize,
    /// The slices of all unfinished parks.
    pub slices_saved: usize,
}

impl Sandboxes for FakeSandboxes {
    type Parked = FakeParked;
    type Arena = FakeArena;

    fn size(&self) -> usize {
        self.size
    }

    fn park(&mut self, arena: &mut FakeArena) -> Result<FakeParked, Stop> {
        if self.size > MAX_REUSABLE_SIZE {
            return Err(Stop::Failed);
        }
        if self.size > MAX_QUICK_SIZE && self.slices_saved < SLICES_TO_PARK {
            self.slices_saved += 1;
            arena.slices_saved += 1;
            return Err(Stop::SliceEnded);
        }
        self.abandon_transfer(arena);
        arena.parked += 1;
        Ok(FakeParked { handled: self.handled })
    }

    fn resume(&mut self, parked: FakeParked) {
        assert_eq!(*self, Self::NEW, "another client's state is still in these sandboxes");
        self.handled = parked.handled;
        self.is_resuming = true;
    }

    fn abandon_transfer(&mut self, arena: &mut FakeArena) {
        arena.slices_saved -= std::mem::take(&mut self.slices_saved);
        arena.parked -= usize::from(std::mem::take(&mut self.is_resuming));
    }

    fn discard(_: FakeParked, arena: &mut FakeArena) {
        arena.parked -= 1;
    }

    fn parked_size(_: &FakeParked) -> usize {
        PARKED_SIZE
    }
}

/// Spares are made only by `make_one`, as a real pool's are by another thread.
#[derive(Default)]
pub struct FakePool {
    ready: usize,
    used: Vec<FakeSandboxes>,
    low_water: usize,
    pub ordered: usize,
    /// The sandboxes that have been made and not destroyed, in the pool or out of it.
    pub existing: usize,
}

impl FakePool {
    pub fn with_ready(ready: usize) -> Self {
        Self { ready, existing: ready, ..Self::default() }
    }

    pub fn make_one(&mut self) {
        if self.ordered > 0 {
            self.ordered -= 1;
            self.ready += 1;
            self.existing += 1;
        }
    }

    pub fn reset_one(&mut self) {
        match self.used.pop() {
            Some(used) if used.size > MAX_REUSABLE_SIZE => self.existing -= 1,
            Some(_) => self.ready += 1,
            None => {}
        }
    }
}

impl SparePool<FakeSandboxes> for FakePool {
    fn ready(&self) -> usize {
        self.ready
    }

    fn spare(&self) -> usize {
        self.ready + self.used.len()
    }

    fn low_water(&self) -> usize {
        self.low_water
    }

    fn restart_low_water(&mut self) {
        self.low_water = self.ready;
    }

    fn take(&mut self) -> Option<FakeSandboxes> {
        while self.ready == 0 && !self.used.is_empty() {
            self.reset_one();
        }
        self.ready = self.ready.checked_sub(1)?;
        self.low_water = self.low_water.min(self.ready);
        Some(FakeSandboxes::NEW)
    }

    fn give_back(&mut self, sandboxes: FakeSandboxes) {
        self.used.push(sandboxes);
    }

    fn grow(&mut self, target: usize) {
        self.ordered = self.ordered.max(target.saturating_sub(self.spare()));
    }

    fn shed(&mut self, count: usize) {
        let count = count.min(self.ready);
        self.ready -= count;
        self.existing -= count;
        self.low_water = self.low_water.min(self.ready);
    }
}
