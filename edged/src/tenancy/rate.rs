//! A lock-free rate limit. Workers call it for single packets, so it neither allocates nor blocks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const NS_PER_SECOND: u64 = 1_000_000_000;

/// A token bucket, in the form of the generic cell rate algorithm (GCRA): its only state is the
/// time at which the bucket will be full again. Several workers may share one.
pub(crate) struct RateLimit {
    /// The time in which the bucket gains one token.
    cost_ns: u64,
    /// The time in which an empty bucket fills.
    burst_ns: u64,
    full_at_ns: AtomicU64,
}

impl RateLimit {
    /// A full bucket that holds `burst` tokens, and gains `per_second` of them a second.
    pub(crate) fn new(per_second: u64, burst: u64) -> Self {
        let cost_ns = NS_PER_SECOND.div_ceil(per_second.max(1));
        Self { cost_ns, burst_ns: cost_ns * burst, full_at_ns: AtomicU64::new(0) }
    }

    /// Takes a token, unless the bucket would then need more than `max_refill_ns` to fill.
    fn take(&self, now_ns: u64, max_refill_ns: u64) -> bool {
        let after_taking = |full_at_ns: u64| {
            let later_ns = full_at_ns.max(now_ns) + self.cost_ns;
            (later_ns <= now_ns + max_refill_ns).then_some(later_ns)
        };
        self.full_at_ns.fetch_update(Relaxed, Relaxed, after_taking).is_ok()
    }

    /// Takes a token. Returns false if there is none.
    pub(crate) fn allow(&self, now_ns: u64) -> bool {
        self.take(now_ns, self.burst_ns)
    }

    /// Takes a token for an event of low priority, but only from the upper half of the bucket. The
    /// lower half is kept for `allow`.
    pub(crate) fn allow_if_spare(&self, now_ns: u64) -> bool {
        self.take(now_ns, (self.burst_ns / 2).max(self.cost_ns))
    }

    /// Whether taking a token would leave the bucket less than half full.
    pub(crate) fn is_half_spent(&self, now_ns: u64) -> bool {
        self.full_at_ns.load(Relaxed) + self.cost_ns > now_ns + self.burst_ns / 2
    }

    /// Puts back a token that was taken.
    pub(crate) fn refund(&self) {
        let earlier = |full_at_ns: u64| full_at_ns.checked_sub(self.cost_ns);
        let _ = self.full_at_ns.fetch_update(Relaxed, Relaxed, earlier);
    }
}
