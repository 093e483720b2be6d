//! What the plugin has answered for each flow, kept across changes of the policy.
//!
//! The table is a segmented LRU. A flow is a newcomer until its second packet, and newcomers push
//! out only each other, so a flood of single packets takes no established flow's answer.

use super::Key;
use crate::Index;
use crate::plugin::{Answer, Lookups, Plugin};

/// Answers that a worker keeps, one for each direction of a flow.
const CAPACITY: usize = 1 << 18;
/// Past this, the established flow that was used longest ago counts as a newcomer again.
const MAX_ESTABLISHED: usize = CAPACITY / 4 * 3;

/// The heads of the two lists, which follow the records' own places in `links`.
const NEWCOMERS: u32 = CAPACITY as u32;
const ESTABLISHED: u32 = NEWCOMERS + 1;

struct Record {
    key: Key,
    answer: Answer,
    lookups: Lookups,
    /// Of the plugin and what it looked up. The answer holds for as long as this stays the same.
    fingerprint: u64,
    is_established: bool,
}

pub(super) struct Answers {
    records: Vec<Record>,
    index: Index,
    /// For each record and each head, the one before and the one after, in a circle. The record
    /// after a head is the one that was used longest ago.
    links: Vec<[u32; 2]>,
    established: usize,
}

impl Default for Answers {
    /// The memory is only reserved, so a host without a plugin pays nothing.
    fn default() -> Self {
        let mut links = vec![[0; 2]; CAPACITY + 2];
        for head in [NEWCOMERS, ESTABLISHED] {
            links[head as usize] = [head; 2];
        }
        let (records, index) = (Vec::with_capacity(CAPACITY), Index::new(CAPACITY));
        Self { records, index, links, established: 0 }
    }
}

impl Answers {
    fn find(&self, hash: u64, key: &Key) -> Option<u32> {
        self.index.find(hash, |id| self.records[id as usize].key == *key)
    }

    fn oldest(&self, list: u32) -> u32 {
        self.links[list as usize][1]
    }

    fn unlink(&mut self, id: u32) {
        let [before, after] = self.links[id as usize];
        self.links[before as usize][1] = after;
        self.links[after as usize][0] = before;
        self.established -= usize::from(self.records[id as usize].is_established);
    }

    fn append(&mut self, list: u32, id: u32) {
        let last = std::mem::replace(&mut self.links[list as usize][0], id);
        self.links[last as usize][1] = id;
        self.links[id as usize] = [last, list];
        self.records[id as usize].is_established = list == ESTABLISHED;
        self.established += usize::from(list == ESTABLISHED);
    }

    /// The flow's answer, unless the plugin or something that it looked up has changed since.
    pub(super) fn recall(&mut self, hash: u64, key: &Key, plugin: &Plugin) -> Option<Answer> {
        let id = self.find(hash, key)?;
        self.unlink(id);
        self.append(ESTABLISHED, id);
        if self.established > MAX_ESTABLISHED {
            let oldest = self.oldest(ESTABLISHED);
            self.unlink(oldest);
            self.append(NEWCOMERS, oldest);
        }
        let record = &self.records[id as usize];
        (record.fingerprint == plugin.fingerprint(&record.lookups)).then_some(record.answer)
    }

    pub(super) fn keep(
        &mut self,
        (hash, key): (u64, &Key),
        plugin: &Plugin,
        answer: Answer,
        lookups: Lookups,
    ) {
        let fingerprint = plugin.fingerprint(&lookups);
        let mut record = Record { key: *key, answer, lookups, fingerprint, is_established: false };
        if let Some(id) = self.find(hash, key) {
            record.is_established = self.records[id as usize].is_established;
            self.records[id as usize] = record;
            return;
        }
        let mut id = self.records.len() as u32;
        if self.records.len() < CAPACITY {
            self.records.push(record);
        } else {
            id = self.oldest(NEWCOMERS);
            self.unlink(id);
            self.index.remove(id);
            self.records[id as usize] = record;
        }
        self.index.insert(hash, id);
        self.append(NEWCOMERS, id);
    }
}
