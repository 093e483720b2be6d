//! The contents of a file in `/data`: its extents, and those of its blocks that are in memory.

use super::extents::{Extents, blocks_of};
use super::layout::{self, BLOCK, Transaction};
use crate::fs::Ino;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::{boxed::Box, vec};
use core::ops::Range;

#[derive(Default)]
pub struct StoredFile {
    pub extents: Extents,
    /// By index. Each has `BLOCK` bytes, and is zero past its extent's end.
    blocks: BTreeMap<usize, Box<[u8]>>,
    /// The blocks that have changed since the last commit began.
    dirty: BTreeSet<usize>,
    /// The blocks that the store may have and the file has lost since then.
    dropped: BTreeSet<usize>,
    /// A file that has been mapped keeps all of its blocks in memory.
    pub is_pinned: bool,
    /// Whether the file is a rollback journal of SQLite's, which may pass the store's limit.
    pub is_journal: bool,
}

fn empty_block() -> Box<[u8]> {
    vec![0; BLOCK].into()
}

/// Splits a file's `bytes` by block. Gives the index, the place in the block, and that in `bytes`.
pub fn pieces(bytes: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    blocks_of(&bytes).map(move |index| {
        let base = index * BLOCK;
        let (start, end) = (bytes.start.max(base), bytes.end.min(base + BLOCK));
        (index, start - base..end - base, start - bytes.start..end - bytes.start)
    })
}

impl StoredFile {
    pub fn new(extents: Extents) -> Self {
        Self { extents, ..Self::default() }
    }

    /// Whether a block is only in the store.
    pub fn lacks(&self, index: usize) -> bool {
        !self.blocks.contains_key(&index) && self.extents.block_len(index) > 0
    }

    /// The first block that has any of these bytes and is only in the store.
    pub fn first_missing(&self, bytes: Range<usize>) -> Option<usize> {
        let mut indices = self.extents.within(bytes).flat_map(|part| blocks_of(&part));
        indices.find(|index| !self.blocks.contains_key(index))
    }

    /// Takes a block that was read from the store, unless the file has moved on since.
    pub fn accept(&mut self, index: usize, value: &[u8]) {
        if self.lacks(index) && value.len() == self.extents.block_len(index) {
            self.blocks.entry(index).or_insert_with(empty_block)[..value.len()]
                .copy_from_slice(value);
        }
    }

    /// Frees the blocks that can be read again. No commit may be under way.
    pub fn evict(&mut self) {
        if !self.is_pinned {
            self.blocks.retain(|index, _| self.dirty.contains(index));
        }
    }

    /// No block of these bytes may be missing.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) {
        for (index, in_block, in_buffer) in pieces(offset..offset + buffer.len()) {
            match self.blocks.get(&index) {
                Some(block) => buffer[in_buffer].copy_from_slice(&block[in_block]),
                None => buffer[in_buffer].fill(0),
            }
        }
    }

    /// Whether the file has other bytes than `data` at `offset`. They are all in one block, which
    /// may not be missing.
    pub fn differs(&self, offset: usize, data: &[u8]) -> bool {
        match self.blocks.get(&(offset / BLOCK)) {
            Some(block) => !block[offset % BLOCK..].starts_with(data),
            None => data.iter().any(|&byte| byte != 0),
        }
    }

    /// A block that is only partly written may not be missing.
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let bytes = offset..offset + data.len();
        self.extents.insert(&bytes);
        for (index, in_block, in_data) in pieces(bytes) {
            let block = self.blocks.entry(index).or_insert_with(empty_block);
            block[in_block].copy_from_slice(&data[in_data]);
            self.dirty.insert(index);
            self.dropped.remove(&index);
        }
    }

    /// A block that is cut in two may not be missing.
    pub fn truncate(&mut self, size: usize) {
        let (cut, first_dropped) = (size / BLOCK, size.div_ceil(BLOCK));
        let dropped = self.extents.within(first_dropped * BLOCK..usize::MAX);
        self.dropped.extend(dropped.flat_map(|part| blocks_of(&part)));
        self.blocks.split_off(&first_dropped);
        self.dirty.split_off(&first_dropped);
        if let Some(block) = self.blocks.get_mut(&cut)
            && self.extents.block_len(cut) > size % BLOCK
        {
            block[size % BLOCK..].fill(0);
            self.dirty.insert(cut);
        }
        self.extents.truncate(size);
    }

    /// Adds what has changed in the blocks to a transaction.
    pub fn save(&mut self, ino: Ino, transaction: &mut Transaction) {
        for index in core::mem::take(&mut self.dropped) {
            transaction.delete(&layout::block_name(ino, index));
        }
        for index in core::mem::take(&mut self.dirty) {
            let value = &self.blocks[&index][..self.extents.block_len(index)];
            transaction.put(&layout::block_name(ino, index), value);
        }
    }
}
