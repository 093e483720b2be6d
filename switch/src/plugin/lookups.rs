//! What a plugin looked up for one answer, so that an edit of other keys leaves that answer alone.

use super::Map;
use std::sync::Arc;

/// Enough for four prefixes, or for the largest key.
const ROOM: usize = 84;

#[derive(Clone, Copy)]
pub struct Lookups {
    /// For each lookup, the map's number and then the key.
    bytes: [u8; ROOM],
    len: u8,
    /// Some did not fit, so any edit of any map counts.
    has_overflowed: bool,
}

impl Default for Lookups {
    fn default() -> Self {
        Self { bytes: [0; _], len: 0, has_overflowed: false }
    }
}

impl Lookups {
    pub(super) fn add(&mut self, map: u8, key: &[u8]) {
        match self.bytes[self.len.into()..].get_mut(..1 + key.len()) {
            Some([number, rest @ ..]) => {
                *number = map;
                rest.copy_from_slice(key);
                self.len += 1 + key.len() as u8;
            }
            _ => self.has_overflowed = true,
        }
    }

    /// Makes the lookups again, and mixes the revisions of what they find into `seed`.
    pub(super) fn fingerprint(&self, seed: u64, maps: &[Arc<Map>]) -> u64 {
        let mix = |sum: u64, revision: u64| {
            (sum ^ revision).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
        };
        let mut sum = mix(0, seed);
        if self.has_overflowed {
            return maps.iter().map(|map| map.revision()).fold(sum, mix);
        }
        let mut rest = &self.bytes[..self.len.into()];
        // The maps may be another plugin's by now, so nothing about them is taken for granted.
        while let Some((&number, after)) = rest.split_first()
            && let Some(map) = maps.get(usize::from(number))
            && let Some((key, after)) = after.split_at_checked(map.shape.key_size)
        {
            (sum, rest) = (mix(sum, map.revision_of(key)), after);
        }
        sum
    }
}
