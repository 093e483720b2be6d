//! The processor state of a `kvm` sandbox (see `sandbox/kvm/`): a virtual processor that starts
//! in 64-bit user mode, with virtual addresses equal to physical ones, but for a program's.
//!
//! The guest cannot see its page tables. Its only ways into ring 0 are an exception and a system
//! call, and each leads to its own `hlt` in the trampoline, which is the host's code in the
//! sandbox. The host tells the cause from where the processor halted. A program's system call goes
//! straight back to user mode, in the Linux layer.

use super::page_tables::{self, TABLES};
use super::{CPUID_EXTENDED_FEATURES, CPUID_XSAVE, HAS_FSGSBASE, HAS_PKRU, Trampoline, doorbell};
use crate::fault::{FaultSite, fault_from_vector, vector};
use crate::linux::trap;
use crate::memory::file::MemoryFile;
use crate::program::{Region, read_only_regions};
use crate::{Fault, Image, Layout};
use kvm_bindings::{
    CpuId, Msrs, kvm_cpuid_entry2, kvm_dtable, kvm_msr_entry, kvm_regs, kvm_segment, kvm_xcrs,
};
use kvm_ioctls::{SyncReg, VcpuFd};
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
use mma::abi::{self, PAGE, Trap};

/// The physical address of a program's files.
pub const FILES: usize = 8 << 30;

// The descriptor tables and the task state segment, as offsets in the trampoline's `isolation_data`.
const GDT: usize = 0;
const TSS: usize = 0x80;
const IDT: usize = 0x100;
const TSS_SIZE: usize = 104;
/// The offsets in the TSS of ring 0's stack pointer, and of the I/O permission bitmap's offset.
const TSS_RSP0: usize = 4;
const TSS_IO_MAP_BASE: usize = 102;
const GDT_ENTRY_SIZE: usize = 8;
const IDT_ENTRY_SIZE: usize = 16;
const EXCEPTIONS: usize = 32;
/// The index of the `hlt` that a system call leads to, which follows those of the exceptions.
const SYSTEM_CALL_VECTOR: u64 = EXCEPTIONS as u64;

// Segment selectors.
const KERNEL_CODE: u16 = 0x10;
const USER_DATA: u16 = 0x2b;
const USER_CODE: u16 = 0x33;

// Segment types, all marked as accessed or busy.
const TYPE_DATA: u8 = 3;
const TYPE_CODE: u8 = 11;
const TYPE_BUSY_TSS: u8 = 11;

const TRAP_FLAG: u64 = 1 << 8;
/// ID, AC, OF, DF, SF, ZF, AF, PF and CF.
const USER_FLAGS: u64 = 0x24_0cd5;
/// Only the interrupt flag, and the bit that is always set.
const INITIAL_RFLAGS: u64 = 0x202;

/// PG, WP, NE, ET, MP and PE.
const CR0: u64 = 0x8001_0033;
/// OSXSAVE, OSXMMEXCPT, OSFXSR and PAE.
const CR4_ALWAYS: u64 = 0x4_0620;
const CR4_FSGSBASE: u64 = 1 << 16;
const CR4_PKE: u64 = 1 << 22;
/// NXE, LMA, LME and SCE.
const EFER: u64 = 0xd01;
/// The x87, SSE and AVX state.
const XCR0_WANTED: u32 = 0b111;

// Bits of `CPUID_EXTENDED_FEATURES`.
const EBX_FSGSBASE: u32 = 1 << 0;
const ECX_PKU: u32 = 1 << 3;

// The model-specific registers that say where `syscall` goes, and which flags it clears.
const MSR_STAR: u32 = 0xc000_0081;
const MSR_LSTAR: u32 = 0xc000_0082;
const MSR_CSTAR: u32 = 0xc000_0083;
const MSR_FMASK: u32 = 0xc000_0084;
/// AC, NT, IOPL, DF, IF and TF.
const FLAGS_CLEARED_BY_SYSCALL: u64 = 0x4_7700;

// The label in `trampoline.s` that only one variant has.
unsafe extern "C" {
    safe static edged_linux_kvm_syscall: u8;
}

fn trampoline(layout: Layout) -> Trampoline {
    match layout {
        Layout::Stages => crate::program::trampoline!(layout, "edged_kvm"),
        Layout::Linux => crate::program::trampoline!(layout, "edged_linux_kvm"),
    }
}

/// The address of the first of the trampoline's `hlt` instructions.
fn halts(layout: Layout) -> u64 {
    let trampoline = trampoline(layout);
    trampoline.address(trampoline.handler)
}

/// The top of the stack that exceptions use. The Linux layer runs on the fault stack, and leaves
/// the other one free.
fn exception_stack(layout: Layout) -> usize {
    match layout {
        Layout::Stages => abi::DATA,
        Layout::Linux => abi::CONTROL,
    }
}

/// Subleaf 0 of a CPUID leaf, or zeros if KVM does not list it.
fn leaf(cpuid: &CpuId, function: u32) -> kvm_cpuid_entry2 {
    let mut entries = cpuid.as_slice().iter();
    entries
        .find(|entry| entry.function == function && entry.index == 0)
        .copied()
        .unwrap_or_default()
}

/// The sets of optional registers that the trampoline might have to wipe, largest first. A software
/// hypervisor lets a guest use state that its CPUID does not list, so only a trial run can tell.
pub const FEATURE_SETS: [u32; 4] = [HAS_PKRU | HAS_FSGSBASE, HAS_FSGSBASE, HAS_PKRU, 0];

/// Machine code that yields at once.
pub fn trial_code() -> Vec<u8> {
    const MOV_EAX: &[u8] = &[0xb8];
    const JMP_RAX: &[u8] = &[0xff, 0xe0];
    [MOV_EAX, &(abi::YIELD as u32).to_le_bytes(), JMP_RAX].concat()
}

/// A guest's read-only memory, with the GDT, TSS and IDT that send every exception to a `hlt`.
pub fn program(image: &Image, features: u32) -> Vec<u8> {
    let layout = image.layout;
    let mut program = super::program(&trampoline(layout), image, features);
    let data = layout.isolation_data();
    // The GDT holds only the descriptor that an exception loads: ring 0's 64-bit code segment. It
    // is marked as accessed already, because the processor cannot write to the table.
    const KERNEL_CODE_DESCRIPTOR: u64 = 0x00af_9b00_0000_ffff;
    program.put(data + GDT + KERNEL_CODE as usize, &[KERNEL_CODE_DESCRIPTOR]);
    program.put(data + TSS + TSS_RSP0, &[exception_stack(layout)]);
    // A bitmap that starts past the end of the TSS allows no I/O port.
    program.put(data + TSS + TSS_IO_MAP_BASE, &[TSS_SIZE as u16]);
    for vector in 0..EXCEPTIONS {
        const INTERRUPT_GATE: u16 = 0x8e00;
        const OPEN_TO_USER_MODE: u16 = 0x6000;
        // `int3` raises a breakpoint only through such a gate.
        let is_open = layout == Layout::Linux && vector == vector::BREAKPOINT;
        let gate = if is_open { INTERRUPT_GATE | OPEN_TO_USER_MODE } else { INTERRUPT_GATE };
        let halt = halts(layout) + vector as u64;
        program.put(
            data + IDT + vector * IDT_ENTRY_SIZE,
            &[halt as u16, KERNEL_CODE, gate, (halt >> 16) as u16],
        );
    }
    program.bytes
}

/// The page tables with which a machine starts, in `tables`. A program's memory is not in them yet.
/// `files_size` is that of its files.
pub fn map(
    tables: &mut page_tables::PageTables,
    image: &Image,
    memory_size: usize,
    files_size: usize,
) -> Option<()> {
    let read_only = read_only_regions(image).map(|Region { range, is_executable }| {
        (range, if is_executable { PROT_READ | PROT_EXEC } else { PROT_READ })
    });
    let doorbell = doorbell(image.layout);
    let memory_size = if image.layout == Layout::Linux { 0 } else { memory_size };
    let writable = [doorbell..doorbell + PAGE, abi::STACK..abi::STACK + memory_size]
        .map(|range| (range, PROT_READ | PROT_WRITE));
    for (range, rights) in read_only.into_iter().chain(writable) {
        tables.map(range.clone(), range.start, rights)?;
    }
    tables.map_large_read_only(abi::FILES..abi::FILES + files_size, FILES)
}

/// The code and stack segments of 64-bit user mode.
fn user_segments() -> (kvm_segment, kvm_segment) {
    let user =
        kvm_segment { limit: u32::MAX, present: 1, dpl: 3, s: 1, g: 1, ..Default::default() };
    (
        kvm_segment { selector: USER_CODE, type_: TYPE_CODE, l: 1, ..user },
        kvm_segment { selector: USER_DATA, type_: TYPE_DATA, db: 1, ..user },
    )
}

/// Sets up a new virtual processor to start at the trampoline's boot code, in 64-bit user mode.
pub fn configure(
    vcpu: &mut VcpuFd,
    cpuid: &CpuId,
    layout: Layout,
) -> Result<(), kvm_ioctls::Error> {
    vcpu.set_cpuid2(cpuid)?;
    let trampoline = trampoline(layout);
    let data = layout.isolation_data();
    let null = kvm_segment { unusable: 1, ..Default::default() };
    let table = |base: usize, size: usize| kvm_dtable {
        base: (data + base) as u64,
        limit: size as u16 - 1,
        padding: [0; 3],
    };
    let mut system = vcpu.get_sregs()?;
    (system.cs, system.ss) = user_segments();
    [system.ds, system.es, system.fs, system.gs, system.ldt] = [null; 5];
    system.tr = kvm_segment {
        base: (data + TSS) as u64,
        limit: TSS_SIZE as u32 - 1,
        type_: TYPE_BUSY_TSS,
        present: 1,
        ..Default::default()
    };
    system.gdt = table(GDT, KERNEL_CODE as usize + GDT_ENTRY_SIZE);
    system.idt = table(IDT, EXCEPTIONS * IDT_ENTRY_SIZE);
    system.cr0 = CR0;
    system.cr3 = TABLES as u64;
    system.cr4 = CR4_ALWAYS;
    let extended_features = leaf(cpuid, CPUID_EXTENDED_FEATURES);
    if extended_features.ebx & EBX_FSGSBASE != 0 {
        system.cr4 |= CR4_FSGSBASE;
    }
    if extended_features.ecx & ECX_PKU != 0 {
        system.cr4 |= CR4_PKE;
    }
    system.efer = EFER;
    vcpu.set_sregs(&system)?;

    let halt = halts(layout) + SYSTEM_CALL_VECTOR;
    let system_call = match layout {
        Layout::Stages => halt,
        Layout::Linux => trampoline.address(&edged_linux_kvm_syscall),
    };
    let entries = [
        // `sysretq` adds 16 to its selector.
        (MSR_STAR, u64::from(USER_CODE - 16) << 48 | u64::from(KERNEL_CODE) << 32),
        (MSR_LSTAR, system_call),
        (MSR_CSTAR, halt),
        (MSR_FMASK, FLAGS_CLEARED_BY_SYSCALL),
    ];
    let entries = entries.map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
    let invalid = || kvm_ioctls::Error::new(libc::EINVAL);
    if vcpu.set_msrs(&Msrs::from_entries(&entries).map_err(|_| invalid())?)? != entries.len() {
        return Err(invalid());
    }

    let mut extended = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
    extended.xcrs[0].value = u64::from(leaf(cpuid, CPUID_XSAVE).eax & XCR0_WANTED);
    vcpu.set_xcrs(&extended)?;
    let rip = trampoline.address(trampoline.boot);
    vcpu.set_regs(&kvm_regs { rip, rflags: INITIAL_RFLAGS, ..Default::default() })?;
    // KVM is to copy the registers out on every exit, so that reading them takes no system call.
    vcpu.set_sync_valid_reg(SyncReg::Register);
    vcpu.set_sync_valid_reg(SyncReg::SystemRegister);
    Ok(())
}

/// Whether the write that exited the guest was the trampoline's yield, so that the code that wipes
/// the registers runs next: in 64-bit mode, and without single-stepping.
pub fn has_yielded(vcpu: &mut VcpuFd, layout: Layout) -> bool {
    let (state, trampoline) = (vcpu.sync_regs_mut(), trampoline(layout));
    state.regs.rip == trampoline.address(trampoline.resume)
        && state.regs.rflags & TRAP_FLAG == 0
        && state.sregs.cs.l == 1
}

/// Where a backtrace starts.
pub struct Position {
    pub instruction: u64,
    pub frame: u64,
}

/// The instruction pointer and the frame pointer at the last exit.
pub fn position(vcpu: &mut VcpuFd) -> Position {
    let registers = &vcpu.sync_regs_mut().regs;
    Position { instruction: registers.rip, frame: registers.rbp }
}

/// Classifies a stage's exit that was not a yield.
pub fn fault(vcpu: &mut VcpuFd, memory: &MemoryFile) -> FaultSite {
    let state = vcpu.sync_regs_mut();
    let halts = halts(Layout::Stages);
    // Each `hlt` is one byte, and the processor stops after it.
    let vector = state.regs.rip.wrapping_sub(halts + 1);
    if vector > SYSTEM_CALL_VECTOR {
        return FaultSite { fault: Fault::Protection, instruction: state.regs.rip };
    }
    // An exception pushes five words on the fault stack, and the fifth is the instruction pointer.
    let instruction = memory.read(abi::DATA - 5 * size_of::<u64>()).unwrap_or(0);
    // Under a software hypervisor a system call reaches its `hlt` in user mode, so the `hlt`
    // faults.
    if vector == SYSTEM_CALL_VECTOR || instruction == halts + SYSTEM_CALL_VECTOR {
        return FaultSite::of_system_call(state.regs.rcx);
    }
    FaultSite { fault: fault_from_vector(vector, state.sregs.cr2), instruction }
}

/// Finds the exception that a program's machine has halted for, and puts the registers back as they
/// were before it. Returns `None` if the machine exited for another reason.
pub fn take_exception(vcpu: &mut VcpuFd, memory: &MemoryFile) -> Option<Trap> {
    let state = vcpu.sync_regs_mut();
    let vector = state.regs.rip.wrapping_sub(halts(Layout::Linux) + 1) as usize;
    if vector >= EXCEPTIONS || state.sregs.cs.dpl != 0 {
        return None;
    }
    // Only a page fault's error code is used. Some exceptions have none, and leave that word as is.
    let [error_code, instruction, _, flags, stack, _]: [u64; 6] =
        memory.read(exception_stack(Layout::Linux) - 6 * size_of::<u64>())?;
    let signal = match vector {
        vector::DIVIDE_ERROR | vector::X87_ERROR | vector::SIMD_ERROR => libc::SIGFPE,
        vector::DEBUG | vector::BREAKPOINT => libc::SIGTRAP,
        vector::INVALID_OPCODE => libc::SIGILL,
        _ => libc::SIGSEGV,
    };
    let address = if vector == vector::PAGE_FAULT { state.sregs.cr2 } else { 0 };
    (state.sregs.cs, state.sregs.ss) = user_segments();
    state.regs.rsp = stack;
    state.regs.rflags = flags & USER_FLAGS | INITIAL_RFLAGS;
    vcpu.set_sync_dirty_reg(SyncReg::SystemRegister);
    Some(Trap {
        signal: signal as usize,
        address: address as usize,
        access: trap::access(error_code),
        instruction: instruction as usize,
    })
}

/// Has the machine carry on at `address`.
pub fn jump(vcpu: &mut VcpuFd, address: usize) {
    vcpu.sync_regs_mut().regs.rip = address as u64;
    vcpu.set_sync_dirty_reg(SyncReg::Register);
}
