//! Reading clocks, sleeping, and the timeouts of other calls.

use crate::host::clock::{self, SECOND};
use crate::kernel::Kernel;
use crate::{Errno, Result, WAIT_UNLESS_SIGNALLED, require};
use linux_raw_sys::general::*;

/// A `struct timespec`, or a `struct timeval`: seconds, and a fraction of one.
pub type Time = [i64; 2];
pub const NANOSECONDS: u64 = 1;
pub const MICROSECONDS: u64 = 1000;

/// The nanoseconds in a time whose fraction has this `unit`.
pub fn from_time([seconds, fraction]: Time, unit: u64) -> Result<u64> {
    require(seconds >= 0 && (0..(SECOND / unit) as i64).contains(&fraction), Errno::EINVAL)?;
    Ok((seconds as u64).saturating_mul(SECOND).saturating_add(fraction as u64 * unit))
}

pub fn to_time(ns: u64, unit: u64) -> Time {
    [(ns / SECOND) as i64, (ns % SECOND / unit) as i64]
}

/// Reads a clock, unless it is one of processor time or does not exist.
pub fn read_clock(id: u32) -> Option<u64> {
    match id {
        CLOCK_REALTIME | CLOCK_REALTIME_COARSE | CLOCK_TAI => Some(clock::wall()),
        CLOCK_MONOTONIC | CLOCK_MONOTONIC_RAW | CLOCK_MONOTONIC_COARSE | CLOCK_BOOTTIME => {
            Some(clock::now())
        }
        _ => None,
    }
}

/// When a call stops waiting. The times are in nanoseconds, and `None` is never.
#[derive(Clone, Copy)]
pub enum Timeout {
    After(Option<u64>),
    /// By the clock with this id.
    At(u32, Option<u64>),
}

impl Timeout {
    /// For the timeout of `poll` or `epoll_wait`.
    pub fn in_milliseconds(ms: i32) -> Self {
        Self::After(u64::try_from(ms).ok().map(|ms| ms * clock::MILLISECOND))
    }

    /// The monotonic time at which a wait that starts now ends.
    pub fn deadline(self) -> Option<u64> {
        let left = match self {
            Self::After(left) => left?,
            Self::At(id, time) => time?.saturating_sub(read_clock(id)?),
        };
        Some(clock::now().saturating_add(left))
    }
}

impl Kernel {
    /// The nanoseconds in the `struct timespec` at `address`, unless that is null.
    pub fn read_timespec(&self, address: usize) -> Result<Option<u64>> {
        self.memory.read_optional(address)?.map(|time| from_time(time, NANOSECONDS)).transpose()
    }

    /// Whether the running call has waited for as long as it may. If not, its thread will be woken
    /// then. Only the `timeout` of the call's first try counts.
    pub fn has_timed_out(&mut self, timeout: Timeout) -> bool {
        let call = &mut self.threads.current().call;
        call.deadline_ns = call.deadline_ns.or_else(|| timeout.deadline());
        call.deadline_ns.is_some_and(|deadline| clock::now() >= deadline)
    }

    /// The time until the running call's deadline, if it has one.
    pub fn time_left(&mut self) -> Option<u64> {
        Some(self.threads.current().call.deadline_ns?.saturating_sub(clock::now()))
    }

    /// All threads share one measure of processor time.
    fn read_any_clock(&self, id: i32) -> Result<u64> {
        match id as u32 {
            _ if id < 0 => Ok(self.clock.busy()),
            CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID => Ok(self.clock.busy()),
            id => read_clock(id).ok_or(Errno::EINVAL),
        }
    }

    pub fn clock_gettime(&self, id: i32, address: usize) -> Result {
        self.memory.write(address, to_time(self.read_any_clock(id)?, NANOSECONDS))
    }

    pub fn clock_getres(&self, id: i32, address: usize) -> Result {
        self.read_any_clock(id)?;
        self.memory.write_optional(address, to_time(1, NANOSECONDS))
    }

    pub fn gettimeofday(&self, address: usize, zone: usize) -> Result {
        self.memory.write_optional(zone, [0_i32; 2])?;
        self.memory.write_optional(address, to_time(clock::wall(), MICROSECONDS))
    }

    pub fn time(&self, address: usize) -> Result {
        let seconds = (clock::wall() / SECOND) as usize;
        self.memory.write_optional(address, seconds).map(|_| seconds)
    }

    pub fn clock_nanosleep(&mut self, id: u32, flags: u32, time: usize, left: usize) -> Result {
        read_clock(id).ok_or(Errno::EINVAL)?;
        let time = Some(self.read_timespec(time)?.ok_or(Errno::EFAULT)?);
        let is_absolute = flags & TIMER_ABSTIME != 0;
        if self.has_timed_out(if is_absolute {
            Timeout::At(id, time)
        } else {
            Timeout::After(time)
        }) {
            // A thread that sleeps for no time at all is waiting for the others.
            return if self.threads.any_ready() { self.sched_yield() } else { Ok(0) };
        }
        if !is_absolute && self.next_signal_restarts().is_some() {
            let time_left = self.time_left().unwrap_or(0);
            self.memory.write_optional(left, to_time(time_left, NANOSECONDS))?;
        }
        Err(WAIT_UNLESS_SIGNALLED)
    }
}
