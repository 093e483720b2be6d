//! Circular doubly linked lists of small ids, used as FIFO queues from which any id can be removed
//! in constant time and without allocating.
//!
//! A `List` is only a head. The links are in a `Links` table, indexed by id, that many lists share.

const NONE: u32 = u32::MAX;

/// A list's head: its first id, or `NONE`.
#[derive(Clone, Copy)]
pub struct List(u32);

impl Default for List {
    fn default() -> Self {
        Self(NONE)
    }
}

impl List {
    /// The id at the front.
    pub fn first(self) -> Option<u32> {
        (self.0 != NONE).then_some(self.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == NONE
    }
}

/// An id's neighbours, indexed by `PREVIOUS` and `NEXT`. It is an array and not a struct because
/// `vec!` gets zeroed arrays from the allocator untouched, so ids that are never used take no
/// memory.
type Neighbours = [u32; 2];
const PREVIOUS: usize = 0;
const NEXT: usize = 1;

/// The links of any number of lists. An id may be in at most one of those lists at a time.
pub struct Links(Vec<Neighbours>);

impl Links {
    /// Makes a table for the ids below `capacity`.
    pub fn new(capacity: usize) -> Self {
        Self(vec![[0; 2]; capacity])
    }

    /// The id at the back of `list`.
    pub fn last(&self, list: List) -> Option<u32> {
        list.first().map(|first| self.0[first as usize][PREVIOUS])
    }

    /// The ids of `list`, from front to back.
    pub fn iter(&self, list: List) -> impl Iterator<Item = u32> {
        std::iter::successors(list.first(), move |&id| {
            let next = self.0[id as usize][NEXT];
            (next != list.0).then_some(next)
        })
    }

    /// Adds `id` at the back of `list`.
    pub fn push(&mut self, list: &mut List, id: u32) {
        // In an empty list, `id` becomes its own neighbour on both sides.
        let last = self.last(*list).unwrap_or(id);
        let first = list.first().unwrap_or(id);
        list.0 = first;
        self.0[id as usize][PREVIOUS] = last;
        self.0[id as usize][NEXT] = first;
        self.0[last as usize][NEXT] = id;
        self.0[first as usize][PREVIOUS] = id;
    }

    /// Removes `id`, which must be in `list`.
    pub fn remove(&mut self, list: &mut List, id: u32) {
        let previous = self.0[id as usize][PREVIOUS];
        let next = self.0[id as usize][NEXT];
        self.0[previous as usize][NEXT] = next;
        self.0[next as usize][PREVIOUS] = previous;
        if list.0 == id {
            list.0 = if next == id { NONE } else { next };
        }
    }

    /// Removes and returns the id at the front of `list`.
    pub fn pop(&mut self, list: &mut List) -> Option<u32> {
        let first = list.first()?;
        self.remove(list, first);
        Some(first)
    }
}
