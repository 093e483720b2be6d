//! The system calls for signals.

use super::signals::{Action, SignalInfo, SignalSet, SignalStack, UNBLOCKABLE, bit};
use super::time::Timeout;
use crate::files::Kind;
use crate::kernel::Kernel;
use crate::{Errno, Result, WAIT_UNLESS_SIGNALLED, require};
use linux_raw_sys::general::*;

impl Kernel {
    pub fn sigaction(&mut self, signal: u32, new: usize, old: usize) -> Result {
        require((1..=_NSIG).contains(&signal), Errno::EINVAL)?;
        let previous = self.signals.action(signal);
        if let Some(action) = self.memory.read_optional::<Action>(new)? {
            require(UNBLOCKABLE & bit(signal) == 0, Errno::EINVAL)?;
            self.signals.actions[signal as usize - 1] = action;
            if self.signals.is_ignored(signal) {
                let threads = self.threads.all.iter_mut().map(|(_, it)| &mut it.signals.pending);
                for pending in threads.chain([&mut self.signals.pending]) {
                    pending.retain(|info| info.signal != signal);
                }
            }
        }
        self.memory.write_optional(old, previous)
    }

    pub fn sigprocmask(&mut self, how: u32, new: usize, old: usize) -> Result {
        let signals = &mut self.threads.current().signals;
        let previous = signals.blocked;
        if let Some(set) = self.memory.read_optional::<SignalSet>(new)? {
            let blocked = match how {
                SIG_BLOCK => previous | set,
                SIG_UNBLOCK => previous & !set,
                SIG_SETMASK => set,
                _ => return Err(Errno::EINVAL),
            };
            signals.blocked = blocked & !UNBLOCKABLE;
        }
        self.memory.write_optional(old, previous)
    }

    /// Blocks the set at `address`, unless that is null, until the running call has returned.
    pub fn block_signals_during_call(&mut self, address: usize) -> Result<()> {
        let signals = &mut self.threads.current().signals;
        if let Some(set) = self.memory.read_optional::<SignalSet>(address)? {
            signals.blocked_before_call.get_or_insert(signals.blocked);
            signals.blocked = set & !UNBLOCKABLE;
        }
        Ok(())
    }

    pub fn sigsuspend(&mut self, set: usize) -> Result {
        self.block_signals_during_call(set)?;
        Err(WAIT_UNLESS_SIGNALLED)
    }

    pub fn sigpending(&mut self, address: usize) -> Result {
        let own = &self.threads.current().signals;
        let pending = own.pending.iter().chain(&self.signals.pending);
        self.memory
            .write(address, pending.fold(0, |set, info| set | bit(info.signal)) & own.blocked)
    }

    pub fn sigtimedwait(&mut self, set: usize, info_address: usize, timeout: usize) -> Result {
        let wanted = self.memory.read::<SignalSet>(set)? & !UNBLOCKABLE;
        let timeout = Timeout::After(self.read_timespec(timeout)?);
        if let Some(info) = self.take_signal(wanted) {
            self.memory.write_optional(info_address, info.padded())?;
            return Ok(info.signal as usize);
        }
        self.threads.current().call.awaited_signals = wanted;
        Err(if self.has_timed_out(timeout) { Errno::EAGAIN } else { WAIT_UNLESS_SIGNALLED })
    }

    pub fn sigaltstack(&mut self, new: usize, old: usize) -> Result {
        let thread = self.threads.current();
        let previous = thread.signals.stack.described(thread.registers.rsp);
        if let Some(stack) = self.memory.read_optional::<SignalStack>(new)? {
            require(previous.flags != SS_ONSTACK, Errno::EPERM)?;
            let is_disabled = stack.flags & SS_DISABLE != 0;
            require(is_disabled || stack.size >= MINSIGSTKSZ as usize, Errno::ENOMEM)?;
            thread.signals.stack = if is_disabled { SignalStack::default() } else { stack };
        }
        self.memory.write_optional(old, previous)
    }

    /// A signal that the program sends to itself.
    fn own_signal(&self, signal: u32, code: i32) -> SignalInfo {
        let sender = (self.process.uid as usize) << 32 | self.process.pid as usize;
        SignalInfo::new(signal, code, [sender, 0])
    }

    pub fn kill(&mut self, pid: i32, signal: u32) -> Result {
        require(self.process.is(pid.unsigned_abs()), Errno::ESRCH)?;
        self.send_signal(self.own_signal(signal, SI_USER as i32), 0)
    }

    pub fn tkill(&mut self, tid: u32, signal: u32) -> Result {
        require(tid as i32 > 0, Errno::EINVAL)?;
        let tid = if tid == self.process.pid { self.process.main_tid } else { tid };
        self.send_signal(self.own_signal(signal, SI_TKILL), tid)
    }

    /// Sends the running thread SIGPIPE.
    pub fn signal_broken_pipe(&mut self) -> Result {
        let tid = self.threads.current().tid;
        self.send_signal(self.own_signal(SIGPIPE, SI_USER as i32), tid)
    }

    /// Sends a signal with the program's own `siginfo_t`, to a thread or with 0 to the process.
    pub fn sigqueueinfo(&mut self, pid: u32, tid: u32, signal: u32, address: usize) -> Result {
        require(self.process.is(pid), Errno::ESRCH)?;
        let mut info: SignalInfo = self.memory.read(address)?;
        info.signal = signal;
        self.send_signal(info, tid)
    }

    pub fn signalfd(&mut self, fd: i32, set: usize, flags: u32) -> Result {
        require(flags & !(O_NONBLOCK | O_CLOEXEC) == 0, Errno::EINVAL)?;
        let set = self.memory.read::<SignalSet>(set)? & !UNBLOCKABLE;
        if fd == -1 {
            return self.open_file(Kind::Signals(set), O_RDWR | flags);
        }
        let file = self.files.find(fd)?;
        require(matches!(self.files[file].kind, Kind::Signals(_)), Errno::EINVAL)?;
        self.files[file].kind = Kind::Signals(set);
        Ok(fd as usize)
    }
}
