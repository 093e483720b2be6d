//! For `copies`: which pages of each chunk of a guest's memory have a copy, and where those are.
//!
//! The table has two levels, so that it takes memory only near the chunks that have been written.

use crate::memory::snapshot::CHUNK_PAGES;
use std::ops::Range;

const CHUNKS_PER_LEAF: usize = 16;
const PAGES_PER_LEAF: usize = CHUNKS_PER_LEAF * CHUNK_PAGES;

#[derive(Clone, Copy, Default)]
struct Chunk {
    /// The chunk's place among the copies, counting from 1. It is 0 until the first copy is made.
    place: u16,
    /// A bit for each page that has a copy.
    copied: u16,
}

/// No method but `new` allocates.
pub struct ChunkTable {
    /// For each run of chunks, its leaf's position in `leaves`, counting from 1; or 0.
    directory: Box<[u16]>,
    leaves: Vec<[Chunk; CHUNKS_PER_LEAF]>,
    places_given: u16,
    copies: usize,
}

impl ChunkTable {
    /// An empty table for this many pages, which must be under 4 GiB.
    pub fn new(pages: usize) -> Self {
        let leaves = pages.div_ceil(PAGES_PER_LEAF);
        let directory = vec![0; leaves].into();
        Self { directory, leaves: Vec::with_capacity(leaves), places_given: 0, copies: 0 }
    }

    /// How many pages have a copy.
    pub fn copies(&self) -> usize {
        self.copies
    }

    fn chunk(&self, page: usize) -> Option<Chunk> {
        let leaf = usize::from(*self.directory.get(page / PAGES_PER_LEAF)?).checked_sub(1)?;
        Some(self.leaves[leaf][page / CHUNK_PAGES % CHUNKS_PER_LEAF])
    }

    /// Which page, from the start of the copies, holds the copy of `page`, if it has one.
    pub fn place(&self, page: usize) -> Option<usize> {
        let within = page % CHUNK_PAGES;
        let chunk = self.chunk(page).filter(|chunk| chunk.copied >> within & 1 == 1)?;
        Some(usize::from(chunk.place - 1) * CHUNK_PAGES + within)
    }

    /// The lowest of `pages` that has a copy.
    pub fn first_in(&self, pages: Range<usize>) -> Option<usize> {
        let end = pages.end.min(self.directory.len() * PAGES_PER_LEAF);
        let mut page = pages.start;
        while page < end {
            let step = match self.chunk(page).map(|chunk| chunk.copied >> (page % CHUNK_PAGES)) {
                None => PAGES_PER_LEAF,
                Some(0) => CHUNK_PAGES,
                Some(bits) => {
                    return Some(page + bits.trailing_zeros() as usize).filter(|&it| it < end);
                }
            };
            page = (page + 1).next_multiple_of(step);
        }
        None
    }

    /// Records whether `pages`, which are in one chunk, have copies.
    pub fn set(&mut self, pages: Range<usize>, is_copied: bool) {
        let leaf = &mut self.directory[pages.start / PAGES_PER_LEAF];
        if *leaf == 0 {
            self.leaves.push(Default::default());
            *leaf = self.leaves.len() as u16;
        }
        let leaf = &mut self.leaves[usize::from(*leaf - 1)];
        let chunk = &mut leaf[pages.start / CHUNK_PAGES % CHUNKS_PER_LEAF];
        if chunk.place == 0 {
            self.places_given += 1;
            chunk.place = self.places_given;
        }
        let bits = (((1_u32 << pages.len()) - 1) << (pages.start % CHUNK_PAGES)) as u16;
        self.copies -= chunk.copied.count_ones() as usize;
        chunk.copied = if is_copied { chunk.copied | bits } else { chunk.copied & !bits };
        self.copies += chunk.copied.count_ones() as usize;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn it_agrees_with_an_ordinary_set_and_gives_each_copy_a_place_of_its_own() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut table, mut model) = (ChunkTable::new(4000), BTreeSet::new());
        for _ in 0..1000 {
            let start = rng.usize(..4000);
            let searched = start..start + rng.usize(..2000);
            assert_eq!(table.first_in(searched.clone()), model.range(searched).next().copied());
            let pages = start..rng.usize(start + 1..=(start + 1).next_multiple_of(CHUNK_PAGES));
            let is_copied = rng.bool();
            table.set(pages.clone(), is_copied);
            model.retain(|page| !pages.contains(page));
            model.extend(pages.filter(|_| is_copied));
            assert_eq!(table.copies(), model.len());
        }
        let places: BTreeSet<_> = (0..4000).filter_map(|page| table.place(page)).collect();
        assert_eq!(places.len(), model.len());
    }
}
