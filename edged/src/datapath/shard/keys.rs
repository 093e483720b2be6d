//! The keys of a shard's instances, in a `per-key` chain.

use crate::chain::Chain;
use crate::datapath::instances::InstanceId;
use crate::keys::{self, KeySpace, KeyUse, Partition};
use crate::storage::StorePort;
use bytemuck::Zeroable;
use std::sync::Arc;

/// While an instance gets calls, its key's use is noted this often.
const NOTE_EVERY_S: u64 = 60;

#[derive(Clone, Copy, Zeroable)]
struct Record {
    key_use: KeyUse,
    /// When the key's use was last noted, in seconds since 1970; 0 if that is still to be done.
    noted_s: u64,
    /// In a host pool, the key's partition, and the tenure of it to which the instance belongs.
    partition: Partition,
    tenure: u64,
}

pub struct InstanceKeys {
    /// By instance. Empty unless the chain is `per-key`.
    records: Vec<Record>,
    space: Option<Arc<KeySpace>>,
}

impl InstanceKeys {
    pub const BYTES_PER_INSTANCE: usize = size_of::<Record>();

    pub fn new(chain: &Chain, capacity: usize) -> Self {
        let records = Vec::with_capacity(if chain.manifest.is_keyed() { capacity } else { 0 });
        Self { records, space: chain.key_space.clone() }
    }

    /// The key of an instance that exists.
    pub fn get(&self, id: InstanceId) -> Option<&KeyUse> {
        self.records.get(id as usize).map(|record| &record.key_use)
    }

    /// Records the key of an instance that has just been admitted.
    pub fn insert(&mut self, id: InstanceId, key_use: KeyUse) {
        if id as usize >= self.records.len() {
            self.records.resize(id as usize + 1, Record::zeroed()); // within the reserved capacity
        }
        let partition = self.space.as_ref().map_or(0, |_| key_use.key.partition());
        self.records[id as usize] = Record { key_use, noted_s: 0, partition, tenure: 0 };
        self.renew(id);
    }

    /// Counts the instance to its partition's present tenure.
    pub fn renew(&mut self, id: InstanceId) {
        if let (Some(space), Some(record)) = (&self.space, self.records.get_mut(id as usize)) {
            record.tenure = space.tenure(record.partition);
        }
    }

    #[inline]
    fn in_space(&self, id: InstanceId) -> Option<(&KeySpace, &Record)> {
        Some((self.space.as_ref()?, self.records.get(id as usize)?))
    }

    /// Whether the host has lost the instance's partition since the instance came.
    pub fn is_stale(&self, id: InstanceId) -> bool {
        self.in_space(id).is_some_and(|(space, it)| space.tenure(it.partition) != it.tenure)
    }

    /// Whether the instance may have a turn now. In a host pool this reads the clock.
    #[inline]
    pub fn may_run(&self, id: InstanceId) -> bool {
        self.in_space(id).is_none_or(|(space, it)| space.may_run(it.partition, it.tenure))
    }

    /// Records a call that has been delivered to the instance.
    pub fn note_use(&mut self, id: InstanceId, call: &KeyUse, store: Option<&StorePort>) {
        let Some(record) = self.records.get_mut(id as usize) else { return };
        let now_s = keys::now_s();
        if call.expires_s > record.key_use.expires_s || now_s >= record.noted_s + NOTE_EVERY_S {
            record.key_use.expires_s = record.key_use.expires_s.max(call.expires_s);
            record.noted_s = now_s;
            if let Some(store) = store {
                store.note_use(id, &record.key_use, now_s);
            }
        }
    }
}
