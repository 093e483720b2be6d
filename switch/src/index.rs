//! A hash index from keys to small ids. The caller stores the keys, by id, and compares them.
//!
//! The index uses linear hashing: it grows by splitting one bucket at a time. So it never allocates
//! or pauses to rehash, and it touches memory only for as many ids as it has held at once.

use bytemuck::{Pod, Zeroable};

/// The index keeps at least this many buckets in use for each id that it holds.
const BUCKETS_PER_ID: usize = 2;

/// An id plus one, or 0 for the end of a bucket. So untouched memory is an empty index.
type Link = u32;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Entry {
    /// The low half of the key's hash.
    hash: u32,
    /// The next id in the same bucket.
    next: Link,
}

pub struct Index {
    /// The first id in each bucket.
    buckets: Vec<Link>,
    /// An `Entry` for each id. The type is an array because `vec!` leaves the pages of zeroed
    /// arrays untouched, whereas it would write every struct.
    entries: Vec<[u32; 2]>,
    len: usize,
    buckets_in_use: usize,
}

impl Index {
    /// Makes an empty index for ids below `capacity`.
    pub fn new(capacity: usize) -> Self {
        Self {
            // The `+ 1` gives even an index of capacity 0 the one bucket that is always in use.
            buckets: vec![0; BUCKETS_PER_ID * capacity + 1],
            entries: vec![[0; 2]; capacity],
            len: 0,
            buckets_in_use: 1,
        }
    }

    fn entry(&self, id: u32) -> Entry {
        bytemuck::cast(self.entries[id as usize])
    }

    fn entry_mut(&mut self, id: u32) -> &mut Entry {
        bytemuck::cast_mut(&mut self.entries[id as usize])
    }

    fn bucket_of(&self, hash: u32) -> usize {
        let mask = self.buckets_in_use.next_power_of_two() - 1;
        let bucket = hash as usize & mask;
        // A bucket that is not in use yet is still part of the bucket that it will be split from.
        if bucket < self.buckets_in_use { bucket } else { bucket & (mask >> 1) }
    }

    /// Returns an id that was inserted with this hash, and for which `has_key` is true.
    pub fn find(&self, hash: u64, has_key: impl Fn(u32) -> bool) -> Option<u32> {
        let mut next = self.buckets[self.bucket_of(hash as u32)];
        while let Some(id) = next.checked_sub(1) {
            let entry = self.entry(id);
            if entry.hash == hash as u32 && has_key(id) {
                return Some(id);
            }
            next = entry.next;
        }
        None
    }

    /// Puts an id at the front of its hash's bucket.
    fn link(&mut self, hash: u32, id: u32) {
        let bucket = self.bucket_of(hash);
        let next = std::mem::replace(&mut self.buckets[bucket], id + 1);
        *self.entry_mut(id) = Entry { hash, next };
    }

    /// Starts to use one more bucket, and shares out the ids of the bucket that it is split from.
    fn split_bucket(&mut self) {
        let split = self.buckets_in_use - (1 << self.buckets_in_use.ilog2());
        self.buckets_in_use += 1;
        let mut next = std::mem::take(&mut self.buckets[split]);
        while let Some(id) = next.checked_sub(1) {
            let entry = self.entry(id);
            self.link(entry.hash, id);
            next = entry.next;
        }
    }

    /// Adds an id, which must not be in the index.
    pub fn insert(&mut self, hash: u64, id: u32) {
        self.len += 1;
        while self.buckets_in_use < BUCKETS_PER_ID * self.len {
            self.split_bucket();
        }
        self.link(hash as u32, id);
    }

    /// Removes an id, which must be in the index.
    pub fn remove(&mut self, id: u32) {
        let removed = self.entry(id);
        let bucket = self.bucket_of(removed.hash);
        let mut link = &mut self.buckets[bucket];
        while *link != id + 1 {
            let earlier = *link - 1;
            link = &mut self.entry_mut(earlier).next;
        }
        *link = removed.next;
        self.len -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_it_holds_and_nothing_else() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (capacity, hashes) in [(1, 5), (37, 5), (1000, u64::MAX)] {
            let (mut index, mut held) = (Index::new(capacity), vec![None; capacity]);
            for _ in 0..20_000 {
                let id = rng.u32(..capacity as u32);
                match held[id as usize] {
                    Some(hash) if rng.u8(..4) == 0 => {
                        index.remove(id);
                        held[id as usize] = None;
                        assert_eq!(index.find(hash, |found| found == id), None);
                    }
                    Some(hash) => assert_eq!(index.find(hash, |found| found == id), Some(id)),
                    None => index.insert(*held[id as usize].insert(rng.u64(..hashes)), id),
                }
            }
        }
    }
}
