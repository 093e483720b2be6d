//! What a `process` sandbox needs to know of the processor.

use super::{HAS_FSGSBASE, HAS_PKRU};
use crate::Image;
use crate::error::Error;
use crate::sandbox::lockdown;
use libc::c_int;
use mma::abi::PAGE;
use std::mem::offset_of;

pub const AUDIT_ARCH: u32 = 0xc000_003e;

pub fn user_space_end() -> usize {
    (1 << 47) - PAGE
}

pub const fn saved(register: c_int) -> usize {
    offset_of!(libc::ucontext_t, uc_mcontext) + register as usize * 8
}

fn features() -> u32 {
    const OSPKE: u32 = 1 << 4;
    const HWCAP2_FSGSBASE: u64 = 1 << 1;
    let pkru = std::arch::x86_64::__cpuid_count(7, 0).ecx & OSPKE != 0;
    // SAFETY: it only reads the auxiliary vector.
    let fsgsbase = unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_FSGSBASE != 0;
    (u32::from(pkru) * HAS_PKRU) | (u32::from(fsgsbase) * HAS_FSGSBASE)
}

pub fn program(image: &Image, memory_size: usize) -> Result<Vec<u8>, Error> {
    let program = super::program(&lockdown::trampoline(), image, features());
    Ok(lockdown::executable(program, image, memory_size))
}
