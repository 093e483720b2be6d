//! Copy-on-write for a shared snapshot under `process`, done by the host.
//!
//! The process maps the snapshot read-only, so a guest's first write to a page faults, and the
//! trampoline reports that. The host copies the page into the sandbox's memory file, and has the
//! trampoline map the copy in the page's place.
//!
//! The kernel's own copy-on-write would make the copy sooner. But finding its copies means reading
//! the process's page tables, which takes as long as the snapshot is large, and the host could not
//! reach them with a plain `memcpy`.
//!
//! Copies are kept after the guest's part of the memory file. Each chunk of the snapshot gets its
//! place there when it is first written, so scattered copies need few of the host's page tables.

use super::chunks::ChunkTable;
use crate::memory::PageCopies;
use crate::memory::file::MemoryFile;
use crate::memory::snapshot::{CHUNK_PAGES, SharedPages, Snapshot};
use mma::abi::PAGE;
use nix::errno::Errno;
use std::{ops::Range, os::unix::fs::FileExt, sync::Arc};

/// The most runs of pages that wait to be remapped. Past that, they become one that spans them.
pub const MAX_CHANGED: usize = 100;
/// Once a sandbox has this many copies, the rest of a chunk is copied along with each page. That
/// keeps its process within the default `vm.max_map_count`, however it scatters its writes.
const MAX_SINGLE_COPIES: usize = 16_384;

pub struct Copies {
    snapshot: Arc<Snapshot>,
    chunks: ChunkTable,
    /// The page of the memory file at which the copies start.
    first_place: usize,
    /// The pages that were copied last.
    last: Range<usize>,
    /// Whether to copy no page but those that the guest writes, however it writes them.
    pub is_exact: bool,
    /// The runs of pages that the trampoline must remap before the guest runs again.
    pub changed: Vec<Range<usize>>,
}

impl Copies {
    /// The bytes that a memory file needs, after the guest's, for the copies of `snapshot`.
    pub fn room(snapshot: &Snapshot) -> usize {
        snapshot.shared_size().next_multiple_of(CHUNK_PAGES * PAGE)
    }

    /// `None` unless the snapshot is shared. At first, all of its pages are `changed`.
    pub fn new(snapshot: &Arc<Snapshot>, guest_size: usize) -> Option<Self> {
        let guest_pages = guest_size / PAGE;
        let extents = snapshot.shared.as_ref()?.extents.iter();
        let mut changed = Vec::with_capacity(MAX_CHANGED);
        changed.extend(extents.map(|extent| extent.pages.clone()));
        Some(Self {
            snapshot: snapshot.clone(),
            chunks: ChunkTable::new(guest_pages),
            first_place: guest_pages,
            last: 0..0,
            is_exact: false,
            changed,
        })
    }

    fn shared(&self) -> nix::Result<&SharedPages> {
        self.snapshot.shared.as_ref().ok_or(Errno::EFAULT)
    }

    /// Handles a stage's fault in `page`. Returns the pages to remap so that the guest can write
    /// there, or `None` if the fault had another cause.
    pub fn on_fault(
        &mut self,
        file: &MemoryFile,
        page: usize,
    ) -> nix::Result<Option<Range<usize>>> {
        if self.lacks_copy(page) {
            self.copy(file, page)?;
        }
        // A process that is stopped as it is answered loses the answer, and reports the fault again.
        Ok(self.last.contains(&page).then(|| self.last.clone()))
    }

    /// The pages to copy for a write to `page`. They are in one chunk, and none has a copy.
    fn pages_to_copy(&self, page: usize) -> Range<usize> {
        let chunk_start = page / CHUNK_PAGES * CHUNK_PAGES;
        let wanted = if self.chunks.copies() >= MAX_SINGLE_COPIES {
            chunk_start..chunk_start + CHUNK_PAGES
        } else if page == self.last.end && !self.is_exact {
            // The guest seems to be writing through its memory, so each copy is twice the last.
            page..(page + 2 * self.last.len()).min(chunk_start + CHUNK_PAGES)
        } else {
            page..page + 1
        };
        let below = (wanted.start..page).rev().take_while(|&it| self.lacks_copy(it)).count();
        let above = (page + 1..wanted.end).take_while(|&it| self.lacks_copy(it)).count();
        page - below..page + 1 + above
    }

    /// Copies `page`, and perhaps its neighbours, and sets `last` to them.
    fn copy(&mut self, file: &MemoryFile, page: usize) -> nix::Result<()> {
        let pages = self.pages_to_copy(page);
        // If the copy fails, the sandbox is destroyed.
        self.chunks.set(pages.clone(), true);
        self.last = pages.clone();
        let shared = self.shared()?;
        let first = shared.place_in_file(pages.start).ok_or(Errno::EFAULT)?;
        let originals = shared.contents()[first..][..pages.len()].as_flattened();
        // Unlike a write through the mapping, this returns an error if memory has run out.
        let offset = self.offset_of_copy(pages.start)? as u64;
        file.file.write_all_at(originals, offset).map_err(|_| Errno::ENOMEM)
    }

    /// Where in the memory file the copy of a page is.
    fn offset_of_copy(&self, page: usize) -> nix::Result<usize> {
        Ok(self.place(page).ok_or(Errno::EFAULT)? * PAGE)
    }

    /// Whether the snapshot has this page, and the sandbox has no copy of it.
    fn lacks_copy(&self, page: usize) -> bool {
        self.snapshot.is_shared(page) && self.chunks.place(page).is_none()
    }

    fn note_change(&mut self, mut pages: Range<usize>) {
        if self.changed.len() == MAX_CHANGED {
            let join = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
            pages = self.changed.drain(..).fold(pages, join);
        }
        self.changed.push(pages);
    }
}

impl PageCopies for Copies {
    fn first_in(&self, pages: Range<usize>) -> Option<usize> {
        self.chunks.first_in(pages)
    }

    fn refresh(&mut self) -> nix::Result<usize> {
        Ok(0) // the host makes every copy, in the memory file
    }

    fn place(&self, page: usize) -> Option<usize> {
        Some(self.first_place + self.chunks.place(page)?)
    }

    fn add(&mut self, file: &MemoryFile, page: usize) -> nix::Result<usize> {
        self.copy(file, page)?;
        self.note_change(self.last.clone());
        Ok(self.last.len())
    }

    fn remove(&mut self, file: &MemoryFile, pages: Range<usize>) -> nix::Result<()> {
        self.note_change(pages.clone());
        let place = self.place(pages.start).ok_or(Errno::EFAULT)?;
        file.free(place..place + pages.len())?;
        self.chunks.set(pages, false);
        // `on_fault` must never map a page that has no copy.
        self.last = 0..0;
        Ok(())
    }
}
