//! Turns changes to a sandbox's memory into `Remap`s: orders that the trampoline carries out, since
//! the host cannot change another process's mappings.

use super::copies::Copies;
use super::lockdown::Sites;
use crate::memory::snapshot::Snapshot;
use crate::memory::{Memory, PageCopies};
use bytemuck::{Pod, Zeroable};
use mma::abi::{self, PAGE};
use std::ops::Range;

/// The most orders in one list. They fit in the top page of the stack.
pub const MAX_REMAPS: usize = 100;

/// An order to map, at `target`, what the process has at `source`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Remap {
    pub source: usize,
    pub len: usize,
    pub target: usize,
    pub protection: usize,
}

/// What ends a list of orders.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct ListEnd {
    /// Always 0.
    pub source: usize,
    /// After a yield: what the trampoline is to give back in its next yield.
    pub receipt: u64,
    /// After a program's trap: where the guest carries on.
    pub resume_at: usize,
    /// After a program's trap: set by the trampoline.
    pub is_done: usize,
}

/// Where the contents of consecutive pages are.
struct Backing {
    /// The first page's address among the process's sources.
    source: usize,
    /// The page after them.
    end: usize,
    is_snapshot: bool,
}

/// Finds the first of `pages`, and as many of the next ones as follow it in the same file.
fn backing(
    snapshot: &Snapshot,
    copies: Option<&Copies>,
    sites: &Sites,
    pages: Range<usize>,
) -> Backing {
    let first = pages.start;
    let in_memory_file = |place: usize, end| Backing {
        source: sites.memory_source + place * PAGE,
        end,
        is_snapshot: false,
    };
    let (Some(extent), Some(copies)) = (snapshot.extent_of(first), copies) else {
        let end = snapshot.next_shared(first).unwrap_or(pages.end);
        return in_memory_file(first, end.min(pages.end));
    };
    let end = pages.end.min(extent.pages.end);
    if let Some(place) = copies.place(first) {
        let follows = |page: &usize| copies.place(*page) == Some(place + page - first);
        return in_memory_file(place, first + (first..end).take_while(follows).count());
    }
    Backing {
        source: sites.snapshot_source + (extent.first_in_file + first - extent.pages.start) * PAGE,
        end: copies.first_in(first..end).unwrap_or(end),
        is_snapshot: true,
    }
}

impl Backing {
    /// The order to map these pages, from the page `first` on.
    fn remap(&self, first: usize, target: usize, rights: libc::c_int) -> Remap {
        let protection = if self.is_snapshot { rights & !libc::PROT_WRITE } else { rights };
        let len = (self.end - first) * PAGE;
        Remap { source: self.source, len, target, protection: protection as usize }
    }
}

/// The order for the first of a stage's `pages`, and as many of the next ones as it can cover.
pub fn for_stage(memory: &Memory<Copies>, sites: &Sites, pages: Range<usize>) -> Remap {
    let first = pages.start;
    let backing = backing(&memory.snapshot, memory.copies.as_ref(), sites, pages);
    backing.remap(first, abi::STACK + first * PAGE, libc::PROT_READ | libc::PROT_WRITE)
}

/// Whether `fill` has anything to add.
pub fn has_changes(memory: &Memory<Copies>) -> bool {
    memory.copies.as_ref().is_some_and(|copies| !copies.changed.is_empty())
        || memory.space.as_ref().is_some_and(|space| space.has_stale_pages())
}

/// Adds orders for the memory's changes to `list`, until that is full.
pub fn fill(list: &mut Vec<Remap>, memory: &mut Memory<Copies>, sites: &Sites) {
    let Memory { space: Some(space), copies, snapshot, .. } = memory else {
        while list.len() < MAX_REMAPS
            && let Some(pages) = memory.copies.as_mut().and_then(|copies| copies.changed.pop())
        {
            let remap = for_stage(memory, sites, pages.clone());
            list.push(remap);
            let rest = pages.start + remap.len / PAGE..pages.end;
            if let Some(copies) = memory.copies.as_mut().filter(|_| !rest.is_empty()) {
                copies.changed.push(rest);
            }
        }
        return;
    };
    for pages in copies.iter_mut().flat_map(|copies| copies.changed.drain(..)) {
        space.mark_stale(pages);
    }
    while list.len() < MAX_REMAPS {
        let find = |pages| backing(snapshot, copies.as_ref(), sites, pages);
        let Some(run) = space.take_stale(|pages| find(pages).end) else { return };
        list.push(find(run.pages.clone()).remap(run.pages.start, run.address, run.rights));
    }
}
