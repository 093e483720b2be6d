//! The keys whose earlier cookies have been made invalid, each with the time up to which that
//! holds.
//!
//! It is a hash table with linear probing and backward-shift deletion. One control thread at a time
//! changes it. Workers read it without a lock, and search again if an entry has moved meanwhile.

use super::{Key, lock, now_s};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

const SLOTS: usize = 1 << 17;
/// Some slots stay free, so that a search ends soon.
const MAX_ENTRIES: usize = SLOTS - SLOTS / 8;
/// The id of a free slot, and of a slot that is being rewritten.
const FREE: u64 = 0;
const CHANGING: u64 = u64::MAX;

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
    id: AtomicU64,
    until_s: AtomicU64,
}

impl Slot {
    fn read(&self) -> Logout {
        Logout { id: self.id.load(SeqCst), until_s: self.until_s.load(SeqCst) }
    }
}

#[derive(Default)]
struct Occupancy {
    entries: usize,
    /// When expired logouts were last dropped.
    swept_s: u64,
}

/// It takes no memory until the first logout.
#[derive(Default)]
pub struct Logouts {
    slots: OnceLock<Box<[Slot]>>,
    /// Grows whenever a search that is under way may have been misled.
    generation: AtomicU64,
    /// Its lock also serializes all changes.
    occupancy: Mutex<Occupancy>,
}

/// The slot that has this id, or else the free slot that would get it.
fn find(slots: &[Slot], id: u64) -> Option<&Slot> {
    let (before, after) = slots.split_at(id as usize % SLOTS);
    after.iter().chain(before).find(|slot| [FREE, id].contains(&slot.id.load(SeqCst)))
}

/// How many steps a search takes from one slot to another.
fn distance(from: usize, to: usize) -> usize {
    to.wrapping_sub(from) % SLOTS
}

impl Logouts {
    /// The most keys that may have a logout which has not expired.
    pub const CAPACITY: usize = 100_000;
    /// How long a logout is kept. It is the most that `session_lifetime` can be.
    pub const KEPT_S: u64 = 400 * 24 * 3600;

    /// The earliest time at which a valid session of this key can have begun.
    pub fn valid_from_s(&self, key: &Key) -> u64 {
        self.until_s(Logout::id_of(key)).map_or(0, |until_s| until_s.saturating_add(1))
    }

    fn until_s(&self, id: u64) -> Option<u64> {
        let slots = self.slots.get()?;
        loop {
            let generation = self.generation.load(SeqCst);
            let found = find(slots, id).map(Slot::read).filter(|logout| logout.id == id);
            if self.generation.load(SeqCst) == generation {
                return found.map(|logout| logout.until_s);
            }
        }
    }

    /// Returns false if the table is full of logouts that have not expired, or if the id is not valid.
    /// The first call allocates.
    pub fn add(&self, Logout { id, until_s }: Logout) -> bool {
        let slots = self.slots.get_or_init(|| (0..SLOTS).map(|_| Slot::default()).collect());
        let mut occupancy = lock(&self.occupancy);
        let now_s = now_s();
        // A sweep reads every slot, so a long list of logouts gets only one in a second.
        if occupancy.entries == MAX_ENTRIES
            || (occupancy.entries >= Self::CAPACITY && occupancy.swept_s != now_s)
        {
            occupancy.entries -= self.drop_before(slots, now_s.saturating_sub(Self::KEPT_S));
            occupancy.swept_s = now_s;
        }
        let Some(slot) = find(slots, id).filter(|_| id != FREE && id != CHANGING) else {
            return false;
        };
        if slot.id.load(SeqCst) == FREE {
            if occupancy.entries == MAX_ENTRIES {
                return false;
            }
            occupancy.entries += 1;
        }
        slot.until_s.fetch_max(until_s, SeqCst);
        slot.id.store(id, SeqCst);
        true
    }

    /// Drops the logouts from before this time, and returns their number.
    fn drop_before(&self, slots: &[Slot], time_s: u64) -> usize {
        let mut dropped = 0;
        for (index, slot) in slots.iter().enumerate() {
            while slot.id.load(SeqCst) != FREE && slot.until_s.load(SeqCst) < time_s {
                self.remove(slots, index);
                dropped += 1;
            }
        }
        dropped
    }

    /// Empties a slot, and moves up the entries whose searches pass through it. Each is copied before
    /// its old slot is rewritten, so the table never lacks one.
    fn remove(&self, slots: &[Slot], index: usize) {
        let mut hole = index;
        for next in (index + 1..index + SLOTS).map(|next| next % SLOTS) {
            let logout = slots[next].read();
            if logout.id == FREE {
                break;
            }
            if distance(logout.id as usize, next) >= distance(hole, next) {
                self.rewrite(&slots[hole], logout);
                hole = next;
            }
        }
        self.rewrite(&slots[hole], Logout { id: FREE, until_s: 0 });
    }

    fn rewrite(&self, slot: &Slot, Logout { id, until_s }: Logout) {
        // This is for a search that has passed the new copy of the slot's entry.
        self.generation.fetch_add(1, SeqCst);
        slot.id.store(CHANGING, SeqCst);
        // This is for a search that has read the slot's old id, but not its time.
        self.generation.fetch_add(1, SeqCst);
        slot.until_s.store(until_s, SeqCst);
        slot.id.store(id, SeqCst);
    }

    fn used_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.get().into_iter().flatten().filter(|slot| slot.id.load(SeqCst) != FREE)
    }

    pub fn all(&self) -> Vec<Logout> {
        let _unchanging = lock(&self.occupancy);
        self.used_slots().map(Slot::read).collect()
    }

    /// Forgets every logout, which is right only together with a change of the secret.
    pub fn clear(&self) {
        let mut occupancy = lock(&self.occupancy);
        self.used_slots().for_each(|slot| self.rewrite(slot, Logout { id: FREE, until_s: 0 }));
        occupancy.entries = 0;
    }

    /// The bytes that the table takes.
    pub fn size(&self) -> usize {
        self.slots.get().map_or(0, |slots| size_of_val(&**slots))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::AtomicBool;

    #[test]
    fn expired_logouts_make_room_and_a_reader_misses_no_other() {
        let (logouts, mut random) = (Logouts::default(), fastrand::Rng::with_seed(1));
        let (now_s, is_done) = (now_s(), AtomicBool::new(false));
        let mut add = |until_s| {
            let logout = Logout { id: random.u64(1..CHANGING), until_s };
            logouts.add(logout).then_some(logout)
        };
        // The logouts that are to stay come last, so that the first sweep moves many of them.
        let expired_s = now_s - Logouts::KEPT_S - 1;
        assert!((0..Logouts::CAPACITY - 1000).all(|_| add(expired_s).is_some()));
        let kept: Vec<_> = (0..1000).map(|age_s| add(now_s - age_s).unwrap()).collect();
        let has_all = || kept.iter().all(|it| logouts.until_s(it.id) == Some(it.until_s));
        let added = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    assert!(has_all());
                }
            });
            let added = (0..2 * SLOTS).filter_map(|_| add(expired_s)).count();
            is_done.store(true, SeqCst);
            added
        });
        assert_eq!(added, 2 * SLOTS);

        assert_eq!(std::iter::from_fn(|| add(now_s)).count(), MAX_ENTRIES - kept.len());
        assert!(has_all() && logouts.all().len() == MAX_ENTRIES);
        assert!(logouts.add(Logout { until_s: now_s + 1, ..kept[0] }));
        logouts.clear();
        assert!(logouts.until_s(kept[0].id).is_none() && add(now_s).is_some());
    }
}
