//! Which bytes of a file are in the store. The rest are holes. This is all that the layer needs in
//! order to know what a write or a truncation does to the store's size, with no block read.

use super::layout::{BLOCK, BLOCK_COST, EXTENT_SIZE};
use alloc::vec::Vec;
use core::ops::Range;

/// So many fit in an inode's entry, with room to spare.
const MAX_EXTENTS: usize = 3072;

/// In ascending order, and no two touch. Each starts at a block's start.
#[derive(Clone, Default)]
pub struct Extents(Vec<Range<usize>>);

fn cost_of(extent: &Range<usize>) -> usize {
    EXTENT_SIZE + extent.len() + extent.len().div_ceil(BLOCK) * BLOCK_COST
}

/// The indices of the blocks that have any of these bytes.
pub fn blocks_of(bytes: &Range<usize>) -> Range<usize> {
    if bytes.is_empty() { 0..0 } else { bytes.start / BLOCK..bytes.end.div_ceil(BLOCK) }
}

impl Extents {
    /// The extents of a file of this size, unless they are malformed.
    pub fn parse(bytes: &[u8], size: usize) -> Option<Self> {
        let (numbers, []) = bytes.as_chunks() else { return None };
        let edges: Vec<usize> = numbers.iter().copied().map(usize::from_be_bytes).collect();
        let (pairs, []) = edges.as_chunks() else { return None };
        let is_valid = edges.is_sorted_by(|a, b| a < b)
            && edges.last().is_none_or(|&end| end <= size)
            && pairs.iter().all(|[start, _]| start.is_multiple_of(BLOCK));
        is_valid.then(|| Self(pairs.iter().map(|&[start, end]| start..end).collect()))
    }

    pub fn pack(&self) -> Vec<u8> {
        self.0.iter().flat_map(|it| [it.start, it.end]).flat_map(usize::to_be_bytes).collect()
    }

    /// How much of `storage` the extents and their blocks take.
    pub fn cost(&self) -> usize {
        self.0.iter().map(cost_of).sum()
    }

    /// The parts of `bytes` that are in extents.
    pub fn within(&self, bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let from_first = &self.0[self.0.partition_point(|extent| extent.end <= bytes.start)..];
        let parts =
            from_first.iter().map(move |it| it.start.max(bytes.start)..it.end.min(bytes.end));
        parts.take_while(|part| !part.is_empty())
    }

    /// How many bytes of a block are stored.
    pub fn block_len(&self, index: usize) -> usize {
        self.within(index * BLOCK..(index + 1) * BLOCK).next().map_or(0, |part| part.len())
    }

    /// The first part of `bytes` that is a hole.
    pub fn first_hole(&self, bytes: Range<usize>) -> Option<Range<usize>> {
        let mut parts = self.within(bytes.clone()).peekable();
        let start = parts.next_if(|it| it.start == bytes.start).map_or(bytes.start, |it| it.end);
        Some(start..parts.next().map_or(bytes.end, |it| it.start)).filter(|hole| !hole.is_empty())
    }

    /// If the file has all the extents that it may: the hole that a write at `offset` has to fill
    /// first, so as to make no new one.
    pub fn hole_to_fill(&self, offset: usize) -> Option<Range<usize>> {
        let earlier = &self.0[..self.0.partition_point(|extent| extent.start <= offset)];
        let hole = earlier.last().map_or(0, |extent| extent.end)..offset / BLOCK * BLOCK;
        (self.0.len() >= MAX_EXTENTS && !hole.is_empty()).then_some(hole)
    }

    /// The positions of the extents that a write of `bytes` joins, and the extent that it makes.
    fn joined_by(&self, bytes: &Range<usize>) -> (Range<usize>, Range<usize>) {
        let new = bytes.start / BLOCK * BLOCK..bytes.end;
        let first = self.0.partition_point(|extent| extent.end < new.start);
        let positions = first..self.0.partition_point(|extent| extent.start <= new.end);
        let join =
            |all: Range<usize>, it: &Range<usize>| all.start.min(it.start)..all.end.max(it.end);
        (positions.clone(), self.0[positions].iter().fold(new, join))
    }

    /// How much `insert` would add to the cost.
    pub fn growth(&self, bytes: &Range<usize>) -> usize {
        let (positions, joined) = self.joined_by(bytes);
        cost_of(&joined).saturating_sub(self.0[positions].iter().map(cost_of).sum())
    }

    pub fn insert(&mut self, bytes: &Range<usize>) {
        let (positions, joined) = self.joined_by(bytes);
        self.0.splice(positions, [joined]);
    }

    pub fn truncate(&mut self, size: usize) {
        self.0.truncate(self.0.partition_point(|extent| extent.start < size));
        if let Some(last) = self.0.last_mut() {
            last.end = last.end.min(size);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_agree_with_a_table_of_each_block_s_length() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut extents, mut lens) = (Extents::default(), [0; 40]);
        for _ in 0..20_000 {
            let mut offset = || rng.usize(..20) * BLOCK + rng.choice([0, 1, 99, 4095]).unwrap();
            let (start, len) = (offset(), 1 + offset() / 8);
            let in_block = |end: usize, index: usize| end.saturating_sub(index * BLOCK).min(BLOCK);
            if rng.u8(..5) == 0 {
                extents.truncate(start);
                (0..40).for_each(|index| lens[index] = lens[index].min(in_block(start, index)));
            } else {
                let (bytes, cost) = (start..start + len, extents.cost());
                let growth = extents.growth(&bytes);
                extents.insert(&bytes);
                assert_eq!(growth, extents.cost().saturating_sub(cost));
                assert_eq!(extents.first_hole(bytes.clone()), None);
                for index in blocks_of(&bytes) {
                    lens[index] = lens[index].max(in_block(bytes.end, index));
                }
            }
            assert_eq!(core::array::from_fn(|index| extents.block_len(index)), lens);
            let blocks = lens.iter().filter(|&&len| len > 0).map(|len| len + BLOCK_COST);
            assert_eq!(extents.cost(), blocks.sum::<usize>() + extents.pack().len());
            assert!(Extents::parse(&extents.pack(), 40 * BLOCK).is_some());
        }
    }
}
