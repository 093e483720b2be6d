//! The host's monotonic clock, and the reading of the time that a guest gets on each entry.
//!
//! A replay freezes the clock and steps it by hand, so that its output does not depend on real
//! time.

use crate::arch;
use mma::{ClockShift, abi::Clock};
use nix::time::ClockId;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Reads a clock. One that cannot be read, such as an ended process's CPU clock, gives zero.
pub(crate) fn read(clock: ClockId) -> Duration {
    clock.now().map_or(Duration::ZERO, Duration::from)
}

/// The time at which the clock is frozen, or 0 while it runs.
static FROZEN_NS: AtomicU64 = AtomicU64::new(0);

/// Freezes `now_ns`, and the guests' monotonic and wall clocks, at `ns` since 1970.
pub fn freeze_at(ns: u64) {
    FROZEN_NS.store(ns.max(1), Relaxed);
}

/// The monotonic time in nanoseconds.
pub fn now_ns() -> u64 {
    match FROZEN_NS.load(Relaxed) {
        0 => read(ClockId::CLOCK_MONOTONIC).as_nanos() as u64,
        frozen_ns => frozen_ns,
    }
}

/// The nanoseconds since 1970.
pub fn wall_ns() -> u64 {
    read(ClockId::CLOCK_REALTIME).as_nanos() as u64
}

/// A reading of the monotonic clock, between two readings of the processor's counter.
#[derive(Default)]
struct Sample {
    ticks_before: u64,
    ns: u64,
    ticks_after: u64,
}

impl Sample {
    /// Returns the quickest of a few samples, which is one that was not interrupted.
    fn take() -> Self {
        const TRIES: usize = 8;
        (0..TRIES)
            .map(|_| Self { ticks_before: arch::ticks(), ns: now_ns(), ticks_after: arch::ticks() })
            .min_by_key(|sample| sample.ticks_after.wrapping_sub(sample.ticks_before))
            .unwrap_or_default()
    }
}

/// Nanoseconds per tick of the processor's counter, times 2^32. Calibrating it sleeps, but that
/// happens when the first snapshot is taken, so no client waits for it.
static NS_PER_TICK: LazyLock<u64> = LazyLock::new(|| measure_ns_per_tick(Duration::from_millis(2)));

/// Measures `NS_PER_TICK`, the more exactly the longer the `duration` for which this sleeps.
pub(crate) fn measure_ns_per_tick(duration: Duration) -> u64 {
    let start = Sample::take();
    std::thread::sleep(duration);
    let end = Sample::take();
    let ticks = end.ticks_before.wrapping_sub(start.ticks_before).max(1);
    ((u128::from(end.ns - start.ns) << 32) / u128::from(ticks)) as u64
}

/// The time to give a guest that is about to be entered.
pub(crate) fn for_guest(shift: ClockShift) -> Clock {
    let frozen_ns = FROZEN_NS.load(Relaxed);
    if frozen_ns != 0 {
        return Clock { now_ns: frozen_ns, wall_ns: frozen_ns, ns_per_tick: 0 };
    }
    let ns_per_tick = *NS_PER_TICK;
    let wall_ns = wall_ns();
    let now_ns = now_ns().saturating_add_signed(shift.offset_ns);
    Clock { now_ns, wall_ns: wall_ns.max(now_ns.saturating_add(shift.wall_lead_ns)), ns_per_tick }
}
