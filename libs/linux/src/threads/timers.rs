//! Timers that send a signal or make a descriptor readable: `setitimer`, `timer_create` and
//! `timerfd_create`. All run on the monotonic clock, including those for processor time.

use super::signals::SignalInfo;
use super::time::{MICROSECONDS, NANOSECONDS, Time, Timeout, from_time, read_clock, to_time};
use crate::files::{FileId, Kind};
use crate::host::clock::{self, SECOND};
use crate::kernel::Kernel;
use crate::{Errno, Result, require};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use slab::Slab;

const MAX_TIMERS: usize = 16_384;
/// The signals of `ITIMER_REAL`, `ITIMER_VIRTUAL` and `ITIMER_PROF`.
const INTERVAL_SIGNALS: [u32; 3] = [SIGALRM, SIGVTALRM, SIGPROF];

/// A `struct itimerspec` or `struct itimerval`: the interval, and the time until the timer is due.
type Setting = [Time; 2];

#[derive(Clone, Copy)]
enum Action {
    /// To one thread, if `tid` is not 0. The signal 0 is none.
    Signal {
        info: SignalInfo,
        tid: u32,
    },
    Notify(FileId),
}

pub struct Timer {
    action: Action,
    clock: u32,
    due_ns: Option<u64>,
    interval_ns: u64,
    /// How often it has come due since a read of its descriptor.
    pub expirations: u64,
}

#[derive(Default)]
pub struct Timers {
    pub all: Slab<Timer>,
    /// The timers of `setitimer`, once they are used.
    interval: [Option<usize>; 3],
}

impl Timers {
    fn add(&mut self, clock: u32, action: Action) -> Result {
        require(self.all.len() < MAX_TIMERS, Errno::EAGAIN)?;
        Ok(self.all.insert(Timer { action, clock, due_ns: None, interval_ns: 0, expirations: 0 }))
    }

    fn setting(&self, id: usize, unit: u64) -> Setting {
        let timer = &self.all[id];
        let left = timer.due_ns.map_or(0, |due| due.saturating_sub(clock::now()).max(unit));
        [to_time(timer.interval_ns, unit), to_time(left, unit)]
    }

    /// Returns the setting that the timer had.
    fn set(&mut self, id: usize, setting: Setting, unit: u64, flags: u32) -> Result<Setting> {
        let old = self.setting(id, unit);
        let (interval_ns, time) = (from_time(setting[0], unit)?, from_time(setting[1], unit)?);
        let timer = &mut self.all[id];
        let time = Some(time).filter(|&time| time > 0);
        let is_absolute = flags & TIMER_ABSTIME != 0;
        let timeout =
            if is_absolute { Timeout::At(timer.clock, time) } else { Timeout::After(time) };
        (timer.due_ns, timer.interval_ns, timer.expirations) = (timeout.deadline(), interval_ns, 0);
        Ok(old)
    }

    fn interval_timer(&mut self, which: usize) -> Result {
        let signal = *INTERVAL_SIGNALS.get(which).ok_or(Errno::EINVAL)?;
        if let Some(id) = self.interval[which] {
            return Ok(id);
        }
        let info = SignalInfo::new(signal, SI_KERNEL as i32, [0; 2]);
        let id = self.add(CLOCK_MONOTONIC, Action::Signal { info, tid: 0 })?;
        Ok(*self.interval[which].insert(id))
    }

    /// Checks an id that the program says it had from `timer_create`.
    fn posix_timer(&self, id: usize) -> Result {
        let action = self.all.get(id).map(|timer| timer.action);
        let is_posix = matches!(action, Some(Action::Signal { .. }));
        require(is_posix && !self.interval.contains(&Some(id)), Errno::EINVAL).map(|()| id)
    }

    /// Deletes the timers that `execve` does not keep.
    pub fn delete_posix_timers(&mut self) {
        let interval = self.interval;
        let is_kept = |id, timer: &mut Timer| {
            matches!(timer.action, Action::Notify(_)) || interval.contains(&Some(id))
        };
        self.all.retain(is_kept);
    }
}

impl Kernel {
    /// When a timer or a thread's deadline is next due.
    pub fn next_timer(&self) -> Option<u64> {
        let timers = self.timers.all.iter().filter_map(|(_, timer)| timer.due_ns);
        timers.chain(self.threads.deadlines().map(|(_, deadline)| deadline)).min()
    }

    pub fn fire_timers(&mut self, now: u64) {
        let mut overdue: Vec<_> = self.threads.deadlines().filter(|(_, due)| *due <= now).collect();
        overdue.sort_unstable_by_key(|&(_, due)| due);
        for (id, _) in overdue {
            self.threads.wake(id);
        }

        let mut actions = Vec::new();
        for (_, timer) in &mut self.timers.all {
            let Some(due) = timer.due_ns.filter(|&due| due <= now) else { continue };
            let missed = (now - due).checked_div(timer.interval_ns);
            timer.expirations += 1 + missed.unwrap_or(0);
            timer.due_ns =
                missed.map(|it| due.saturating_add((it + 1).saturating_mul(timer.interval_ns)));
            actions.push(timer.action);
        }
        for action in actions {
            match action {
                Action::Notify(file) => self.notify(file, POLLIN),
                Action::Signal { info, tid } => {
                    let _ = self.send_signal(info, tid);
                }
            }
        }
    }

    pub fn alarm(&mut self, seconds: u32) -> Result {
        let id = self.timers.interval_timer(ITIMER_REAL as usize)?;
        let [_, left] = self.timers.set(id, [[0, 0], [seconds.into(), 0]], NANOSECONDS, 0)?;
        let left = from_time(left, NANOSECONDS)?;
        Ok(((left + SECOND / 2) / SECOND).max(left.min(1)) as usize)
    }

    pub fn setitimer(&mut self, which: u32, new: usize, old: usize) -> Result {
        let id = self.timers.interval_timer(which as usize)?;
        let setting = self.memory.read_optional(new)?.unwrap_or_default();
        self.memory.write_optional(old, self.timers.set(id, setting, MICROSECONDS, 0)?)
    }

    pub fn getitimer(&mut self, which: u32, address: usize) -> Result {
        let id = self.timers.interval_timer(which as usize)?;
        self.memory.write(address, self.timers.setting(id, MICROSECONDS))
    }

    pub fn timer_create(&mut self, clock: u32, event: usize, id_address: usize) -> Result {
        #[repr(C)]
        #[derive(Clone, Copy)]
        struct Event {
            value: usize,
            signal: u32,
            notify: u32,
            tid: u32,
        }
        let id = self.timers.all.vacant_key();
        let default = Event { value: id, signal: SIGALRM, notify: SIGEV_SIGNAL, tid: 0 };
        let event = self.memory.read_optional(event)?.unwrap_or(default);
        let signal = if event.notify == SIGEV_NONE { 0 } else { event.signal };
        let tid = if event.notify == SIGEV_THREAD_ID { event.tid } else { 0 };
        require(signal <= _NSIG, Errno::EINVAL)?;
        self.memory.write(id_address, id as u32)?;
        let info = SignalInfo::new(signal, SI_TIMER, [id, event.value]);
        let clock = if read_clock(clock).is_some() { clock } else { CLOCK_MONOTONIC };
        self.timers.add(clock, Action::Signal { info, tid }).map(|_| 0)
    }

    pub fn timer_settime(&mut self, id: u32, flags: u32, new: usize, old: usize) -> Result {
        self.set_timer(self.timers.posix_timer(id as usize)?, flags, new, old)
    }

    pub fn timer_gettime(&self, id: u32, address: usize) -> Result {
        let id = self.timers.posix_timer(id as usize)?;
        self.memory.write(address, self.timers.setting(id, NANOSECONDS))
    }

    pub fn timer_delete(&mut self, id: u32) -> Result {
        self.timers.all.remove(self.timers.posix_timer(id as usize)?);
        Ok(0)
    }

    fn set_timer(&mut self, id: usize, flags: u32, new: usize, old: usize) -> Result {
        let setting = self.timers.set(id, self.memory.read(new)?, NANOSECONDS, flags)?;
        self.memory.write_optional(old, setting)
    }

    pub fn timerfd_create(&mut self, clock: u32, flags: u32) -> Result {
        let is_valid = read_clock(clock).is_some() && flags & !(O_NONBLOCK | O_CLOEXEC) == 0;
        require(is_valid, Errno::EINVAL)?;
        let timer = self.timers.add(clock, Action::Notify(self.files.next_id()))?;
        self.open_file(Kind::Timer(timer), O_RDWR | flags)
    }

    fn timer_of(&self, fd: i32) -> Result {
        match self.files[self.files.find(fd)?].kind {
            Kind::Timer(id) => Ok(id),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn timerfd_settime(&mut self, fd: i32, flags: u32, new: usize, old: usize) -> Result {
        self.set_timer(self.timer_of(fd)?, flags, new, old)
    }

    pub fn timerfd_gettime(&self, fd: i32, address: usize) -> Result {
        self.memory.write(address, self.timers.setting(self.timer_of(fd)?, NANOSECONDS))
    }
}
