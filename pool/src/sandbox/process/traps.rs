//! A program's traps under `process`: the reports of the trampoline's signal handler, which
//! `linux::trap` decides on.

use super::orders::ListEnd;
use super::{Process, lockdown};
use crate::Fault;
use crate::linux::trap::{self, THREAD_SLICE};
use mma::abi::{LINUX_CALL, Trap};
use std::time::Duration;

/// When a program that runs on is next interrupted.
#[derive(Default)]
pub(super) struct Interrupts {
    /// The processor time at the last interrupt, or at the first preemption after a yield.
    since: Option<Duration>,
    /// The signal has been sent, and the trampoline has yet to report it.
    pub is_pending: bool,
}

impl Process {
    /// Interrupts a preempted program if its slice is over. `now` is its processor time.
    pub(super) fn interrupt_if_due(&mut self, now: Duration) {
        let since = self.interrupts.since.get_or_insert(now);
        if now.saturating_sub(*since) >= THREAD_SLICE {
            self.interrupts = Interrupts { since: Some(now), is_pending: true };
            self.signal(lockdown::PROBE);
        }
    }

    /// Handles a program's notification, and returns true, unless it is a yield that counts.
    pub(super) fn on_trap(&mut self, notification: &libc::seccomp_notif) -> Result<bool, Fault> {
        if notification.data.instruction_pointer != self.sites.faulted {
            // A pending signal withdraws the yield, and the guest repeats it later. If the yield
            // were answered with the key, the signal's frame would hold the key.
            if self.interrupts.is_pending {
                return Ok(true);
            }
            self.interrupts = Interrupts::default();
            self.remaps.clear();
            return Ok(false);
        }
        // A process that is stopped as it is answered loses the answer, and reports again. No guest
        // code runs in between, and a guest that fakes this only has the same pages mapped again.
        if self.list_end().is_some_and(|end| end.is_done != 0) {
            self.remaps.clear();
        }

        let [signal, address, instruction, _, _, error_code] = notification.data.args;
        let is_interrupt = signal == lockdown::PROBE as u64;
        self.interrupts.is_pending &= !is_interrupt;
        // The handler blocks every signal, so only a guest that forged a report is interrupted after
        // one. The interrupt's own handler would then pass the trampoline's check on its behalf.
        if is_interrupt && (self.sites.faulted..LINUX_CALL as u64).contains(&instruction) {
            return Err(Fault::Protection);
        }
        let trap = Trap {
            signal: if is_interrupt { 0 } else { signal as usize },
            address: address as usize,
            access: trap::access(error_code),
            instruction: instruction as usize,
        };
        let mut resume_at = trap::handle(&mut self.memory, trap)?;
        self.fill_list();
        // A host call is made again until all that it changed is mapped.
        if self.has_unlisted_changes() && trap.instruction == LINUX_CALL {
            resume_at = trap.instruction;
        }
        self.write_list(ListEnd { resume_at, ..ListEnd::default() });
        let _ = self.answer(notification.id, self.key);
        Ok(true)
    }
}
