//! The time that the host keeps and gives to guests.

use crate::arch;
use mma::abi::Clock;
use nix::time::ClockId;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub(crate) fn read(clock: ClockId) -> Duration {
    clock.now().map_or(Duration::ZERO, Duration::from)
}

static FROZEN_NS: AtomicU64 = AtomicU64::new(0);

/// Stops both clocks, the guests' too, at this time since 1970.
pub fn freeze_at(ns: u64) {
    FROZEN_NS.store(ns.max(1), Relaxed);
}

pub fn now_ns() -> u64 {
    match FROZEN_NS.load(Relaxed) {
        0 => read(ClockId::CLOCK_MONOTONIC).as_nanos() as u64,
        held => held,
    }
}

/// Taking the first snapshot forces this, so no client waits for it.
static NS_PER_TICK: LazyLock<u64> = LazyLock::new(|| {
    // The narrowest of a few tries is one that was not interrupted.
    let sample = || {
        let tries = (0..8).map(|_| (arch::ticks(), now_ns(), arch::ticks()));
        tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).unwrap_or_default()
    };
    let (start_ticks, start_ns, _) = sample();
    std::thread::sleep(Duration::from_millis(2));
    let (end_ticks, end_ns, _) = sample();
    let ticks = end_ticks.wrapping_sub(start_ticks).max(1);
    ((u128::from(end_ns - start_ns) << 32) / u128::from(ticks)) as u64
});

pub(crate) fn for_guest() -> Clock {
    if let held @ 1.. = FROZEN_NS.load(Relaxed) {
        return Clock { now_ns: held, wall_ns: held, ns_per_tick: 0 };
    }
    let ns_per_tick = *NS_PER_TICK;
    let wall_ns = read(ClockId::CLOCK_REALTIME).as_nanos() as u64;
    Clock { now_ns: now_ns(), wall_ns, ns_per_tick }
}
