//! Signals: their actions, and sending and delivering them. They come only from the program itself,
//! from its faults and timers, and from the layer.

use super::ThreadId;
use crate::host::abi::Trap;
use crate::kernel::Kernel;
use crate::process::Ending;
use crate::{Errno, Result, require};
use alloc::vec::Vec;
use linux_raw_sys::general::*;

/// Signal `n` is bit `n - 1`.
pub type SignalSet = u64;

pub const fn bit(signal: u32) -> SignalSet {
    1 << (signal - 1)
}

pub(super) const UNBLOCKABLE: SignalSet = bit(SIGKILL) | bit(SIGSTOP);
/// Nothing could continue a stopped program, so the signals that stop one are among these.
const IGNORED_BY_DEFAULT: SignalSet = bit(SIGCHLD)
    | bit(SIGCONT)
    | bit(SIGURG)
    | bit(SIGWINCH)
    | bit(SIGSTOP)
    | bit(SIGTSTP)
    | bit(SIGTTIN)
    | bit(SIGTTOU);
pub(super) const DEFAULT: usize = 0;
const IGNORE: usize = 1;
const MAX_QUEUED: usize = 4096;
pub const SIGNALFD_RECORD_SIZE: usize = 128;

/// The start of a `siginfo_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SignalInfo {
    pub signal: u32,
    errno: i32,
    pub code: i32,
    /// A fault's address; or the sender's pid and uid, or a timer's id, and then a value.
    pub details: [usize; 2],
}

impl SignalInfo {
    pub fn new(signal: u32, code: i32, details: [usize; 2]) -> Self {
        Self { signal, errno: 0, code, details }
    }

    /// A `struct signalfd_siginfo`.
    pub fn signalfd_record(self) -> [u8; SIGNALFD_RECORD_SIZE] {
        let [pid, uid, low, high]: [u32; 4] = bytemuck::cast(self.details);
        let mut words = [0; SIGNALFD_RECORD_SIZE / 4];
        words[..5].copy_from_slice(&[self.signal, 0, self.code as u32, pid, uid]);
        // The value, as an integer and as a pointer.
        words[11..14].copy_from_slice(&[low, low, high]);
        bytemuck::cast(words)
    }

    /// The whole `siginfo_t`.
    pub(super) fn padded(self) -> [usize; 16] {
        let mut words = [0; 16];
        let head = [self.signal as usize, self.code as u32 as usize];
        words[..4].copy_from_slice([head, self.details].as_flattened());
        words
    }
}

/// The kernel's `struct sigaction`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Action {
    pub handler: usize,
    pub flags: u64,
    pub restorer: usize,
    pub mask: SignalSet,
}

impl Action {
    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }
}

/// A `stack_t`. A size of 0 is no stack.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct SignalStack {
    pub start: usize,
    pub flags: u32,
    pub size: usize,
}

impl SignalStack {
    pub fn contains(&self, stack_pointer: usize) -> bool {
        stack_pointer > self.start && stack_pointer - self.start <= self.size
    }

    /// As the program is to see it.
    pub fn described(self, stack_pointer: usize) -> Self {
        let in_use = if self.contains(stack_pointer) { SS_ONSTACK } else { 0 };
        Self { flags: if self.size == 0 { SS_DISABLE } else { in_use }, ..self }
    }
}

#[derive(Default)]
pub(super) struct ThreadSignals {
    pub blocked: SignalSet,
    /// What was blocked before a call such as `ppoll` put its own set in force.
    pub blocked_before_call: Option<SignalSet>,
    pub pending: Vec<SignalInfo>,
    pub stack: SignalStack,
}

impl ThreadSignals {
    /// Undoes `block_signals_during_call`. Returns false if there was nothing to undo.
    pub fn restore_blocked(&mut self) -> bool {
        self.blocked_before_call.take().map(|blocked| self.blocked = blocked).is_some()
    }
}

pub struct Signals {
    pub(super) actions: [Action; _NSIG as usize],
    /// For the process as a whole.
    pub(super) pending: Vec<SignalInfo>,
}

impl Default for Signals {
    fn default() -> Self {
        Self { actions: [Action::default(); _NSIG as usize], pending: Vec::new() }
    }
}

impl Signals {
    pub(super) fn action(&self, signal: u32) -> Action {
        self.actions[signal as usize - 1]
    }

    pub fn has_handler(&self, signal: u32) -> bool {
        self.action(signal).handler > IGNORE
    }

    pub(super) fn is_ignored(&self, signal: u32) -> bool {
        match self.action(signal).handler {
            DEFAULT => IGNORED_BY_DEFAULT & bit(signal) != 0,
            handler => handler == IGNORE,
        }
    }

    /// For `execve`.
    pub fn forget_handlers(&mut self) {
        for action in self.actions.iter_mut().filter(|action| action.handler != IGNORE) {
            *action = Action::default();
        }
    }
}

impl Kernel {
    /// Sends a signal to the thread `tid`, or with 0 to the process. The signal 0 only checks that.
    pub fn send_signal(&mut self, info: SignalInfo, tid: u32) -> Result {
        require(info.signal <= _NSIG, Errno::EINVAL)?;
        let threads = &mut self.threads;
        let target = (tid != 0).then(|| threads.with_tid(tid).ok_or(Errno::ESRCH)).transpose()?;
        if info.signal == 0 {
            return Ok(0);
        }
        let signal = bit(info.signal);
        let takes = |id: &ThreadId| {
            let thread = &threads.all[*id];
            thread.signals.blocked & !thread.call.awaited_signals & signal == 0
        };
        // As on Linux, the main thread gets a signal for the process if it can.
        let taker = match target {
            Some(id) => Some(id).filter(takes),
            None => threads.all.iter().map(|(id, _)| id).find(takes),
        };
        let is_blocked = taker.is_none_or(|id| threads.all[id].signals.blocked & signal != 0);
        if !is_blocked && self.signals.is_ignored(info.signal) {
            return Ok(0);
        }
        let pending = match target.or(taker.filter(|_| !is_blocked)) {
            Some(id) => &mut threads.all[id].signals.pending,
            None => &mut self.signals.pending,
        };
        let queues = info.signal >= SIGRTMIN && info.code != SI_TIMER;
        if queues || pending.iter().all(|other| other.signal != info.signal) {
            require(pending.len() < MAX_QUEUED, Errno::EAGAIN)?;
            pending.push(info);
        }
        match taker {
            Some(id) => threads.wake(id),
            None => self.notify_signal_files(),
        }
        Ok(0)
    }

    pub fn do_all_threads_block(&self, signal: u32) -> bool {
        self.threads.all.iter().all(|(_, thread)| thread.signals.blocked & bit(signal) != 0)
    }

    pub fn signal_process(&mut self, signal: u32) {
        let _ = self.send_signal(SignalInfo::new(signal, SI_KERNEL as i32, [0; 2]), 0);
    }

    /// Gives the running thread the signal for a fault, which ends the program if it cannot handle
    /// that.
    pub fn signal_fault(&mut self, trap: Trap) {
        let signal = trap.signal as u32;
        let is_blocked = self.threads.current().signals.blocked & bit(signal) != 0;
        if is_blocked || !self.signals.has_handler(signal) {
            let _ = self.exit(Ending::Fault(trap));
            return;
        }
        let (code, address) = match signal {
            SIGSEGV if self.memory.is_mapped(trap.address) => (SEGV_ACCERR, trap.address),
            SIGSEGV => (SEGV_MAPERR, trap.address),
            SIGBUS => (BUS_ADRERR, trap.address),
            SIGFPE => (FPE_INTDIV, trap.instruction),
            SIGILL => (ILL_ILLOPN, trap.instruction),
            _ => (SI_KERNEL, 0),
        };
        self.enter_handler(SignalInfo::new(signal, code as i32, [address, 0]), Some(trap));
    }

    /// The lowest pending signal of `wanted` for the running thread, and whether it is the process's.
    fn next_signal(&mut self, wanted: SignalSet) -> Option<(usize, bool)> {
        let lowest = |pending: &[SignalInfo]| {
            let candidates =
                pending.iter().enumerate().filter(|(_, it)| wanted & bit(it.signal) != 0);
            candidates.min_by_key(|(_, info)| info.signal).map(|(index, _)| index)
        };
        let own = lowest(&self.threads.current().signals.pending).map(|index| (index, false));
        own.or_else(|| Some((lowest(&self.signals.pending)?, true)))
    }

    fn pending(&mut self, is_the_processes: bool) -> &mut Vec<SignalInfo> {
        if is_the_processes {
            &mut self.signals.pending
        } else {
            &mut self.threads.current().signals.pending
        }
    }

    pub fn has_pending_signal(&mut self, wanted: SignalSet) -> bool {
        self.threads.is_running() && self.next_signal(wanted).is_some()
    }

    pub fn take_signal(&mut self, wanted: SignalSet) -> Option<SignalInfo> {
        let (index, is_the_processes) = self.next_signal(wanted)?;
        Some(self.pending(is_the_processes).remove(index))
    }

    /// If the running thread has a signal to take: whether that signal restarts a waiting call.
    pub(super) fn next_signal_restarts(&mut self) -> Option<bool> {
        let unblocked = !self.threads.current().signals.blocked;
        loop {
            let (index, is_the_processes) = self.next_signal(unblocked)?;
            let signal = self.pending(is_the_processes)[index].signal;
            if !self.signals.is_ignored(signal) {
                return Some(self.signals.action(signal).has(SA_RESTART));
            }
            self.pending(is_the_processes).remove(index);
        }
    }

    /// Acts on the running thread's signals, before it goes back to the program.
    pub fn deliver_signals(&mut self) {
        while self.threads.is_running() {
            let thread = &mut self.threads.current().signals;
            let unblocked = !thread.blocked;
            match self.take_signal(unblocked) {
                Some(info) if self.signals.has_handler(info.signal) => {
                    self.enter_handler(info, None)
                }
                Some(info) if self.signals.is_ignored(info.signal) => {}
                Some(info) => drop(self.exit(Ending::Signal(info.signal))),
                None if self.threads.current().signals.restore_blocked() => {}
                None => return,
            }
        }
    }
}
