//! The pages that a sandbox keeps from one client to the next, and when each is given up.
//!
//! Copying a kept page back takes a small part of the time of the fault that would make the page
//! again. So a page is kept for as long as clients change it. That is checked only at some resets,
//! since a check costs as much as the copy:
//!
//! | The page | Its next check |
//! | --- | --- |
//! | is new | at the next reset, so a page that only one client wrote is gone after one more client |
//! | had changed at its check | after `CHECK_PERIOD` resets |
//! | was given up, and at once came back | after `LONG_CHECK_PERIOD` resets. Clients need it, but leave it as they found it. |

/// A sandbox with more pages is replaced, not reset.
pub(super) const MAX_KEPT_PAGES: usize = 8192;
/// A sandbox with no more pages than this keeps them all.
const ALWAYS_KEPT_PAGES: usize = 16;
const CHECK_PERIOD: u8 = 16;
const LONG_CHECK_PERIOD: u8 = 255;
/// How many of the pages that one reset gives up are remembered until the next.
const MAX_REMEMBERED: usize = 1024;

#[derive(Clone, Copy)]
struct Entry {
    page: u32,
    resets_until_check: u8,
    is_given_up: bool,
}

/// No method allocates.
pub(super) struct KeptPages {
    /// In ascending order of page.
    entries: Vec<Entry>,
    /// Pages that the last reset gave up, in ascending order.
    given_up: Vec<u32>,
    has_given_up: bool,
}

impl KeptPages {
    /// An empty list, for a guest that has addresses for this many pages.
    pub fn new(guest_pages: usize) -> Self {
        Self {
            entries: Vec::with_capacity(guest_pages.min(MAX_KEPT_PAGES)),
            given_up: Vec::with_capacity(guest_pages.min(MAX_REMEMBERED)),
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

    /// Adds a page, unless it is kept already. Returns false if the list is full.
    pub fn add(&mut self, page: usize) -> bool {
        let index = self.index_from(page);
        if self.page(index) == Some(page) {
            return true;
        }
        if self.entries.len() == self.entries.capacity() {
            return false;
        }
        let page = page as u32;
        let has_come_back = self.given_up.binary_search(&page).is_ok();
        let resets_until_check = if has_come_back { LONG_CHECK_PERIOD } else { 1 };
        self.entries.insert(index, Entry { page, resets_until_check, is_given_up: false });
        true
    }

    /// Starts a reset's pass over the list, once the client's new pages have been added.
    pub fn begin_pass(&mut self) {
        self.given_up.clear();
    }

    /// Counts a reset of the page at `index`, and returns whether its check is due.
    pub fn is_check_due(&mut self, index: usize) -> bool {
        if self.entries.len() <= ALWAYS_KEPT_PAGES {
            return false;
        }
        let remaining = &mut self.entries[index].resets_until_check;
        let is_due = *remaining == 0;
        *remaining = if is_due { CHECK_PERIOD } else { *remaining - 1 };
        is_due
    }

    /// Marks the page at `index` to leave the list at `end_pass`.
    pub fn give_up(&mut self, index: usize) {
        self.entries[index].is_given_up = true;
        self.has_given_up = true;
        if self.given_up.len() < self.given_up.capacity() {
            self.given_up.push(self.entries[index].page);
        }
    }

    pub fn end_pass(&mut self) {
        if std::mem::take(&mut self.has_given_up) {
            self.entries.retain(|entry| !entry.is_given_up);
        }
    }
}
