//! The table of this host's ends of forwarded streams, each charged to its tenant, and what the host
//! remembers of ends that it does not have.

use super::calls::Call;
use super::frames::StreamId;
use super::stream::Stream;
use crate::tenancy::tenant::Tenant;
use ahash::HashMap;
use serde::{Deserialize, Serialize};
use slab::Slab;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use switch::stream::Account;

pub use crate::datapath::handoff::MAX_FORWARDED_STREAMS as MAX_STREAMS;
const FEW_STREAMS: usize = MAX_STREAMS / 64;
/// What a stream costs besides its buffers.
const STREAM_SIZE: usize = 1 << 10;
/// A tombstone outlasts any search for its end.
const TOMBSTONE_NS: u64 = 30_000_000_000;

/// An index in the table, which is also the number that the stream's pipe rings on the doorbell.
pub type StreamKey = usize;

pub struct Charge {
    pub tenant: Arc<Tenant>,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.tenant.change_memory(self.bytes, 0);
    }
}

pub struct Entry {
    pub stream: Stream,
    /// At the caller's end, until the call has been accepted.
    pub call: Option<Box<Call>>,
    pub charge: Charge,
    is_ready: bool,
    /// The stream is in its link's queue of those that wait for room.
    pub is_blocked: bool,
}

impl Entry {
    /// Charges for the stream's buffers. Returns false if the tenant cannot afford their growth.
    pub fn update_charge(&mut self) -> bool {
        let (Charge { tenant, bytes }, new) =
            (&mut self.charge, STREAM_SIZE + self.stream.memory());
        if new > *bytes && !tenant.can_afford(new - *bytes) {
            return false;
        }
        if new != *bytes {
            tenant.change_memory(std::mem::replace(bytes, new), new);
        }
        true
    }
}

/// Why an end is not here. It answers a `Resume`, in case the first notice was lost.
#[derive(Clone, Serialize, Deserialize)]
pub enum Tombstone {
    Refused,
    Moved { moves: u64, host: String },
}

pub struct Streams {
    entries: Slab<Entry>,
    by_id: HashMap<StreamId, StreamKey>,
    /// How many streams each tenant has, by its index.
    by_tenant: HashMap<u32, usize>,
    ready: VecDeque<StreamKey>,
    /// The index of the `peers` thread's doorbell.
    doorbell: usize,
    /// Each with the time at which it is forgotten.
    tombstones: HashMap<StreamId, (Tombstone, u64)>,
}

impl Streams {
    pub fn new(doorbell: usize) -> Self {
        let (by_id, by_tenant, ready, tombstones) = Default::default();
        Self { entries: Slab::new(), by_id, by_tenant, ready, doorbell, tombstones }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn has_room(&self) -> bool {
        self.entries.len() < MAX_STREAMS
    }

    /// Whether a tenant may have a new call. The last eighth of the table is for tenants with few.
    pub fn has_room_for(&self, tenant: &Tenant) -> bool {
        let has_few = || self.by_tenant.get(&tenant.index).is_none_or(|&count| count < FEW_STREAMS);
        self.entries.len() < MAX_STREAMS - MAX_STREAMS / 8 || (self.has_room() && has_few())
    }

    /// `has_room` must be true, and the id unused. The stream is ready at once.
    pub fn insert(&mut self, stream: Stream, call: Option<Call>, tenant: Arc<Tenant>) -> StreamKey {
        let key = self.entries.vacant_key();
        stream.end.listen(self.doorbell, key as u32);
        self.by_id.insert(stream.id, key);
        self.tombstones.remove(&stream.id);
        *self.by_tenant.entry(tenant.index).or_default() += 1;
        let bytes = STREAM_SIZE + stream.memory();
        tenant.change_memory(0, bytes);
        let (call, charge) = (call.map(Box::new), Charge { tenant, bytes });
        self.entries.insert(Entry { stream, call, charge, is_ready: false, is_blocked: false });
        self.mark_ready(key);
        key
    }

    /// Dropping the entry resets its pipe, unless that has been shut down.
    pub fn remove(&mut self, key: StreamKey) -> Entry {
        let entry = self.entries.remove(key);
        self.by_id.remove(&entry.stream.id);
        self.by_tenant.entry(entry.charge.tenant.index).and_modify(|count| *count -= 1);
        entry
    }

    /// After this, no frame that was sent for the old id can reach the stream.
    pub fn rename(&mut self, key: StreamKey, id: StreamId) {
        self.by_id.remove(&std::mem::replace(&mut self.entries[key].stream.id, id));
        self.by_id.insert(id, key);
    }

    pub fn find(&self, id: StreamId) -> Option<StreamKey> {
        self.by_id.get(&id).copied()
    }

    /// The stream that holds the other end of a pipe, if one does.
    pub fn find_opposite(&self, end: &mma::pipe::End) -> Option<StreamKey> {
        let (_, key) = end.peer_listener().filter(|&(doorbell, _)| doorbell == self.doorbell)?;
        let entry = self.entries.get(key as usize)?;
        entry.stream.end.is_opposite(end).then_some(key as usize)
    }

    pub fn get_mut(&mut self, key: StreamKey) -> Option<&mut Entry> {
        self.entries.get_mut(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().map(|(_, entry)| entry)
    }

    pub fn keys_where(&self, condition: impl Fn(&Entry) -> bool) -> Vec<StreamKey> {
        self.entries.iter().filter(|(_, entry)| condition(entry)).map(|(key, _)| key).collect()
    }

    /// The key may have outlived its stream.
    pub fn mark_ready(&mut self, key: StreamKey) {
        if self.entries.get_mut(key).is_some_and(|it| !std::mem::replace(&mut it.is_ready, true)) {
            self.ready.push_back(key);
        }
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn pop_ready(&mut self) -> Option<StreamKey> {
        loop {
            let key = self.ready.pop_front()?;
            if self.entries.get_mut(key).is_some_and(|it| std::mem::take(&mut it.is_ready)) {
                return Some(key);
            }
        }
    }

    /// Past a limit the tombstone is left out, and a search for the end then fails its stream.
    pub fn bury(&mut self, id: StreamId, tombstone: Tombstone, now_ns: u64) {
        let limit = if let Tombstone::Refused = tombstone { MAX_STREAMS } else { 2 * MAX_STREAMS };
        if self.tombstones.len() < limit {
            self.tombstones.insert(id, (tombstone, now_ns + TOMBSTONE_NS));
        }
    }

    pub fn tombstone(&self, id: StreamId) -> Option<&Tombstone> {
        self.tombstones.get(&id).map(|(tombstone, _)| tombstone)
    }

    pub fn tombstones(&self) -> Vec<(StreamId, Tombstone)> {
        self.tombstones.iter().map(|(&id, (tombstone, _))| (id, tombstone.clone())).collect()
    }

    pub fn expire_tombstones(&mut self, now_ns: u64) {
        self.tombstones.retain(|_, &mut (_, until_ns)| now_ns < until_ns);
    }
}

impl Index<StreamKey> for Streams {
    type Output = Entry;

    fn index(&self, key: StreamKey) -> &Entry {
        &self.entries[key]
    }
}

impl IndexMut<StreamKey> for Streams {
    fn index_mut(&mut self, key: StreamKey) -> &mut Entry {
        &mut self.entries[key]
    }
}
