//! The x86-64 details of a `process` sandbox, for `sandbox/process/lockdown.rs`.

use super::{CPUID_EXTENDED_FEATURES, HAS_FSGSBASE, HAS_PKRU};
use crate::Image;
use crate::error::Error;
use crate::sandbox::process::lockdown;
use libc::c_int;
use mma::abi::PAGE;
use std::mem::offset_of;

/// `AUDIT_ARCH_X86_64`: how seccomp identifies a 64-bit system call.
pub const AUDIT_ARCH: u32 = 0xc000_003e;

/// The end of the addresses that Linux maps anything at unless asked to go higher.
pub fn user_space_end() -> usize {
    (1 << 47) - PAGE
}

/// The offset in a signal handler's `ucontext_t` of a saved register.
pub const fn ucontext_offset(register: c_int) -> usize {
    offset_of!(libc::ucontext_t, uc_mcontext) + register as usize * size_of::<libc::greg_t>()
}

/// The optional registers that Linux lets a process write, and that the trampoline must thus wipe.
pub(super) fn features() -> u32 {
    const OSPKE: u32 = 1 << 4;
    const HWCAP2_FSGSBASE: u64 = 1 << 1;
    let mut features = 0;
    if std::arch::x86_64::__cpuid_count(CPUID_EXTENDED_FEATURES, 0).ecx & OSPKE != 0 {
        features |= HAS_PKRU;
    }
    // SAFETY: the call only reads the auxiliary vector.
    if unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_FSGSBASE != 0 {
        features |= HAS_FSGSBASE;
    }
    features
}

/// The executable for a group's sandboxes.
pub fn program(image: &Image, memory_size: usize) -> Result<Vec<u8>, Error> {
    let program = super::program(&lockdown::trampoline(image.layout), image, features());
    Ok(lockdown::executable(program, image, memory_size))
}
