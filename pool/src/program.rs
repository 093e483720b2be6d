//! Builds the read-only memory of a `process` or `kvm` guest: one sealed file that all of a group's
//! sandboxes share, laid out as it is mapped.
//!
//! ```text
//! PROGRAM          a page that the guest does not see (for `process`, the ELF header)
//! abi::YIELD       the trampoline: the host's code that wipes the registers and enters the image
//! TRAMPOLINE_DATA  the trampoline's constants, which include PREFAULT_LIST and ISOLATION_DATA
//! abi::IMAGE       the image's code, then its constants
//! ```

use crate::Image;
use crate::error::{Error, Step};
use crate::memory::HOT_PAGES;
use mma::abi::{self, PAGE};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

const FILE_NAME: &str = "edgectl-sandbox";
/// The address that the file's first byte stands for.
pub(crate) const PROGRAM: usize = abi::YIELD - PAGE;
/// The page of the trampoline's constants. The part before `PREFAULT_LIST` is for `arch` to fill.
pub(crate) const TRAMPOLINE_DATA: usize = abi::YIELD + PAGE;
/// 32-bit addresses, ended by 0. The trampoline touches each page at boot, so that no client waits
/// for those page faults.
pub(crate) const PREFAULT_LIST: usize = TRAMPOLINE_DATA + 0x300;
const MAX_PREFAULT_PAGES: usize = 48;
/// The rest of the page: the boot-time system calls of `process`, or the descriptor tables of
/// `kvm`.
pub(crate) const ISOLATION_DATA: usize = TRAMPOLINE_DATA + 0x400;

/// One isolation's trampoline (see `trampoline.s`), as the addresses of its labels in the daemon.
pub(crate) struct Trampoline {
    pub start: *const u8,
    /// Just after the instruction that loads the set of processor features to wipe.
    pub features: *const u8,
    pub end: *const u8,
}

impl Trampoline {
    /// The address in a guest of one of the trampoline's labels.
    pub(crate) fn address(&self, label: *const u8) -> u64 {
        (abi::YIELD + (label.addr() - self.start.addr())) as u64
    }

    /// Lays out the trampoline and `image`. `features` is patched into the four bytes before the
    /// `features` label.
    pub(crate) fn program(&self, image: &Image, features: u32) -> Program {
        let mut program = Program(vec![0; image.constants_end() - PROGRAM]);
        // SAFETY: the two labels enclose bytes in the daemon's constants.
        let code =
            unsafe { std::slice::from_raw_parts(self.start, self.end.addr() - self.start.addr()) };
        program.put(abi::YIELD, code);
        program.put(self.address(self.features) as usize - size_of::<u32>(), &[features]);
        program.put(abi::IMAGE, &image.code);
        program.put(image.code_end(), &image.constants);

        let first_global = (abi::DATA..abi::DATA + image.globals_size).step_by(PAGE).take(1);
        let read_only = (TRAMPOLINE_DATA..image.constants_end()).step_by(PAGE);
        let pages = HOT_PAGES.into_iter().chain(first_global).chain(read_only);
        let pages: Vec<u32> = pages.take(MAX_PREFAULT_PAGES).map(|page| page as u32).collect();
        program.put(PREFAULT_LIST, &pages);
        program
    }
}

/// The file's contents, from the address `PROGRAM` on.
pub(crate) struct Program(pub Vec<u8>);

impl Program {
    /// Writes `values` at a guest's address, and returns the address after them.
    pub(crate) fn put<T: bytemuck::Pod>(&mut self, address: usize, values: &[T]) -> usize {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.0[address - PROGRAM..][..bytes.len()].copy_from_slice(bytes);
        address + bytes.len()
    }
}

/// A range of the guest's read-only addresses.
pub(crate) struct Region {
    pub range: Range<usize>,
    pub is_executable: bool,
}

/// The trampoline's code and constants, and the image's code and constants.
pub(crate) fn read_only_regions(image: &Image) -> [Region; 4] {
    [
        Region { range: abi::YIELD..TRAMPOLINE_DATA, is_executable: true },
        Region { range: TRAMPOLINE_DATA..abi::IMAGE, is_executable: false },
        Region { range: abi::IMAGE..image.code_end(), is_executable: true },
        Region { range: image.code_end()..image.constants_end(), is_executable: false },
    ]
}

fn memory_file(name: &str, flags: MFdFlags) -> nix::Result<File> {
    let flags = flags | MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    memfd_create(name, flags).map(File::from)
}

/// Makes an empty memory file for `seal`.
pub(crate) fn sealable_file(name: &str) -> nix::Result<File> {
    memory_file(name, MFdFlags::empty())
}

/// Makes a memory file of `contents` that can no longer be changed.
#[cfg(target_arch = "x86_64")]
pub(crate) fn sealed_file(contents: &[u8]) -> io::Result<File> {
    fill_and_seal(sealable_file(FILE_NAME)?, contents)
}

/// Makes a memory file of `contents` that can be executed, and can no longer be changed.
pub(crate) fn sealed_executable(contents: &[u8]) -> Result<File, Error> {
    let file = match memory_file(FILE_NAME, MFdFlags::from_bits_retain(libc::MFD_EXEC)) {
        // Linux before 6.3 lacks the flag, and lets every such file be executed.
        Err(Errno::EINVAL) => sealable_file(FILE_NAME).map_err(io::Error::from),
        Err(Errno::EACCES) => Err(io::Error::other(
            "vm.memfd_noexec is 2, which forbids executing a file in memory\n\
             Set it to 1 with sysctl, or use `isolation: kvm`.",
        )),
        file => file.map_err(io::Error::from),
    };
    file.and_then(|file| fill_and_seal(file, contents)).step("store the image")
}

fn fill_and_seal(mut file: File, contents: &[u8]) -> io::Result<File> {
    file.write_all(contents)?;
    seal(&file)?;
    Ok(file)
}

/// Forbids every later change to a memory file.
pub(crate) fn seal(file: &File) -> nix::Result<()> {
    let seals = SealFlag::F_SEAL_FUTURE_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK;
    fcntl(file, FcntlArg::F_ADD_SEALS(seals)).map(drop)
}
