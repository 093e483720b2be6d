//! All that depends on an x86-64 processor: the trampoline, and how each isolation sets a guest up.

pub mod kvm;
pub mod process;

use crate::Image;
use crate::program::{DATA, PREFAULT_LIST, PROGRAM, Program, SETUP, Trampoline};
use crate::sandbox::lockdown;
use mma::abi;
use std::sync::LazyLock;

pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;

const DOORBELL: usize = PROGRAM;

const HAS_PKRU: u32 = 1;
const HAS_FSGSBASE: u32 = 2;

std::arch::global_asm!(
    include_str!("trampoline.s"),
    code = const abi::YIELD,
    data = const DATA,
    image = const abi::IMAGE,
    doorbell = const DOORBELL,
    touches = const PREFAULT_LIST,
    calls = const SETUP,
    stack = const abi::STACK,
    stack_top = const abi::CONTROL,
    fault_stack = const abi::FAULT_STACK,
    fault_stack_size = const abi::DATA - abi::FAULT_STACK,
    has_pkru = const HAS_PKRU,
    has_fsgsbase = const HAS_FSGSBASE,
    yield_number = const lockdown::YIELD,
    saved_rbp = const process::saved(libc::REG_RBP),
    saved_rip = const process::saved(libc::REG_RIP),
    fault_address = const lockdown::FAULT_ADDRESS,
);

/// The trampoline's constants start with an XSAVE area. The processor ignores what follows its header.
fn program(trampoline: &Trampoline, image: &Image, features: u32) -> Program {
    const MXCSR: (usize, u32) = (24, 0x1f80);
    let mut program = trampoline.program(image, features);
    program.put(DATA + MXCSR.0, &[MXCSR.1]);
    program
}

/// A guest's read-only memory has to reach this address. The trampoline restores every part of the
/// extended state, and XRSTOR may touch a part's place in the area even to initialise it. With AMX
/// the area takes three pages, and so runs on into the image.
pub fn read_only_end() -> usize {
    static XSAVE_SIZE: LazyLock<u32> =
        LazyLock::new(|| std::arch::x86_64::__cpuid_count(0xd, 0).ecx);
    (DATA + *XSAVE_SIZE as usize).next_multiple_of(abi::PAGE)
}

pub fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Starts to fetch a line into the cache.
#[inline]
pub fn prefetch(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: it never faults, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) };
}
