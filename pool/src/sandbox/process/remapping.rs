//! Has a sandbox's trampoline carry out the host's `orders` to remap pages.
//!
//! The host's answer to a yield is 0 to run the guest. To have the trampoline remap, the answer is
//! the sandbox's *key*: a random number without which the seccomp filter forbids those calls. The
//! trampoline clears the key before any guest code runs.

use super::orders::{self, ListEnd, Remap};
use super::{BOOT_TIMEOUT, Process, State, lockdown};
use crate::Outcome;
use crate::memory::snapshot::Snapshot;
use crate::slice::{self, Stop};
use bytemuck::Zeroable;
use mma::abi::{self, PAGE};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal;
use std::{
    io,
    os::fd::AsFd,
    time::{Duration, Instant},
};

/// How long one slice waits for the trampoline's remappings, in milliseconds.
const REMAP_WAIT_MS: u8 = 1;
/// A process that has taken this long over its remappings is probably frozen. Slices then only
/// look, and do not wait. After `BOOT_TIMEOUT` they fail.
const MAX_WAITING: Duration = Duration::from_millis(100);

fn remap_address(index: usize) -> usize {
    lockdown::REMAP_LIST + index * size_of::<Remap>()
}

/// A random key. It is positive, because 0 and negative answers mean other things.
pub(super) fn new_key() -> io::Result<u64> {
    Ok(getrandom::u64()? >> 1 | 1)
}

impl Process {
    /// Has the trampoline put a shared snapshot, or a program's windows, in place.
    pub(super) fn map_snapshot(&mut self, snapshot: &Snapshot) -> nix::Result<()> {
        if !slice::finish(|_| self.apply_remaps()) {
            return Err(Errno::ENOMEM);
        }
        let Some(shared) = &snapshot.shared else { return Ok(()) };
        // The trampoline has touched the first global, which the snapshot may now hide.
        shared.extents.first().map_or(Ok(()), |first| self.memory.file.free(first.pages.clone()))
    }

    /// If a notification reports a stage's first write to a shared page, copies that page and lets
    /// the guest carry on. Returns whether it did.
    pub(super) fn copy_on_write(
        &mut self,
        notification: &libc::seccomp_notif,
    ) -> nix::Result<bool> {
        let Some(copies) = &mut self.memory.copies else { return Ok(false) };
        let [signal, address, instruction, ..] = notification.data.args;
        // The key must go only to the code after the handler's report. A jump into the snapshot
        // faults too, and would go on doing so.
        if notification.data.instruction_pointer != self.sites.faulted
            || signal != libc::SIGSEGV as u64
            || instruction >= abi::STACK as u64
        {
            return Ok(false);
        }
        let page = (address as usize).wrapping_sub(abi::STACK) / PAGE;
        let Some(pages) = copies.on_fault(&self.memory.file, page)? else { return Ok(false) };
        let remap = orders::for_stage(&self.memory, &self.sites, pages);
        self.memory.file.write(lockdown::FAULT_REMAP, remap);
        let _ = self.answer(notification.id, self.key);
        Ok(true)
    }

    /// Whether the memory has changes that `remaps` has no orders for.
    pub(super) fn has_unlisted_changes(&self) -> bool {
        orders::has_changes(&self.memory)
    }

    pub(super) fn fill_list(&mut self) {
        orders::fill(&mut self.remaps, &mut self.memory, &self.sites);
    }

    /// Writes `remaps` where the trampoline reads them.
    pub(super) fn write_list(&self, end: ListEnd) {
        for (index, remap) in self.remaps.iter().enumerate() {
            self.memory.file.write(remap_address(index), *remap);
        }
        self.memory.file.write(remap_address(self.remaps.len()), end);
    }

    /// Reads back the end of the list that was written last.
    pub(super) fn list_end(&self) -> Option<ListEnd> {
        self.memory.file.read(remap_address(self.remaps.len()))
    }

    /// Has the trampoline do the pending remappings. This needs no tick.
    pub(super) fn apply_remaps(&mut self) -> Result<(), Stop> {
        while !self.remaps.is_empty() || self.has_unlisted_changes() {
            match self.state {
                State::Yielded { id, receipt } => {
                    // A yield that is merely repeated has the old receipt.
                    let receipt = receipt.wrapping_add(1);
                    self.fill_list();
                    self.write_list(ListEnd { receipt, ..ListEnd::default() });
                    if self.answer(id, self.key).is_err() {
                        self.signal(Signal::SIGCONT);
                    }
                    self.state = State::Remapping { receipt, since: Instant::now() };
                }
                State::Remapping { receipt, since } => {
                    self.await_remaps(receipt, since.elapsed())?
                }
                State::Stopped | State::Faulted { .. } => return Err(Stop::Failed),
            }
        }
        Ok(())
    }

    /// Waits briefly for the trampoline's yield, and clears the remappings if it has `receipt`.
    fn await_remaps(&mut self, receipt: u64, waited: Duration) -> Result<(), Stop> {
        let mut listener = [PollFd::new(self.child.listener.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut listener, if waited < MAX_WAITING { REMAP_WAIT_MS } else { 0 });
        let is_ready = listener[0].revents().is_some_and(|it| it.contains(PollFlags::POLLIN));
        let Some(Ok(notification)) = is_ready.then(|| self.receive(Instant::now())) else {
            self.signal(Signal::SIGCONT); // in case it was stopped from outside
            let is_overdue = waited > BOOT_TIMEOUT && !self.is_debuggable;
            return Err(if is_overdue || self.child.has_ended() {
                Stop::Failed
            } else {
                Stop::SliceEnded
            });
        };
        if self.note(&notification) != Outcome::Yielded {
            return Err(Stop::Failed);
        }
        if notification.data.args[1] == receipt {
            // The list would tell the next client which pages the last ones wrote.
            for index in 0..=self.remaps.len() {
                self.memory.file.write(remap_address(index), Remap::zeroed());
            }
            self.remaps.clear();
        }
        Ok(())
    }
}
