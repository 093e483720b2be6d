//! How much memory a tenant or the host may use, and what has to give way as it fills.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    None,
    /// Spare sandboxes go, and then the snapshots of chains without clients.
    Tight,
    /// Even without those it is nearly full, so newcomers are refused.
    Full,
    /// Idle clients are evicted.
    Over,
    /// And without waiting for other workers to free something less dear.
    WellOver,
    /// So is one that is at work, if it grows.
    FarOver,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Usage {
    /// By clients, and by what could be made again.
    pub needed: usize,
    pub spare: usize,
}

pub(crate) struct Budget {
    pub limit: usize,
    needed: AtomicUsize,
    spare: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, needed: AtomicUsize::new(0), spare: AtomicUsize::new(0) }
    }

    pub(crate) fn change(&self, from: Usage, to: Usage) {
        self.needed.fetch_add(to.needed.wrapping_sub(from.needed), Relaxed);
        self.spare.fetch_add(to.spare.wrapping_sub(from.spare), Relaxed);
    }

    pub(crate) fn used(&self) -> usize {
        self.needed.load(Relaxed) + self.spare.load(Relaxed)
    }

    /// What spares may still take. It ends short of `Tight`, so that they do not come and go.
    pub(crate) fn room_for_spares(&self) -> usize {
        (self.limit - self.limit / 4).saturating_sub(self.used())
    }

    pub(crate) fn has_room_for(&self, newcomer_size: usize) -> bool {
        self.pressure() < Pressure::Full && self.can_afford(newcomer_size)
    }

    pub(crate) fn can_afford(&self, bytes: usize) -> bool {
        self.needed.load(Relaxed).saturating_add(bytes) <= self.limit
    }

    pub(crate) fn pressure(&self) -> Pressure {
        match (self.limit, self.needed.load(Relaxed)) {
            (limit, needed) if needed > limit.saturating_add(limit / 8) => Pressure::FarOver,
            (limit, needed) if needed > limit.saturating_add(limit / 32) => Pressure::WellOver,
            (limit, needed) if needed > limit => Pressure::Over,
            (limit, needed) if needed > limit - limit / 8 => Pressure::Full,
            (limit, _) if self.used() > limit - limit / 8 => Pressure::Tight,
            _ => Pressure::None,
        }
    }
}
