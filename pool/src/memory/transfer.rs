//! A snapshot as bytes, for another daemon. A parked instance means something only beside the very
//! snapshot that it differs from, and two runs of an init seldom leave the same one.
//!
//! The bytes are three lists and then the pages. A list is a count and that many numbers, each of 64
//! bits and little-endian. The lists are a program's windows after the layer's own, a program's table
//! of protections, and the numbers of the pages that are not all zeros, in ascending order.

use super::file::MemoryFile;
use super::snapshot::Snapshot;
use super::{FIRST_DATA_PAGE, Page, ZERO_PAGE};
use crate::linux::address_space::{AddressSpace, SLOT_PAGES};
use mma::abi::{PAGE, WINDOW_SIZE};
use std::io::{self, Write};

const WORD: usize = size_of::<u64>();

fn write_list(out: &mut dyn Write, list: &[usize]) -> io::Result<()> {
    out.write_all(&list.len().to_le_bytes())?;
    out.write_all(bytemuck::cast_slice(list))
}

fn read_list(bytes: &mut &[u8]) -> Option<Vec<usize>> {
    let count = usize::from_le_bytes(bytes.split_off(..WORD)?.try_into().ok()?);
    let words = bytes.split_off(..count.checked_mul(WORD)?)?.as_chunks().0;
    Some(words.iter().map(|&word| usize::from_le_bytes(word)).collect())
}

/// A snapshot's bytes, once they are known to fit a sandbox's memory.
struct Checked<'a> {
    space: Option<Box<AddressSpace>>,
    numbers: Vec<usize>,
    pages: &'a [Page],
}

/// `empty` is a program's address space before the program is loaded.
fn check<'a>(
    mut bytes: &'a [u8],
    memory_size: usize,
    empty: Option<&AddressSpace>,
) -> Option<Checked<'a>> {
    let (windows, protections) = (read_list(&mut bytes)?, read_list(&mut bytes)?);
    let numbers = read_list(&mut bytes)?;
    let mut end_page = memory_size / PAGE;
    let mut space = empty.map(|empty| Box::new(AddressSpace::new(empty.limit)));
    if let Some(space) = &mut space {
        for (slot, &window) in (1..).zip(&windows) {
            let first_page = space.back(window).filter(|_| window.is_multiple_of(WINDOW_SIZE))?;
            (first_page == slot * SLOT_PAGES).then_some(())?;
        }
        protections.iter().all(|&entry| space.next_protections.push(entry)).then_some(())?;
        space.apply_next_protections();
        end_page = (1 + windows.len()) * SLOT_PAGES;
    } else if !windows.is_empty() || !protections.is_empty() {
        return None;
    }
    let is_valid = bytes.len() == numbers.len().checked_mul(PAGE)?
        && numbers.is_sorted_by(|one, next| one < next)
        && numbers.iter().all(|number| (FIRST_DATA_PAGE..end_page).contains(number));
    is_valid.then_some(Checked { space, numbers, pages: bytes.as_chunks().0 })
}

impl Snapshot {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let space = self.space.as_deref();
        write_list(out, space.map_or(&[], AddressSpace::program_windows))?;
        write_list(out, space.map_or(&[], AddressSpace::protection_entries))?;
        let numbers = self.numbers_in_use();
        write_list(out, &numbers)?;
        numbers.iter().try_for_each(|&it| out.write_all(self.page(it).unwrap_or(&ZERO_PAGE)))
    }

    /// Makes a snapshot from bytes that may be hostile, for sandboxes with `memory_size` bytes of
    /// memory. `globals` is the same group's memory before its init.
    pub fn read(bytes: &[u8], memory_size: usize, globals: &Self) -> io::Result<Self> {
        let checked = check(bytes, memory_size, globals.space.as_deref());
        let Checked { space, numbers, pages } =
            checked.ok_or_else(|| io::Error::other("it is damaged, or is another group's"))?;
        let mut memory = MemoryFile::new(memory_size, 0)?;
        for (number, page) in numbers.into_iter().zip(pages) {
            *memory.page(number)? = *page;
        }
        let mut snapshot = Self::take(&mut memory)?;
        snapshot.space = space;
        Ok(snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::address_space::memory_size;

    fn bytes_of(snapshot: &Snapshot) -> Vec<u8> {
        let mut bytes = Vec::new();
        assert!(snapshot.write(&mut bytes).is_ok());
        bytes
    }

    #[test]
    fn a_snapshot_comes_back_the_same_and_a_damaged_one_stays_within_its_memory() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (limit, mut refused) = (8 << 20, 0);
        let mut globals = Snapshot::default();
        globals.space = Some(AddressSpace::new(limit).into());
        // One snapshot is copied into each sandbox, and the other is shared.
        for count in [3, 50] {
            let mut bytes = Vec::new();
            write_list(&mut bytes, &[0x7f00_0000, 0x40_0000]).unwrap();
            write_list(&mut bytes, &[0x40_0003, 0x50_0000]).unwrap();
            let numbers: Vec<_> = (0..count).map(|n| FIRST_DATA_PAGE + 20 * n).collect();
            write_list(&mut bytes, &numbers).unwrap();
            let lists_size = bytes.len();
            bytes.extend((0..count * PAGE).map(|_| rng.u8(..)));
            let read = |bytes: &[u8]| Snapshot::read(bytes, memory_size(limit), &globals);
            assert!(bytes_of(&read(&bytes).unwrap()) == bytes);
            assert!(Snapshot::read(&bytes, memory_size(limit), &Snapshot::default()).is_err());
            assert!(read(&bytes[..bytes.len() - 1]).is_err());
            for _ in 0..200 {
                let mut damaged = bytes.clone();
                damaged[rng.usize(..lists_size)] = rng.u8(..);
                let Ok(snapshot) = read(&damaged) else {
                    refused += 1;
                    continue;
                };
                let space = snapshot.space.as_ref().unwrap();
                let is_placed = |it| it >= FIRST_DATA_PAGE && space.address_of(it).is_some();
                assert!(snapshot.numbers_in_use().into_iter().all(is_placed));
            }
        }
        assert!(refused > 200);
    }
}
