//! The `process` isolation: a process that maps only its image and its memory, and whose guest can
//! make one system call: the *yield*, by which it gives the processor back. `spawn` starts the
//! process, `lockdown` builds what it executes, and `filters` has its seccomp filters.
//!
//! A yield reaches the host as a seccomp notification, and the host's answer resumes the guest,
//! which lets the two swap on one core. The trampoline, which is the host's code in the sandbox,
//! reports a fault through the same call, in its arguments. The host preempts with SIGSTOP.
//!
//! The answer is 0 to run the guest. To have the trampoline remap a shared snapshot's pages (see
//! `copies`), the answer is the sandbox's *key*: a random number without which the filter forbids
//! those calls. The trampoline clears the key before any guest code runs.

mod copies;
mod filters;
pub(crate) mod lockdown;
mod spawn;

use super::{Outcome, Sandbox};
use crate::arena::{LINE, LineVisitor};
use crate::error::{Error, Step};
use crate::fault::FaultSite;
use crate::memory::Memory;
use crate::memory::file::MemoryFile;
use crate::memory::snapshot::Snapshot;
use crate::slice::{self, Slice, Stop};
use crate::{Crash, Fault, Tick, clock};
use bytemuck::Zeroable;
use copies::{Copies, MAX_REMAPS, Remap};
use mma::Mailbox;
use mma::abi::{self, PAGE};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{self, Signal};
use nix::time::ClockId;
use spawn::Child;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`: from Linux 6.6, each side is woken on the core that the
/// other is leaving.
const SYNC_WAKE_UP: libc::c_ulong = 1;
/// How long a new process gets to lock itself down and yield.
const BOOT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a stopped guest gets to answer `lockdown::PROBE`.
const PROBE_TIMEOUT: Duration = Duration::from_millis(25);
/// How long one slice waits for the trampoline's remappings, in milliseconds.
const REMAP_WAIT_MS: u8 = 1;

enum State {
    /// Blocked in the notification `id`, whose second argument was `receipt`.
    Yielded { id: u64, receipt: u64 },
    /// The trampoline was told to remap, and will yield with this receipt once it has.
    Remapping { receipt: u64 },
    /// Not known to be in a yield: preempted, or running while the host waits for it.
    Stopped,
    /// The trampoline reported a fault, with this instruction pointer and frame pointer.
    Faulted { instruction: u64, frame: u64 },
}

/// One `process` sandbox.
pub struct Process {
    child: Child,
    pub(crate) memory: Memory<Copies>,
    state: State,
    key: u64,
    /// `recycle` has reset the memory, and waits only for the last remappings.
    is_memory_reset: bool,
}

fn remap_address(index: usize) -> usize {
    lockdown::REMAP_LIST + index * size_of::<Remap>()
}

/// A random key. It is positive, because 0 and negative answers mean other things.
fn new_key() -> nix::Result<u64> {
    let mut key = 0_u64;
    // SAFETY: the call writes at most the bytes of `key`.
    Errno::result(unsafe { libc::getrandom((&raw mut key).cast(), size_of_val(&key), 0) })?;
    Ok(key >> 1 | 1)
}

impl Process {
    /// Starts a process and waits until it is locked down. It lives no longer than the calling
    /// thread.
    pub(crate) fn new(
        program: &File,
        memory_size: usize,
        snapshot: Arc<Snapshot>,
        cpu: Option<usize>,
    ) -> Result<Self, Error> {
        const MAKE_MEMORY: &str = "make a sandbox's memory";
        let file = MemoryFile::new(memory_size, Copies::room(&snapshot)).step(MAKE_MEMORY)?;
        let copies = Copies::new(&snapshot, memory_size);
        let memory = Memory::new(file, snapshot.clone(), copies).step(MAKE_MEMORY)?;
        let key = new_key().step("make a key")?;
        lockdown::put_own_calls(&memory.file, snapshot.shared_size(), key);
        let shared_file = snapshot.shared.as_ref().map(|shared| &shared.file);
        let child = spawn::spawn(program, &memory.file.file, shared_file, cpu)?;
        // If the kernel lacks this flag, runs are only slower.
        // SAFETY: the request takes a number.
        unsafe {
            libc::ioctl(
                child.listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
        let mut process =
            Self { child, memory, state: State::Stopped, key, is_memory_reset: false };
        let mut tick = Tick::new().step("make a timer")?;
        tick.start().step("start a timer")?;
        process.await_lockdown().step("lock down a process")?;
        // The filter, which has the key.
        process.memory.file.write(lockdown::OWN_CALLS, [0_u64; PAGE / 8]);
        process.map_snapshot(&snapshot).step("map the snapshot")?;
        Ok(process)
    }

    /// Has the trampoline put a shared snapshot in place.
    fn map_snapshot(&mut self, snapshot: &Snapshot) -> nix::Result<()> {
        let Some(shared) = &snapshot.shared else { return Ok(()) };
        let deadline = Instant::now() + BOOT_TIMEOUT;
        let is_mapped = slice::finish(|_| {
            if Instant::now() < deadline { self.apply_remaps() } else { Err(Stop::Failed) }
        });
        if !is_mapped {
            return Err(Errno::ENOMEM);
        }
        // The trampoline has touched the first global, so the snapshot may hide a page of the file.
        shared.extents.first().map_or(Ok(()), |first| self.memory.file.free(first.pages.clone()))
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
        if signal == 0 && notification.data.instruction_pointer == lockdown::sites().resume {
            self.state = State::Yielded { id: notification.id, receipt: address };
            return Outcome::Yielded;
        }
        let FaultSite { fault, instruction } = lockdown::fault(signal as i32, address, instruction);
        self.state = State::Faulted { instruction, frame };
        Outcome::Faulted(fault)
    }

    /// If a notification reports the guest's first write to a shared page, copies that page and lets
    /// the guest carry on. Returns whether it did.
    fn copy_on_write(&mut self, notification: &libc::seccomp_notif) -> nix::Result<bool> {
        let Some(copies) = &mut self.memory.copies else { return Ok(false) };
        let [signal, address, instruction, ..] = notification.data.args;
        // The key must go only to the code after the handler's report. A jump into the snapshot
        // faults too, and would go on doing so.
        if notification.data.instruction_pointer != lockdown::sites().faulted
            || signal != libc::SIGSEGV as u64
            || instruction >= abi::STACK as u64
        {
            return Ok(false);
        }
        let Some(remap) = copies.on_fault(&self.memory.file, address as usize)? else {
            return Ok(false);
        };
        self.memory.file.write(lockdown::FAULT_REMAP, remap);
        let _ = self.answer(notification.id, self.key);
        Ok(true)
    }

    /// Waits for the trampoline to report a yield or a fault. Returns `None` at the first tick, or
    /// copy on write, past `deadline`.
    fn await_report(&mut self, deadline: Instant) -> Option<Outcome> {
        loop {
            let notification = match self.receive(deadline) {
                Ok(notification) => notification,
                Err(Errno::ETIMEDOUT) => return None,
                Err(_) => return Some(Outcome::Faulted(Fault::Lost)),
            };
            match self.copy_on_write(&notification) {
                Ok(false) => return Some(self.note(&notification)),
                Ok(true) if Instant::now() >= deadline => return None,
                Ok(true) => {}
                Err(_) => return Some(Outcome::Faulted(Fault::Lost)),
            }
        }
    }

    /// The remappings that the trampoline must do before the guest runs again.
    fn pending_remaps(&self) -> &[Remap] {
        self.memory.copies.as_ref().map_or(&[], |copies| &copies.remaps)
    }

    /// Has the trampoline do the pending remappings. This needs no tick.
    fn apply_remaps(&mut self) -> Result<(), Stop> {
        while !self.pending_remaps().is_empty() {
            match self.state {
                State::Yielded { id, receipt } => {
                    // A yield that is merely repeated has the old receipt.
                    let receipt = receipt.wrapping_add(1);
                    let end = Remap { len: receipt as usize, ..Remap::zeroed() };
                    for (index, remap) in self.pending_remaps().iter().chain([&end]).enumerate() {
                        self.memory.file.write(remap_address(index), *remap);
                    }
                    if self.answer(id, self.key).is_err() {
                        self.signal(Signal::SIGCONT);
                    }
                    self.state = State::Remapping { receipt };
                }
                State::Remapping { receipt } => self.await_remaps(receipt)?,
                State::Stopped | State::Faulted { .. } => return Err(Stop::Failed),
            }
        }
        Ok(())
    }

    /// Waits briefly for the trampoline's yield, and clears the remappings if it has `receipt`.
    fn await_remaps(&mut self, receipt: u64) -> Result<(), Stop> {
        let mut listener = [PollFd::new(self.child.listener.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut listener, REMAP_WAIT_MS);
        let is_ready = listener[0].revents().is_some_and(|it| it.contains(PollFlags::POLLIN));
        let Some(Ok(notification)) = is_ready.then(|| self.receive(Instant::now())) else {
            self.signal(Signal::SIGCONT); // in case it was stopped from outside
            return Err(if self.child.has_ended() { Stop::Failed } else { Stop::SliceEnded });
        };
        if self.note(&notification) != Outcome::Yielded {
            return Err(Stop::Failed);
        }
        if notification.data.args[1] == receipt
            && let Some(copies) = &mut self.memory.copies
        {
            // The list would tell the next client which pages the last ones wrote.
            for index in 0..=copies.remaps.len() {
                self.memory.file.write(remap_address(index), Remap::zeroed());
            }
            copies.remaps.clear();
        }
        Ok(())
    }

    /// Fails unless the guest has yielded and has nothing pending.
    fn come_to_rest(&mut self) -> Result<(), Stop> {
        self.apply_remaps()?;
        if matches!(self.state, State::Yielded { .. }) { Ok(()) } else { Err(Stop::Failed) }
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
        match self.apply_remaps() {
            Ok(()) => {}
            Err(Stop::SliceEnded) => return Outcome::Preempted(Duration::ZERO),
            Err(Stop::Failed) => return Outcome::Faulted(Fault::Lost),
        }
        let deadline = Instant::now() + budget;
        // Reading the CPU clock takes system calls, so only a guest that was preempted is timed.
        let mut cpu_before = None;
        loop {
            match self.state {
                State::Yielded { id, .. } => {
                    self.memory.file.set_clock();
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
                    cpu_before = Some(self.cpu_time());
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

    fn patch(&mut self, offset: u32, line: &[u8; LINE], slice: &mut Slice) -> Result<(), Stop> {
        if matches!(self.state, State::Remapping { .. })
            || self.pending_remaps().len() > MAX_REMAPS / 4
        {
            self.apply_remaps()?;
        }
        self.memory.patch(offset, line, slice)
    }
}
