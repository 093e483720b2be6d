//! Passes large tables as files in memory, which costs far less than putting them in a message.

use anyhow::{Result, ensure};
use bytemuck::Pod;
use mma::Descriptors;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::unix::fs::FileExt;

/// An array of plain data. It holds its file's index, or nothing if the array is empty.
#[derive(Serialize, Deserialize)]
pub(super) struct Bulk(Option<usize>);

pub(super) fn new_file() -> Result<File> {
    Ok(memfd_create("edgectl-reload", MFdFlags::MFD_CLOEXEC)?.into())
}

/// Reads the whole file, whatever its offset, which the two daemons share.
pub(super) fn read_all<T: Pod>(file: &File) -> Result<Vec<T>> {
    let len = file.metadata()?.len() as usize;
    ensure!(len.is_multiple_of(size_of::<T>()), "a table that was handed over is cut short");
    let mut items = vec![T::zeroed(); len / size_of::<T>()];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut items), 0)?;
    Ok(items)
}

impl Bulk {
    pub(super) fn write<T: Pod>(items: &[T], files: &mut Descriptors) -> Result<Self> {
        if items.is_empty() {
            return Ok(Self(None));
        }
        let file = new_file()?;
        file.write_all_at(bytemuck::cast_slice(items), 0)?;
        Ok(Self(Some(files.add(file)?)))
    }

    pub(super) fn read<T: Pod>(self, files: &mut Descriptors) -> Result<Vec<T>> {
        match self.0 {
            Some(index) => read_all(&files.take(index)?.into()),
            None => Ok(Vec::new()),
        }
    }
}
