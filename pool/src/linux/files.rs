//! A program's files, as the sealed memory file that its sandboxes map at `abi::FILES`. The host
//! only lays the parts out. The Linux layer reads them, inside the guest.

use crate::program::{seal, sealable_file};
use mma::abi::PAGE;
use std::{fs::File, io, os::unix::fs::FileExt};

pub struct Files {
    pub(crate) file: File,
    size: usize,
}

impl Files {
    /// The addresses that a guest has for its files, in bytes.
    pub(crate) const MAX_SIZE: usize = 16 << 30;

    /// `parts` are the tree and then the layers. The first page gets the offset of each, and then
    /// the file's size.
    pub fn new(parts: &[&[u8]]) -> io::Result<Self> {
        let mut offsets = vec![PAGE];
        let mut size = PAGE;
        for part in parts {
            size += part.len().next_multiple_of(PAGE);
            offsets.push(size);
        }
        if size > Self::MAX_SIZE || size_of_val(&offsets[..]) > PAGE {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = sealable_file("edgectl-files")?;
        file.set_len(size as u64)?;
        file.write_all_at(bytemuck::cast_slice(&offsets), 0)?;
        for (part, &offset) in parts.iter().zip(&offsets) {
            file.write_all_at(part, offset as u64)?;
        }
        seal(&file)?;
        Ok(Self { file, size })
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.size
    }
}
