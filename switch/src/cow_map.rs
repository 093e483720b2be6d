//! A copy-on-write hash map, for large tables that workers read while the operator edits a copy.
//!
//! The entries are spread over *shards*: small hash tables, which have nothing to do with a
//! worker's shards of chains. Clones of a map share them. An edit copies one shard and the list of
//! shards, both about the square root of the map's capacity. Reading allocates nothing.

use ahash::RandomState;
use indexmap::map::RawEntryApiV1;
use indexmap::{Equivalent, IndexMap};
use std::hash::Hash;
use std::sync::Arc;

type Shard<K, V> = IndexMap<K, V, RandomState>;

#[derive(Clone)]
pub struct CowMap<K, V> {
    /// Empty until the first edit.
    shards: Arc<[Arc<Shard<K, V>>]>,
    /// The base 2 logarithm of the number of shards.
    shard_bits: u32,
    hasher: RandomState,
    len: usize,
}

impl<K: Hash + Eq + Clone, V: Clone> CowMap<K, V> {
    /// Makes an empty map. `capacity` only sets the number of shards, and is not a limit.
    pub fn new(capacity: usize) -> Self {
        let shard_bits = capacity.isqrt().next_power_of_two().ilog2();
        Self { shards: Arc::default(), shard_bits, hasher: RandomState::new(), len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn shard_mask(&self) -> usize {
        (1 << self.shard_bits) - 1
    }

    /// Chooses a shard by the middle bits of the hash, because a shard's own table uses the lowest
    /// and the highest bits.
    fn shard_of(&self, hash: u64) -> usize {
        (hash >> 32) as usize & self.shard_mask()
    }

    /// Returns a number for the key's entry, to pass to `by_number`. The number is valid until the
    /// next edit.
    ///
    /// The number's low `shard_bits` are the shard, and the rest is the index in that shard. A map
    /// of capacity 1 has one shard, so its only entry is number 0. A plugin's globals are such a
    /// map, and the interpreter relies on that number to address them without a lookup.
    pub fn number_of<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<usize> {
        let hash = self.hasher.hash_one(key);
        let shard = self.shard_of(hash);
        let entries = self.shards.get(shard)?.raw_entry_v1();
        let index = entries.index_from_hash(hash, |stored| key.equivalent(stored))?;
        Some((index << self.shard_bits) | shard)
    }

    pub fn by_number(&self, number: usize) -> Option<&V> {
        let shard = self.shards.get(number & self.shard_mask())?;
        shard.get_index(number >> self.shard_bits).map(|(_, value)| value)
    }

    pub fn get<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<&V> {
        self.by_number(self.number_of(key)?)
    }

    /// Iterates over the entries, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.shards.iter().flat_map(|shard| shard.iter())
    }

    /// Returns the hash's shard for editing, after copying whatever a clone still shares.
    fn shard_mut(&mut self, hash: u64) -> &mut Shard<K, V> {
        if self.shards.is_empty() {
            let empty = Arc::new(Shard::with_hasher(self.hasher.clone()));
            self.shards = vec![empty; 1 << self.shard_bits].into();
        }
        let shard = self.shard_of(hash);
        Arc::make_mut(&mut Arc::make_mut(&mut self.shards)[shard])
    }

    /// Returns the value that the key had.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let old = self.shard_mut(self.hasher.hash_one(&key)).insert(key, value);
        if old.is_none() {
            self.len += 1;
        }
        old
    }

    pub fn remove<Q: Hash + Equivalent<K> + ?Sized>(&mut self, key: &Q) -> Option<V> {
        let old = self.shard_mut(self.hasher.hash_one(key)).swap_remove(key);
        if old.is_some() {
            self.len -= 1;
        }
        old
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn each_clone_keeps_what_it_had() {
        let mut rng = fastrand::Rng::with_seed(1);
        for capacity in [0, 1, 300] {
            let (mut map, mut model, mut clones) = (CowMap::new(capacity), BTreeMap::new(), vec![]);
            for step in 0..5000 {
                let key = rng.u16(..300);
                match rng.u8(..3) {
                    0 => assert_eq!(map.remove(&key), model.remove(&key)),
                    _ => assert_eq!(map.insert(key, step), model.insert(key, step)),
                }
                if step % 100 == 0 {
                    clones.push((map.clone(), model.clone()));
                }
            }
            for (map, model) in clones {
                assert_eq!(map.len(), model.len());
                assert_eq!(map.iter().map(|(&k, &v)| (k, v)).collect::<BTreeMap<_, _>>(), model);
                assert!((0..300).all(|key| map.get(&key) == model.get(&key)));
            }
        }
    }

    #[test]
    fn an_edit_copies_a_small_part() {
        let (mut map, value) = (CowMap::new(100_000), Arc::new(()));
        (0..100_000).for_each(|key| drop(map.insert(key, value.clone())));
        let (before, mut edited) = (Arc::strong_count(&value), map.clone());
        edited.insert(7, value.clone());
        assert!(Arc::strong_count(&value) - before < 1000);
    }
}
