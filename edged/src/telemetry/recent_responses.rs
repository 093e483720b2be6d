//! Which of a version's last few HTTP responses were server errors. A rollout compares a new
//! version with these, since the old version's totals would hide an outage that has just begun.
//!
//! All workers share the record. It neither allocates nor blocks.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// A shift register with a bit for each response, set for an error. The latest is the lowest.
#[derive(Default)]
pub(crate) struct RecentResponses(AtomicU32);

impl RecentResponses {
    /// While no response fails, this writes nothing, so the workers do not contend. Two that write
    /// at once may lose a response, which a sample can afford.
    pub(crate) fn add(&self, is_error: bool) {
        let before = self.0.load(Relaxed);
        let after = before << 1 | u32::from(is_error);
        if after != before {
            self.0.store(after, Relaxed);
        }
    }

    pub(crate) fn save(&self) -> u32 {
        self.0.load(Relaxed)
    }

    pub(crate) fn restore(&self, saved: u32) {
        self.0.store(saved, Relaxed);
    }

    /// Whether each response was an error, the latest first. `total` is how many there have been.
    pub(crate) fn errors(&self, total: u64) -> Vec<bool> {
        let bits = self.0.load(Relaxed);
        (0..total.min(u32::BITS.into())).map(|age| bits >> age & 1 == 1).collect()
    }
}
