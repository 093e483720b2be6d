//! Orders numbers by a time, in constant time: a ring of time slots under two levels of bitmaps.

use crate::list::{Links, List};

/// About half a millisecond.
pub const SLOT_NS: u64 = 1 << 19;
const SLOTS: u64 = 64 * 64;
/// Slots that the ring keeps for times that have passed. The rest reach 1.6 s ahead.
const PAST: u64 = SLOTS / 4;

pub struct Wheel {
    lists: Box<[List]>,
    /// A bit for each slot in use, and one for each of those words.
    words: [u64; 64],
    summary: u64,
    /// The earliest slot that the ring holds, counted from the clock's start.
    base: u64,
}

impl Default for Wheel {
    fn default() -> Self {
        let lists = vec![List::default(); SLOTS as usize].into();
        Self { lists, words: [0; 64], summary: 0, base: 0 }
    }
}

impl Wheel {
    /// The earliest slot in use, and the first that was put in it.
    pub fn first(&self) -> Option<(u64, u32)> {
        let (word, bit) = (self.base % SLOTS / 64, self.base % 64);
        let from_base = self.words[word as usize] >> bit;
        let position = if from_base != 0 {
            self.base + u64::from(from_base.trailing_zeros())
        } else {
            // This comes round to the same word last, for the bits before the base.
            let skipped = self.summary.rotate_right(word as u32 + 1).trailing_zeros();
            let word = (word + 1 + u64::from(skipped)) % 64;
            word * 64 + u64::from(self.words[word as usize].trailing_zeros())
        };
        let slot = self.base + position.wrapping_sub(self.base) % SLOTS;
        Some((slot, self.lists[(slot % SLOTS) as usize].first()?))
    }

    /// Returns the slot. A time that the ring does not reach gets the nearest one.
    pub fn insert(&mut self, links: &mut Links, id: u32, due_ns: u64, now_ns: u64) -> u64 {
        let earliest = self.first().map_or(u64::MAX, |(slot, _)| slot);
        self.base = self.base.max(earliest.min((now_ns / SLOT_NS).saturating_sub(PAST)));
        let slot = (due_ns / SLOT_NS).clamp(self.base, self.base + SLOTS - 1);
        let at = (slot % SLOTS) as usize;
        links.push(&mut self.lists[at], id);
        self.words[at / 64] |= 1 << (at % 64);
        self.summary |= 1 << (at / 64);
        slot
    }

    pub fn remove(&mut self, links: &mut Links, id: u32, slot: u64) {
        let at = (slot % SLOTS) as usize;
        links.remove(&mut self.lists[at], id);
        self.words[at / 64] &= !(u64::from(self.lists[at].is_empty()) << (at % 64));
        self.summary &= !(u64::from(self.words[at / 64] == 0) << (at / 64));
    }
}
