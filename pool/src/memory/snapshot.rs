//! A group's globals and heap after its init ran. The stack and the rings are left out, because they
//! hold no state once a guest has yielded, and so are pages of zeros.
//!
//! A small snapshot is *copied* into each sandbox. A larger one is *shared*: it is a sealed file,
//! which every sandbox maps.

use super::file::MemoryFile;
use super::page_set::PageSet;
use super::usual::UsualPages;
use super::{FIRST_DATA_PAGE, Page, ZERO_PAGE};
use crate::headroom::MappingReservation;
use crate::linux::address_space::AddressSpace;
use crate::program::{seal, sealable_file};
use memmap2::Mmap;
use mma::abi::PAGE;
use nix::unistd::{Whence, lseek};
use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::{fs::File, io, ops::Range, sync::OnceLock};

/// A snapshot with more pages is shared.
const MAX_COPIED_PAGES: usize = 32;
/// Each extent starts at a multiple of this many pages, a *chunk*, in memory and in the file.
pub(crate) const CHUNK_PAGES: usize = 16;
/// Each extent costs every sandbox two mappings.
const MAX_EXTENTS: usize = 64;

#[derive(Default)]
pub(crate) struct Snapshot {
    /// The pages of a copied snapshot, by number.
    copied: BTreeMap<usize, Box<Page>>,
    pub shared: Option<SharedPages>,
    /// For a program: the addresses of the pages.
    pub space: Option<Box<AddressSpace>>,
    /// For a program: the pages that each sandbox owns from its start.
    pub usual_pages: OnceLock<UsualPages>,
    /// The SHA-256 of what `write` gives, once that has been needed.
    pub digest: OnceLock<[u8; 32]>,
}

/// A run of a guest's pages that a shared snapshot covers.
pub(crate) struct Extent {
    pub pages: Range<usize>,
    /// The number, in the snapshot's file, of the first of those pages.
    pub first_in_file: usize,
}

/// The pages of a shared snapshot.
pub(crate) struct SharedPages {
    /// The extents' contents, one after another.
    pub file: File,
    map: Mmap,
    /// In ascending order.
    pub extents: Vec<Extent>,
    /// The pages of all the extents.
    pub pages: PageSet,
    _reserved: MappingReservation,
}

impl Snapshot {
    /// The memory before init: just the image's globals. It is never shared, so that the memory
    /// file of the sandbox that runs init has everything.
    pub fn of_globals(globals: &[u8]) -> Self {
        let mut snapshot = Self::default();
        for (number, part) in (FIRST_DATA_PAGE..).zip(globals.chunks(PAGE)) {
            let mut page = ZERO_PAGE;
            page[..part.len()].copy_from_slice(part);
            if page != ZERO_PAGE {
                snapshot.copied.insert(number, Box::new(page));
            }
        }
        snapshot
    }

    /// Moves the contents of `memory` into a new snapshot.
    pub fn take(memory: &mut MemoryFile) -> io::Result<Self> {
        let mut pages = Vec::new();
        let mut from = FIRST_DATA_PAGE;
        while let Some(number) = memory.next_page(from)? {
            if *memory.page(number)? != ZERO_PAGE {
                pages.push(number);
            }
            from = number + 1;
        }
        let mut snapshot = Self::default();
        if pages.len() > MAX_COPIED_PAGES {
            snapshot.shared = Some(SharedPages::take(memory, &pages)?);
        } else {
            for number in pages {
                snapshot.copied.insert(number, Box::new(*memory.page(number)?));
            }
        }
        Ok(snapshot)
    }

    /// What the guest's page with this number holds, or `None` if it is outside the snapshot and so
    /// all zeros.
    pub fn page(&self, number: usize) -> Option<&Page> {
        match &self.shared {
            Some(shared) => shared.contents().get(shared.place_in_file(number)?),
            None => self.copied.get(&number).map(|page| &**page),
        }
    }

    /// The numbers of the pages that each sandbox must be given a copy of.
    pub fn copied_pages(&self) -> impl Iterator<Item = usize> {
        self.copied.keys().copied()
    }

    /// The numbers of the pages that are not all zeros, in ascending order.
    pub fn numbers_in_use(&self) -> Vec<usize> {
        let Some(shared) = &self.shared else { return self.copied_pages().collect() };
        let covered = shared.extents.iter().flat_map(|extent| extent.pages.clone());
        // Reading a hole through the mapping would give it memory.
        let is_hole = |place: usize| {
            let offset = (place * PAGE) as i64;
            matches!(lseek(&shared.file, offset, Whence::SeekData), Ok(data) if data != offset)
        };
        let in_use = covered
            .enumerate()
            .filter(|&(place, _)| !is_hole(place) && shared.contents()[place] != ZERO_PAGE);
        in_use.map(|(_, number)| number).collect()
    }

    pub fn is_copied(&self, number: usize) -> bool {
        self.copied.contains_key(&number)
    }

    pub fn is_shared(&self, number: usize) -> bool {
        self.shared.as_ref().is_some_and(|shared| shared.pages.contains(number))
    }

    /// The extent of a shared snapshot that has the page with this number.
    pub fn extent_of(&self, number: usize) -> Option<&Extent> {
        extent_of(&self.shared.as_ref()?.extents, number)
    }

    /// The first page of a shared snapshot, from this number on.
    pub fn next_shared(&self, number: usize) -> Option<usize> {
        let extents = &self.shared.as_ref()?.extents;
        let next = extents.partition_point(|extent| extent.pages.end <= number);
        Some(extents.get(next)?.pages.start.max(number))
    }

    /// The bytes that are copied into each sandbox.
    pub fn copied_size(&self) -> usize {
        (self.copied.len() + self.usual_pages.get().map_or(0, |usual| usual.numbers.len())) * PAGE
    }

    /// The bytes that the snapshot itself takes.
    pub fn size(&self) -> usize {
        self.copied.len() * PAGE
            + self.shared_size()
            + self.usual_pages.get().map_or(0, UsualPages::size)
    }

    /// The bytes that each sandbox maps.
    pub fn shared_size(&self) -> usize {
        self.shared.as_ref().map_or(0, |shared| shared.map.len())
    }
}

impl SharedPages {
    /// Moves `pages`, which are in ascending order, out of `memory`.
    fn take(memory: &mut MemoryFile, pages: &[usize]) -> io::Result<Self> {
        /// The memory file is freed as it is copied, this many pages at a time, so that a large
        /// snapshot is never held twice.
        const PAGES_PER_STEP: usize = 1024;

        let _reserved = MappingReservation::reserve(1)?;
        let guest_pages = memory.guest_size / PAGE;
        let mut covered = PageSet::new(guest_pages);
        let mut extents = Vec::new();
        for run in covering_runs(pages, guest_pages) {
            extents.push(Extent { pages: run.clone(), first_in_file: covered.len() });
            covered.insert(run);
        }
        let file = sealable_file("edgectl-snapshot")?;
        file.set_len((covered.len() * PAGE) as u64)?;
        for step in pages.chunks(PAGES_PER_STEP) {
            for &number in step {
                let place = place_in_file(&extents, number).ok_or(io::ErrorKind::NotFound)?;
                file.write_all_at(memory.page(number)?, (place * PAGE) as u64)?;
            }
            memory.free(step[0]..step[step.len() - 1] + 1)?;
        }
        seal(&file)?;
        // SAFETY: the file is sealed, so its contents cannot change.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self { file, map, extents, pages: covered, _reserved })
    }

    /// The file's pages.
    pub fn contents(&self) -> &[Page] {
        self.map.as_chunks().0
    }

    /// Which page of the file holds the guest's page with this number, if any does.
    pub fn place_in_file(&self, number: usize) -> Option<usize> {
        place_in_file(&self.extents, number)
    }
}

fn extent_of(extents: &[Extent], number: usize) -> Option<&Extent> {
    let index = extents.partition_point(|extent| extent.pages.end <= number);
    extents.get(index).filter(|extent| extent.pages.contains(&number))
}

fn place_in_file(extents: &[Extent], number: usize) -> Option<usize> {
    extent_of(extents, number).map(|extent| extent.first_in_file + number - extent.pages.start)
}

/// At most `MAX_EXTENTS` runs of whole chunks that cover `pages`, and end by `limit`. If more would
/// be needed, the smallest gaps between them are covered too.
fn covering_runs(pages: &[usize], limit: usize) -> Vec<Range<usize>> {
    let mut smallest_gap = CHUNK_PAGES;
    loop {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for page in pages {
            let start = page / CHUNK_PAGES * CHUNK_PAGES;
            let end = (start + CHUNK_PAGES).min(limit);
            match runs.last_mut() {
                Some(last) if start < last.end + smallest_gap => last.end = end,
                _ => runs.push(start..end),
            }
        }
        if runs.len() <= MAX_EXTENTS {
            return runs;
        }
        smallest_gap *= 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_has_every_page_however_they_are_scattered() {
        let mut rng = fastrand::Rng::with_seed(1);
        for written in [0, 5, MAX_COPIED_PAGES + 10, 300, 3000] {
            let pages = FIRST_DATA_PAGE + 20_000 + rng.usize(..CHUNK_PAGES);
            let mut memory = MemoryFile::new(pages * PAGE, 0).unwrap();
            let mut expected = vec![0; pages];
            let scattered = (0..written).map(|_| rng.usize(FIRST_DATA_PAGE..pages));
            for number in scattered.chain([pages - 1]) {
                expected[number] = (number % 255 + 1) as u8;
                memory.page(number).unwrap()[9] = expected[number];
            }
            let snapshot = Snapshot::take(&mut memory).unwrap();
            for (number, &byte) in expected.iter().enumerate() {
                assert_eq!(snapshot.page(number).map_or(0, |page| page[9]), byte);
            }
            assert_eq!(snapshot.shared.is_some(), written > MAX_COPIED_PAGES);
            assert!(snapshot.shared.iter().all(|shared| shared.extents.len() <= MAX_EXTENTS));
        }
    }

    #[test]
    fn nothing_can_change_a_shared_snapshot() {
        let mut memory = MemoryFile::new((FIRST_DATA_PAGE + 100) * PAGE, 0).unwrap();
        for number in FIRST_DATA_PAGE..FIRST_DATA_PAGE + 100 {
            memory.page(number).unwrap()[0] = 1;
        }
        let file = Snapshot::take(&mut memory).unwrap().shared.unwrap().file;
        assert!(file.write_all_at(&[2], 0).is_err());
        assert!(file.set_len(0).is_err());
        assert!(memmap2::MmapRaw::map_raw(&file).is_err());
    }
}
