//! The program's clocks. The host gives the time on each entry, and the processor's counter measures
//! the time since.
//!
//! The monotonic clock stands still from the snapshot to an instance's start, as it does in a
//! machine that sleeps. Otherwise every timer of the program would be overdue in every instance.

use super::{abi, read_control, write_control};

pub const SECOND: u64 = 1_000_000_000;
pub const MILLISECOND: u64 = 1_000_000;

/// The clocks as of the last entry. It is in the control block, where the vDSO reads it too.
#[derive(Clone, Copy)]
struct Reading {
    ticks: u64,
    monotonic_ns: u64,
    wall_ns: u64,
    /// Times 2^32.
    ns_per_tick: u64,
}

const READING: usize = abi::LAYER_SCRATCH + 16;

fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// The time since the host entered the guest, and the clocks at that moment.
fn since_entry() -> (u64, Reading) {
    let reading: Reading = read_control(READING);
    let elapsed = u128::from(ticks().saturating_sub(reading.ticks));
    (((elapsed * u128::from(reading.ns_per_tick)) >> 32) as u64, reading)
}

/// The monotonic time, in nanoseconds.
pub fn now() -> u64 {
    let (elapsed, reading) = since_entry();
    reading.monotonic_ns + elapsed
}

/// The nanoseconds since 1970.
pub fn wall() -> u64 {
    let (elapsed, reading) = since_entry();
    reading.wall_ns + elapsed
}

#[derive(Default)]
pub struct Clock {
    /// The host's monotonic time less the program's. It may wrap.
    behind_host_ns: u64,
    /// The monotonic time at the last yield.
    yielded_ns: u64,
    /// The time that earlier entries took.
    busy_ns: u64,
}

impl Clock {
    /// Takes the time from the host, at the start of an entry.
    pub fn enter(&self) {
        let host: abi::Clock = read_control(abi::CLOCK);
        let monotonic_ns = host.now_ns.wrapping_sub(self.behind_host_ns).max(self.yielded_ns);
        let abi::Clock { wall_ns, ns_per_tick, .. } = host;
        write_control(READING, Reading { ticks: ticks(), monotonic_ns, wall_ns, ns_per_tick });
    }

    /// Notes the time, at the end of an entry.
    pub fn leave(&mut self) {
        self.yielded_ns = now();
        self.busy_ns = self.busy();
    }

    /// Moves the monotonic clock by `change_ns`, which may have wrapped to move it back.
    pub fn shift(&mut self, change_ns: u64) {
        let mut reading: Reading = read_control(READING);
        reading.monotonic_ns = reading.monotonic_ns.wrapping_add(change_ns);
        self.behind_host_ns = read_control::<u64>(abi::CLOCK).wrapping_sub(reading.monotonic_ns);
        write_control(READING, reading);
    }

    /// Has the monotonic clock carry on from the snapshot's time.
    pub fn start_instance(&mut self) {
        let reading: Reading = read_control(READING);
        self.shift(self.yielded_ns.wrapping_sub(reading.monotonic_ns));
    }

    /// The host's time when the program's is `time_ns`.
    pub fn host_time(&self, time_ns: u64) -> u64 {
        /// Later times would overflow, and will never come.
        const FAR_FUTURE: u64 = 1 << 62;
        time_ns.min(FAR_FUTURE).wrapping_add(self.behind_host_ns)
    }

    /// The time for which the program has not been idle, which stands for its processor time.
    pub fn busy(&self) -> u64 {
        self.busy_ns + since_entry().0
    }
}
