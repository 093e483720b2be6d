//! The program's address space.
//!
//! The host gives memory to any address that the layer's table of protections allows, when it is
//! first touched. Changing that table, or zeroing pages, takes a host call. So in `OPEN`, where most
//! mappings go, the gaps between mappings stay accessible too, and an ordinary `mmap` needs no call.
//!
//! A mapping of a file is a copy of it. `mapped_files` keeps shared ones in step with their files.

pub mod areas;
mod call_sites;
mod calls;
pub mod heap;
mod mapped_files;
pub mod user;

use crate::host::abi::{self, PAGE, WINDOW_SIZE};
use crate::{Errno, Result, host, require};
use alloc::vec::Vec;
use areas::{Area, Areas, Sharing};
use core::ops::Range;
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use rand_chacha::rand_core::Rng;

const READ_WRITE: u32 = PROT_READ | PROT_WRITE;
const GIB: usize = 1 << 30;

/// The addresses that are accessible unless a mapping says otherwise. The next three are in it.
const OPEN: Range<usize> = 0x4800_0000_0000..0x6800_0000_0000;
const LAYER_HEAP: Range<usize> = OPEN.start..OPEN.start + 64 * GIB;
const BREAK: Range<usize> = LAYER_HEAP.end..LAYER_HEAP.end + 64 * GIB;
const MAPPINGS: Range<usize> = BREAK.end..OPEN.end;
/// For `MAP_32BIT`.
const LOW_MAPPINGS: Range<usize> = GIB..2 * GIB;
/// The main thread's stack.
pub const STACK: Range<usize> = 0x6f00_0000_0000 - (8 << 20)..0x6f00_0000_0000;
/// Each area can need two entries in the table of protections.
const MAX_AREAS: usize = abi::MAX_PROTECTIONS / 2 - 8;

pub struct Memory {
    pub areas: Areas,
    /// The most bytes that the program may touch.
    pub limit: usize,
    /// From the start of the `brk` heap to the program's break.
    program_break: Range<usize>,
    /// The lowest address for a new mapping. Every free page of `MAPPINGS` from here on is zero.
    /// The snapshot's mappings are below it, since zeroing one would copy its pages.
    floor: usize,
    /// Whether any area has ever been a shared mapping of a file, or marked to be wiped.
    has_shared_files: bool,
    has_wiped_areas: bool,
    /// The `syscall` instructions that the program has used so far in its start.
    call_sites: Vec<usize>,
}

/// Writes the table of protections, an entry at a time. It touches only the entries that change.
struct TableWriter {
    count: usize,
    rights: u32,
    has_changed: bool,
}

impl TableWriter {
    fn set_word(&mut self, index: usize, value: usize) {
        let word = (abi::PROTECTIONS as *mut usize).wrapping_add(index);
        // SAFETY: `MAX_AREAS` keeps the index inside the table.
        unsafe {
            if word.read() != value {
                word.write(value);
                self.has_changed = true;
            }
        }
    }

    /// Gives the addresses from `start` on these rights.
    fn add(&mut self, start: usize, rights: u32) {
        if rights != self.rights {
            self.rights = rights;
            self.count += 1;
            self.set_word(self.count, start | rights as usize);
        }
    }

    fn add_gap(&mut self, gap: Range<usize>) {
        if !gap.is_empty() {
            self.add(gap.start, if OPEN.contains(&gap.start) { READ_WRITE } else { 0 });
        }
        for (edge, rights) in [(OPEN.start, READ_WRITE), (OPEN.end, 0)] {
            if gap.start < edge && edge < gap.end {
                self.add(edge, rights);
            }
        }
    }
}

/// Whether the address is of a large file that `map_file` has "mapped" where it lies.
fn is_in_image(address: usize) -> bool {
    (abi::FILES..crate::fs::end_of_files()).contains(&address)
}

impl Memory {
    /// An empty address space. The layer's heap can be used once this has returned.
    pub fn new(limit: usize, random: &mut impl Rng) -> Self {
        // An attacker who knows the program does not know its addresses.
        let mut random_offset = || random.next_u32() as usize % (16 * GIB / PAGE) * PAGE;
        let start = BREAK.start + random_offset();
        let memory = Self {
            areas: Areas::default(),
            limit,
            program_break: start..start,
            floor: MAPPINGS.start + 256 * random_offset(),
            has_shared_files: false,
            has_wiped_areas: false,
            call_sites: Vec::new(),
        };
        memory.commit(0..0);
        memory
    }

    /// Has the host follow the areas' rights, and zero the pages at `to_zero`.
    fn commit(&self, to_zero: Range<usize>) {
        let mut table = TableWriter { count: 0, rights: 0, has_changed: false };
        let mut end = 0;
        for area in self.areas.all() {
            table.add_gap(end..area.range.start);
            table.add(area.range.start, area.rights);
            end = area.range.end;
        }
        table.add_gap(end..usize::MAX);
        table.set_word(0, table.count);
        if table.has_changed || !to_zero.is_empty() {
            host::sync_memory(to_zero);
        }
    }

    /// Whether the program may map these addresses.
    fn is_usable(range: &Range<usize>) -> bool {
        let avoids = |other: Range<usize>| range.end <= other.start || other.end <= range.start;
        range.start >= WINDOW_SIZE
            && range.end <= abi::FILES
            && avoids(abi::LINUX_START..abi::LINUX_END)
            && avoids(LAYER_HEAP)
    }

    /// Whether the free pages at these addresses are known to be zero.
    fn is_kept_clean(&self, range: &Range<usize>) -> bool {
        self.floor <= range.start && range.end <= MAPPINGS.end
    }

    pub fn is_mapped(&self, address: usize) -> bool {
        self.areas.at(address).is_some() || is_in_image(address)
    }

    /// Finds `len` free bytes.
    pub fn find_room(&self, len: usize, alignment: usize) -> Result {
        self.areas.find_gap(self.floor..MAPPINGS.end, len, alignment).ok_or(Errno::ENOMEM)
    }

    /// Maps an area, in place of whatever is there. It starts with `contents`, and the rest is zero.
    pub fn map(&mut self, area: Area, contents: &[u8]) -> Result<()> {
        let (range, rights) = (area.range.clone(), area.rights);
        require(Self::is_usable(&range) && self.areas.all().len() < MAX_AREAS, Errno::ENOMEM)?;
        let is_zero = self.is_kept_clean(&range) && self.areas.is_free(range.clone());
        self.has_shared_files |= area.sharing() != Sharing::Private;
        let rights_at_first = if contents.is_empty() { rights } else { READ_WRITE };
        self.areas.insert(Area { rights: rights_at_first, ..area });
        self.commit(if is_zero { 0..0 } else { range.clone() });
        let len = contents.len().min(range.len());
        // SAFETY: the area is mapped, and is no memory of the layer's.
        unsafe { (range.start as *mut u8).copy_from(contents.as_ptr(), len) };
        if rights_at_first != rights {
            self.protect(range, rights)?;
        }
        Ok(())
    }

    pub fn protect(&mut self, range: Range<usize>, rights: u32) -> Result<()> {
        let is_mapped = self.areas.covers(range.clone(), |_| true);
        require(is_mapped && self.areas.all().len() < MAX_AREAS, Errno::ENOMEM)?;
        self.areas.change(range, |area| area.rights = rights);
        self.commit(0..0);
        Ok(())
    }

    fn unmap(&mut self, range: Range<usize>) -> Result<()> {
        if self.areas.is_free(range.clone()) {
            return Ok(());
        }
        let splits = self.areas.at(range.start).is_some_and(|area| area.range.end > range.end);
        require(!splits || self.areas.all().len() < MAX_AREAS, Errno::ENOMEM)?;
        let first = self.areas.overlapping(range.clone()).map(|area| area.range.start).next();
        let last = self.areas.overlapping(range.clone()).map(|area| area.range.end).last();
        let mut to_zero = range.start.max(first.unwrap_or(0))..range.end.min(last.unwrap_or(0));
        if (MAPPINGS.start..self.floor).contains(&to_zero.start) {
            to_zero.start = self.floor.min(to_zero.end);
        }
        self.areas.remove(range);
        self.commit(to_zero);
        Ok(())
    }

    /// Unmaps everything, for `execve`.
    pub fn clear(&mut self) {
        self.areas = Areas::default();
        self.call_sites.clear();
        self.program_break.end = self.program_break.start;
        self.commit(abi::LINUX_END..LAYER_HEAP.start);
        self.commit(WINDOW_SIZE..abi::LINUX_START);
        self.commit(LAYER_HEAP.end..abi::FILES);
    }

    /// Speeds up the program's system calls, and keeps later mappings clear of the snapshot's.
    pub fn prepare_for_snapshot(&mut self) {
        self.patch_call_sites();
        let last = self.areas.overlapping(self.floor..MAPPINGS.end).last();
        self.floor = last.map_or(self.floor, |area| area.range.end);
    }

    /// Zeroes the areas that a child of `fork` would find zero. Libraries notice a copy by them.
    pub fn wipe_on_start(&self) {
        let areas = if self.has_wiped_areas { self.areas.all() } else { &[] };
        for area in areas.iter().filter(|area| area.is_wiped_on_start) {
            match self.bytes_mut(area.range.start, area.range.len()) {
                Ok(bytes) if bytes.len() <= 4 * PAGE => bytes.fill(0),
                _ => host::sync_memory(area.range.clone()),
            }
        }
    }
}
