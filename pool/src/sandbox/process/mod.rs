//! The `process` isolation: a process that maps only its image and its memory, and whose guest can
//! make one system call: the *yield*, by which it gives the processor back. `spawn` starts the
//! process, `lockdown` builds what it executes, and `filters` has its seccomp filters.
//! `copies`, `orders` and `remapping` are for a shared snapshot, and `traps` is for a program.
//!
//! A yield reaches the host as a seccomp notification, and the host's answer resumes the guest,
//! which lets the two swap on one core. The trampoline, which is the host's code in the sandbox,
//! reports a fault through the same call, in its arguments. The host preempts with SIGSTOP.

mod chunks;
mod copies;
mod debugging;
mod filters;
pub(crate) mod leaving;
pub(crate) mod lockdown;
mod orders;
mod remapping;
mod spawn;
#[cfg(test)]
mod tests;
mod traps;

use super::{Outcome, Sandbox};
use crate::arena::{LINE, LineVisitor};
use crate::error::{Error, Step};
use crate::fault::FaultSite;
use crate::memory::Memory;
use crate::memory::file::MemoryFile;
use crate::memory::snapshot::Snapshot;
use crate::program::sealed_executable;
use crate::slice::{Slice, Stop};
use crate::{Crash, Fault, Files, Layout, Tick, clock};
use copies::{Copies, MAX_CHANGED};
use lockdown::Sites;
use mma::Mailbox;
use mma::abi::PAGE;
use nix::errno::Errno;
use nix::sys::signal::{self, Signal};
use nix::time::ClockId;
use orders::{MAX_REMAPS, Remap};
use spawn::{Child, Options};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use traps::Interrupts;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`: from Linux 6.6, each side is woken on the core that the
/// other is leaving.
const SYNC_WAKE_UP: libc::c_ulong = 1;
/// How long a new process gets to lock itself down and yield.
const BOOT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a stopped guest gets to answer `lockdown::PROBE`.
const PROBE_TIMEOUT: Duration = Duration::from_millis(25);
enum State {
    /// Blocked in the notification `id`, whose second argument was `receipt`.
    Yielded { id: u64, receipt: u64 },
    /// The trampoline was told to remap, and will yield with this receipt once it has.
    Remapping { receipt: u64, since: Instant },
    /// Not known to be in a yield: preempted, or running while the host waits for it.
    Stopped,
    /// The trampoline reported a fault, with this instruction pointer and frame pointer.
    Faulted { instruction: u64, frame: u64 },
}

/// What all the processes of one group have in common.
pub struct ProcessConfig {
    executable: File,
    memory_size: usize,
    sites: Sites,
    /// `None` unless the guest is a program.
    files: Option<Arc<Files>>,
    /// Whether the host's user may attach a debugger. Such a process is never stopped, since the
    /// debugger would be told of each signal. It runs on beside the worker instead.
    is_debuggable: bool,
}

impl ProcessConfig {
    /// `executable` is from `lockdown::executable`.
    pub(crate) fn new(
        executable: &[u8],
        memory_size: usize,
        files: Option<Arc<Files>>,
    ) -> Result<Self, Error> {
        let sites = lockdown::sites(if files.is_some() { Layout::Linux } else { Layout::Stages });
        Ok(Self {
            executable: sealed_executable(executable)?,
            memory_size,
            sites,
            files,
            is_debuggable: false,
        })
    }

    /// Like `new` for stages, but the executable is written to `path`, with the symbols of `image_file`.
    pub(crate) fn debuggable(
        executable: Vec<u8>,
        memory_size: usize,
        image_file: Option<&[u8]>,
        path: &Path,
    ) -> Result<Self, Error> {
        let executable = debugging::store(executable, image_file, path)?;
        let sites = lockdown::sites(Layout::Stages);
        Ok(Self { executable, memory_size, sites, files: None, is_debuggable: true })
    }
}

/// One `process` sandbox.
pub struct Process {
    child: Child,
    pub(crate) memory: Memory<Copies>,
    state: State,
    key: u64,
    sites: Sites,
    /// The orders that the trampoline has been given, and may not have carried out yet.
    remaps: Vec<Remap>,
    interrupts: Interrupts,
    is_debuggable: bool,
    /// `recycle` has reset the memory, and waits only for the last remappings.
    is_memory_reset: bool,
}

impl Process {
    /// Starts a process and waits until it is locked down. It lives no longer than the calling
    /// thread.
    pub(crate) fn new(
        config: &ProcessConfig,
        snapshot: Arc<Snapshot>,
        cpu: Option<usize>,
    ) -> Result<Self, Error> {
        let &ProcessConfig { ref executable, memory_size, sites, ref files, is_debuggable } =
            config;
        const MAKE_MEMORY: &str = "make a sandbox's memory";
        let file = MemoryFile::new(memory_size, Copies::room(&snapshot)).step(MAKE_MEMORY)?;
        let copies = Copies::new(&snapshot, memory_size);
        let memory = Memory::new(file, snapshot.clone(), copies).step(MAKE_MEMORY)?;
        let key = remapping::new_key().step("make a key")?;
        lockdown::put_own_calls(&memory.file, config, snapshot.shared_size(), key);
        let shared_file = snapshot.shared.as_ref().map(|shared| &shared.file);
        let child = spawn::spawn(
            executable,
            &memory.file.file,
            shared_file,
            files.as_ref().map(|files| &files.file),
            Options { cpu, is_debuggable },
        )?;
        // If the kernel lacks this flag, runs are only slower.
        // SAFETY: the request takes a number.
        unsafe {
            libc::ioctl(
                child.listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
        let has_remaps = shared_file.is_some() || files.is_some();
        let mut process = Self {
            child,
            memory,
            state: State::Stopped,
            key,
            sites,
            remaps: Vec::with_capacity(if has_remaps { MAX_REMAPS } else { 0 }),
            interrupts: Interrupts::default(),
            is_debuggable,
            is_memory_reset: false,
        };
        let mut tick = Tick::new().step("make a timer")?;
        tick.start().step("start a timer")?;
        process.await_lockdown().step("lock down a process")?;
        // The filter, which has the key.
        process.memory.file.write(lockdown::OWN_CALLS, [0_u64; PAGE / 8]);
        process.map_snapshot(&snapshot).step("map the snapshot")?;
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
                self.state = State::Yielded { id: notification.id, receipt: call };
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

    /// Answers the notification `id`. This fails if the process was stopped or frozen from outside,
    /// which withdraws its notification. Once it continues, it repeats the same call.
    fn answer(&self, id: u64, value: u64) -> nix::Result<()> {
        let mut answer = libc::seccomp_notif_resp { id, val: value as i64, error: 0, flags: 0 };
        loop {
            match self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) {
                Err(Errno::EINTR) => {}
                result => return result,
            }
        }
    }

    /// Records a notification in `state`, as a yield or a fault.
    fn note(&mut self, notification: &libc::seccomp_notif) -> Outcome {
        let [signal, address, instruction, frame, ..] = notification.data.args;
        if signal == 0 && notification.data.instruction_pointer == self.sites.resume {
            self.state = State::Yielded { id: notification.id, receipt: address };
            return Outcome::Yielded;
        }
        let FaultSite { fault, instruction } = lockdown::fault(signal as i32, address, instruction);
        self.state = State::Faulted { instruction, frame };
        Outcome::Faulted(fault)
    }

    /// Waits for the trampoline to report a yield or a fault. Returns `None` at the first tick, or
    /// fault that the guest survives, past `deadline`.
    fn await_report(&mut self, deadline: Instant) -> Option<Outcome> {
        loop {
            let notification = match self.receive(deadline) {
                Ok(notification) => notification,
                Err(Errno::ETIMEDOUT) => return None,
                Err(_) => return Some(Outcome::Faulted(Fault::Lost)),
            };
            let is_handled = match self.sites.layout {
                Layout::Stages => self.copy_on_write(&notification).map_err(|_| Fault::Lost),
                Layout::Linux => self.on_trap(&notification),
            };
            match is_handled {
                Ok(false) => return Some(self.note(&notification)),
                Ok(true) if Instant::now() >= deadline => return None,
                Ok(true) => {}
                Err(fault) => {
                    self.state = State::Faulted { instruction: 0, frame: 0 };
                    return Some(Outcome::Faulted(fault));
                }
            }
        }
    }

    /// Fails unless the guest has yielded and has nothing pending.
    fn come_to_rest(&mut self) -> Result<(), Stop> {
        self.apply_remaps()?;
        if matches!(self.state, State::Yielded { .. }) { Ok(()) } else { Err(Stop::Failed) }
    }

    fn signal(&self, signal: Signal) {
        if self.is_debuggable && matches!(signal, Signal::SIGSTOP | Signal::SIGCONT) {
            return;
        }
        // This fails only if the process has ended, which `await_report` finds out.
        let _ = signal::kill(self.child.pid, signal);
    }

    fn cpu_time(&self) -> Duration {
        ClockId::pid_cpu_clock_id(self.child.pid).map_or(Duration::ZERO, clock::read)
    }
}

impl Sandbox for Process {
    fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.memory.file.mailbox
    }

    fn is_lost(&mut self) -> bool {
        let State::Yielded { mut id, .. } = self.state else { return self.child.has_ended() };
        // A valid notification proves the process alive, and is cheaper to check than `has_ended`.
        // An invalid one proves nothing: a process that was stopped from outside also withdraws its
        // yield.
        self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id).is_err() && self.child.has_ended()
    }

    fn run(&mut self, budget: Duration) -> Outcome {
        if let Err(fault) = self.memory.prepare_to_run() {
            return Outcome::Faulted(fault);
        }
        if !matches!(self.state, State::Stopped) {
            match self.apply_remaps() {
                Ok(()) => {}
                Err(Stop::SliceEnded) => return Outcome::Preempted(Duration::ZERO),
                Err(Stop::Failed) => return Outcome::Faulted(Fault::Lost),
            }
        }
        let deadline = Instant::now() + budget;
        // Reading the CPU clock takes system calls, so only a guest that was preempted is timed.
        let mut cpu_before = None;
        loop {
            match self.state {
                State::Yielded { id, .. } => {
                    self.memory.file.prepare_entry();
                    if self.answer(id, 0).is_ok() {
                        break;
                    }
                    self.signal(Signal::SIGCONT);
                    self.state = State::Stopped;
                    match self.await_report(deadline + budget) {
                        Some(Outcome::Yielded) => {}
                        Some(_) => return Outcome::Faulted(Fault::Lost),
                        // The repeated yield is late. No guest code runs before it, so none is
                        // charged.
                        None => return Outcome::Preempted(Duration::ZERO),
                    }
                }
                State::Stopped => {
                    let now = *cpu_before.insert(self.cpu_time());
                    if self.sites.layout == Layout::Linux {
                        self.interrupt_if_due(now);
                    }
                    self.signal(Signal::SIGCONT);
                    break;
                }
                State::Remapping { .. } | State::Faulted { .. } => {
                    return Outcome::Faulted(Fault::Lost);
                }
            }
        }
        self.state = State::Stopped;
        if let Some(outcome) = self.await_report(deadline) {
            return outcome;
        }
        self.signal(Signal::SIGSTOP);
        self.memory.measure_if_limited();
        let used =
            cpu_before.map_or(Duration::ZERO, |before| self.cpu_time().saturating_sub(before));
        Outcome::Preempted(used)
    }

    fn crash_report(&mut self, fault: Fault) -> Crash {
        if self.sites.layout == Layout::Linux {
            return Crash { fault, stage: 0, frames: Default::default() };
        }
        if matches!(self.state, State::Stopped) && fault != Fault::Lost {
            // The trampoline's handler reports the registers before any more of the guest runs.
            self.signal(lockdown::PROBE);
            self.signal(Signal::SIGCONT);
            self.await_report(Instant::now() + PROBE_TIMEOUT);
        }
        let frames = match self.state {
            State::Faulted { instruction, frame } => self.memory.file.backtrace(instruction, frame),
            _ => Default::default(),
        };
        Crash { fault, stage: self.memory.file.stage(), frames }
    }

    fn recycle(&mut self, slice: &mut Slice) -> Result<(), Stop> {
        self.come_to_rest()?;
        if !self.is_memory_reset {
            self.memory.reset(slice)?;
            self.is_memory_reset = true;
        }
        self.apply_remaps()?;
        self.is_memory_reset = false;
        Ok(())
    }

    fn free_memory(&mut self, slice: &mut Slice) -> Result<(), Stop> {
        self.memory.free(slice)
    }

    fn size(&self) -> usize {
        self.memory.size()
    }

    fn measure(&mut self) {
        let _ = self.memory.measure();
    }

    fn visit_changes(
        &mut self,
        next_page: &mut u32,
        slice: &mut Slice,
        visit: LineVisitor,
    ) -> Result<(), Stop> {
        self.come_to_rest()?;
        self.memory.visit_changes(next_page, slice, visit)
    }

    fn patch(&mut self, address: usize, line: &[u8; LINE], slice: &mut Slice) -> Result<(), Stop> {
        if matches!(self.state, State::Remapping { .. })
            || self.memory.copies.as_ref().is_some_and(|it| it.changed.len() > MAX_CHANGED / 4)
        {
            self.apply_remaps()?;
        }
        self.memory.patch(address, line, slice)
    }
}
