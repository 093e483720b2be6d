//! A timing wheel: the scheduler's priority queue of ids, ordered by time, with constant-time
//! operations.
//!
//! Time is cut into slots, numbered from the clock's zero. The wheel covers `SLOTS` consecutive
//! slots from `base`, and keeps slot `n`'s ids in the FIFO list `n % SLOTS`. A two-level bitmap
//! finds the first list that is not empty.

use crate::list::{Links, List};

/// The width of a slot: about half a millisecond.
pub const SLOT_NS: u64 = 1 << 19;
const WORD_BITS: u64 = u64::BITS as u64;
/// Words in the lower bitmap: one for each bit of the upper.
const WORDS: u64 = WORD_BITS;
const SLOTS: u64 = WORDS * WORD_BITS;
/// Slots that the wheel keeps for times that have passed. The rest reach 1.6 s ahead.
const PAST_SLOTS: u64 = SLOTS / 4;

/// An id, and the slot that it is queued in.
#[derive(Clone, Copy)]
pub struct Entry {
    pub slot: u64,
    pub id: u32,
}

pub struct Wheel {
    lists: Box<[List]>,
    /// The lower bitmap: a bit for each list, set if the list is not empty.
    words: [u64; WORDS as usize],
    /// The upper bitmap: a bit for each of `words`, set if the word is not 0.
    summary: u64,
    /// The earliest slot that the wheel covers.
    base: u64,
}

impl Default for Wheel {
    fn default() -> Self {
        let lists = vec![List::default(); SLOTS as usize].into();
        Self { lists, words: [0; WORDS as usize], summary: 0, base: 0 }
    }
}

impl Wheel {
    /// The oldest entry of the earliest slot that has any.
    pub fn first(&self) -> Option<Entry> {
        let base_word = self.base % SLOTS / WORD_BITS;
        let bits_from_base = self.words[base_word as usize] >> (self.base % WORD_BITS);
        // The first occupied list's index, modulo `SLOTS`. In an empty wheel it is arbitrary.
        let position = if bits_from_base != 0 {
            self.base + u64::from(bits_from_base.trailing_zeros())
        } else {
            // The search wraps round to `base_word` last: its bits below the base are the latest
            // slots.
            let empty_words = self.summary.rotate_right(base_word as u32 + 1).trailing_zeros();
            let word = (base_word + 1 + u64::from(empty_words)) % WORDS;
            word * WORD_BITS + u64::from(self.words[word as usize].trailing_zeros())
        };
        let slot = self.base + position.wrapping_sub(self.base) % SLOTS;
        let id = self.lists[(slot % SLOTS) as usize].first()?;
        Some(Entry { slot, id })
    }

    /// Queues `id` for the time `due_ns`, and returns its slot, which `remove` needs. A time
    /// outside the wheel's range gets the nearest slot within it.
    pub fn insert(&mut self, links: &mut Links, id: u32, due_ns: u64, now_ns: u64) -> u64 {
        // The wheel turns to follow the clock, but never past an entry.
        let earliest_slot = self.first().map_or(u64::MAX, |entry| entry.slot);
        let wanted_base = (now_ns / SLOT_NS).saturating_sub(PAST_SLOTS);
        self.base = self.base.max(earliest_slot.min(wanted_base));

        let slot = (due_ns / SLOT_NS).clamp(self.base, self.base + SLOTS - 1);
        let index = slot % SLOTS;
        let word = (index / WORD_BITS) as usize;
        links.push(&mut self.lists[index as usize], id);
        self.words[word] |= 1 << (index % WORD_BITS);
        self.summary |= 1 << word;
        slot
    }

    /// Removes `id`, which must be queued in `slot`.
    pub fn remove(&mut self, links: &mut Links, id: u32, slot: u64) {
        let index = slot % SLOTS;
        let word = (index / WORD_BITS) as usize;
        let list = &mut self.lists[index as usize];
        links.remove(list, id);
        // Both bitmaps are always written, so that there is no branch to mispredict.
        let emptied_list = if list.is_empty() { 1 << (index % WORD_BITS) } else { 0 };
        self.words[word] &= !emptied_list;
        let emptied_word = if self.words[word] == 0 { 1 << word } else { 0 };
        self.summary &= !emptied_word;
    }
}
