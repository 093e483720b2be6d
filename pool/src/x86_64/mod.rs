//! All that depends on an x86-64 processor: the trampoline (the host's code for entering and
//! leaving a guest), and how each isolation sets a guest up.

pub mod kvm;
pub mod page_tables;
pub mod process;

use crate::program::{Program, Trampoline};
use crate::sandbox::process::lockdown;
use crate::{Image, Layout};
use mma::abi;
use std::mem::offset_of;
use std::sync::LazyLock;

pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;

/// The address that a `kvm` guest writes to in order to yield, and that any Linux layer writes to
/// for a host call. No memory is behind it, so the write exits to the host.
const fn doorbell(layout: Layout) -> usize {
    layout.start()
}

// The bits of the trampoline's feature word: the optional registers that it has to wipe.
/// The protection-key rights register.
const HAS_PKRU: u32 = 1;
/// The FS and GS base addresses, where user mode can write them.
const HAS_FSGSBASE: u32 = 2;

// CPUID leaves.
const CPUID_EXTENDED_FEATURES: u32 = 7;
const CPUID_XSAVE: u32 = 0xd;

std::arch::global_asm!(
    include_str!("trampoline.s"),
    stages_code = const abi::YIELD,
    linux_code = const abi::LINUX_YIELD,
    data = const Layout::Stages.constants() - abi::YIELD,
    image = const abi::IMAGE - abi::YIELD,
    doorbell = const abi::YIELD - doorbell(Layout::Stages),
    touches = const Layout::Stages.prefault_list() - abi::YIELD,
    calls = const Layout::Stages.isolation_data() - abi::YIELD,
    host_call = const abi::LINUX_CALL - abi::LINUX_YIELD,
    signal_entry = const abi::ENTRY_SIGNAL,
    syscall_entry = const abi::ENTRY_SYSCALL,
    trap_instruction = const abi::CONTROL + abi::TRAP + offset_of!(abi::Trap, instruction),
    stack = const abi::STACK,
    stack_top = const abi::CONTROL,
    fault_stack = const abi::FAULT_STACK,
    fault_stack_size = const abi::DATA - abi::FAULT_STACK,
    has_pkru = const HAS_PKRU,
    has_fsgsbase = const HAS_FSGSBASE,
    yield_number = const lockdown::YIELD,
    saved_rax = const process::ucontext_offset(libc::REG_RAX),
    saved_rbp = const process::ucontext_offset(libc::REG_RBP),
    saved_rip = const process::ucontext_offset(libc::REG_RIP),
    saved_error = const process::ucontext_offset(libc::REG_ERR),
    saved_vector = const process::ucontext_offset(libc::REG_TRAPNO),
    saved_cr2 = const process::ucontext_offset(libc::REG_CR2),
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
    sigsys = const libc::SIGSYS,
    sigtrap = const libc::SIGTRAP,
);

/// Lays out a guest's read-only memory. The trampoline's constants start with an XSAVE area whose
/// header is zero, so restoring from it resets all extended state. The processor ignores the bytes
/// after that header, which leaves them free for other constants.
fn program(trampoline: &Trampoline, image: &Image, features: u32) -> Program {
    // XRSTOR loads MXCSR from the area even when it initialises everything else.
    const MXCSR_OFFSET: usize = 24;
    const MXCSR_DEFAULT: u32 = 0x1f80;
    let mut program = trampoline.program(image, features);
    program.put(image.layout.constants() + MXCSR_OFFSET, &[MXCSR_DEFAULT]);
    program
}

/// The address up to which a guest's read-only memory must be mapped. The trampoline restores every
/// component of the extended state, and XRSTOR may touch a component's place in the XSAVE area even
/// to initialise it. With AMX the area takes three pages, and so overlaps the image.
pub fn read_only_end(layout: Layout) -> usize {
    static XSAVE_SIZE: LazyLock<u32> =
        LazyLock::new(|| std::arch::x86_64::__cpuid_count(CPUID_XSAVE, 0).ecx);
    (layout.constants() + *XSAVE_SIZE as usize).next_multiple_of(abi::PAGE)
}

/// Fails unless a guest can set its own thread pointer, as the Linux layer does.
pub fn check_can_run_programs() -> std::io::Result<()> {
    if process::features() & HAS_FSGSBASE == 0 {
        let cause = "the processor lacks FSGSBASE, or Linux was booted with `nofsgsbase`";
        return Err(std::io::Error::other(cause));
    }
    Ok(())
}

/// Reads the processor's time-stamp counter.
pub fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Starts to fetch the cache line at `address`, which need not be valid.
#[inline]
pub fn prefetch(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) };
}

/// Copies a page with non-temporal stores, which neither fetch `to` nor leave it in the cache.
///
/// # Safety
///
/// `to` must be aligned to 16 bytes, and nothing may access it until `finish_copies`.
pub unsafe fn copy_past_cache(to: &mut [u8; abi::PAGE], from: &[u8; abi::PAGE]) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
    for (to, from) in to.as_chunks_mut::<16>().0.iter_mut().zip(from.as_chunks::<16>().0) {
        // SAFETY: both are 16 bytes, and the caller promises the rest.
        unsafe { _mm_stream_si128(to.as_mut_ptr().cast(), _mm_loadu_si128(from.as_ptr().cast())) };
    }
}

/// Orders the stores of `copy_past_cache` before all later ones.
pub fn finish_copies() {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_mm_sfence() };
}
