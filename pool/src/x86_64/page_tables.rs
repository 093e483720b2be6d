//! The four-level page tables of a `kvm` sandbox. Only the host writes them, and no guest's address
//! leads to them. The top level is the first page.

use crate::Layout;
use memmap2::MmapRaw;
use mma::abi::{self, PAGE};
use std::ops::Range;

/// The physical address of the tables: between a stage's image and the stack.
pub const TABLES: usize = abi::IMAGE_END;

/// Present, user, accessed and dirty, so that the processor never has to write to a table.
const READ: u64 = 0x65;
const WRITE: u64 = 2;
const LARGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;
/// An entry that points to a lower table: present, writable, user and accessed.
const TABLE_FLAGS: u64 = 0x27;
const ENTRIES: usize = 512;
/// Where each level's index lies in an address, from the top level down.
const SHIFTS: [usize; 4] = [39, 30, 21, 12];
const LARGE_PAGE: usize = ENTRIES * PAGE;

/// The bytes of tables that a machine with this much memory can need.
pub fn room(memory_size: usize, layout: Layout) -> usize {
    /// For the image, a program's files, and the upper levels.
    const OTHER_TABLES: usize = 192;
    // Each of a program's windows may need a table at every level but the top.
    let per_window = if layout == Layout::Linux { SHIFTS.len() - 1 } else { 1 };
    (memory_size.div_ceil(LARGE_PAGE) * per_window + OTHER_TABLES) * PAGE
}

pub struct PageTables {
    pages: MmapRaw,
    used: usize,
}

impl PageTables {
    /// The first `used` of `pages` are tables, and the rest are zeros.
    pub fn new(pages: MmapRaw, used: usize) -> Self {
        Self { pages, used }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    fn table(&mut self, index: usize) -> Option<&mut [u64; ENTRIES]> {
        // SAFETY: the page is inside the mapping, and the machine is not running.
        (index < self.pages.len() / PAGE)
            .then(|| unsafe { &mut *self.pages.as_mut_ptr().add(index * PAGE).cast() })
    }

    /// The entry for `address` at the level `depth`, after adding any table that is missing above.
    fn entry(&mut self, address: usize, depth: usize) -> Option<&mut u64> {
        let index_at = |level: usize| (address >> SHIFTS[level]) % ENTRIES;
        let mut table = 0;
        for level in 0..depth {
            let unused = self.used;
            let entry = &mut self.table(table)?[index_at(level)];
            if *entry == 0 {
                *entry = (TABLES + unused * PAGE) as u64 | TABLE_FLAGS;
            }
            table = (*entry as usize).checked_sub(TABLES)? / PAGE;
            self.used = self.used.max(table + 1);
        }
        Some(&mut self.table(table)?[index_at(depth)])
    }

    /// Maps `addresses` to the memory from `physical` on. Returns whether that changed a page which
    /// was mapped, or `None` if there is no room for a table.
    pub fn map(&mut self, addresses: Range<usize>, physical: usize, rights: i32) -> Option<bool> {
        let write = if rights & libc::PROT_WRITE != 0 { WRITE } else { 0 };
        let no_execute = if rights & libc::PROT_EXEC != 0 { 0 } else { NO_EXECUTE };
        let mut has_changed = false;
        for (address, physical) in addresses.step_by(PAGE).zip((physical..).step_by(PAGE)) {
            let new = if rights == 0 { 0 } else { physical as u64 | READ | write | no_execute };
            let old = std::mem::replace(self.entry(address, SHIFTS.len() - 1)?, new);
            has_changed |= old != 0 && old != new;
        }
        Some(has_changed)
    }

    /// Like `map`, for reading only, and in pages of 2 MiB.
    pub fn map_large_read_only(&mut self, addresses: Range<usize>, physical: usize) -> Option<()> {
        let physical = (physical..).step_by(LARGE_PAGE);
        for (address, physical) in addresses.step_by(LARGE_PAGE).zip(physical) {
            *self.entry(address, SHIFTS.len() - 2)? = physical as u64 | READ | LARGE | NO_EXECUTE;
        }
        Some(())
    }
}
