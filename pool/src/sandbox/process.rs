//! The `process` isolation: a process that maps only its image and its memory, and whose one
//! permitted system call is the *yield*, by which the guest gives the processor back. `spawn`
//! starts it, and `lockdown` builds what it executes.
//!
//! A yield reaches the host as a seccomp notification, and the host's response resumes the guest,
//! which lets the two swap on one core. The trampoline, which is the host's code in the sandbox,
//! reports a fault through the same call, in its arguments. The host preempts with SIGSTOP.

use super::spawn::{self, Child};
use super::{Outcome, Sandbox, lockdown};
use crate::arena::{LINE, LineVisitor};
use crate::error::{Error, Step};
use crate::fault::FaultSite;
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

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`: from Linux 6.6, each side is woken on the core that the
/// other is leaving.
const SYNC_WAKE_UP: libc::c_ulong = 1;
/// How long a new process gets to lock itself down and yield.
const BOOT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a stopped guest gets to answer `lockdown::PROBE`.
const PROBE_TIMEOUT: Duration = Duration::from_millis(25);

enum State {
    /// Blocked in the notification with this id.
    Yielded(u64),
    /// Not known to be in a yield: preempted, or running while the host waits for it.
    Stopped,
    /// The trampoline reported a fault, with this instruction pointer and frame pointer.
    Faulted { instruction: u64, frame: u64 },
}

/// One `process` sandbox.
pub struct Process {
    child: Child,
    pub(crate) memory: Memory,
    state: State,
}

impl Process {
    /// Starts a process and waits until it is locked down. It lives no longer than the calling
    /// thread.
    pub(crate) fn new(program: &File, memory: Memory, cpu: Option<usize>) -> Result<Self, Error> {
        let child = spawn::spawn(program, &memory.file, cpu)?;
        // If the kernel lacks this flag, runs are only slower.
        // SAFETY: the request takes a number.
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

    /// Waits for the first yield. Only the host's trampoline has run by then, so what it reports
    /// can be trusted.
    fn await_lockdown(&mut self) -> io::Result<()> {
        let notification =
            self.receive(Instant::now() + BOOT_TIMEOUT).map_err(|error| match error {
                Errno::ETIMEDOUT => io::Error::other("it never got ready"),
                _ => io::Error::other(
                    "it was killed, or a seccomp profile denies its yield, getppid",
                ),
            })?;
        // The status is 0, a signal's number, or the negated error of the system call `call`.
        let [status, call, ..] = notification.data.args;
        match status as i32 {
            0 => {
                self.state = State::Yielded(notification.id);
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

    /// Waits for the next notification. At the first tick (the thread's periodic timer signal) past
    /// `deadline` the error is `ETIMEDOUT`.
    fn receive(&self, deadline: Instant) -> nix::Result<libc::seccomp_notif> {
        loop {
            // SAFETY: the structure is all integers, and the kernel wants it zeroed.
            let mut notification: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            match self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification) {
                Ok(()) => return Ok(notification),
                Err(Errno::EINTR | Errno::ENOENT) if !self.child.has_ended() => {}
                Err(error) => return Err(error),
            }
            if Instant::now() >= deadline {
                return Err(Errno::ETIMEDOUT);
            }
        }
    }

    /// Waits for the trampoline to report a yield or a fault. Returns `None` at the first tick past
    /// `deadline`.
    fn await_report(&mut self, deadline: Instant) -> Option<Outcome> {
        let notification = match self.receive(deadline) {
            Ok(notification) => notification,
            Err(Errno::ETIMEDOUT) => return None,
            Err(_) => return Some(Outcome::Faulted(Fault::Lost)),
        };
        let [signal, address, instruction, frame, ..] = notification.data.args;
        if signal == 0 {
            self.state = State::Yielded(notification.id);
            return Some(Outcome::Yielded);
        }
        let FaultSite { fault, instruction } = lockdown::fault(signal as i32, address, instruction);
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
        let State::Yielded(mut id) = self.state else { return self.child.has_ended() };
        // A valid notification proves the process alive, and is cheaper to check than `has_ended`.
        // An invalid one proves nothing: a process that was stopped from outside also withdraws its
        // yield.
        self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id).is_err() && self.child.has_ended()
    }

    fn run(&mut self, budget: Duration) -> Outcome {
        let deadline = Instant::now() + budget;
        // Reading the CPU clock takes system calls, so only a guest that was preempted is timed.
        let mut cpu_before = None;
        loop {
            match self.state {
                State::Yielded(id) => {
                    self.memory.set_clock();
                    let mut reply = libc::seccomp_notif_resp { id, val: 0, error: 0, flags: 0 };
                    match self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) {
                        Ok(()) => break,
                        Err(Errno::EINTR) => {}
                        // The process was stopped or frozen from outside, which withdrew its
                        // notification. Once it continues, it repeats the same yield.
                        Err(_) => {
                            self.signal(Signal::SIGCONT);
                            self.state = State::Stopped;
                            match self.await_report(deadline + budget) {
                                Some(Outcome::Yielded) => {}
                                Some(_) => return Outcome::Faulted(Fault::Lost),
                                // The yield is late. No guest code runs before it, so none is
                                // charged.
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
        if let Some(outcome) = self.await_report(deadline) {
            return outcome;
        }
        self.signal(Signal::SIGSTOP);
        let used =
            cpu_before.map_or(Duration::ZERO, |before| self.cpu_time().saturating_sub(before));
        Outcome::Preempted(used)
    }

    fn crash_report(&mut self, fault: Fault) -> Crash {
        if matches!(self.state, State::Stopped) && fault != Fault::Lost {
            // The trampoline's handler reports the registers before any more of the guest runs.
            self.signal(lockdown::PROBE);
            self.signal(Signal::SIGCONT);
            self.await_report(Instant::now() + PROBE_TIMEOUT);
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

    fn visit_changes(&mut self, visit: LineVisitor) -> bool {
        matches!(self.state, State::Yielded(_)) && self.memory.visit_changes(visit).is_ok()
    }

    fn patch(&mut self, offset: u32, line: &[u8; LINE]) {
        self.memory.patch(offset, line);
    }
}
