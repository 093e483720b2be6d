//! A virtual processor that starts in 64-bit user mode, with addresses mapped one to one.
//!
//! The guest cannot see its page tables and has no way into ring 0 but an exception or a system
//! call, and both halt.

use super::{DOORBELL, HAS_FSGSBASE, HAS_PKRU, SETUP, Trampoline};
use crate::fault::fault_from_vector;
use crate::memory::Memory;
use crate::{Fault, Image};
use kvm_bindings::{
    CpuId, Msrs, kvm_cpuid_entry2, kvm_dtable, kvm_msr_entry, kvm_regs, kvm_segment, kvm_xcrs,
};
use kvm_ioctls::{SyncReg, VcpuFd};
use mma::abi::{self, PAGE};

/// The physical address of the page tables: between the image and the stack.
pub const TABLES: usize = abi::IMAGE_END;

const GDT: usize = SETUP;
const TSS: usize = SETUP + 0x80;
const IDT: usize = SETUP + 0x100;
const TSS_SIZE: usize = 104;
const EXCEPTIONS: usize = 32;
/// Its halt comes after those of the exceptions.
const SYSTEM_CALL: u64 = EXCEPTIONS as u64;

const KERNEL_CODE: u16 = 0x10;
const USER_DATA: u16 = 0x2b;
const USER_CODE: u16 = 0x33;

const TRAP_FLAG: u64 = 1 << 8;

unsafe extern "C" {
    safe static edged_kvm_start: u8;
    safe static edged_kvm_resume: u8;
    safe static edged_kvm_features: u8;
    safe static edged_kvm_boot: u8;
    safe static edged_kvm_vectors: u8;
    safe static edged_kvm_end: u8;
}

fn trampoline() -> Trampoline {
    Trampoline { start: &edged_kvm_start, features: &edged_kvm_features, end: &edged_kvm_end }
}

fn leaf(cpuid: &CpuId, function: u32) -> kvm_cpuid_entry2 {
    let mut entries = cpuid.as_slice().iter();
    entries
        .find(|entry| entry.function == function && entry.index == 0)
        .copied()
        .unwrap_or_default()
}

/// What the trampoline might have to wipe, the most first. A software hypervisor lets a guest use
/// state that it does not list, so only a trial can tell.
pub const FEATURE_SETS: [u32; 4] = [HAS_PKRU | HAS_FSGSBASE, HAS_FSGSBASE, HAS_PKRU, 0];

/// Code that yields at once.
pub fn trial_code() -> Vec<u8> {
    [&[0xb8][..], &(abi::YIELD as u32).to_le_bytes(), &[0xff, 0xe0]].concat() // mov eax; jmp rax
}

pub fn program(image: &Image, features: u32) -> Vec<u8> {
    let trampoline = trampoline();
    let mut program = super::program(&trampoline, image, features);
    // The table holds only what an exception loads, already marked as accessed.
    program.put(GDT + KERNEL_CODE as usize, &[0x00af_9b00_0000_ffff_u64]);
    program.put(TSS + 4, &[abi::DATA as u64]); // the stack for exceptions
    program.put(TSS + 102, &[TSS_SIZE as u16]); // no I/O ports
    for vector in 0..EXCEPTIONS {
        const INTERRUPT_GATE: u16 = 0x8e00;
        let halt = trampoline.address(&edged_kvm_vectors) + vector as u64;
        program.put(
            IDT + vector * 16,
            &[halt as u16, KERNEL_CODE, INTERRUPT_GATE, (halt >> 16) as u16],
        );
    }
    program.0
}

pub fn tables(image: &Image, memory_size: usize) -> Vec<u8> {
    // Present, user, accessed and dirty, so that the processor never has to write to a table.
    const READ: u64 = 0x65;
    const WRITE: u64 = 2;
    const NO_EXECUTE: u64 = 1 << 63;
    const LINK: u64 = 0x27;
    let read_only = crate::program::read_only_ranges(image)
        .map(|(range, executable)| (range, if executable { READ } else { READ | NO_EXECUTE }));
    let writable = [DOORBELL..DOORBELL + PAGE, abi::STACK..abi::STACK + memory_size]
        .map(|range| (range, READ | WRITE | NO_EXECUTE));

    let mut tables = vec![[0_u64; 512]];
    for (range, flags) in read_only.into_iter().chain(writable) {
        for address in range.step_by(PAGE) {
            let mut table = 0;
            for shift in [39, 30, 21] {
                let index = address >> shift & 511;
                if tables[table][index] == 0 {
                    tables[table][index] = (TABLES + tables.len() * PAGE) as u64 | LINK;
                    tables.push([0; 512]);
                }
                table = (tables[table][index] as usize - TABLES) / PAGE;
            }
            tables[table][address >> 12 & 511] = address as u64 | flags;
        }
    }
    bytemuck::cast_slice(&tables).to_vec()
}

pub fn configure(vcpu: &mut VcpuFd, cpuid: &CpuId) -> Result<(), kvm_ioctls::Error> {
    vcpu.set_cpuid2(cpuid)?;
    let user =
        kvm_segment { limit: u32::MAX, present: 1, dpl: 3, s: 1, g: 1, ..Default::default() };
    let null = kvm_segment { unusable: 1, ..Default::default() };
    let table = |base: usize, size: usize| kvm_dtable {
        base: base as u64,
        limit: size as u16 - 1,
        padding: [0; 3],
    };
    let mut system = vcpu.get_sregs()?;
    system.cs = kvm_segment { selector: USER_CODE, type_: 11, l: 1, ..user };
    system.ss = kvm_segment { selector: USER_DATA, type_: 3, db: 1, ..user };
    [system.ds, system.es, system.fs, system.gs, system.ldt] = [null; 5];
    system.tr = kvm_segment {
        base: TSS as u64,
        limit: TSS_SIZE as u32 - 1,
        type_: 11,
        present: 1,
        ..Default::default()
    };
    system.gdt = table(GDT, KERNEL_CODE as usize + 8);
    system.idt = table(IDT, EXCEPTIONS * 16);
    system.cr0 = 0x8001_0033; // PG, WP, NE, ET, MP, PE
    system.cr3 = TABLES as u64;
    let (fsgsbase, keys) = (leaf(cpuid, 7).ebx & 1, leaf(cpuid, 7).ecx >> 3 & 1);
    system.cr4 = u64::from(keys << 22 | fsgsbase << 16 | 0x4_0620); // OSXSAVE, OSXMMEXCPT, OSFXSR, PAE
    system.efer = 0xd01; // NXE, LMA, LME, SCE
    vcpu.set_sregs(&system)?;

    let halt = trampoline().address(&edged_kvm_vectors) + SYSTEM_CALL;
    // STAR, LSTAR, CSTAR and FMASK.
    let entries = [
        (0xc000_0081, u64::from(KERNEL_CODE) << 32),
        (0xc000_0082, halt),
        (0xc000_0083, halt),
        (0xc000_0084, 0x4_7700),
    ];
    let entries = entries.map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
    let invalid = || kvm_ioctls::Error::new(libc::EINVAL);
    if vcpu.set_msrs(&Msrs::from_entries(&entries).map_err(|_| invalid())?)? != entries.len() {
        return Err(invalid());
    }

    let mut extended = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
    extended.xcrs[0].value = u64::from(leaf(cpuid, 0xd).eax & 7); // x87, SSE, AVX
    vcpu.set_xcrs(&extended)?;
    let rip = trampoline().address(&edged_kvm_boot);
    vcpu.set_regs(&kvm_regs { rip, rflags: 0x202, ..Default::default() })?;
    vcpu.set_sync_valid_reg(SyncReg::Register);
    vcpu.set_sync_valid_reg(SyncReg::SystemRegister);
    Ok(())
}

/// Whether the write that left the guest was the trampoline's, so that the wipe comes next.
pub fn has_yielded(vcpu: &mut VcpuFd) -> bool {
    let state = vcpu.sync_regs_mut();
    state.regs.rip == trampoline().address(&edged_kvm_resume)
        && state.regs.rflags & TRAP_FLAG == 0
        && state.sregs.cs.l == 1
}

/// The instruction pointer and the frame pointer.
pub fn position(vcpu: &mut VcpuFd) -> (u64, u64) {
    let registers = &vcpu.sync_regs_mut().regs;
    (registers.rip, registers.rbp)
}

/// Why the guest left other than by a yield, and the instruction that is to blame.
pub fn fault(vcpu: &mut VcpuFd, memory: &Memory) -> (Fault, u64) {
    let state = vcpu.sync_regs_mut();
    let halts = trampoline().address(&edged_kvm_vectors);
    let vector = state.regs.rip.wrapping_sub(halts + 1);
    if vector > SYSTEM_CALL {
        return (Fault::Protection, state.regs.rip);
    }
    // An exception pushes five words, the instruction pointer last.
    let instruction = memory.read(abi::DATA - 5 * 8).unwrap_or(0);
    // A software hypervisor takes a system call to its halt in user mode, where that faults.
    if vector == SYSTEM_CALL || instruction == halts + SYSTEM_CALL {
        return (Fault::SystemCall, state.regs.rcx.saturating_sub(1));
    }
    (fault_from_vector(vector, state.sregs.cr2), instruction)
}
