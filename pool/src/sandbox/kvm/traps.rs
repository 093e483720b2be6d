//! A program's traps under `kvm`: the exits that `linux::trap` decides on, and the page tables that
//! follow the program's address space.

use super::{Machine, State};
use crate::Fault;
use crate::arch::kvm as cpu;
use crate::linux::address_space::Run;
use crate::linux::trap::{self, CALL_LENGTH, THREAD_SLICE};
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
        self.map_stale_pages()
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
        self.map_stale_pages()
    }

    /// Brings the page tables up to date with a program's address space.
    pub(super) fn map_stale_pages(&mut self) -> Result<(), Fault> {
        let Some(space) = &mut self.memory.space else { return Ok(()) };
        while let Some(Run { pages, address, rights }) = space.take_stale(|pages| pages.end) {
            let addresses = address..address + pages.len() * PAGE;
            let physical = abi::STACK + pages.start * PAGE;
            if self.tables.map(addresses, physical, rights).ok_or(Fault::Lost)? {
                self.memory.file.forget_translations(pages).map_err(|_| Fault::Lost)?;
            }
        }
        Ok(())
    }
}
