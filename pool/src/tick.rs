//! The tick: a periodic signal that interrupts a worker's wait for a guest, so that the worker can
//! preempt a guest that does not yield.
//!
//! It is periodic for two reasons. Arming a timer for each run would cost more than a short run
//! does. And a signal that is missed, because it came just before the thread entered a guest, is
//! followed by another.

use nix::sys::signal::{self, SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::{time::ClockId, unistd::gettid};
use std::time::Duration;

const SIGNAL: signal::Signal = signal::SIGALRM;
/// The time slice that `raise_thread_priority` asks Linux for: the shortest that it allows.
const SHORT_SLICE_NS: u64 = 100_000;
/// How far `raise_thread_priority` lowers the thread's niceness.
const NICENESS_BOOST: i32 = 10;

/// A timer that signals the thread that made it. `Sandbox::run` can preempt a guest only while this
/// timer is running.
pub struct Tick {
    timer: Timer,
    running: bool,
    period: Duration,
    has_raised_priority: bool,
}

/// The signal's only job is to make a blocking system call return `EINTR`.
extern "C" fn interrupt(_: libc::c_int) {}

impl Tick {
    /// Makes a stopped tick for the calling thread, with a period of 1 ms.
    pub fn new() -> nix::Result<Self> {
        let action =
            SigAction::new(SigHandler::Handler(interrupt), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler does nothing.
        unsafe { signal::sigaction(SIGNAL, &action) }?;
        SigSet::from(SIGNAL).thread_unblock()?;
        let notify = SigevNotify::SigevThreadId {
            signal: SIGNAL,
            thread_id: gettid().as_raw(),
            si_value: 0,
        };
        Ok(Self {
            timer: Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notify))?,
            running: false,
            period: Duration::from_millis(1),
            has_raised_priority: false,
        })
    }

    /// Sets the period. If that changes it, the tick stops until the next `start`.
    pub fn set_period(&mut self, period: Duration) -> nix::Result<()> {
        if period == self.period {
            return Ok(());
        }
        self.period = period;
        self.stop()
    }

    /// Raises the calling thread's priority, so that Linux runs it as soon as a tick comes. A
    /// guest's process could otherwise keep the core for milliseconds.
    ///
    /// This is best effort: the short time slice needs Linux 6.12, and the lower niceness needs
    /// `CAP_SYS_NICE`.
    pub fn raise_thread_priority(&mut self) {
        if self.has_raised_priority {
            return;
        }
        self.has_raised_priority = true;
        // SAFETY: the structure is all integers and states its size. 0 means the calling thread.
        unsafe {
            if libc::sched_getscheduler(0) != libc::SCHED_OTHER {
                return;
            }
            let mut attributes: libc::sched_attr = std::mem::zeroed();
            attributes.size = size_of_val(&attributes) as u32;
            attributes.sched_nice = libc::getpriority(libc::PRIO_PROCESS, 0);
            attributes.sched_runtime = SHORT_SLICE_NS;
            // Two calls, so that the slice is set even where the niceness is refused.
            libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
            attributes.sched_nice -= NICENESS_BOOST;
            libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
        }
    }

    pub fn start(&mut self) -> nix::Result<()> {
        self.set_running(true)
    }

    pub fn stop(&mut self) -> nix::Result<()> {
        self.set_running(false)
    }

    fn set_running(&mut self, running: bool) -> nix::Result<()> {
        if running != self.running {
            let period = if running { self.period } else { Duration::ZERO };
            self.timer.set(Expiration::Interval(period.into()), TimerSetTimeFlags::empty())?;
            self.running = running;
        }
        Ok(())
    }
}
