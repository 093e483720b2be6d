//! A bundle's file in memory, and the part of it that is a program's files.

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use std::ops::{Deref, Range};
use std::{fs::File, io::Read, path::Path, sync::Arc};

/// The most bytes in a bundle without a program, and in any bundle's images once they are joined.
pub(super) const MAX_SIZE: u64 = 512 << 20;
/// The most bytes in a bundle with a program, and in the program's tree and layers.
pub(super) const MAX_PROGRAM_SIZE: u64 = 5 << 30;

pub(super) enum Contents {
    Read(Vec<u8>),
    /// For a file over `MAX_SIZE`, which then takes no memory that the kernel cannot reclaim.
    Mapped(Mmap),
}

impl Contents {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        ensure!(size <= MAX_PROGRAM_SIZE, "it is larger than {} GiB", MAX_PROGRAM_SIZE >> 30);
        if size > MAX_SIZE {
            // SAFETY: the file must not change while it is mapped. The agent and the build replace
            // a bundle only by renaming, and no tenant can write to a host's files.
            return Ok(Self::Mapped(unsafe { Mmap::map(&file) }?));
        }
        let mut bytes = Vec::new();
        file.take(MAX_SIZE).read_to_end(&mut bytes)?;
        Ok(Self::Read(bytes))
    }
}

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Read(bytes) => bytes,
            Self::Mapped(map) => map,
        }
    }
}

/// A program's tree and layers, still in the bundle. They are copied only for a chain that is to
/// run, and once its tenant is known to have room for them.
pub struct ProgramFiles {
    contents: Arc<Contents>,
    parts: Vec<Range<usize>>,
}

impl ProgramFiles {
    /// `parts` are slices of `contents`: the tree, and then the layers.
    pub(super) fn new(contents: &Arc<Contents>, parts: &[&[u8]]) -> Result<Self> {
        let range = |part: &&[u8]| {
            let start = part.as_ptr().addr() - contents.as_ptr().addr();
            start..start + part.len()
        };
        let files = Self { contents: contents.clone(), parts: parts.iter().map(range).collect() };
        ensure!(
            files.size() as u64 <= MAX_PROGRAM_SIZE,
            "its program's files take over {} GiB",
            MAX_PROGRAM_SIZE >> 30
        );
        Ok(files)
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.parts.iter().map(Range::len).sum()
    }

    /// Makes the memory file that the program's sandboxes map.
    pub fn copy(self) -> Result<Arc<pool::Files>> {
        let parts: Vec<_> = self.parts.iter().map(|part| &self.contents[part.clone()]).collect();
        Ok(Arc::new(pool::Files::new(&parts).context("its program's files cannot be loaded")?))
    }
}
