//! A limit on memory, for one tenant or for the whole host, and how close its use is to that limit.
//!
//! A budget only counts. The workers report their use to it, read its `Pressure`, and free memory
//! themselves. So nothing here may allocate or block.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How full a budget is. At each level the workers also do what they do at the levels before it.
/// `Usage` explains needed and spare memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    None,
    /// Needed and spare memory together exceed 7/8 of the limit. Spare sandboxes are destroyed, and
    /// then the snapshots of chains without clients.
    Tight,
    /// Needed memory alone exceeds 7/8 of the limit. New clients are refused.
    Full,
    /// Needed memory exceeds the limit. Idle instances are parked, and then evicted.
    Over,
    /// Needed memory exceeds 33/32 of the limit. A worker evicts at once. When the host's budget is
    /// only `Over`, a worker first gives the other workers time to free memory in ways that cost no
    /// client its state.
    WellOver,
    /// Needed memory exceeds 9/8 of the limit. Even a busy instance is evicted if it grows.
    FarOver,
}

/// An amount of memory, in bytes.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Usage {
    /// What clients depend on, such as their instances and sockets.
    pub needed: usize,
    /// What can be freed and made again at no loss, such as the sandboxes in a warm pool.
    pub spare: usize,
}

pub(crate) struct Budget {
    /// In bytes.
    pub limit: usize,
    // The sums of every `Usage` that is charged to this budget.
    needed: AtomicUsize,
    spare: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, needed: AtomicUsize::new(0), spare: AtomicUsize::new(0) }
    }

    /// Replaces a charge of `from` with a charge of `to`.
    pub(crate) fn change(&self, from: Usage, to: Usage) {
        // A decrease wraps around, and so does the addition.
        self.needed.fetch_add(to.needed.wrapping_sub(from.needed), Relaxed);
        self.spare.fetch_add(to.spare.wrapping_sub(from.spare), Relaxed);
    }

    /// Needed and spare bytes together.
    pub(crate) fn used(&self) -> usize {
        self.needed.load(Relaxed) + self.spare.load(Relaxed)
    }

    pub(crate) fn is_half_used(&self) -> bool {
        self.used() >= self.limit / 2
    }

    /// The bytes that further spare sandboxes may take. They may fill the budget to 3/4, and
    /// `Tight` starts at 7/8: the gap is hysteresis, so that spares are not made and destroyed in a
    /// loop.
    pub(crate) fn room_for_spares(&self) -> usize {
        (self.limit - self.limit / 4).saturating_sub(self.used())
    }

    /// Whether to admit a new client whose instance needs this many bytes.
    pub(crate) fn has_room_for(&self, newcomer_size: usize) -> bool {
        self.pressure() < Pressure::Full && self.can_afford(newcomer_size)
    }

    /// Whether needed memory would stay within the limit with this many more bytes.
    pub(crate) fn can_afford(&self, bytes: usize) -> bool {
        self.needed.load(Relaxed).saturating_add(bytes) <= self.limit
    }

    /// The bytes by which needed memory is below the limit.
    pub(crate) fn left(&self) -> usize {
        self.limit.saturating_sub(self.needed.load(Relaxed))
    }

    pub(crate) fn pressure(&self) -> Pressure {
        let limit = self.limit;
        let needed = self.needed.load(Relaxed);
        if needed > limit.saturating_add(limit / 8) {
            Pressure::FarOver
        } else if needed > limit.saturating_add(limit / 32) {
            Pressure::WellOver
        } else if needed > limit {
            Pressure::Over
        } else if needed > limit - limit / 8 {
            Pressure::Full
        } else if self.used() > limit - limit / 8 {
            Pressure::Tight
        } else {
            Pressure::None
        }
    }
}
