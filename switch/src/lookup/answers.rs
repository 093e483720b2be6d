//! The lookup plugin's answer for each flow. The lookup combines an answer with the policy (the
//! chains' rules and subscribers) to reach a verdict. Cached verdicts are forgotten when the policy
//! changes, but answers are kept, so that a deploy does not make the plugin judge open flows again.
//!
//! The table is a segmented LRU. A flow is on probation until its second packet, and is protected
//! from then on. Only flows on probation are evicted, so a flood of single packets cannot displace
//! a protected flow's answer.

use super::cache_key::CacheKey;
use super::saved_answer::SavedAnswer;
use crate::Index;
use crate::plugin::{Answer, MapReads, Plugin};
use bytemuck::{Pod, Zeroable};

/// How many answers a worker keeps. Each direction of a flow has its own.
const CAPACITY: usize = 1 << 18;
/// With more protected records than this, the least recently used goes back on probation.
const MAX_PROTECTED: usize = CAPACITY / 4 * 3;
const WORD_BITS: usize = u64::BITS as usize;

/// The sentinel nodes of the two lists. In `links` they come after the records' nodes.
const PROBATION: u32 = CAPACITY as u32;
const PROTECTED: u32 = PROBATION + 1;

struct Record {
    key: CacheKey,
    answer: Answer,
    /// The map keys that the plugin read to reach the answer.
    reads: MapReads,
    /// `Plugin::fingerprint` of those reads. The answer is valid while the fingerprint is
    /// unchanged.
    fingerprint: u64,
    is_protected: bool,
}

/// A node's neighbours in a circular list. A sentinel's `next` is the least recently used record,
/// and its `previous` is the most recently used.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Links {
    previous: u32,
    next: u32,
}

pub(super) struct Answers {
    /// A record's id is its index here.
    records: Vec<Record>,
    index: Index,
    /// The `Links` of each record and each sentinel. The type is an array because `vec!` leaves the
    /// pages of zeroed arrays untouched, whereas it would write every struct.
    links: Vec<[u32; 2]>,
    protected_count: usize,
    /// A bit for each record, which is set if the record has changed since `save` last took it.
    unsaved: Vec<u64>,
}

impl Default for Answers {
    /// Reserves the memory without touching it, so a host without a plugin pays nothing.
    fn default() -> Self {
        let mut answers = Self {
            records: Vec::with_capacity(CAPACITY),
            index: Index::new(CAPACITY),
            links: vec![[0; 2]; CAPACITY + 2],
            protected_count: 0,
            unsaved: vec![0; CAPACITY / WORD_BITS],
        };
        for sentinel in [PROBATION, PROTECTED] {
            *answers.links(sentinel) = Links { previous: sentinel, next: sentinel };
        }
        answers
    }
}

impl Answers {
    fn links(&mut self, node: u32) -> &mut Links {
        bytemuck::cast_mut(&mut self.links[node as usize])
    }

    fn find(&self, hash: u64, key: &CacheKey) -> Option<u32> {
        self.index.find(hash, |id| self.records[id as usize].key == *key)
    }

    fn unlink(&mut self, id: u32) {
        let Links { previous, next } = *self.links(id);
        self.links(previous).next = next;
        self.links(next).previous = previous;
        if self.records[id as usize].is_protected {
            self.protected_count -= 1;
        }
    }

    /// Unlinks the least recently used record of a list that is not empty, and returns its id.
    fn unlink_oldest(&mut self, sentinel: u32) -> u32 {
        let oldest = self.links(sentinel).next;
        self.unlink(oldest);
        oldest
    }

    /// Makes an unlinked record the most recently used of a list.
    fn append(&mut self, sentinel: u32, id: u32) {
        let newest = std::mem::replace(&mut self.links(sentinel).previous, id);
        self.links(newest).next = id;
        *self.links(id) = Links { previous: newest, next: sentinel };
        let is_protected = sentinel == PROTECTED;
        if std::mem::replace(&mut self.records[id as usize].is_protected, is_protected)
            != is_protected
        {
            self.mark_unsaved(id);
        }
        if is_protected {
            self.protected_count += 1;
        }
    }

    /// Returns the flow's answer, and protects its record. Returns `None` if there is no answer, or
    /// if the plugin, or a map entry that the plugin read, has changed since.
    pub(super) fn get(&mut self, hash: u64, key: &CacheKey, plugin: &Plugin) -> Option<Answer> {
        let id = self.find(hash, key)?;
        self.unlink(id);
        self.append(PROTECTED, id);
        if self.protected_count > MAX_PROTECTED {
            let demoted = self.unlink_oldest(PROTECTED);
            self.append(PROBATION, demoted);
        }
        let record = &self.records[id as usize];
        (record.fingerprint == plugin.fingerprint(&record.reads)).then_some(record.answer)
    }

    /// Stores a flow's answer. A new flow starts on probation, and a known flow keeps its position
    /// in its list.
    pub(super) fn insert(
        &mut self,
        hash: u64,
        key: &CacheKey,
        plugin: &Plugin,
        answer: Answer,
        reads: MapReads,
    ) {
        let fingerprint = plugin.fingerprint(&reads);
        let mut record = Record { key: *key, answer, reads, fingerprint, is_protected: false };
        if let Some(id) = self.find(hash, key) {
            record.is_protected = self.records[id as usize].is_protected;
            self.records[id as usize] = record;
            return self.mark_unsaved(id);
        }
        let id = if self.records.len() < CAPACITY {
            self.records.push(record);
            self.records.len() as u32 - 1
        } else {
            let evicted = self.unlink_oldest(PROBATION);
            self.index.remove(evicted);
            self.records[evicted as usize] = record;
            evicted
        };
        self.index.insert(hash, id);
        self.append(PROBATION, id);
        self.mark_unsaved(id);
    }

    fn mark_unsaved(&mut self, id: u32) {
        self.unsaved[id as usize / WORD_BITS] |= 1 << (id as usize % WORD_BITS);
    }

    pub(super) fn mark_all_unsaved(&mut self) {
        self.unsaved[..self.records.len().div_ceil(WORD_BITS)].fill(u64::MAX);
    }

    /// Adds to `page` the valid answers that have changed since they were last saved, starting at
    /// the id `from`. Returns the id at which to go on, unless the page had room for them all.
    pub(super) fn save(
        &mut self,
        from: usize,
        plugin: &Plugin,
        page: &mut Vec<SavedAnswer>,
    ) -> Option<usize> {
        let mut room = page.capacity() - page.len();
        let words = self.unsaved[..self.records.len().div_ceil(WORD_BITS)].iter_mut();
        for (index, word) in words.enumerate().skip(from / WORD_BITS) {
            while *word != 0 {
                let id = index * WORD_BITS + word.trailing_zeros() as usize;
                if room == 0 {
                    return Some(id);
                }
                room -= 1;
                *word &= *word - 1;
                if let Some(&Record { key, answer, reads, fingerprint, is_protected }) =
                    self.records.get(id)
                    && fingerprint == plugin.fingerprint(&reads)
                {
                    page.push(SavedAnswer::new(key, answer, reads, is_protected));
                }
            }
        }
        None
    }

    /// Stores an answer that another daemon saved while it had the same plugin and maps.
    pub(super) fn restore(&mut self, hash: u64, saved: &SavedAnswer, plugin: &Plugin) {
        self.insert(hash, &saved.key, plugin, saved.answer(), saved.reads);
        if saved.is_protected() {
            self.get(hash, &saved.key, plugin);
        }
    }
}
