//! Builds the read-only memory of a `process` or `kvm` guest: one sealed file that all of a group's
//! sandboxes share, laid out as it is mapped.
//!
//! ```text
//! start           a page that the guest does not see (for `process`, the ELF header)
//! trampoline      the host's code that wipes the registers and enters the image
//! constants       the trampoline's, which include `prefault_list` and `isolation_data`
//! image           the image's code, then its constants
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
const MAX_PREFAULT_PAGES: usize = 48;

/// The kind of guest, which decides the addresses of its read-only memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Stages,
    /// The Linux layer, with a program.
    Linux,
}

impl Layout {
    /// The address that the file's first byte stands for.
    pub(crate) const fn start(self) -> usize {
        self.trampoline() - PAGE
    }

    pub(crate) const fn trampoline(self) -> usize {
        match self {
            Self::Stages => abi::YIELD,
            Self::Linux => abi::LINUX_YIELD,
        }
    }

    /// The page of the trampoline's constants. The part before `prefault_list` is for `arch` to
    /// fill.
    pub(crate) const fn constants(self) -> usize {
        self.trampoline() + PAGE
    }

    /// 32-bit addresses, ended by 0. The trampoline touches each page at boot, so that no client
    /// waits for those page faults.
    pub(crate) const fn prefault_list(self) -> usize {
        self.constants() + 0x300
    }

    /// The rest of the page: the boot-time system calls of `process`, or the descriptor tables of
    /// `kvm`.
    pub(crate) const fn isolation_data(self) -> usize {
        self.constants() + 0x400
    }

    pub(crate) const fn image(self) -> usize {
        self.constants() + PAGE
    }
}

const _: () = assert!(Layout::Stages.image() == abi::IMAGE);
const _: () = assert!(Layout::Linux.image() == abi::LINUX_IMAGE);

/// One variant of the trampoline (see `trampoline.s`), as the addresses of its labels in the daemon.
pub(crate) struct Trampoline {
    pub layout: Layout,
    pub start: *const u8,
    /// Just after the instruction that loads the set of processor features to wipe.
    pub features: *const u8,
    /// Just after the yield.
    pub resume: *const u8,
    pub boot: *const u8,
    /// The code that a fault leads to: a signal handler, or a `hlt` for each exception.
    pub handler: *const u8,
    pub end: *const u8,
}

/// The `Trampoline` whose labels in `trampoline.s` start with `$name`.
macro_rules! trampoline {
    ($layout:expr, $name:literal) => {{
        unsafe extern "C" {
            #[link_name = concat!($name, "_start")]
            safe static START: u8;
            #[link_name = concat!($name, "_features")]
            safe static FEATURES: u8;
            #[link_name = concat!($name, "_resume")]
            safe static RESUME: u8;
            #[link_name = concat!($name, "_boot")]
            safe static BOOT: u8;
            #[link_name = concat!($name, "_handler")]
            safe static HANDLER: u8;
            #[link_name = concat!($name, "_end")]
            safe static END: u8;
        }
        crate::program::Trampoline {
            layout: $layout,
            start: &START,
            features: &FEATURES,
            resume: &RESUME,
            boot: &BOOT,
            handler: &HANDLER,
            end: &END,
        }
    }};
}
pub(crate) use trampoline;

impl Trampoline {
    /// The address in a guest of one of the trampoline's labels.
    pub(crate) fn address(&self, label: *const u8) -> u64 {
        (self.layout.trampoline() + (label.addr() - self.start.addr())) as u64
    }

    /// Lays out the trampoline and `image`. `features` is patched into the four bytes before the
    /// `features` label.
    pub(crate) fn program(&self, image: &Image, features: u32) -> Program {
        let layout = self.layout;
        let bytes = vec![0; image.constants_end() - layout.start()];
        let mut program = Program { bytes, layout };
        // SAFETY: the two labels enclose bytes in the daemon's constants.
        let code =
            unsafe { std::slice::from_raw_parts(self.start, self.end.addr() - self.start.addr()) };
        program.put(layout.trampoline(), code);
        program.put(self.address(self.features) as usize - size_of::<u32>(), &[features]);
        program.put(layout.image(), &image.code);
        program.put(image.code_end(), &image.constants);

        let first_global = (abi::DATA..abi::DATA + image.globals_size).step_by(PAGE).take(1);
        let read_only = (layout.constants()..image.constants_end()).step_by(PAGE);
        let pages = HOT_PAGES.into_iter().chain(first_global).chain(read_only);
        let pages: Vec<u32> = pages.take(MAX_PREFAULT_PAGES).map(|page| page as u32).collect();
        program.put(layout.prefault_list(), &pages);
        program
    }
}

/// The file's contents.
pub(crate) struct Program {
    pub bytes: Vec<u8>,
    layout: Layout,
}

impl Program {
    /// Writes `values` at a guest's address, and returns the address after them.
    pub(crate) fn put<T: bytemuck::Pod>(&mut self, address: usize, values: &[T]) -> usize {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.bytes[address - self.layout.start()..][..bytes.len()].copy_from_slice(bytes);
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
    let layout = image.layout;
    [
        Region { range: layout.trampoline()..layout.constants(), is_executable: true },
        Region { range: layout.constants()..layout.image(), is_executable: false },
        Region { range: layout.image()..image.code_end(), is_executable: true },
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
