//! All that depends on the processor: the trampoline, and how each isolation sets a guest up.
//!
//! A guest's read-only memory is one file, laid out as it is mapped from `PROGRAM` on: a page that
//! the guest does not see, the trampoline's code, the trampoline's constants, then the image.

pub mod kvm;
pub mod process;

use crate::memory::HOT_PAGES;
use crate::{Fault, Image};
use mma::abi::{self, PAGE};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::File;
use std::io::{self, Write};

pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;

const PROGRAM: usize = abi::YIELD - PAGE;
const DOORBELL: usize = PROGRAM;
/// Starts with an XSAVE area. The processor ignores the part after its header.
const DATA: usize = abi::YIELD + PAGE;
const TOUCHES: usize = DATA + 0x300;
const MAX_TOUCHES: usize = 48;
/// From here on, the page is the isolation's own.
const SETUP: usize = DATA + 0x400;

const HAS_PKRU: u32 = 1;
const HAS_FSGSBASE: u32 = 2;
/// Every part but the AMX tiles, which a guest cannot turn on and whose area is over a page.
const XSAVE_MASK: u32 = !(3 << 17);

std::arch::global_asm!(
    include_str!("trampoline.s"),
    code = const abi::YIELD,
    data = const DATA,
    image = const abi::IMAGE,
    doorbell = const DOORBELL,
    touches = const TOUCHES,
    calls = const SETUP,
    stack = const abi::STACK,
    stack_top = const abi::CONTROL,
    fault_stack = const abi::FAULT_STACK,
    fault_stack_size = const abi::DATA - abi::FAULT_STACK,
    has_pkru = const HAS_PKRU,
    has_fsgsbase = const HAS_FSGSBASE,
    xsave_mask = const XSAVE_MASK,
    yield_number = const process::YIELD,
    saved_rbp = const process::saved(libc::REG_RBP),
    saved_rip = const process::saved(libc::REG_RIP),
    fault_address = const process::FAULT_ADDRESS,
);

/// The labels of one variant of the trampoline, as they lie in the daemon.
struct Trampoline {
    start: *const u8,
    features: *const u8,
    end: *const u8,
}

impl Trampoline {
    /// Where a label lies in a guest.
    fn address(&self, label: *const u8) -> u64 {
        (abi::YIELD + (label.addr() - self.start.addr())) as u64
    }

    fn program(&self, image: &Image, features: u32) -> Program {
        let mut program = Program(vec![0; image.constants_end() - PROGRAM]);
        // SAFETY: the two labels enclose bytes in the daemon's constants.
        let code =
            unsafe { std::slice::from_raw_parts(self.start, self.end.addr() - self.start.addr()) };
        program.put(abi::YIELD, code);
        program.put(self.address(self.features) as usize - 4, &[features]);
        const MXCSR: (usize, u32) = (24, 0x1f80);
        program.put(DATA + MXCSR.0, &[MXCSR.1]);
        program.put(abi::IMAGE, &image.code);
        program.put(image.code_end(), &image.constants);

        let globals = (abi::DATA..abi::DATA + image.globals_size).step_by(PAGE).take(1);
        let shared = (DATA..image.constants_end()).step_by(PAGE);
        let touches = HOT_PAGES.into_iter().chain(globals).chain(shared).take(MAX_TOUCHES);
        program.put(TOUCHES, &touches.map(|address| address as u32).collect::<Vec<_>>());
        program
    }
}

struct Program(Vec<u8>);

impl Program {
    /// Returns the address after the values.
    fn put<T: bytemuck::Pod>(&mut self, address: usize, values: &[T]) -> usize {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.0[address - PROGRAM..][..bytes.len()].copy_from_slice(bytes);
        address + bytes.len()
    }
}

/// The guest's read-only ranges, and whether each may be executed.
fn read_only_ranges(image: &Image) -> [(std::ops::Range<usize>, bool); 4] {
    [
        (abi::YIELD..DATA, true),
        (DATA..abi::IMAGE, false),
        (abi::IMAGE..image.code_end(), true),
        (image.code_end()..image.constants_end(), false),
    ]
}

pub fn sealed_file(contents: &[u8]) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create("edgectl-sandbox", flags)?);
    file.write_all(contents)?;
    let seals = SealFlag::F_SEAL_FUTURE_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

pub fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// `cause` is an exception's vector, or one of those that `abi.h` adds.
pub fn fault_of_cause(cause: u64, address: u64) -> Fault {
    match cause as usize {
        0 | 16 | 19 => Fault::Arithmetic,
        14 => Fault::at_address(address),
        1 | 3 | 6 => Fault::Instruction,
        abi::CAUSE_SYSTEM_CALL => Fault::SystemCall,
        abi::CAUSE_PROBE => Fault::CpuLimit,
        _ => Fault::Protection,
    }
}

/// What Unikraft's console says of a crash, and the instruction once it has said that too.
pub fn unikraft_crash(console: &[u8]) -> Option<(Fault, Option<u64>)> {
    fn after<'a>(text: &'a [u8], words: &str) -> Option<&'a [u8]> {
        let at = text.windows(words.len()).position(|window| window == words.as_bytes())?;
        Some(&text[at + words.len()..])
    }
    let number = |text: &[u8], radix| {
        let end = text.iter().position(|&byte| !char::from(byte).is_digit(radix))?;
        u64::from_str_radix(str::from_utf8(&text[..end]).ok()?, radix).ok()
    };
    let report = after(console, "CRIT:")?;
    let address = after(report, "page fault at 0x").and_then(|text| number(text, 16));
    let trap = after(report, "Unhandled Trap ").and_then(|text| number(text, 10));
    let fault = address.map_or(fault_of_cause(trap.unwrap_or(13), 0), Fault::Memory);
    let instruction = after(report, "RIP: ").and_then(|text| {
        number(text.get(..).filter(|text| text.get(4) != Some(&b':')).or(text.get(5..))?, 16)
    });
    Some((fault, instruction))
}

/// Starts to fetch a line into the cache.
#[inline]
pub fn prefetch(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: it never faults, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_is_read_from_any_start_of_unikraft_s_report() {
        let report = b"[0.1] CRIT: Cannot handle write page fault at 0x2a (ec: 0x2)\n\
                       [0.1] CRIT: RIP: 0000000400101234 CS: 0008\n";
        assert_eq!(unikraft_crash(report), Some((Fault::Memory(42), Some(0x4_0010_1234))));
        for end in 0..report.len() {
            let instruction = unikraft_crash(&report[..end]).and_then(|(_, it)| it);
            assert!(matches!(instruction, None | Some(0x4_0010_1234)));
        }
        assert_eq!(unikraft_crash(b"CRIT: Unhandled Trap 0 ("), Some((Fault::Arithmetic, None)));
        assert_eq!(unikraft_crash(b"Powered by Unikraft"), None);
    }
}
