//! The executable of a `process` sandbox that can be debugged.
//!
//! Ordinarily the executable is a file in memory, and has no symbols. gdb and perf open a process's
//! executable by its name, and read its sections. So this one is on disk, and has the sections of the
//! group's image. The kernel reads no section.

use crate::Layout;
use crate::error::{Error, Step};
use mma::abi::{self, PAGE};
use object::LittleEndian as LE;
use object::elf::{FileHeader64, SHT_NOBITS};
use object::pod;
use object::read::elf::FileHeader;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// Writes `executable` to `path`, with the sections of `image_file` if there is one, and opens it.
pub fn store(
    mut executable: Vec<u8>,
    image_file: Option<&[u8]>,
    path: &Path,
) -> Result<File, Error> {
    if let Some(image_file) = image_file {
        add_sections(&mut executable, image_file).step("keep the image's symbols")?;
    }
    write_for_owner(&executable, path).step("store the executable for debugging")
}

/// Appends `image_file`, and a copy of its table of sections.
fn add_sections(executable: &mut Vec<u8>, image_file: &[u8]) -> io::Result<()> {
    let image = FileHeader64::<LE>::parse(image_file).map_err(io::Error::other)?;
    let mut sections = image.section_headers(LE, image_file).map_err(io::Error::other)?.to_vec();
    let image_offset = executable.len() as u64;
    executable.extend(image_file);
    executable.resize(executable.len().next_multiple_of(PAGE), 0);
    let table_offset = executable.len() as u64;

    for section in sections.iter_mut().skip(1) {
        // perf finds a function by its offset in the file that is mapped.
        let address = section.sh_addr.get(LE);
        let offset = if (abi::IMAGE..abi::IMAGE_END).contains(&(address as usize)) {
            address - Layout::Stages.start() as u64
        } else {
            image_offset.wrapping_add(section.sh_offset.get(LE))
        };
        section.sh_offset.set(LE, offset);
        // The globals are in the sandbox's memory, and gdb warns of contents that no segment loads.
        if address >= abi::DATA as u64 {
            section.sh_type.set(LE, SHT_NOBITS);
        }
    }
    executable.extend(pod::bytes_of_slice(&sections));

    let (header, _) = pod::from_bytes_mut::<FileHeader64<LE>>(executable)
        .map_err(|()| io::ErrorKind::InvalidData)?;
    header.e_shoff.set(LE, table_offset);
    header.e_shentsize = image.e_shentsize;
    header.e_shnum = image.e_shnum;
    header.e_shstrndx = image.e_shstrndx;
    Ok(())
}

fn write_for_owner(contents: &[u8], path: &Path) -> io::Result<File> {
    const OWNER_ONLY: u32 = 0o700;
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(OWNER_ONLY).create(folder)?;
    // An earlier version may still be running, and then cannot be written to.
    let _ = fs::remove_file(path);
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(OWNER_ONLY).open(path)?.write_all(contents)?;
    File::open(path)
}
