//! The parking arena, in which a worker keeps the memory of its parked instances.
//!
//! A parked instance has given up its sandboxes (see `pipeline/parking.rs`). What remains is a
//! `Diff`: the 64-byte lines of its memory that differ from the snapshot, in a linked list of
//! blocks.
//!
//! The arena is one mapping, reserved up front so that parking never allocates. It is divided into
//! sections, each with its own free list of blocks, so that an empty section's pages can go back to
//! the kernel.

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};
use mma::Full;
use std::io;

/// The unit in which memory is compared and stored: one cache line, in bytes.
pub const LINE: usize = 64;
/// With this many, a block takes 512 bytes.
const LINES_PER_BLOCK: usize = 7;
const BLOCKS_PER_SECTION: u32 = 256;
const SECTION_SIZE: usize = BLOCKS_PER_SECTION as usize * size_of::<Block>();
/// How many discarded blocks are freed at a time.
const BLOCKS_PER_SWEEP: usize = 1024;
/// The block id that ends a list.
const NONE: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Block {
    /// The next block of the diff, or of the section's free list.
    next: u32,
    /// How many of `places` and `lines` are in use.
    len: u32,
    places: [Place; LINES_PER_BLOCK],
    lines: [[u8; LINE]; LINES_PER_BLOCK],
}

/// Takes a changed line and its address in a guest. Returns false to get no more lines.
pub type LineVisitor<'a> = &'a mut dyn FnMut(usize, &[u8; LINE]) -> bool;

/// Where in an instance a line belongs: which group's sandbox, and where in its memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Place(usize);

impl Place {
    /// The group's index goes in the top byte, which no guest's address uses.
    const GROUP_SHIFT: u32 = usize::BITS - u8::BITS;

    pub fn new(group: u8, address: usize) -> Self {
        Self(usize::from(group) << Self::GROUP_SHIFT | address)
    }

    pub fn group(self) -> usize {
        self.0 >> Self::GROUP_SHIFT
    }

    pub fn address(self) -> usize {
        self.0 & ((1 << Self::GROUP_SHIFT) - 1)
    }
}

/// One instance's changed lines, in the order in which they were added. Its blocks stay allocated
/// until it is passed to `ParkingArena::drain` or `ParkingArena::discard`.
pub struct Diff {
    /// `NONE` if the diff is empty.
    first: u32,
    /// The only block that may have room.
    last: u32,
    blocks: u32,
}

impl Default for Diff {
    fn default() -> Self {
        Self { first: NONE, last: NONE, blocks: 0 }
    }
}

impl Diff {
    pub fn start(&self) -> Cursor {
        Cursor(self.first)
    }

    /// The bytes of the arena that the diff takes.
    pub fn size(&self) -> usize {
        self.blocks as usize * size_of::<Block>()
    }
}

/// How far `ParkingArena::read` has got. It is valid only while its diff stays as it is.
pub struct Cursor(u32);

#[derive(Clone, Copy)]
struct Section {
    /// The head of the list of blocks that were freed.
    free: u32,
    /// How many blocks have ever been used. They are the section's first; the rest are untouched.
    touched: u32,
    /// How many blocks belong to a diff.
    taken: u32,
}

const UNUSED_SECTION: Section = Section { free: NONE, touched: 0, taken: 0 };

/// The storage for one worker's diffs.
pub struct ParkingArena {
    memory: MmapMut,
    sections: Vec<Section>,
    max_sections: usize,
    /// A stack of the indices of the sections that are not full.
    sections_with_room: Vec<u32>,
    /// The blocks of discarded diffs, which `sweep` has yet to free.
    discarded: Diff,
}

impl ParkingArena {
    /// Reserves `size` bytes of address space. Memory is used only as blocks are.
    pub fn new(size: usize) -> io::Result<Self> {
        let max_sections =
            size.div_ceil(SECTION_SIZE).clamp(1, (NONE / BLOCKS_PER_SECTION) as usize);
        let memory =
            MmapOptions::new().len(max_sections * SECTION_SIZE).no_reserve_swap().map_anon()?;
        let _ = memory.advise(memmap2::Advice::NoHugePage);
        Ok(Self {
            memory,
            sections: Vec::with_capacity(max_sections),
            max_sections,
            sections_with_room: Vec::with_capacity(max_sections),
            discarded: Diff::default(),
        })
    }

    fn block(&mut self, id: u32) -> &mut Block {
        &mut bytemuck::cast_slice_mut(&mut self.memory)[id as usize]
    }

    fn allocate_block(&mut self) -> Result<u32, Full> {
        if self.sections_with_room.is_empty() && self.sections.len() < self.max_sections {
            self.sections_with_room.push(self.sections.len() as u32);
            self.sections.push(UNUSED_SECTION);
        }
        let index = *self.sections_with_room.last().ok_or(Full)?;
        let mut section = self.sections[index as usize];
        let mut id = section.free;
        if id == NONE {
            id = index * BLOCKS_PER_SECTION + section.touched;
            section.touched += 1;
        } else {
            section.free = self.block(id).next;
        }
        section.taken += 1;
        if section.taken == BLOCKS_PER_SECTION {
            self.sections_with_room.pop();
        }
        self.sections[index as usize] = section;
        Ok(id)
    }

    /// Moves the blocks of `tail` to the end of `diff`.
    fn append(&mut self, diff: &mut Diff, tail: Diff) {
        if diff.first == NONE {
            *diff = tail;
        } else if tail.first != NONE {
            self.block(diff.last).next = tail.first;
            diff.last = tail.last;
            diff.blocks += tail.blocks;
        }
    }

    /// Adds a line to `diff`. Fails if that needs a block and the arena has none.
    pub fn add(&mut self, diff: &mut Diff, place: Place, line: &[u8; LINE]) -> Result<(), Full> {
        if diff.first == NONE || self.block(diff.last).len as usize == LINES_PER_BLOCK {
            let id = self.allocate_block()?;
            let block = self.block(id);
            block.next = NONE;
            block.len = 0;
            self.append(diff, Diff { first: id, last: id, blocks: 1 });
        }
        let block = self.block(diff.last);
        block.places[block.len as usize] = place;
        block.lines[block.len as usize] = *line;
        block.len += 1;
        Ok(())
    }

    /// Passes each line of `diff` to `visit` and frees it, until `visit` returns an error. A later
    /// call carries on from the start of the block that had the error.
    pub fn drain<E>(
        &mut self,
        diff: &mut Diff,
        mut visit: impl FnMut(Place, &[u8; LINE]) -> Result<(), E>,
    ) -> Result<(), E> {
        while diff.first != NONE {
            let block = self.block(diff.first);
            for n in 0..block.len as usize {
                visit(block.places[n], &block.lines[n])?;
            }
            self.free_first_block(diff);
        }
        Ok(())
    }

    /// How many lines a diff has.
    pub fn count_lines(&mut self, diff: &Diff) -> usize {
        match diff.blocks as usize {
            0 => 0,
            blocks => (blocks - 1) * LINES_PER_BLOCK + self.block(diff.last).len as usize,
        }
    }

    /// Passes `visit` about `most` more lines of a diff, and keeps them. Returns whether the diff has
    /// no more.
    pub fn read(
        &mut self,
        Cursor(next): &mut Cursor,
        most: usize,
        mut visit: impl FnMut(Place, &[u8; LINE]),
    ) -> bool {
        for _ in 0..most.div_ceil(LINES_PER_BLOCK) {
            if *next == NONE {
                break;
            }
            let block = self.block(*next);
            for n in 0..block.len as usize {
                visit(block.places[n], &block.lines[n]);
            }
            *next = block.next;
        }
        *next == NONE
    }

    /// Frees a diff, or leaves a large one to `sweep`.
    pub fn discard(&mut self, diff: Diff) {
        let mut discarded = std::mem::take(&mut self.discarded);
        let is_small = diff.blocks <= BLOCKS_PER_SECTION;
        let to_free = if is_small { diff.blocks } else { 0 };
        self.append(&mut discarded, diff);
        self.discarded = discarded;
        self.free_discarded(to_free as usize);
    }

    /// Whether `sweep` has anything to do.
    pub fn needs_sweep(&self) -> bool {
        self.discarded.first != NONE
    }

    /// Frees a part of the discarded diffs.
    pub fn sweep(&mut self) {
        self.free_discarded(BLOCKS_PER_SWEEP);
    }

    fn free_discarded(&mut self, most: usize) {
        let mut discarded = std::mem::take(&mut self.discarded);
        for _ in 0..most.min(discarded.blocks as usize) {
            self.free_first_block(&mut discarded);
        }
        self.discarded = discarded;
    }

    fn free_first_block(&mut self, diff: &mut Diff) {
        let id = diff.first;
        diff.first = self.block(id).next;
        diff.blocks -= 1;
        self.free_block(id);
    }

    fn free_block(&mut self, id: u32) {
        let index = id / BLOCKS_PER_SECTION;
        self.block(id).next = self.sections[index as usize].free;
        let section = &mut self.sections[index as usize];
        if section.taken == BLOCKS_PER_SECTION {
            self.sections_with_room.push(index);
        }
        section.free = id;
        section.taken -= 1;
        // An empty section's pages go back to the kernel, unless it was little used: a few clients
        // that park and resume again and again would then pay for page faults each time.
        if section.taken == 0 && section.touched > BLOCKS_PER_SECTION / 2 {
            *section = UNUSED_SECTION;
            let start = index as usize * SECTION_SIZE;
            // SAFETY: nothing refers to the section's blocks, and any bytes are a valid block.
            let _ = unsafe {
                self.memory.unchecked_advise_range(UncheckedAdvice::DontNeed, start, SECTION_SIZE)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn diffs_come_back_whole_and_a_full_arena_loses_no_room() {
        let (mut rng, mut arena) =
            (fastrand::Rng::with_seed(1), ParkingArena::new(512 << 10).unwrap());
        let mut diffs: Vec<(Diff, Vec<_>)> = Vec::new();
        let mut refusals = 0;
        for step in 0..20_000 {
            if rng.usize(..10) < if step / 2000 % 2 == 0 { 7 } else { 2 } {
                let (mut diff, mut lines) = (Diff::default(), Vec::new());
                for n in 0..rng.u32(..40) {
                    let line = (Place::new(step as u8, n as usize), [rng.u8(..); LINE]);
                    if arena.add(&mut diff, line.0, &line.1).is_err() {
                        let taken = diffs.iter().map(|(diff, _)| diff.size()).sum::<usize>();
                        assert_eq!(taken + diff.size(), 512 << 10);
                        refusals += 1;
                        break;
                    }
                    lines.push(line);
                }
                diffs.push((diff, lines));
            } else if !diffs.is_empty() {
                let (mut diff, lines) = diffs.swap_remove(rng.usize(..diffs.len()));
                if rng.bool() {
                    arena.discard(diff);
                    continue;
                }
                let mut back = Vec::new();
                let mut visit = |place: Place, line: &_| {
                    back.truncate(place.address()); // a line may come again after an error
                    back.push((place, *line));
                    if rng.usize(..20) == 0 { Err(()) } else { Ok(()) }
                };
                while arena.drain(&mut diff, &mut visit).is_err() {}
                assert_eq!(back, lines);
            }
        }
        assert!(refusals > 0);
    }

    #[test]
    fn a_large_diff_is_freed_a_part_at_a_time() {
        let mut arena = ParkingArena::new(4 << 20).unwrap();
        for _ in 0..2 {
            let mut diff = Diff::default();
            while arena.add(&mut diff, Place::new(0, 0), &[1; LINE]).is_ok() {}
            assert_eq!(diff.size(), 4 << 20);
            arena.discard(diff);
            let mut sweeps = 0;
            while arena.needs_sweep() {
                arena.sweep();
                sweeps += 1;
            }
            assert_eq!(sweeps, (4 << 20) / size_of::<Block>() / BLOCKS_PER_SWEEP);
        }
    }
}
