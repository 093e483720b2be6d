//! A set of instances' ids, as a bitmap. It can be searched far more quickly than the instances.

use super::instance::InstanceId;

const BITS: InstanceId = u64::BITS;

/// The capacity is reserved, and the words are added as higher ids come.
pub struct IdSet(Vec<u64>);

impl IdSet {
    pub fn new(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity.div_ceil(BITS as usize)))
    }

    pub fn words(&self) -> &[u64] {
        &self.0
    }

    pub fn contains(&self, id: InstanceId) -> bool {
        self.word((id / BITS) as usize) >> (id % BITS) & 1 == 1
    }

    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    pub fn insert(&mut self, id: InstanceId) {
        let index = (id / BITS) as usize;
        if index >= self.0.len() {
            self.0.resize(index + 1, 0);
        }
        self.0[index] |= 1 << (id % BITS);
    }

    pub fn remove(&mut self, id: InstanceId) {
        if let Some(word) = self.0.get_mut((id / BITS) as usize) {
            *word &= !(1 << (id % BITS));
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The lowest id from `first` on that is in this set, and not in `excluded`.
    pub fn next(&self, first: InstanceId, excluded: Option<&Self>) -> Option<InstanceId> {
        let mut mask = u64::MAX << (first % BITS);
        for index in (first / BITS) as usize..self.0.len() {
            let word = self.0[index] & mask & !excluded.map_or(0, |set| set.word(index));
            if word != 0 {
                return Some(index as InstanceId * BITS + word.trailing_zeros());
            }
            mask = u64::MAX;
        }
        None
    }
}
