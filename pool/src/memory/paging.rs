//! What a program's memory can do and a stage's cannot: get pages at any address, change their
//! protections, and have them zeroed. `linux::address_space` says where its pages are.

use super::{FIRST_DATA_PAGE, Memory, Page, PageCopies, ZERO_PAGE};
use crate::Fault;
use crate::slice::{Slice, cost};
use mma::abi::{self, PAGE};
use nix::errno::Errno;
use std::ops::Range;

const WORD: usize = size_of::<usize>();
const FIRST_TABLE_PAGE: usize = (abi::PROTECTIONS - abi::STACK) / PAGE;
/// The pages of the guest's table of protections.
pub(super) const TABLE_PAGES: Range<usize> =
    FIRST_TABLE_PAGE..FIRST_TABLE_PAGE + (abi::MAX_PROTECTIONS + 1) * WORD / PAGE;

impl<C: PageCopies> Memory<C> {
    /// Whether the snapshot has this page, and the sandbox has no copy of it.
    pub(super) fn lacks_copy(&self, page: usize) -> bool {
        let lacks = |copies: &C| copies.place(page).is_none();
        self.snapshot.is_shared(page) && self.copies.as_ref().is_some_and(lacks)
    }

    /// Gives the sandbox its own copy of a page, if it lacks one. Returns how many pages were
    /// copied.
    pub(super) fn own(&mut self, page: usize) -> nix::Result<usize> {
        let lacks_copy = self.lacks_copy(page);
        match &mut self.copies {
            Some(copies) if lacks_copy => copies.add(&self.file, page),
            _ => Ok(0),
        }
    }

    /// Answers a page fault, and returns true, if the guest's protections allow the access.
    pub fn give_page(&mut self, address: usize, access: libc::c_int) -> Result<bool, Fault> {
        let Some(space) = &mut self.space else { return Ok(false) };
        if space.rights_at(address).0 & access == 0 {
            return Ok(false);
        }
        let page = space.back(address).ok_or(Fault::Scattered)?;
        if access == libc::PROT_WRITE {
            self.own(page).map_err(|_| Fault::Lost)?;
        }
        Ok(true)
    }

    /// Measures a program's memory, for the next `prepare_to_run`.
    pub fn measure_if_limited(&mut self) {
        if self.space.is_some() {
            let _ = self.measure();
        }
    }

    /// Fails if a program has touched more memory than it may, as of the last `measure`. After a
    /// wake, puts the program's protections in force.
    pub fn prepare_to_run(&mut self) -> Result<(), Fault> {
        match &self.space {
            Some(space) if self.owned * PAGE > space.limit => Err(Fault::OutOfMemory),
            Some(space) if space.has_unread_protections => self.read_protections(),
            _ => Ok(()),
        }
    }

    /// Puts the table of protections that the guest has in its memory in force.
    pub fn read_protections(&mut self) -> Result<(), Fault> {
        let Some(mut space) = self.space.take() else { return Ok(()) };
        space.has_unread_protections = false;
        space.next_protections.clear();
        let read = self.visit_table(|entry| space.next_protections.push(entry));
        if read.is_ok() {
            space.apply_next_protections();
        }
        self.space = Some(space);
        read.map_err(|_| Fault::Protection)
    }

    /// Passes `visit` each entry of the guest's table, and fails if `visit` refuses one.
    fn visit_table(&mut self, mut visit: impl FnMut(usize) -> bool) -> nix::Result<()> {
        self.copies.as_mut().map_or(Ok(0), C::refresh)?;
        let mut left = None;
        for page in TABLE_PAGES {
            for word in self.contents(page)?.as_chunks::<WORD>().0 {
                let word = usize::from_le_bytes(*word);
                left = match left {
                    None => Some(word), // the count
                    Some(left) if visit(word) => Some(left - 1),
                    Some(_) => return Err(Errno::EINVAL),
                };
                if left == Some(0) {
                    return Ok(());
                }
            }
        }
        Err(Errno::EINVAL)
    }

    /// What the guest sees in a page.
    fn contents(&mut self, page: usize) -> nix::Result<&Page> {
        if self.lacks_copy(page) {
            return self.snapshot.page(page).ok_or(Errno::EFAULT);
        }
        Ok(self.file.page(self.place(page))?)
    }

    /// Zeroes a program's pages from the start of `addresses`, for about one slice. Returns the
    /// address up to which that is done. The copies must have been refreshed.
    pub fn discard(&mut self, addresses: Range<usize>) -> nix::Result<usize> {
        let mut slice = Slice::default();
        let (mut address, end) = (addresses.start / PAGE * PAGE, addresses.end / PAGE * PAGE);
        while let Some(space) = &self.space
            && let Some((backed, page)) = space.first_backed(address..end)
        {
            if slice.spend(cost::PAGE).is_err() {
                return Ok(backed.start);
            }
            let zeroed = self.zero_first_of(page..page + backed.len() / PAGE, &mut slice)?;
            address = backed.start + zeroed * PAGE;
        }
        Ok(addresses.end)
    }

    /// Zeroes the first of `pages`, and perhaps the next ones. Returns how many.
    fn zero_first_of(&mut self, pages: Range<usize>, slice: &mut Slice) -> nix::Result<usize> {
        /// Freeing this many pages takes about a slice.
        const PAGES_PER_STEP: usize = 64;

        let first = pages.start;
        // Under `process` the host call's own signal frame is there, with the mask to return to.
        if first < FIRST_DATA_PAGE {
            return Err(Errno::EINVAL);
        }
        // A reset relies on finding each kept page, so none is freed.
        if self.snapshot.is_shared(first) || self.kept.contains(first) {
            if *self.contents(first)? != ZERO_PAGE {
                let copied = self.own(first)? as u32;
                slice.charge(if copied > 0 { cost::REMAP + copied * cost::NEW_PAGE } else { 0 });
                self.file.page(self.place(first))?.fill(0);
            }
            return Ok(1);
        }
        let stops = [self.kept.next(first), self.snapshot.next_shared(first)];
        let end = stops.into_iter().flatten().fold(pages.end, usize::min);
        slice.charge(cost::SEEK);
        let Some(present) = self.file.next_page(first)?.filter(|&page| page < end) else {
            return Ok(end - first);
        };
        let end = end.min(present + PAGES_PER_STEP);
        slice.charge(cost::REMAP + (end - present) as u32 * cost::NEW_PAGE);
        self.file.free(present..end)?;
        Ok(end - first)
    }
}
