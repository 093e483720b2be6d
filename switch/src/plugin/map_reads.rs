//! The map keys that a plugin read to reach one answer, which is its decision about a flow.
//!
//! The lookup keeps them with the answer. When the operator edits a map, only the answers that
//! depend on the edited keys have to be asked for again.

use super::Map;
use bytemuck::{Pod, Zeroable};
use std::sync::Arc;

/// In bytes: enough for four keys that are address prefixes, each with its map's number, or for one
/// key of the largest size.
const CAPACITY: usize = 84;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct MapReads {
    /// For each read, one byte for the map's number, and then the key.
    bytes: [u8; CAPACITY],
    len: u8,
    /// 1 if a read did not fit, and so the answer is taken to depend on every key of every map.
    has_overflowed: u8,
}

impl Default for MapReads {
    fn default() -> Self {
        Self { bytes: [0; _], len: 0, has_overflowed: 0 }
    }
}

/// One step of a multiplicative hash.
fn mix(hash: u64, revision: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    (hash ^ revision).wrapping_mul(GOLDEN_RATIO).rotate_left(32)
}

impl MapReads {
    pub(super) fn add(&mut self, map: u8, key: &[u8]) {
        match self.bytes[self.len.into()..].get_mut(..1 + key.len()) {
            Some([number, rest @ ..]) => {
                *number = map;
                rest.copy_from_slice(key);
                self.len += 1 + key.len() as u8;
            }
            _ => self.has_overflowed = 1,
        }
    }

    /// Repeats the reads, and hashes the revisions of the entries that they find, along with
    /// `seed`. An entry's revision changes whenever the operator edits that entry.
    pub(super) fn fingerprint(&self, seed: u64, maps: &[Arc<Map>]) -> u64 {
        let mut hash = mix(0, seed);
        if self.has_overflowed != 0 {
            return maps.iter().map(|map| map.revision()).fold(hash, mix);
        }
        let mut rest = self.bytes.get(..self.len.into()).unwrap_or_default();
        // The maps may belong to a newer plugin than the reads do, so numbers and sizes are
        // checked.
        while let Some((&number, after_number)) = rest.split_first()
            && let Some(map) = maps.get(usize::from(number))
            && let Some((key, after_key)) = after_number.split_at_checked(map.shape.key_size)
        {
            hash = mix(hash, map.revision_of(key));
            rest = after_key;
        }
        hash
    }
}
