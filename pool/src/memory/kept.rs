//! The pages that a sandbox keeps from one client to the next, and when each is given up.
//!
//! Restoring a kept page takes a small part of the time of the fault that would make the page again.
//! So each page has *credit*, of which each reset takes one. A page without credit is given up.
//!
//! - A new page has none, so a page that only one client wrote is gone after one more client.
//! - A page gets full credit when a later client is found to have changed it. Full credit is about as
//!   many resets as cost the same as one fault.
//! - A page that comes back soon after it was given up gets several times that. Such a page is often
//!   written and left as it was, as by a reference count that goes up and down.

/// A sandbox with more pages is replaced, not reset.
pub(super) const MAX_KEPT_PAGES: usize = 8192;
/// A sandbox with no more pages than this keeps them all.
const ALWAYS_KEPT_PAGES: usize = 16;
/// The full credit of a copy of a shared snapshot's page, and of any other page.
const COPY_CREDIT: u16 = 128;
const OTHER_CREDIT: u16 = 16;
const RETURN_FACTOR: u16 = 16;
/// A comparison costs as much as the reset, so only a page with no more credit than this has one.
const CHECKED_CREDIT: u16 = 3;
/// How many pages are remembered after they were given up.
const REMEMBERED: usize = 1024;

#[derive(Clone, Copy)]
struct Entry {
    page: u32,
    credit: u16,
    full_credit: u16,
    /// The page has had no reset yet, so its change is that of the client that made it.
    is_new: bool,
    is_given_up: bool,
}

/// No method allocates.
pub(super) struct KeptPages {
    /// In ascending order of page.
    entries: Vec<Entry>,
    /// A direct-mapped cache of the pages that were given up.
    given_up: Box<[u32]>,
    has_given_up: bool,
}

impl KeptPages {
    /// An empty list, for a guest that has addresses for this many pages.
    pub fn new(guest_pages: usize) -> Self {
        Self {
            entries: Vec::with_capacity(guest_pages.min(MAX_KEPT_PAGES)),
            given_up: vec![u32::MAX; REMEMBERED].into(),
            has_given_up: false,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The number of the page at this index of the list.
    pub fn page(&self, index: usize) -> Option<usize> {
        self.entries.get(index).map(|entry| entry.page as usize)
    }

    fn index_from(&self, page: usize) -> usize {
        self.entries.partition_point(|entry| (entry.page as usize) < page)
    }

    /// The first kept page from `page` on.
    pub fn next(&self, page: usize) -> Option<usize> {
        self.page(self.index_from(page))
    }

    pub fn contains(&self, page: usize) -> bool {
        self.next(page) == Some(page)
    }

    /// The place in `given_up` for a page. Fibonacci hashing spreads pages that are evenly spaced.
    fn memory_of(&mut self, page: u32) -> &mut u32 {
        let hash = page.wrapping_mul(0x9e37_79b9) as usize;
        &mut self.given_up[(hash * REMEMBERED) >> u32::BITS]
    }

    /// Adds a page, unless it is kept already. Returns false if the list is full.
    pub fn add(&mut self, page: usize, is_copy: bool) -> bool {
        let index = self.index_from(page);
        if self.page(index) == Some(page) {
            return true;
        }
        if self.entries.len() == self.entries.capacity() {
            return false;
        }
        let page = page as u32;
        let full_credit = if is_copy { COPY_CREDIT } else { OTHER_CREDIT };
        let credit = if *self.memory_of(page) == page { RETURN_FACTOR * full_credit } else { 0 };
        let entry = Entry { page, credit, full_credit, is_new: true, is_given_up: false };
        self.entries.insert(index, entry);
        true
    }

    /// Adds a page that clients are known to write.
    pub fn add_usual(&mut self, page: usize, is_copy: bool) {
        *self.memory_of(page as u32) = page as u32;
        self.add(page, is_copy);
    }

    /// Records a reset of the page at `index`, and returns whether the page has run out of credit.
    /// `has_changed` compares the page with the snapshot.
    pub fn note_reset(&mut self, index: usize, has_changed: impl FnOnce() -> bool) -> bool {
        if self.entries.len() <= ALWAYS_KEPT_PAGES {
            return false;
        }
        let entry = &mut self.entries[index];
        if std::mem::take(&mut entry.is_new) {
            return false;
        }
        if entry.credit <= CHECKED_CREDIT && has_changed() {
            entry.credit = entry.full_credit;
            return false;
        }
        let has_run_out = entry.credit == 0;
        entry.credit = entry.credit.saturating_sub(1);
        has_run_out
    }

    /// Marks the page at `index` to leave the list at `end_pass`.
    pub fn give_up(&mut self, index: usize) {
        self.entries[index].is_given_up = true;
        self.has_given_up = true;
        let page = self.entries[index].page;
        *self.memory_of(page) = page;
    }

    /// Ends a reset's pass over the list.
    pub fn end_pass(&mut self) {
        if std::mem::take(&mut self.has_given_up) {
            self.entries.retain(|entry| !entry.is_given_up);
        }
    }
}
