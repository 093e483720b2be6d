//! A guest's read-only memory. It is one file, laid out as it is mapped from `PROGRAM` on: a page
//! that the guest does not see, the trampoline's code, the trampoline's constants, then the image.

use crate::Image;
use crate::error::{Error, Step};
use crate::memory::HOT_PAGES;
use mma::abi::{self, PAGE};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::File;
use std::io::{self, Write};

pub(crate) const PROGRAM: usize = abi::YIELD - PAGE;
/// The start of this page is the processor's own.
pub(crate) const DATA: usize = abi::YIELD + PAGE;
pub(crate) const PREFAULT_LIST: usize = DATA + 0x300;
const MAX_PREFAULT_PAGES: usize = 48;
/// From here on, the page is the isolation's own.
pub(crate) const SETUP: usize = DATA + 0x400;

/// The labels of one variant of the trampoline, as they lie in the daemon.
pub(crate) struct Trampoline {
    pub start: *const u8,
    pub features: *const u8,
    pub end: *const u8,
}

impl Trampoline {
    /// Where a label lies in a guest.
    pub(crate) fn address(&self, label: *const u8) -> u64 {
        (abi::YIELD + (label.addr() - self.start.addr())) as u64
    }

    /// `features` becomes the four bytes before that label.
    pub(crate) fn program(&self, image: &Image, features: u32) -> Program {
        let mut program = Program(vec![0; image.constants_end() - PROGRAM]);
        // SAFETY: the two labels enclose bytes in the daemon's constants.
        let code =
            unsafe { std::slice::from_raw_parts(self.start, self.end.addr() - self.start.addr()) };
        program.put(abi::YIELD, code);
        program.put(self.address(self.features) as usize - 4, &[features]);
        program.put(abi::IMAGE, &image.code);
        program.put(image.code_end(), &image.constants);

        let globals = (abi::DATA..abi::DATA + image.globals_size).step_by(PAGE).take(1);
        let shared = (DATA..image.constants_end()).step_by(PAGE);
        let touches = HOT_PAGES.into_iter().chain(globals).chain(shared).take(MAX_PREFAULT_PAGES);
        program.put(PREFAULT_LIST, &touches.map(|address| address as u32).collect::<Vec<_>>());
        program
    }
}

pub(crate) struct Program(pub Vec<u8>);

impl Program {
    /// Returns the address after the values.
    pub(crate) fn put<T: bytemuck::Pod>(&mut self, address: usize, values: &[T]) -> usize {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.0[address - PROGRAM..][..bytes.len()].copy_from_slice(bytes);
        address + bytes.len()
    }
}

/// The guest's read-only ranges, and whether each may be executed.
pub(crate) fn read_only_ranges(image: &Image) -> [(std::ops::Range<usize>, bool); 4] {
    [
        (abi::YIELD..DATA, true),
        (DATA..abi::IMAGE, false),
        (abi::IMAGE..image.code_end(), true),
        (image.code_end()..image.constants_end(), false),
    ]
}

fn memory_file(flags: MFdFlags) -> nix::Result<File> {
    let flags = flags | MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    memfd_create("edgectl-sandbox", flags).map(File::from)
}

#[cfg(target_arch = "x86_64")]
pub(crate) fn sealed_file(contents: &[u8]) -> io::Result<File> {
    fill_and_seal(memory_file(MFdFlags::empty())?, contents)
}

pub(crate) fn sealed_executable(contents: &[u8]) -> Result<File, Error> {
    let file = match memory_file(MFdFlags::from_bits_retain(libc::MFD_EXEC)) {
        // Linux before 6.3 lacks the flag, and lets every such file be executed.
        Err(Errno::EINVAL) => memory_file(MFdFlags::empty()).map_err(io::Error::from),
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
    let seals = SealFlag::F_SEAL_FUTURE_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}
