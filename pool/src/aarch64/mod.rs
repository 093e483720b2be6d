//! All that depends on a 64-bit Arm processor, on which the one isolation is `process`.

pub mod process;

use std::arch::asm;

pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_AARCH64;

/// The address up to which a guest's read-only memory must be mapped. This trampoline reads nothing
/// past its own constants.
pub fn read_only_end(layout: crate::Layout) -> usize {
    layout.image()
}

/// Reads the processor's virtual counter.
pub fn ticks() -> u64 {
    let ticks;
    // SAFETY: Linux lets every process read the counter. Without `isb` it might be read early.
    unsafe { asm!("isb", "mrs {}, cntvct_el0", out(reg) ticks, options(nostack, preserves_flags)) };
    ticks
}

/// Starts to fetch the cache line at `address`, which need not be valid.
#[inline]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Copies a page, with ordinary stores. Whether others would be faster on Arm was not measured.
///
/// # Safety
///
/// Nothing is required here. The function is unsafe on x86-64.
pub unsafe fn copy_past_cache(to: &mut [u8; mma::abi::PAGE], from: &[u8; mma::abi::PAGE]) {
    *to = *from;
}

/// Has nothing to wait for, since `copy_past_cache` makes ordinary stores.
pub fn finish_copies() {}

/// Fails, since there is no Linux layer for this processor.
pub fn check_can_run_programs() -> std::io::Result<()> {
    Err(std::io::Error::other("programs need an x86-64 processor"))
}
