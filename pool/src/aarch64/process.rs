//! The 64-bit Arm details of a `process` sandbox, for `sandbox/process/`. Most of this file
//! finds out which optional registers the processor has, since the trampoline (the host's code in
//! the sandbox) must wipe each of them before it enters the guest.

use crate::error::{Error, Step};
use crate::sandbox::process::{Process, ProcessConfig, lockdown};
use crate::{Fault, Image, Layout, Outcome, Sandbox};
use libc::{AT_HWCAP, AT_HWCAP2, c_ulong, mcontext_t, ucontext_t};
use mma::abi;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use std::mem::offset_of;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// `AUDIT_ARCH_AARCH64`: how seccomp identifies a 64-bit system call.
pub const AUDIT_ARCH: u32 = 0xc000_00b7;

/// State that a guest can write on some processors only. Each is a bit of the trampoline's feature
/// word, numbered in this order.
#[derive(Clone, Copy)]
enum Feature {
    /// The Scalable Vector Extension.
    Sve,
    /// The Scalable Matrix Extension.
    Sme,
    /// The floating-point mode register.
    Fpmr,
    /// The Permission Overlay Extension: protection keys.
    Poe,
    /// Data-independent timing.
    Dit,
    /// Speculative store bypass safe.
    Ssbs,
    /// Tag check override, of the Memory Tagging Extension.
    Tco,
}

impl Feature {
    const ALL: [Self; 7] =
        [Self::Sve, Self::Sme, Self::Fpmr, Self::Poe, Self::Dit, Self::Ssbs, Self::Tco];

    /// The feature's bit in the trampoline's feature word.
    fn mask(self) -> u32 {
        1 << self as u32
    }

    /// Whether Linux announces the feature in the auxiliary vector.
    fn is_announced(self) -> bool {
        let (entry, bit) = match self {
            Self::Sve => (AT_HWCAP, 22),
            Self::Sme => (AT_HWCAP2, 23),
            Self::Fpmr => (AT_HWCAP2, 48),
            Self::Poe => (AT_HWCAP2, 63),
            Self::Dit => (AT_HWCAP, 24),
            Self::Ssbs => (AT_HWCAP, 28),
            Self::Tco => (AT_HWCAP2, 18),
        };
        auxiliary_value(entry) & (1 << bit) != 0
    }
}

/// Bits of PSTATE that a guest can write even where Linux does not announce them, so that only a
/// trial run can tell. The other features trap until Linux turns them on.
const NEVER_TRAPPED: [Feature; 3] = [Feature::Dit, Feature::Ssbs, Feature::Tco];

const MCONTEXT_OFFSET: usize = offset_of!(ucontext_t, uc_mcontext);

std::arch::global_asm!(
    include_str!("trampoline.s"),
    code = const abi::YIELD,
    image = const abi::IMAGE,
    touches = const Layout::Stages.prefault_list(),
    calls = const Layout::Stages.isolation_data(),
    stack = const abi::STACK,
    stack_top = const abi::CONTROL,
    sve = const Feature::Sve as u32,
    sme = const Feature::Sme as u32,
    fpmr = const Feature::Fpmr as u32,
    poe = const Feature::Poe as u32,
    dit = const Feature::Dit as u32,
    ssbs = const Feature::Ssbs as u32,
    tco = const Feature::Tco as u32,
    yield_number = const lockdown::YIELD,
    saved_x29 = const MCONTEXT_OFFSET + offset_of!(mcontext_t, regs) + 29 * 8,
    saved_pc = const MCONTEXT_OFFSET + offset_of!(mcontext_t, pc),
    fault_address = const lockdown::FAULT_ADDRESS,
    remap_list = const lockdown::REMAP_LIST,
    fault_remap = const lockdown::FAULT_REMAP,
    blocked_signals = const lockdown::BLOCKED_SIGNALS,
    remap_flags = const libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED,
    sys_mremap = const libc::SYS_mremap,
    sys_mprotect = const libc::SYS_mprotect,
    sys_sigprocmask = const libc::SYS_rt_sigprocmask,
    sys_sigreturn = const libc::SYS_rt_sigreturn,
    sigsegv = const libc::SIGSEGV,
);

fn auxiliary_value(entry: c_ulong) -> u64 {
    // SAFETY: the call only reads the auxiliary vector.
    unsafe { libc::getauxval(entry) }
}

/// The end of the user address space, which `munmap` refuses to go past. It depends on how the
/// kernel was built. `AT_RANDOM` points into the initial stack, which is just below that end.
pub fn user_space_end() -> usize {
    (auxiliary_value(libc::AT_RANDOM) as usize).next_power_of_two()
}

/// The executable for `image`, with a trampoline that wipes `features`.
fn with_features(image: &Image, memory_size: usize, features: u32) -> Vec<u8> {
    // The patched word is a whole instruction, `mov w9, features`.
    const MOV_W9: u32 = 0x5280_0009;
    const IMMEDIATE_SHIFT: u32 = 5;
    let program =
        lockdown::trampoline(Layout::Stages).program(image, MOV_W9 | features << IMMEDIATE_SHIFT);
    lockdown::executable(program, image, memory_size)
}

/// Whether the trampoline can wipe `features` without faulting, on every core that a sandbox may
/// run on.
fn can_wipe(features: u32) -> Result<bool, Error> {
    // The trial image is one instruction: a branch back to the yield. Its offset counts
    // instructions.
    const BRANCH: u32 = 0x1400_0000;
    const OFFSET_MASK: u32 = 0x03ff_ffff;
    let offset = (abi::YIELD.wrapping_sub(abi::IMAGE) / 4) as u32 & OFFSET_MASK;
    let image = Image::of_code((BRANCH | offset).to_le_bytes().into());
    let size = abi::DATA - abi::STACK;
    let config = ProcessConfig::new(&with_features(&image, size, features), size, None)?;
    let allowed = sched_getaffinity(Pid::this()).step("list the processors")?;
    for cpu in (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)) {
        let mut process = Process::new(&config, Arc::default(), Some(cpu))?;
        match process.run(Duration::from_secs(20)) {
            Outcome::Yielded => {}
            Outcome::Faulted(Fault::Instruction) => return Ok(false),
            other => {
                return Err(std::io::Error::other(format!("{other:?}"))).step("try the trampoline");
            }
        }
    }
    Ok(true)
}

/// The trampoline's feature word for this machine.
fn find_features() -> Result<u32, Error> {
    let mut features = 0;
    for feature in Feature::ALL {
        if feature.is_announced() {
            features |= feature.mask();
        }
    }
    for feature in NEVER_TRAPPED {
        if features & feature.mask() == 0 && can_wipe(feature.mask())? {
            features |= feature.mask();
        }
    }
    Ok(features)
}

/// The executable for a group's sandboxes.
pub fn program(image: &Image, memory_size: usize) -> Result<Vec<u8>, Error> {
    static FEATURES: OnceLock<u32> = OnceLock::new();
    let features = match FEATURES.get() {
        Some(&features) => features,
        None => find_features()?,
    };
    Ok(with_features(image, memory_size, *FEATURES.get_or_init(|| features)))
}
