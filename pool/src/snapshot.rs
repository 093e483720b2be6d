//! A copy of a group's writable memory after its init ran. `Memory` fills and resets sandboxes from
//! it.

use mma::abi::{self, PAGE};
use std::collections::BTreeMap;

/// The pages that are not all zero, by their offset from `abi::STACK`. The stack and the rings are
/// left out, because they hold no state once a guest has yielded.
#[derive(Default)]
pub(crate) struct Snapshot(BTreeMap<usize, Box<[u8; PAGE]>>);

impl Snapshot {
    /// The memory before init: just the image's globals.
    pub fn of_globals(globals: &[u8]) -> Self {
        let mut snapshot = Self::default();
        for (n, part) in globals.chunks(PAGE).enumerate() {
            let mut page = [0; PAGE];
            page[..part.len()].copy_from_slice(part);
            snapshot.add(abi::DATA - abi::STACK + n * PAGE, &page);
        }
        snapshot
    }

    /// Stores a page, unless it is all zero or lies below the globals.
    pub fn add(&mut self, offset: usize, page: &[u8; PAGE]) {
        if offset >= abi::DATA - abi::STACK && page != &[0; PAGE] {
            self.0.insert(offset, Box::new(*page));
        }
    }

    /// The page at `offset`, or `None` if it is all zero.
    pub fn page(&self, offset: usize) -> Option<&[u8; PAGE]> {
        self.0.get(&offset).map(|page| &**page)
    }

    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        self.0.keys().copied()
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.0.len() * PAGE
    }
}
