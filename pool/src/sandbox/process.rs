//! `process`: a process that maps only its image and its memory, and whose one system call is the
//! yield. A yield is a seccomp notification, which lets the two sides swap on one core.

use super::spawn::{self, Child};
use super::{Outcome, Sandbox, lockdown};
use crate::arena::{LINE, LineVisitor};
use crate::error::{Error, Step};
use crate::memory::Memory;
use crate::{Crash, Fault, Tick, clock};
use mma::Mailbox;
use nix::errno::Errno;
use nix::sys::signal::{self, Signal};
use nix::time::ClockId;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

/// Linux 6.6 and later then wake each side on the other's core.
const SYNC_WAKE_UP: libc::c_ulong = 1;
const PATIENCE: Duration = Duration::from_secs(20);

enum State {
    /// Blocked in the notification with this id.
    Yielded(u64),
    Stopped,
    Faulted {
        instruction: u64,
        frame: u64,
    },
}

pub struct Process {
    child: Child,
    pub(crate) memory: Memory,
    state: State,
}

impl Process {
    /// The process lives no longer than the calling thread.
    pub(crate) fn new(program: &File, memory: Memory, cpu: Option<usize>) -> Result<Self, Error> {
        let child = spawn::spawn(program, &memory.file, cpu)?;
        // SAFETY: the request takes a number. Without it a run is only slower.
        unsafe {
            libc::ioctl(
                child.listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
        let mut process = Self { child, memory, state: State::Stopped };
        let mut tick = Tick::new().step("make a timer")?;
        tick.start().step("start a timer")?;
        process.await_lockdown().step("lock down a process")?;
        Ok(process)
    }

    /// Waits for the first yield. Only the host's trampoline runs until then, so its report is true.
    fn await_lockdown(&mut self) -> io::Result<()> {
        let notice = self.receive(Instant::now() + PATIENCE).map_err(|error| match error {
            Errno::ETIMEDOUT => io::Error::other("it never got ready"),
            _ => io::Error::other("it was killed, or a seccomp profile denies its yield, getppid"),
        })?;
        let [status, call, ..] = notice.data.args;
        match status as i32 {
            0 => {
                self.state = State::Yielded(notice.id);
                Ok(())
            }
            signal @ 1.. => Err(io::Error::other(format!("it got signal {signal}"))),
            negated => {
                let cause = io::Error::from_raw_os_error(-negated);
                Err(io::Error::other(format!("system call {call} failed: {cause}")))
            }
        }
    }

    fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> nix::Result<()> {
        // SAFETY: each caller passes the structure that its request takes.
        Errno::result(unsafe { libc::ioctl(self.child.listener.as_raw_fd(), request, argument) })
            .map(drop)
    }

    /// Waits for the next notification. At the first tick past `deadline` the error is `ETIMEDOUT`.
    fn receive(&self, deadline: Instant) -> nix::Result<libc::seccomp_notif> {
        loop {
            // SAFETY: the structure is all integers, and the kernel wants it zeroed.
            let mut notice: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            match self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice) {
                Ok(()) => return Ok(notice),
                Err(Errno::EINTR | Errno::ENOENT) if !self.child.has_ended() => {}
                Err(error) => return Err(error),
            }
            if Instant::now() >= deadline {
                return Err(Errno::ETIMEDOUT);
            }
        }
    }

    /// Waits for the trampoline to report, until the first tick past `deadline`.
    fn await_report(&mut self, deadline: Instant) -> Option<Outcome> {
        let notice = match self.receive(deadline) {
            Ok(notice) => notice,
            Err(Errno::ETIMEDOUT) => return None,
            Err(_) => return Some(Outcome::Faulted(Fault::Lost)),
        };
        let [signal, address, instruction, frame, ..] = notice.data.args;
        if signal == 0 {
            self.state = State::Yielded(notice.id);
            return Some(Outcome::Yielded);
        }
        let (fault, instruction) = lockdown::fault(signal as i32, address, instruction);
        self.state = State::Faulted { instruction, frame };
        Some(Outcome::Faulted(fault))
    }

    fn signal(&self, signal: Signal) {
        // This fails only if the process has ended, which `await_report` finds out.
        let _ = signal::kill(self.child.pid, signal);
    }

    fn cpu_time(&self) -> Duration {
        ClockId::pid_cpu_clock_id(self.child.pid).map_or(Duration::ZERO, clock::read)
    }
}

impl Sandbox for Process {
    fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.memory.mailbox
    }

    fn is_lost(&mut self) -> bool {
        // The first question is the cheaper. A process that someone stopped also withdraws its yield.
        let State::Yielded(mut id) = self.state else { return self.child.has_ended() };
        self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id).is_err() && self.child.has_ended()
    }

    fn run(&mut self, budget: Duration) -> Outcome {
        let deadline = Instant::now() + budget;
        // Only a guest that was preempted before is worth the system calls that time it.
        let mut cpu_before = None;
        loop {
            match self.state {
                State::Yielded(id) => {
                    self.memory.set_clock();
                    let mut reply = libc::seccomp_notif_resp { id, val: 0, error: 0, flags: 0 };
                    match self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) {
                        Ok(()) => break,
                        Err(Errno::EINTR) => {}
                        // Someone stopped or froze the process, so it makes the same yield anew.
                        Err(_) => {
                            self.signal(Signal::SIGCONT);
                            self.state = State::Stopped;
                            match self.await_report(deadline + budget) {
                                Some(Outcome::Yielded) => {}
                                Some(_) => return Outcome::Faulted(Fault::Lost),
                                // It needs more time, and none of the guest runs before that yield.
                                None => return Outcome::Preempted(Duration::ZERO),
                            }
                        }
                    }
                }
                State::Stopped => {
                    cpu_before = Some(self.cpu_time());
                    self.signal(Signal::SIGCONT);
                    break;
                }
                State::Faulted { .. } => return Outcome::Faulted(Fault::Lost),
            }
        }
        self.state = State::Stopped;
        self.await_report(deadline).unwrap_or_else(|| {
            self.signal(Signal::SIGSTOP);
            Outcome::Preempted(
                cpu_before.map_or(Duration::ZERO, |before| self.cpu_time().saturating_sub(before)),
            )
        })
    }

    fn crash_report(&mut self, fault: Fault) -> Crash {
        if matches!(self.state, State::Stopped) && fault != Fault::Lost {
            // The trampoline's handler reports the registers before any more of the guest runs.
            self.signal(lockdown::PROBE);
            self.signal(Signal::SIGCONT);
            self.await_report(Instant::now() + Duration::from_millis(25));
        }
        let frames = match self.state {
            State::Faulted { instruction, frame } => self.memory.backtrace(instruction, frame),
            _ => Default::default(),
        };
        Crash { fault, stage: self.memory.stage(), frames }
    }

    fn recycle(&mut self) -> bool {
        matches!(self.state, State::Yielded(_)) && self.memory.reset().is_ok()
    }

    fn size(&self) -> usize {
        self.memory.size
    }

    fn measure(&mut self) {
        let _ = self.memory.measure();
    }

    fn changes(&mut self, keep: LineVisitor) -> bool {
        matches!(self.state, State::Yielded(_)) && self.memory.changes(keep).is_ok()
    }

    fn patch(&mut self, offset: u32, line: &[u8; LINE]) {
        self.memory.patch(offset, line);
    }
}
