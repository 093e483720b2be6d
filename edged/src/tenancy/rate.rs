//! Limits on how often something may happen.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A token bucket, held as the time at which it is full again. Workers may share one.
pub(crate) struct RateLimit {
    cost_ns: u64,
    burst_ns: u64,
    full_at_ns: AtomicU64,
}

impl RateLimit {
    pub(crate) fn new(each_second: u64, burst: u64) -> Self {
        let cost_ns = 1_000_000_000u64.div_ceil(each_second.max(1));
        Self { cost_ns, burst_ns: cost_ns * burst, full_at_ns: AtomicU64::new(0) }
    }

    fn take(&self, now_ns: u64, burst_ns: u64) -> bool {
        let later = |full_at_ns: u64| {
            Some(full_at_ns.max(now_ns) + self.cost_ns).filter(|&it| it <= now_ns + burst_ns)
        };
        self.full_at_ns.fetch_update(Relaxed, Relaxed, later).is_ok()
    }

    pub(crate) fn allow(&self, now_ns: u64) -> bool {
        self.take(now_ns, self.burst_ns)
    }

    /// Leaves half of the burst to `allow`, which therefore comes first.
    pub(crate) fn allow_if_spare(&self, now_ns: u64) -> bool {
        self.take(now_ns, (self.burst_ns / 2).max(self.cost_ns))
    }

    pub(crate) fn is_half_spent(&self, now_ns: u64) -> bool {
        self.full_at_ns.load(Relaxed) + self.cost_ns > now_ns + self.burst_ns / 2
    }

    /// Undoes one that was allowed.
    pub(crate) fn refund(&self) {
        let _ = self.full_at_ns.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(self.cost_ns));
    }
}
