//! Where a worker keeps what its parked instances changed: lines of memory, in chains of blocks.

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};
use mma::Full;
use std::io;

pub(crate) const LINE: usize = 64;
const LINES: usize = 7;
/// Blocks in a section. An empty one goes back to the kernel.
const SECTION: u32 = 256;
const NONE: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Block {
    next: u32,
    len: u32,
    places: [Place; LINES],
    lines: [[u8; LINE]; LINES],
}

pub type LineVisitor<'a> = &'a mut dyn FnMut(u32, &[u8; LINE]) -> bool;

/// A group, and an offset in its memory.
pub type Place = [u32; 2];

/// One instance's lines. Its blocks stay taken until it is given to `ParkingArena::clear`.
pub struct Diff {
    first: u32,
    blocks: u32,
}

impl Default for Diff {
    fn default() -> Self {
        Self { first: NONE, blocks: 0 }
    }
}

impl Diff {
    pub fn size(&self) -> usize {
        self.blocks as usize * size_of::<Block>()
    }
}

#[derive(Clone, Copy)]
struct Section {
    /// Blocks that were given back, and how many were ever handed out.
    free: u32,
    touched: u32,
    taken: u32,
}

const EMPTY: Section = Section { free: NONE, touched: 0, taken: 0 };

pub struct ParkingArena {
    memory: MmapMut,
    sections: Vec<Section>,
    most: usize,
    with_room: Vec<u32>,
}

impl ParkingArena {
    /// `size` is only addresses.
    pub fn new(size: usize) -> io::Result<Self> {
        let section_size = SECTION as usize * size_of::<Block>();
        let most = size.div_ceil(section_size).clamp(1, (NONE / SECTION) as usize);
        let memory = MmapOptions::new().len(most * section_size).no_reserve_swap().map_anon()?;
        let _ = memory.advise(memmap2::Advice::NoHugePage);
        Ok(Self {
            memory,
            sections: Vec::with_capacity(most),
            most,
            with_room: Vec::with_capacity(most),
        })
    }

    fn block(&mut self, id: u32) -> &mut Block {
        &mut bytemuck::cast_slice_mut(&mut self.memory)[id as usize]
    }

    fn take(&mut self) -> Result<u32, Full> {
        if self.with_room.is_empty() && self.sections.len() < self.most {
            self.with_room.push(self.sections.len() as u32);
            self.sections.push(EMPTY);
        }
        let index = *self.with_room.last().ok_or(Full)?;
        let mut section = self.sections[index as usize];
        let mut id = section.free;
        if id == NONE {
            id = index * SECTION + section.touched;
            section.touched += 1;
        } else {
            section.free = self.block(id).next;
        }
        section.taken += 1;
        if section.taken == SECTION {
            self.with_room.pop();
        }
        self.sections[index as usize] = section;
        Ok(id)
    }

    pub fn add(&mut self, diff: &mut Diff, place: Place, line: &[u8; LINE]) -> Result<(), Full> {
        if diff.first == NONE || self.block(diff.first).len as usize == LINES {
            let id = self.take()?;
            let block = self.block(id);
            (block.next, block.len) = (diff.first, 0);
            (diff.first, diff.blocks) = (id, diff.blocks + 1);
        }
        let block = self.block(diff.first);
        (block.places[block.len as usize], block.lines[block.len as usize]) = (place, *line);
        block.len += 1;
        Ok(())
    }

    /// Gives each line to `visit`, and the blocks back.
    pub fn clear(&mut self, diff: Diff, mut visit: impl FnMut(Place, &[u8; LINE])) {
        let mut id = diff.first;
        while id != NONE {
            let (index, free) = (id / SECTION, self.sections[(id / SECTION) as usize].free);
            let block = self.block(id);
            (0..block.len as usize).for_each(|n| visit(block.places[n], &block.lines[n]));
            let next = std::mem::replace(&mut block.next, free);
            let section = &mut self.sections[index as usize];
            if section.taken == SECTION {
                self.with_room.push(index);
            }
            (section.free, section.taken) = (id, section.taken - 1);
            // One that few clients go in and out of is not worth the page faults.
            if section.taken == 0 && section.touched > SECTION / 2 {
                *section = EMPTY;
                let size = SECTION as usize * size_of::<Block>();
                // SAFETY: nothing refers to the section's blocks, and any bytes are a valid one.
                let _ = unsafe {
                    self.memory.unchecked_advise_range(
                        UncheckedAdvice::DontNeed,
                        index as usize * size,
                        size,
                    )
                };
            }
            id = next;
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
                    let line = ([step, n], [rng.u8(..); LINE]);
                    if arena.add(&mut diff, line.0, &line.1).is_err() {
                        let taken = diffs.iter().map(|(it, _)| it.size()).sum::<usize>();
                        assert_eq!(taken + diff.size(), 512 << 10);
                        refusals += 1;
                        break;
                    }
                    lines.push(line);
                }
                diffs.push((diff, lines));
            } else if !diffs.is_empty() {
                let (diff, lines) = diffs.swap_remove(rng.usize(..diffs.len()));
                let mut back = Vec::new();
                arena.clear(diff, |place, line| back.push((place, *line)));
                back.sort();
                assert_eq!(back, lines);
            }
        }
        assert!(refusals > 0);
    }
}
