//! Parses and checks a group's ELF image, and copies its three segments out. The kernel never sees
//! the tenant's file, only those bytes, laid out again by `program`.

use crate::Layout;
use mma::abi;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("it is not a 64-bit ELF file ({0})")]
    Format(#[from] object::Error),
    #[error("it was built for another processor")]
    Processor,
    #[error("its segments are not code, constants and globals at their fixed addresses")]
    Layout,
}

/// The contents of a group's image.
pub struct Image {
    pub(crate) layout: Layout,
    /// Read and execute, at the layout's `image`.
    pub(crate) code: Vec<u8>,
    /// Read only, from the page after the code.
    pub(crate) constants: Vec<u8>,
    /// The start of the writable memory at `abi::DATA`; the rest of `globals_size` is zero.
    pub(crate) globals: Vec<u8>,
    pub(crate) globals_size: usize,
    /// The whole ELF file, if it has symbols.
    pub(crate) with_symbols: Option<Vec<u8>>,
}

struct Segment {
    bytes: Vec<u8>,
    /// The size in memory, which may be more than the file holds.
    size: usize,
}

impl Image {
    /// The name and ELF machine number of each processor that has a sandbox.
    pub const ARCHES: [(&str, elf::Machine); 2] =
        [("x86_64", elf::EM_X86_64), ("aarch64", elf::EM_AARCH64)];

    /// Parses an image built for `arch`. It must have exactly three loadable segments, in this
    /// order and at the addresses that `abi.h` fixes: code, constants and globals.
    pub fn parse(file: &[u8], arch: &str, layout: Layout) -> Result<Self, ImageError> {
        let (image_end, globals_end) = match layout {
            Layout::Stages => (abi::IMAGE_END, abi::DATA_END),
            Layout::Linux if arch == "x86_64" => (abi::STACK, abi::PROTECTIONS),
            Layout::Linux => return Err(ImageError::Processor),
        };
        let header = FileHeader64::<LE>::parse(file)?;
        if !Self::ARCHES.contains(&(arch, header.e_machine(LE))) {
            return Err(ImageError::Processor);
        }
        let program_headers = header.program_headers(LE, file)?;
        let mut segments =
            program_headers.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
        let mut next_segment = |flags, start: usize, limit: usize| {
            let segment = segments.next().ok_or(ImageError::Layout)?;
            let bytes = segment.data(LE, file).map_err(|()| ImageError::Layout)?;
            let size = segment.p_memsz(LE) as usize;
            let is_valid = segment.p_flags(LE) == flags
                && segment.p_vaddr(LE) as usize == start
                && (bytes.len()..=limit - start).contains(&size);
            if is_valid {
                Ok(Segment { bytes: bytes.to_vec(), size })
            } else {
                Err(ImageError::Layout)
            }
        };
        let code = next_segment(elf::PF_R | elf::PF_X, layout.image(), image_end)?.bytes;
        let code_end = layout.image() + code.len().next_multiple_of(abi::PAGE);
        let constants = next_segment(elf::PF_R, code_end, image_end)?.bytes;
        let globals = next_segment(elf::PF_R | elf::PF_W, abi::DATA, globals_end)?;
        if code.is_empty() || segments.next().is_some() {
            return Err(ImageError::Layout);
        }
        let sections = header.section_headers(LE, file).unwrap_or_default();
        let has_symbols = sections.iter().any(|section| section.sh_type(LE) == elf::SHT_SYMTAB);
        let with_symbols = has_symbols.then(|| file.to_vec());
        Ok(Self {
            layout,
            code,
            constants,
            globals: globals.bytes,
            globals_size: globals.size,
            with_symbols,
        })
    }

    /// Wraps bare machine code in an image, for the host's own probes of what the machine supports.
    pub(crate) fn of_code(code: Vec<u8>) -> Self {
        Self {
            layout: Layout::Stages,
            code,
            constants: vec![0],
            globals: Vec::new(),
            globals_size: 0,
            with_symbols: None,
        }
    }

    /// The page-aligned address after the code, where the constants start.
    pub(crate) fn code_end(&self) -> usize {
        self.layout.image() + self.code.len().next_multiple_of(abi::PAGE)
    }

    /// The page-aligned end of the guest's read-only memory. A very small image is padded with
    /// zeros up to `arch::read_only_end`, because the trampoline (the host's code in the sandbox)
    /// may read that far.
    pub(crate) fn constants_end(&self) -> usize {
        let end = self.code_end() + self.constants.len().next_multiple_of(abi::PAGE);
        end.max(crate::arch::read_only_end(self.layout))
    }
}
