//! A shard's way to its chain's store. Workers call `StorePort`'s methods, which neither allocate
//! nor block.
//!
//! Each instance has an *epoch*, a number that is higher than that of any instance before it. The
//! epoch stays in the instance's slot of `Port::epochs` until the instance ends, so the store can
//! always tell whether an instance has ended, whichever queue is full.

use super::expiry::Retention;
use super::records::{KeyId, Use};
use super::store::Store;
use crate::bundle::manifest::Manifest;
use crate::keys::{Key, KeyUse};
use crate::services::call::{Answers, Buffers, Call};
use crossbeam_queue::ArrayQueue;
use mma::abi;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

/// A shard's calls, by the size of their requests. A longer answer gets memory of its own.
pub(crate) const BUFFERS: [Buffers; 3] = [
    Buffers { count: 640, size: 1 << 10 },
    Buffers { count: 64, size: 17 << 10 },
    Buffers { count: 24, size: abi::MAX_LEN },
];
const MAX_NOTES: usize = 4096;
/// About the bytes of a port's queues.
pub(crate) const PORT_SIZE: usize = 640 << 10;
/// How much longer than `stop_grace` a key's holder may keep a newer instance waiting.
const HANDOVER_MARGIN: Duration = Duration::from_secs(1);

/// What a version of a chain asks of its store.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// The chain's `storage`.
    pub limit: u64,
    pub retention: Retention,
    /// How long an instance may keep its key once a newer instance is waiting for it.
    pub handover: Duration,
}

impl Terms {
    pub(super) fn of(manifest: &Manifest) -> Self {
        let seconds = |ns| Duration::from_nanos(ns).as_secs();
        Self {
            limit: manifest.storage.unwrap_or(0),
            retention: Retention {
                session_s: seconds(manifest.session_lifetime_ns()),
                other_s: manifest.expire_after_ns.map_or(u64::MAX, seconds),
            },
            handover: Duration::from_nanos(manifest.stop_grace_ns()) + HANDOVER_MARGIN,
        }
    }
}

/// An instance, among all that a store has known.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub instance: u32,
    pub epoch: u64,
}

pub(super) struct Request {
    pub call: Call,
    pub lease: Lease,
    pub key_use: KeyUse,
}

/// Says that an instance has started, has been called, or has ended.
pub(super) struct Note {
    pub id: KeyId,
    pub lease: Lease,
    pub key_use: Use,
}

/// What a shard and its store share.
pub(super) struct Port {
    pub terms: Terms,
    pub requests: ArrayQueue<Request>,
    pub notes: ArrayQueue<Note>,
    pub answers: Arc<Answers>,
    /// The long answers that have been delivered, for the store to free.
    pub spent: ArrayQueue<Vec<u8>>,
    /// By instance; 0 where there is none.
    epochs: Box<[AtomicU64]>,
    /// The shard is gone, and so are its instances.
    pub is_closed: AtomicBool,
}

impl Port {
    pub(super) fn has_ended(&self, lease: Lease) -> bool {
        self.is_closed.load(SeqCst)
            || self.epochs[lease.instance as usize].load(SeqCst) != lease.epoch
    }
}

pub(crate) struct StorePort {
    port: Arc<Port>,
    store: Arc<Store>,
}

impl Drop for StorePort {
    fn drop(&mut self) {
        self.port.is_closed.store(true, SeqCst);
        self.store.wake_dispatcher();
    }
}

impl StorePort {
    /// Allocates, so it must not be called on a worker. Instances' ids are below `instances`, and
    /// the shard has `calls` calls.
    pub(crate) fn connect(
        store: &Arc<Store>,
        manifest: &Manifest,
        instances: usize,
        calls: usize,
        answers: Arc<Answers>,
    ) -> Self {
        // SAFETY: zeros are a valid `AtomicU64`. Unlike a loop, this touches no page.
        let epochs = unsafe { Box::new_zeroed_slice(instances).assume_init() };
        let port = Arc::new(Port {
            terms: Terms::of(manifest),
            requests: ArrayQueue::new(calls),
            notes: ArrayQueue::new(MAX_NOTES),
            answers,
            // The store empties this before it takes more calls, so each call adds at most twice.
            spent: ArrayQueue::new(2 * calls),
            epochs,
            is_closed: AtomicBool::new(false),
        });
        store.add_port(port.clone());
        Self { port, store: store.clone() }
    }

    fn lease(&self, instance: u32) -> Lease {
        Lease { instance, epoch: self.port.epochs[instance as usize].load(SeqCst) }
    }

    /// Gives an instance that has just been admitted its epoch.
    pub(crate) fn begin(&self, instance: u32) {
        let epoch = self.store.last_epoch.fetch_add(1, SeqCst) + 1;
        self.port.epochs[instance as usize].store(epoch, SeqCst);
    }

    /// Records that the instance's key was used at `used_s`.
    pub(crate) fn note_use(&self, instance: u32, key_use: &KeyUse, used_s: u64) {
        let expires_s = key_use.expires_s;
        self.note(&key_use.key, self.lease(instance), Use { used_s, expires_s });
    }

    /// Releases an instance's key, which was last used at `used_s`. The calls that the instance has
    /// made are still carried out.
    pub(crate) fn end(&self, instance: u32, key_use: &KeyUse, used_s: u64) {
        let lease = self.lease(instance);
        self.port.epochs[instance as usize].store(0, SeqCst);
        self.note(&key_use.key, lease, Use { used_s, expires_s: key_use.expires_s });
        if self.store.has_waiters.load(SeqCst) {
            self.store.wake_dispatcher();
        }
    }

    fn note(&self, key: &Key, lease: Lease, key_use: Use) {
        if self.port.notes.push(Note { id: KeyId::of(key), lease, key_use }).is_err() {
            self.store.has_lost_notes.store(true, SeqCst);
        }
        if self.port.notes.len() >= MAX_NOTES / 16 {
            self.store.wake_dispatcher();
        }
    }

    /// Passes on a read or a write, which is checked on the store's thread.
    pub(crate) fn submit(&self, instance: u32, key_use: &KeyUse, call: Call) {
        let request = Request { call, lease: self.lease(instance), key_use: *key_use };
        let _ = self.port.requests.push(request);
        self.store.wake_dispatcher();
    }

    /// Takes back a `Call::long_answer`, since a worker may not free it.
    pub(crate) fn free(&self, long_answer: Vec<u8>) {
        let _ = self.port.spent.push(long_answer);
    }
}
