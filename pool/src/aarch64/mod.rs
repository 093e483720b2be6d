//! All that depends on a 64-bit Arm processor, on which the one isolation is `process`.

pub mod process;

use std::arch::asm;

pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_AARCH64;

/// A guest's read-only memory has to reach this address. The trampoline reads nothing beyond it.
pub fn read_only_end() -> usize {
    mma::abi::IMAGE
}

pub fn ticks() -> u64 {
    let ticks;
    // SAFETY: Linux lets every process read the counter. Without `isb` it might be read early.
    unsafe { asm!("isb", "mrs {}, cntvct_el0", out(reg) ticks, options(nostack, preserves_flags)) };
    ticks
}

/// Starts to fetch a line into the cache.
#[inline]
pub fn prefetch(address: usize) {
    // SAFETY: it never faults, whatever the address.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
