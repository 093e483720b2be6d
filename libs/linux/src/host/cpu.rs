//! A thread's registers, and the ways between the program and the layer.
//!
//! | Entry | Under | When |
//! | --- | --- | --- |
//! | `on_entry` | both | The host resumes the guest after a yield. |
//! | `on_signal` | `process` | seccomp has turned a system call into SIGSYS; or a breakpoint. |
//! | `on_trap` | `kvm` | A system call. |
//! | `on_trap` | both | A system call whose instruction `memory::call_sites` has replaced. |
//! | `on_trap` | both | The host has interrupted the program, for a fault or at the end of a slice. |

use super::abi::{self, Trap};
use super::read_control;
use crate::kernel::{self, Event};
use core::arch::{asm, global_asm};
use linux_raw_sys::general::SIGSYS;

/// The general registers, in the order of Linux's `struct sigcontext`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Registers {
    pub r8: usize,
    pub r9: usize,
    pub r10: usize,
    pub r11: usize,
    pub r12_to_r15: [usize; 4],
    pub rdi: usize,
    pub rsi: usize,
    pub rbp: usize,
    pub rbx: usize,
    pub rdx: usize,
    pub rax: usize,
    pub rcx: usize,
    pub rsp: usize,
    pub rip: usize,
    pub flags: usize,
}

/// The XSAVE components that a thread has: x87, SSE, AVX and AVX-512.
const VECTOR_PARTS: u64 = 0xe7;
const AVX_512_PARTS: u64 = 0xe0;
const SIZE_WITHOUT_AVX_512: usize = 832;
const MXCSR_OFFSET: usize = 24;
const HEADER_OFFSET: usize = 512;

/// The floating-point and vector registers, as an XSAVE area in the standard form.
#[repr(C, align(64))]
#[derive(Clone, Copy)]
pub struct VectorRegisters([u8; 2688]);

impl VectorRegisters {
    /// Every register in its initial state.
    pub const INITIAL: Self = {
        let mut bytes = [0; size_of::<Self>()];
        [bytes[MXCSR_OFFSET], bytes[MXCSR_OFFSET + 1]] = 0x1f80_u16.to_le_bytes();
        Self(bytes)
    };

    /// Copies the area at `address`, and mends whatever would make XRSTOR fault.
    ///
    /// # Safety
    ///
    /// The address must be readable, for as long as its header says that the area is.
    pub unsafe fn load(&mut self, address: usize) {
        // SAFETY: the caller promises that.
        let parts = unsafe { ((address + HEADER_OFFSET) as *const u64).read_unaligned() };
        let len = if parts & AVX_512_PARTS != 0 { size_of::<Self>() } else { SIZE_WITHOUT_AVX_512 };
        // SAFETY: as above.
        unsafe { self.0.as_mut_ptr().copy_from(address as *const u8, len) };
        let header = &mut self.0[HEADER_OFFSET..][..64];
        header.fill(0);
        header[..8].copy_from_slice(&(parts & VECTOR_PARTS).to_le_bytes());
        self.0[MXCSR_OFFSET + 2..][..2].fill(0);
    }
}

/// Where `struct ucontext` has the general registers, and the address of the XSAVE area.
pub const CONTEXT_REGISTERS: usize = 40;
pub const CONTEXT_VECTORS: usize = CONTEXT_REGISTERS + 23 * size_of::<usize>();

global_asm!(
    include_str!("cpu.s"),
    interrupt = const abi::ENTRY_INTERRUPT,
    signal = const abi::ENTRY_SIGNAL,
    syscall = const abi::ENTRY_SYSCALL,
    stack_top = const abi::DATA,
    trap_instruction = const abi::CONTROL + abi::TRAP + core::mem::offset_of!(Trap, instruction),
    saved_stack = const abi::CONTROL + abi::LAYER_SCRATCH,
    saved_instruction = const abi::CONTROL + abi::LAYER_SCRATCH + 8,
    is_syscall = const abi::CONTROL + abi::LAYER_SCRATCH + 48,
    vector_size = const size_of::<VectorRegisters>(),
    vector_parts = const VECTOR_PARTS,
    on_entry = sym on_entry,
    on_signal = sym on_signal,
    on_trap = sym on_trap,
);

extern "C" fn on_entry() -> ! {
    kernel::enter_from_host()
}

extern "C" fn on_signal(signal: u32, _: usize, context: usize) -> ! {
    // SAFETY: Linux has put a `struct ucontext` there.
    let (registers, vectors) = unsafe {
        let registers = &*((context + CONTEXT_REGISTERS) as *const Registers);
        (registers, *((context + CONTEXT_VECTORS) as *const usize))
    };
    let trap = Trap { signal: signal as usize, address: 0, access: 0, instruction: registers.rip };
    let event = if signal == SIGSYS { Event::SystemCall } else { Event::Trap(trap) };
    kernel::enter_from_program(event, registers, vectors)
}

extern "C" fn on_trap(registers: &Registers, vectors: usize, is_syscall: bool) -> ! {
    let event = if is_syscall { Event::SystemCall } else { Event::Trap(read_control(abi::TRAP)) };
    kernel::enter_from_program(event, registers, vectors)
}

/// Runs the program with these registers, and with the XSAVE area at `vectors`.
pub fn resume(mut registers: Registers, vectors: usize) -> ! {
    /// OF, DF, SF, ZF, AF, PF and CF.
    const PROGRAMS_FLAGS: usize = 0xcd5;
    const ALWAYS_SET: usize = 0x202;
    unsafe extern "C" {
        fn layer_resume(registers: &Registers, vectors: usize) -> !;
    }
    registers.flags = registers.flags & PROGRAMS_FLAGS | ALWAYS_SET;
    // SAFETY: nothing on the layer's stack is used again.
    unsafe { layer_resume(&registers, vectors) }
}

/// Where the stub of a replaced system call jumps to.
pub fn stub_entry() -> usize {
    unsafe extern "C" {
        fn layer_stub_entry();
    }
    (layer_stub_entry as *const ()).addr()
}

/// The FS and GS base addresses.
pub fn thread_pointers() -> [usize; 2] {
    let (fs, gs);
    // SAFETY: the host has checked that the processor has these instructions.
    unsafe { asm!("rdfsbase {}", "rdgsbase {}", out(reg) fs, out(reg) gs, options(nostack)) };
    [fs, gs]
}

/// Both addresses must be canonical.
pub fn set_thread_pointers([fs, gs]: [usize; 2]) {
    // SAFETY: the layer itself uses neither register.
    unsafe { asm!("wrfsbase {}", "wrgsbase {}", in(reg) fs, in(reg) gs, options(nostack)) };
}
