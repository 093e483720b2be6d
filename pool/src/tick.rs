//! The periodic signal that brings a thread back from a guest that does not yield.
//!
//! It is periodic, because arming a timer for each run would cost more than a short run does, and
//! because a signal that comes just before the thread enters a guest is then followed by another.

use nix::sys::signal::{self, SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::{time::ClockId, unistd::gettid};
use std::time::Duration;

const SIGNAL: signal::Signal = signal::SIGALRM;

/// Belongs to the thread that made it. `Sandbox::run` relies on it running.
pub struct Tick {
    timer: Timer,
    running: bool,
    period: Duration,
    insists: bool,
}

extern "C" fn interrupt(_: libc::c_int) {}

impl Tick {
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
            insists: false,
        })
    }

    /// A change stops it.
    pub fn set_period(&mut self, period: Duration) -> nix::Result<()> {
        if std::mem::replace(&mut self.period, period) == period { Ok(()) } else { self.stop() }
    }

    /// Has Linux run this thread as soon as a tick comes. It otherwise lets a guest's process go on
    /// for milliseconds. The short slice needs Linux 6.12, and the priority `CAP_SYS_NICE`.
    pub fn insist(&mut self) {
        if std::mem::replace(&mut self.insists, true) {
            return;
        }
        // SAFETY: the structure is all integers and states its size. 0 means the calling thread.
        unsafe {
            if libc::sched_getscheduler(0) != libc::SCHED_OTHER {
                return;
            }
            let mut wish: libc::sched_attr = std::mem::zeroed();
            wish.size = size_of_val(&wish) as u32;
            wish.sched_nice = libc::getpriority(libc::PRIO_PROCESS, 0);
            wish.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &wish, 0);
            wish.sched_nice -= 10;
            libc::syscall(libc::SYS_sched_setattr, 0, &wish, 0);
        }
    }

    pub fn start(&mut self) -> nix::Result<()> {
        self.set(true)
    }

    pub fn stop(&mut self) -> nix::Result<()> {
        self.set(false)
    }

    fn set(&mut self, running: bool) -> nix::Result<()> {
        if running != self.running {
            let period = if running { self.period } else { Duration::ZERO };
            self.timer.set(Expiration::Interval(period.into()), TimerSetTimeFlags::empty())?;
            self.running = running;
        }
        Ok(())
    }
}
