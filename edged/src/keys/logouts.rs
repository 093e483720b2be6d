//! The keys whose earlier cookies have been made invalid, each with the time up to which that
//! holds.
//!
//! It is a hash table with linear probing, to which one control thread at a time only adds. So
//! workers read it without a lock.

use super::Key;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const SLOTS: usize = 1 << 17;

/// Every session of a key that began up to and including `until_s` is over.
#[derive(Clone, Copy)]
pub struct Logout {
    /// The start of the key's digest. It is not 0.
    pub id: u64,
    pub until_s: u64,
}

impl Logout {
    pub fn id_of(key: &Key) -> u64 {
        u64::from_le_bytes(bytemuck::pod_read_unaligned(&key.digest()[..8])).max(1)
    }
}

#[derive(Default)]
struct Slot {
    /// 0 while the slot is free.
    id: AtomicU64,
    until_s: AtomicU64,
}

/// It takes no memory until the first logout.
#[derive(Default)]
pub struct Logouts(OnceLock<Box<[Slot]>>);

/// The slot that has this id, or else the free slot that would get it.
fn find(slots: &[Slot], id: u64) -> Option<&Slot> {
    let (before, after) = slots.split_at(id as usize % SLOTS);
    after.iter().chain(before).find(|slot| [0, id].contains(&slot.id.load(SeqCst)))
}

impl Logouts {
    /// The most keys that may be added.
    pub const CAPACITY: usize = 100_000;

    /// The earliest time at which a valid session of this key can have begun.
    pub fn valid_from_s(&self, key: &Key) -> u64 {
        let Some(slots) = self.0.get() else { return 0 };
        let id = Logout::id_of(key);
        let slot = find(slots, id).filter(|slot| slot.id.load(SeqCst) == id);
        slot.map_or(0, |slot| slot.until_s.load(SeqCst).saturating_add(1))
    }

    /// The first call allocates.
    pub fn add(&self, logout: Logout) {
        self.try_add(logout);
    }

    /// Does `add`, and returns false if the table is full.
    pub fn try_add(&self, Logout { id, until_s }: Logout) -> bool {
        let slots = self.0.get_or_init(|| (0..SLOTS).map(|_| Slot::default()).collect());
        let Some(slot) = find(slots, id) else { return false };
        slot.until_s.fetch_max(until_s, SeqCst);
        slot.id.store(id, SeqCst);
        true
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.0.get().into_iter().flatten()
    }

    pub fn all(&self) -> impl Iterator<Item = Logout> {
        let read = |it: &Slot| Logout { id: it.id.load(SeqCst), until_s: it.until_s.load(SeqCst) };
        self.slots().map(read).filter(|logout| logout.id != 0)
    }

    /// Forgets every logout, which is right only together with a change of the secret.
    pub fn clear(&self) {
        for slot in self.slots() {
            slot.id.store(0, SeqCst);
            slot.until_s.store(0, SeqCst);
        }
    }

    /// The bytes that the table takes.
    pub fn size(&self) -> usize {
        self.0.get().map_or(0, |slots| size_of_val(&**slots))
    }
}
