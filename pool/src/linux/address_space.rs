//! Where a program's addresses are in its sandbox's memory, and what it may do at each.
//!
//! A program has terabytes of addresses, and touches a few scattered parts of them. The addresses
//! are divided into *windows* of 2 MiB, and the sandbox's memory into *slots* of the same size. A
//! window gets the next free slot when it is first touched, and keeps that slot for as long as the
//! sandbox lives. So the code that resets and parks memory sees only a short, dense range of pages.
//! Slot 0 is the layer's own window, at `abi::STACK`.
//!
//! The isolation's real mappings follow this structure: each change marks some pages as *stale*,
//! and the isolation maps those again before the guest runs.

use super::protections::Protections;
use mma::abi::{self, PAGE, WINDOW_SIZE};
use std::{collections::VecDeque, ops::Range};

pub(crate) const SLOT_PAGES: usize = WINDOW_SIZE / PAGE;
/// A sandbox whose clients have added more windows than this to the snapshot's is replaced, not
/// reset. It has this many slots to spare, so that they cost its next client nothing.
const MAX_INHERITED_WINDOWS: usize = 64;
/// With more stale ranges than this, all the pages become stale.
const MAX_STALE_RANGES: usize = 1024;

/// The size of the memory of a sandbox whose program may touch `limit` bytes. Most windows are only
/// partly used, and each thread's stack takes one.
pub(crate) fn memory_size(limit: usize) -> usize {
    const SPARSE_WINDOWS: usize = 256;
    (2 * limit.div_ceil(WINDOW_SIZE) + SPARSE_WINDOWS + MAX_INHERITED_WINDOWS) * WINDOW_SIZE
}

/// Whether a program may have memory at this address.
pub(crate) fn is_the_programs(address: usize) -> bool {
    (WINDOW_SIZE..abi::FILES).contains(&address)
        && !(abi::LINUX_START..abi::LINUX_END).contains(&address)
}

/// Consecutive pages of one slot, on which the program has the same rights.
pub(crate) struct Run {
    pub pages: Range<usize>,
    /// The first page's.
    pub address: usize,
    pub rights: libc::c_int,
}

/// Only `new` and `for_sandbox` allocate.
pub(crate) struct AddressSpace {
    /// The most bytes that the sandbox may own.
    pub limit: usize,
    /// The address of each slot's window.
    windows: Vec<usize>,
    /// The slots in use, in the order of their addresses.
    by_address: Vec<u16>,
    protections: Protections,
    /// Room in which the next table is read and checked.
    pub next_protections: Protections,
    /// Whether `protections` may differ from the snapshot's.
    has_own_protections: bool,
    /// Whether the table in the guest's memory was written by a wake, and has yet to be read.
    pub has_unread_protections: bool,
    stale: VecDeque<Range<usize>>,
}

impl AddressSpace {
    /// The address space before the program is loaded.
    pub fn new(limit: usize) -> Self {
        let slots = memory_size(limit) / WINDOW_SIZE;
        let mut space = Self {
            limit,
            windows: Vec::with_capacity(slots),
            by_address: Vec::with_capacity(slots),
            protections: Protections::new(),
            next_protections: Protections::new(),
            has_own_protections: false,
            has_unread_protections: false,
            stale: VecDeque::with_capacity(MAX_STALE_RANGES),
        };
        space.windows.push(abi::STACK);
        space.by_address.push(0);
        space
    }

    /// A new sandbox's copy of a snapshot's address space. All of its pages are stale.
    pub fn for_sandbox(&self) -> Self {
        let mut space = Self::new(self.limit);
        space.windows.extend(&self.windows[1..]);
        space.by_address.clear();
        space.by_address.extend(&self.by_address);
        space.protections.copy_from(&self.protections);
        space.mark_stale(0..self.windows.len() * SLOT_PAGES);
        space
    }

    /// The address of the window of each slot after the layer's own.
    pub fn program_windows(&self) -> &[usize] {
        &self.windows[1..]
    }

    pub fn protection_entries(&self) -> &[usize] {
        self.protections.entries()
    }

    /// The most that the kernel needs for the windows' page tables, and for the mappings.
    pub fn kernel_size(&self) -> usize {
        /// A window may need a table at every level but the top.
        const WINDOW_COST: usize = 3 * PAGE;
        const MAPPING_COST: usize = 256;
        self.windows.len() * WINDOW_COST + self.protections.len() * MAPPING_COST
    }

    /// The position in `by_address` of the first window that ends after `address`.
    fn position(&self, address: usize) -> usize {
        let ends_before = |&slot: &u16| self.windows[usize::from(slot)] + WINDOW_SIZE <= address;
        self.by_address.partition_point(ends_before)
    }

    /// The first addresses of `range` that have a slot, as far as that slot goes, and the number
    /// of the page at which they start.
    pub fn first_backed(&self, range: Range<usize>) -> Option<(Range<usize>, usize)> {
        let slot = usize::from(*self.by_address.get(self.position(range.start))?);
        let window = self.windows[slot];
        let backed = range.start.max(window)..range.end.min(window + WINDOW_SIZE);
        let page = slot * SLOT_PAGES + (backed.start - window) / PAGE;
        (!backed.is_empty()).then_some((backed, page))
    }

    /// The number of the page at `address`, whose window gets a slot if it has none. Returns `None`
    /// if no slot is left, or if the address is not for a guest.
    pub fn back(&mut self, address: usize) -> Option<usize> {
        if let Some((_, page)) = self.first_backed(address..address.checked_add(1)?) {
            return Some(page);
        }
        let slot = self.windows.len();
        if !is_the_programs(address) || slot == memory_size(self.limit) / WINDOW_SIZE {
            return None;
        }
        self.by_address.insert(self.position(address), slot as u16);
        self.windows.push(address / WINDOW_SIZE * WINDOW_SIZE);
        self.mark_stale(slot * SLOT_PAGES..(slot + 1) * SLOT_PAGES);
        Some(slot * SLOT_PAGES + address % WINDOW_SIZE / PAGE)
    }

    /// The address of a page, if its slot is in use.
    pub fn address_of(&self, page: usize) -> Option<usize> {
        Some(self.windows.get(page / SLOT_PAGES)? + page % SLOT_PAGES * PAGE)
    }

    /// The rights at `address`, and an address up to which they hold.
    pub fn rights_at(&self, address: usize) -> (libc::c_int, usize) {
        if (abi::STACK..abi::LINUX_END).contains(&address) {
            (libc::PROT_READ | libc::PROT_WRITE, abi::LINUX_END)
        } else if is_the_programs(address) {
            self.protections.at(address)
        } else {
            (libc::PROT_NONE, address)
        }
    }

    /// Puts `next_protections` in force.
    pub fn apply_next_protections(&mut self) {
        let Self { protections, next_protections, windows, by_address, stale, .. } = self;
        let used_pages = windows.len() * SLOT_PAGES;
        let mut has_changed = false;
        protections.differences(next_protections, |range| {
            has_changed = true;
            let window_of = |slot: &u16| windows[usize::from(*slot)];
            let first = by_address.partition_point(|it| window_of(it) + WINDOW_SIZE <= range.start);
            for slot in by_address[first..].iter().take_while(|it| window_of(it) < range.end) {
                let window = window_of(slot);
                let page_at = |address: usize| {
                    let within = address.clamp(window, window + WINDOW_SIZE) - window;
                    usize::from(*slot) * SLOT_PAGES + within / PAGE
                };
                push_stale(stale, page_at(range.start)..page_at(range.end), used_pages);
            }
        });
        std::mem::swap(protections, next_protections);
        self.has_own_protections |= has_changed;
    }

    /// Returns to the protections of `snapshot`, for another client. Returns false if the sandbox
    /// has too few slots left for one.
    pub fn reset(&mut self, snapshot: &Self) -> bool {
        if self.has_own_protections {
            self.next_protections.copy_from(&snapshot.protections);
            self.apply_next_protections();
            self.has_own_protections = false;
        }
        self.has_unread_protections = false;
        self.windows.len() <= snapshot.windows.len() + MAX_INHERITED_WINDOWS
    }

    pub fn mark_stale(&mut self, pages: Range<usize>) {
        push_stale(&mut self.stale, pages, self.windows.len() * SLOT_PAGES);
    }

    pub fn has_stale_pages(&self) -> bool {
        !self.stale.is_empty()
    }

    /// Takes the next run of stale pages. `end_of_run` may shorten it: that gets the run's pages,
    /// and returns a later page than the first.
    pub fn take_stale(&mut self, end_of_run: impl FnOnce(Range<usize>) -> usize) -> Option<Run> {
        let (stale, address) = loop {
            let stale = self.stale.pop_front()?;
            if let Some(address) = self.address_of(stale.start) {
                break (stale, address);
            }
        };
        let (rights, rights_end) = self.rights_at(address);
        let slot_end = (stale.start + 1).next_multiple_of(SLOT_PAGES);
        let end = stale.end.min(slot_end).min(stale.start + (rights_end - address) / PAGE);
        let end = end_of_run(stale.start..end).min(end);
        if end < stale.end {
            self.stale.push_front(end..stale.end);
        }
        Some(Run { pages: stale.start..end, address, rights })
    }
}

fn push_stale(stale: &mut VecDeque<Range<usize>>, pages: Range<usize>, used_pages: usize) {
    if stale.len() == MAX_STALE_RANGES {
        stale.clear();
        stale.push_back(0..used_pages);
    } else if !pages.is_empty() {
        stale.push_back(pages);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    /// What an isolation would have mapped: by address, the page and the rights.
    type Mappings = HashMap<usize, (usize, libc::c_int)>;

    fn map_stale(space: &mut AddressSpace, mappings: &mut Mappings) {
        while let Some(Run { pages, address, rights }) = space.take_stale(|pages| pages.end) {
            for (index, page) in pages.enumerate() {
                mappings.insert(address + index * PAGE, (page, rights));
            }
        }
    }

    #[test]
    fn the_mappings_follow_any_changes_and_a_reset_undoes_the_protections() {
        let mut rng = fastrand::Rng::with_seed(1);
        let snapshot = AddressSpace::new(1 << 20);
        let (mut space, mut mappings) = (snapshot.for_sandbox(), Mappings::new());
        let area = abi::LINUX_START - 4 * WINDOW_SIZE..abi::LINUX_END + 4 * WINDOW_SIZE;
        for step in 0..100 {
            space.back(rng.usize(area.clone()));
            space.next_protections.clear();
            let mut address = area.start;
            while address < area.end {
                space.next_protections.push(address + rng.usize(..8));
                address += PAGE * rng.usize(1..if step % 10 == 0 { 3 } else { 2000 });
            }
            space.apply_next_protections();
            let is_reset = rng.usize(..4) == 0 && space.reset(&snapshot);
            map_stale(&mut space, &mut mappings);
            assert_eq!(mappings.len(), space.windows.len() * SLOT_PAGES);
            for (&address, &(page, rights)) in &mappings {
                assert_eq!((space.back(address), space.rights_at(address).0), (Some(page), rights));
                assert!(
                    page < SLOT_PAGES || (is_the_programs(address) && (!is_reset || rights == 0))
                );
            }
        }
    }

    #[test]
    fn only_the_programs_addresses_get_slots_and_only_while_there_are_any() {
        let snapshot = AddressSpace::new(1 << 20);
        let mut space = snapshot.for_sandbox();
        for address in [0, WINDOW_SIZE - 1, abi::LINUX_YIELD, abi::FILES, usize::MAX] {
            assert_eq!(space.back(address), None);
        }
        let pages = (1..2000).filter_map(|index| space.back(index << 32));
        assert_eq!(pages.max(), Some(memory_size(1 << 20) / PAGE - SLOT_PAGES));
        assert!(!space.reset(&snapshot));
    }
}
