//! The writable memory of a `process` or `kvm` guest: resets it to the snapshot, and compares it
//! with the snapshot for parking.
//!
//! A sandbox *owns* only some of its pages, and the rest cannot differ from the snapshot. It owns:
//!
//! - the pages of its memory `file`, which the kernel lists;
//! - its *copies* of a shared `snapshot`'s pages. Each isolation has its own `PageCopies`, which
//!   learns of a copy from the kernel, or makes the copy itself.
//!
//! So a reset covers everything that a guest has written, and relies on nothing that the guest says.
//!
//! An *address* is the guest's. An *offset* is the address less `abi::STACK`, and a page's *number*
//! is its offset divided by the page size. Only a program's addresses are translated in another way,
//! by its address space.

pub(crate) mod file;
mod kept;
pub(crate) mod page_set;
mod paging;
mod restore;
pub(crate) mod snapshot;
mod transfer;
mod usual;

use crate::arena::{LINE, LineVisitor};
use crate::linux::address_space::AddressSpace;
use crate::slice::{Slice, Stop, cost};
use file::MemoryFile;
use kept::{KeptPages, MAX_KEPT_PAGES};
use mma::abi::{self, PAGE};
use nix::errno::Errno;
use restore::Restorer;
use snapshot::Snapshot;
use std::{io, ops::Range, sync::Arc};
use usual::UsualPages;

pub(crate) type Page = [u8; PAGE];
static ZERO_PAGE: Page = [0; PAGE];
/// The number of the first page of the globals. The pages below it hold no state once a guest has
/// yielded.
const FIRST_DATA_PAGE: usize = (abi::DATA - abi::STACK) / PAGE;

/// The addresses of the pages that every guest touches: the top of the stack, and the first page of
/// each ring. They are faulted in before the first client comes, and never given up.
pub(crate) const HOT_PAGES: [usize; 3] =
    [abi::CONTROL - PAGE, abi::CONTROL, abi::OUTBOX / PAGE * PAGE];

/// A sandbox's own copies of a shared snapshot's pages.
pub(crate) trait PageCopies {
    /// The lowest of `pages` that has a copy, as of the last `refresh`.
    fn first_in(&self, pages: Range<usize>) -> Option<usize>;

    /// Finds any copies that the guest has made. Returns how many of all the copies are not pages
    /// of the memory file.
    fn refresh(&mut self) -> nix::Result<usize>;

    /// Which page of the host's mapping of the memory file holds the copy of this page, if it has one.
    fn place(&self, page: usize) -> Option<usize>;

    /// Makes a copy of a page that has none, and perhaps of its neighbours. Returns how many pages
    /// were copied.
    fn add(&mut self, file: &MemoryFile, page: usize) -> nix::Result<usize>;

    /// Frees the copies of `pages`, which are in one chunk. The guest then sees the snapshot there.
    fn remove(&mut self, file: &MemoryFile, pages: Range<usize>) -> nix::Result<()>;
}

/// How far a reset has got.
#[derive(Clone, Copy)]
enum Reset {
    /// It is adding the last client's new pages to the kept ones, and has looked below this page.
    Listing(usize),
    /// It has restored the kept pages before this index.
    Restoring(usize),
}

pub(crate) struct Memory<C> {
    pub file: MemoryFile,
    /// `None` unless the snapshot is shared.
    pub copies: Option<C>,
    /// `None` unless the guest is a program.
    pub space: Option<Box<AddressSpace>>,
    pub snapshot: Arc<Snapshot>,
    /// The pages that the sandbox owned after its last reset.
    kept: KeptPages,
    reset: Reset,
    restorer: Restorer,
    /// How many pages the sandbox owned when the host last looked.
    owned: usize,
    /// Whether `kept` had all of those pages.
    is_listed: bool,
    /// The page of the last `patch`.
    patched_page: usize,
    /// `free` has freed the host's mapping below this page.
    freed_to: usize,
}

impl<C: PageCopies> Memory<C> {
    /// Starts an empty `file` from `snapshot`. The caller maps a shared snapshot over the file.
    pub fn new(file: MemoryFile, snapshot: Arc<Snapshot>, copies: Option<C>) -> nix::Result<Self> {
        let kept = KeptPages::new(file.guest_size / PAGE);
        let mut memory = Self {
            file,
            copies,
            space: snapshot.space.as_ref().map(|space| space.for_sandbox().into()),
            snapshot: snapshot.clone(),
            kept,
            reset: Reset::Listing(0),
            restorer: Restorer::default(),
            owned: 0,
            is_listed: false,
            patched_page: 0,
            freed_to: 0,
        };
        let hot_pages = HOT_PAGES.into_iter().map(|address| (address - abi::STACK) / PAGE);
        for page in snapshot.copied_pages().chain(hot_pages) {
            let (contents, original) = memory.page_and_original(page)?;
            *contents = *original;
            memory.kept.add(page, false);
        }
        // From the last, so that the copies do not grow as they do for a guest that writes in order.
        for &page in snapshot.usual_pages.get().iter().flat_map(|it| &it.numbers).rev() {
            memory.own(page)?;
            let (contents, original) = memory.page_and_original(page)?;
            *contents = *original;
            memory.kept.add_usual(page, snapshot.is_shared(page));
        }
        memory.owned = memory.kept.len();
        Ok(memory)
    }

    /// Makes the pages that the sandbox owned at the last `measure` the snapshot's usual ones.
    pub fn note_usual_pages(&self) -> io::Result<()> {
        /// Each spare sandbox holds them all.
        const MAX_USUAL_PAGES: usize = 768;

        let has_address = |&page: &usize| {
            self.snapshot.space.as_ref().is_some_and(|space| space.address_of(page).is_some())
        };
        let next = |from| self.next_owned(from, &mut Slice::default()).ok().flatten();
        let owned = std::iter::successors(next(0), |page| next(page + 1));
        let numbers = owned.take_while(has_address).take(MAX_USUAL_PAGES).collect();
        let usual = UsualPages::new(numbers, |number| self.snapshot.page(number))?;
        let _ = self.snapshot.usual_pages.set(usual);
        Ok(())
    }

    /// Moves the memory's contents into a new snapshot.
    pub fn take_snapshot(&mut self) -> io::Result<Snapshot> {
        let mut snapshot = Snapshot::take(&mut self.file)?;
        snapshot.space = self.space.take();
        Ok(snapshot)
    }

    /// The bytes in the pages that the sandbox owned when the host last looked, and those that the
    /// kernel needs for a program's address space.
    pub fn size(&self) -> usize {
        self.owned * PAGE + self.space.as_ref().map_or(0, |space| space.kernel_size())
    }

    /// Brings `size` up to date.
    pub fn measure(&mut self) -> nix::Result<()> {
        let outside_file = self.copies.as_mut().map_or(Ok(0), C::refresh)?;
        self.owned = self.file.count_pages()? + outside_file;
        // The host has written to each kept page, so the kernel cannot have dropped one, and the
        // guest can only add pages. A list of the right length is therefore complete.
        self.is_listed = self.owned == self.kept.len();
        Ok(())
    }

    /// The first page, from `from` on, that the sandbox owned at the last `measure`.
    fn next_owned(&self, from: usize, slice: &mut Slice) -> Result<Option<usize>, Stop> {
        slice.spend(cost::PAGE)?;
        let kept = self.kept.next(from);
        if kept == Some(from) || self.is_listed {
            return Ok(kept);
        }
        slice.charge(cost::SEEK);
        let mut in_file = self.file.next_page(from)?;
        // The file may have pages that the snapshot hides, such as the rest of a huge page.
        while let Some(extent) = in_file.and_then(|page| self.snapshot.extent_of(page)) {
            in_file = self.file.next_page(extent.pages.end)?;
        }
        let before = from..in_file.unwrap_or(usize::MAX);
        Ok(self.copies.as_ref().and_then(|copies| copies.first_in(before)).or(in_file))
    }

    /// Which page of the host's mapping holds a page that the sandbox owns.
    fn place(&self, page: usize) -> usize {
        self.copies.as_ref().and_then(|copies| copies.place(page)).unwrap_or(page)
    }

    /// The contents of a page that the sandbox owns, and what the snapshot has there.
    fn page_and_original(&mut self, page: usize) -> nix::Result<(&mut Page, &Page)> {
        let contents = self.file.page(self.place(page))?;
        Ok((contents, self.snapshot.page(page).unwrap_or(&ZERO_PAGE)))
    }

    /// Makes the memory equal the snapshot again. After `Stop::Failed`, the memory must not be used.
    pub fn reset(&mut self, slice: &mut Slice) -> Result<(), Stop> {
        if let Reset::Listing(from) = self.reset {
            self.list_new_pages(from, slice)?;
            self.restorer.begin(self.kept.len());
            self.reset = Reset::Restoring(0);
        }
        let mut unwanted = 0..0;
        let restored = self.restore_kept_pages(&mut unwanted, slice);
        self.restorer.flush();
        self.give_up(unwanted, slice)?;
        restored?;
        self.kept.end_pass();
        if let (Some(space), Some(original)) = (&mut self.space, &self.snapshot.space)
            && !space.reset(original)
        {
            return Err(Stop::Failed);
        }
        self.owned = self.kept.len();
        self.reset = Reset::Listing(0);
        self.patched_page = 0;
        self.file.mailbox.inbox.rewind();
        self.file.mailbox.outbox.rewind();
        Ok(())
    }

    fn list_new_pages(&mut self, mut from: usize, slice: &mut Slice) -> Result<(), Stop> {
        // Once pages have been added to the list, its length proves nothing: the kernel may drop a
        // page that the guest has only read. So the search then goes on to the end.
        if from == 0 {
            self.measure()?;
        }
        if self.owned > MAX_KEPT_PAGES {
            return Err(Stop::Failed);
        }
        while !self.is_listed
            && let Some(page) = self.next_owned(from, slice)?
        {
            if !self.kept.add(page, self.snapshot.is_shared(page)) {
                return Err(Stop::Failed);
            }
            from = page + 1;
            self.reset = Reset::Listing(from);
        }
        Ok(())
    }

    /// Restores each kept page, or gives it up. The pages to give up are collected into runs, and
    /// the last run is left in `unwanted`.
    fn restore_kept_pages(
        &mut self,
        unwanted: &mut Range<usize>,
        slice: &mut Slice,
    ) -> Result<(), Stop> {
        let mut position = 0;
        while let Reset::Restoring(index) = self.reset
            && let Some(page) = self.kept.page(index)
        {
            slice.spend(cost::PAGE)?;
            let contents = self.file.page(self.place(page))?;
            let usual = self.snapshot.usual_pages.get();
            let original = usual.and_then(|usual| usual.original(page, &mut position));
            let original = original.or_else(|| self.snapshot.page(page));
            let has_changed = || {
                slice.charge(cost::PAGE);
                contents != original.unwrap_or(&ZERO_PAGE)
            };
            let can_give_up = |page| {
                !self.snapshot.is_copied(page) && !HOT_PAGES.contains(&(abi::STACK + page * PAGE))
            };
            if self.kept.note_reset(index, has_changed) && can_give_up(page) {
                self.kept.give_up(index);
                let starts_chunk = page.is_multiple_of(snapshot::CHUNK_PAGES);
                if page != unwanted.end || starts_chunk {
                    self.give_up(std::mem::replace(unwanted, page..page), slice)?;
                }
                unwanted.end = page + 1;
            } else {
                // SAFETY: `reset` flushes, and only other pages are given up before that.
                unsafe { self.restorer.restore(contents, original) };
            }
            self.reset = Reset::Restoring(index + 1);
        }
        Ok(())
    }

    /// Frees a run of pages that are in one chunk.
    fn give_up(&mut self, pages: Range<usize>, slice: &mut Slice) -> nix::Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        slice.charge(cost::REMAP);
        match &mut self.copies {
            Some(copies) if self.snapshot.is_shared(pages.start) => {
                copies.remove(&self.file, pages)
            }
            _ => self.file.free(pages),
        }
    }

    /// Frees every page that the sandbox owns. The memory must not be used afterwards.
    pub fn free(&mut self, slice: &mut Slice) -> Result<(), Stop> {
        const PAGES_PER_STEP: usize = 64;
        loop {
            let in_file = self.file.next_page_anywhere(self.freed_to)?;
            let before = self.freed_to..in_file.unwrap_or(usize::MAX);
            let copy = self.copies.as_ref().and_then(|copies| copies.first_in(before));
            let Some(start) = copy.or(in_file) else { return Ok(()) };
            slice.spend(PAGES_PER_STEP as u32 * cost::FREED_PAGE)?;
            self.freed_to = (start + PAGES_PER_STEP).min(self.file.map.len() / PAGE);
            self.file.free(start..self.freed_to)?;
            self.file.free_private(start..self.freed_to)?;
        }
    }

    /// Passes `visit` each 64-byte line of the globals and the heap that differs from the snapshot,
    /// with its address, and fails if `visit` refuses one. `next_page` is 0 at first, and keeps
    /// the position between slices.
    pub fn visit_changes(
        &mut self,
        next_page: &mut u32,
        slice: &mut Slice,
        visit: LineVisitor,
    ) -> Result<(), Stop> {
        /// Storing this many lines takes about as long as comparing a page.
        const LINES_PER_UNIT: u32 = 6;

        self.measure()?;
        while let Some(page) = self.next_owned(FIRST_DATA_PAGE.max(*next_page as usize), slice)? {
            let address = match &self.space {
                Some(space) => space.address_of(page).ok_or(Stop::Failed)?,
                None => abi::STACK + page * PAGE,
            };
            let (contents, original) = self.page_and_original(page)?;
            let (lines, _) = contents.as_chunks::<LINE>();
            let (original_lines, _) = original.as_chunks::<LINE>();
            let mut changed = 0;
            for (n, (line, original_line)) in lines.iter().zip(original_lines).enumerate() {
                if line != original_line {
                    changed += 1;
                    if !visit(address + n * LINE, line) {
                        return Err(Stop::Failed);
                    }
                }
            }
            slice.charge(cost::PAGE + changed / LINES_PER_UNIT);
            *next_page = page as u32 + 1;
        }
        Ok(())
    }

    /// Writes one line from `visit_changes`, unless the slice has ended.
    pub fn patch(
        &mut self,
        address: usize,
        line: &[u8; LINE],
        slice: &mut Slice,
    ) -> Result<(), Stop> {
        let page = match &mut self.space {
            Some(space) => space.back(address).ok_or(Stop::Failed)?,
            None => (address - abi::STACK) / PAGE,
        };
        if page != self.patched_page {
            slice.spend(if self.kept.contains(page) { 2 * cost::PAGE } else { cost::NEW_PAGE })?;
            if let copied @ 1.. = self.own(page)? {
                slice.charge(cost::REMAP + copied as u32 * cost::NEW_PAGE);
            }
            if let Some(space) = &mut self.space {
                space.has_unread_protections |= paging::TABLE_PAGES.contains(&page);
            }
            self.patched_page = page;
        }
        let (lines, _) = self.page_and_original(page)?.0.as_chunks_mut();
        *lines.get_mut(address % PAGE / LINE).ok_or(Errno::EFAULT)? = *line;
        Ok(())
    }
}
