//! What a `process` sandbox needs to know of the processor.

use crate::error::{Error, Step};
use crate::memory::Memory;
use crate::program::{PREFAULT_LIST, SETUP, sealed_executable};
use crate::sandbox::lockdown;
use crate::sandbox::process::Process;
use crate::{Fault, Image, Outcome, Sandbox};
use libc::{AT_HWCAP, AT_HWCAP2, c_ulong, mcontext_t, ucontext_t};
use mma::abi;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use std::mem::offset_of;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub const AUDIT_ARCH: u32 = 0xc000_00b7;

/// State that a guest can write on some processors only.
#[derive(Clone, Copy)]
enum Feature {
    Sve,
    Sme,
    Fpmr,
    Poe,
    Dit,
    Ssbs,
    Tco,
}

/// The entry of the auxiliary vector, and its bit, by which Linux announces each.
const ANNOUNCED: [(Feature, c_ulong, u32); 7] = [
    (Feature::Sve, AT_HWCAP, 22),
    (Feature::Sme, AT_HWCAP2, 23),
    (Feature::Fpmr, AT_HWCAP2, 48),
    (Feature::Poe, AT_HWCAP2, 63),
    (Feature::Dit, AT_HWCAP, 24),
    (Feature::Ssbs, AT_HWCAP, 28),
    (Feature::Tco, AT_HWCAP2, 18),
];

/// The others trap until Linux turns them on. These bits of PSTATE work even where it does not
/// announce them, so only a trial can tell.
const NEVER_TRAPPED: [Feature; 3] = [Feature::Dit, Feature::Ssbs, Feature::Tco];

const SAVED: usize = offset_of!(ucontext_t, uc_mcontext);

std::arch::global_asm!(
    include_str!("trampoline.s"),
    code = const abi::YIELD,
    image = const abi::IMAGE,
    touches = const PREFAULT_LIST,
    calls = const SETUP,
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
    saved_x29 = const SAVED + offset_of!(mcontext_t, regs) + 29 * 8,
    saved_pc = const SAVED + offset_of!(mcontext_t, pc),
    fault_address = const lockdown::FAULT_ADDRESS,
);

fn auxiliary(entry: c_ulong) -> u64 {
    // SAFETY: it only reads the auxiliary vector.
    unsafe { libc::getauxval(entry) }
}

/// It depends on how the kernel was built, and `munmap` refuses a range that goes past it. Every
/// process's first stack, which holds these random bytes, is close below it.
pub fn user_space_end() -> usize {
    (auxiliary(libc::AT_RANDOM) as usize).next_power_of_two()
}

fn with_features(image: &Image, memory_size: usize, features: u32) -> Vec<u8> {
    const MOV_W9: u32 = 0x5280_0009;
    let program = lockdown::trampoline().program(image, MOV_W9 | features << 5);
    lockdown::executable(program, image, memory_size)
}

/// Whether the trampoline can wipe these on every core that a sandbox may run on.
fn can_wipe(features: u32) -> Result<bool, Error> {
    const BRANCH: u32 = 0x1400_0000;
    let back = (abi::YIELD.wrapping_sub(abi::IMAGE) / 4) as u32 & 0x03ff_ffff;
    let yields = Image::of_code((BRANCH | back).to_le_bytes().into());
    let size = abi::DATA - abi::STACK;
    let program = sealed_executable(&with_features(&yields, size, features))?;
    let allowed = sched_getaffinity(Pid::this()).step("list the processors")?;
    for cpu in (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)) {
        let memory = Memory::new(size, Arc::default()).step("make a sandbox's memory")?;
        match Process::new(&program, memory, Some(cpu))?.run(Duration::from_secs(20)) {
            Outcome::Yielded => {}
            Outcome::Faulted(Fault::Instruction) => return Ok(false),
            other => {
                return Err(std::io::Error::other(format!("{other:?}"))).step("try the trampoline");
            }
        }
    }
    Ok(true)
}

fn find_features() -> Result<u32, Error> {
    let announced = ANNOUNCED.iter().filter(|&&(_, entry, bit)| auxiliary(entry) >> bit & 1 == 1);
    let mut features = announced.map(|&(feature, ..)| 1 << feature as u32).sum();
    for bit in NEVER_TRAPPED.map(|feature| 1 << feature as u32) {
        if features & bit == 0 && can_wipe(bit)? {
            features |= bit;
        }
    }
    Ok(features)
}

pub fn program(image: &Image, memory_size: usize) -> Result<Vec<u8>, Error> {
    static FEATURES: OnceLock<u32> = OnceLock::new();
    let features = FEATURES.get().copied().map_or_else(find_features, Ok)?;
    Ok(with_features(image, memory_size, *FEATURES.get_or_init(|| features)))
}
