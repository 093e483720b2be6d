//! A hash index of small numbers. It grows a bucket at a time (linear hashing), so it never
//! allocates or pauses, and it takes memory only for as many as it has held.

/// Numbers are stored plus one, so that untouched memory is an empty index.
pub struct Index {
    buckets: Vec<u32>,
    /// For each number, its hash and the next in its bucket.
    entries: Vec<[u32; 2]>,
    len: usize,
    buckets_in_use: usize,
}

impl Index {
    /// For numbers below `capacity`.
    pub fn new(capacity: usize) -> Self {
        let (buckets, entries) = (vec![0; 2 * capacity + 1], vec![[0; 2]; capacity]);
        Self { buckets, entries, len: 0, buckets_in_use: 1 }
    }

    fn bucket(&self, hash: u32) -> usize {
        let mask = self.buckets_in_use.next_power_of_two() - 1;
        let bucket = hash as usize & mask;
        if bucket < self.buckets_in_use { bucket } else { bucket & mask >> 1 }
    }

    pub fn find(&self, hash: u64, is_it: impl Fn(u32) -> bool) -> Option<u32> {
        let mut next = self.buckets[self.bucket(hash as u32)];
        loop {
            let id = next.checked_sub(1)?;
            let entry = self.entries[id as usize];
            if entry[0] == hash as u32 && is_it(id) {
                return Some(id);
            }
            next = entry[1];
        }
    }

    fn link(&mut self, hash: u32, id: u32) {
        let bucket = self.bucket(hash);
        self.entries[id as usize] = [hash, std::mem::replace(&mut self.buckets[bucket], id + 1)];
    }

    /// The number must not be in it.
    pub fn insert(&mut self, hash: u64, id: u32) {
        self.len += 1;
        while self.buckets_in_use < 2 * self.len {
            let split = self.buckets_in_use - (1 << self.buckets_in_use.ilog2());
            self.buckets_in_use += 1;
            let mut next = std::mem::take(&mut self.buckets[split]);
            while let Some(moved) = next.checked_sub(1) {
                let [hash, after] = self.entries[moved as usize];
                self.link(hash, moved);
                next = after;
            }
        }
        self.link(hash as u32, id);
    }

    /// The number must be in it.
    pub fn remove(&mut self, id: u32) {
        let [hash, after] = self.entries[id as usize];
        let bucket = self.bucket(hash);
        let mut link = &mut self.buckets[bucket];
        while *link != id + 1 {
            let before = *link as usize - 1;
            link = &mut self.entries[before][1];
        }
        *link = after;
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
                        assert_eq!(index.find(hash, |it| it == id), None);
                    }
                    Some(hash) => assert_eq!(index.find(hash, |it| it == id), Some(id)),
                    None => index.insert(*held[id as usize].insert(rng.u64(..hashes)), id),
                }
            }
        }
    }
}
