//! A program's traps under `kvm`: the exits that `linux::trap` decides on, and the page tables that
//! follow the program's address space.

use super::{Machine, State};
use crate::Fault;
use crate::arch::kvm as cpu;
use crate::linux::address_space::Run;
use crate::linux::trap::{self, CALL_LENGTH, THREAD_SLICE};
use crate::slice::{Slice, Stop, cost};
use mma::abi::{self, PAGE, Trap};
use std::time::Duration;

impl Machine {
    /// Readies a program to run, and interrupts it if it was preempted and its slice is over.
    pub(super) fn prepare_program(&mut self) -> Result<(), Fault> {
        self.memory.prepare_to_run()?;
        if self.state != State::Preempted {
            self.uninterrupted = Duration::ZERO;
        } else if self.uninterrupted >= THREAD_SLICE {
            self.uninterrupted = Duration::ZERO;
            let instruction = cpu::position(&mut self.vcpu).instruction as usize;
            let trap = Trap { signal: 0, address: 0, access: 0, instruction };
            let resume_at = trap::handle(&mut self.memory, trap)?;
            if resume_at != instruction {
                cpu::jump(&mut self.vcpu, resume_at);
            }
        }
        Ok(())
    }

    /// Handles an exit that was not a yield, so that the program can carry on.
    pub(super) fn on_trap(&mut self, is_mmio_write: bool) -> Result<(), Fault> {
        let instruction = cpu::position(&mut self.vcpu).instruction as usize;
        if is_mmio_write && instruction == abi::LINUX_CALL + CALL_LENGTH {
            trap::host_call(&mut self.memory)?;
        } else {
            let trap = cpu::take_exception(&mut self.vcpu, &self.memory.file);
            let resume_at = trap::handle(&mut self.memory, trap.ok_or(Fault::Protection)?)?;
            cpu::jump(&mut self.vcpu, resume_at);
        }
        Ok(())
    }

    /// Brings the page tables up to date with a program's address space. That must finish before
    /// the guest runs.
    pub(super) fn map_stale_pages(&mut self, slice: &mut Slice) -> Result<(), Stop> {
        /// Writing this many entries takes about as long as copying a page.
        const ENTRIES_PER_UNIT: u32 = 32;

        let Some(space) = &mut self.memory.space else { return Ok(()) };
        while space.has_stale_pages() {
            slice.spend(cost::PAGE)?;
            let Some(Run { pages, address, rights }) = space.take_stale(|it| it.end) else { break };
            slice.charge(pages.len() as u32 / ENTRIES_PER_UNIT);
            let addresses = address..address + pages.len() * PAGE;
            let physical = abi::STACK + pages.start * PAGE;
            if self.tables.map(addresses, physical, rights).ok_or(Stop::Failed)? {
                slice.charge(2 * cost::REMAP);
                self.memory.file.forget_translations(pages)?;
            }
        }
        Ok(())
    }
}
