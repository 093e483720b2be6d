//! The threads that serve stores. They come in pairs: a `storage` thread that dispatches, and a
//! `commit` thread that waits for the disk. Past `MAX_PAIRS` stores, a pair serves several in turn.

use super::lock;
use super::store::Store;
use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockWriteGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const MAX_PAIRS: usize = 8;
const MAX_PARALLEL: usize = 16;
/// How often a store is looked at without being woken: for notes, overdue holders and upkeep.
const TICK: Duration = Duration::from_millis(500);

type StoreList = Arc<RwLock<Vec<Arc<Store>>>>;

pub(super) struct Threads {
    pub dispatcher: Thread,
    pub committer: Thread,
    stores: StoreList,
}

impl Threads {
    /// The pair for a new store, which is added to `pairs` if it is new.
    pub(super) fn choose(pairs: &mut Vec<Arc<Self>>) -> io::Result<Arc<Self>> {
        let load = |pair: &Self| pair.stores.read().unwrap_or_else(PoisonError::into_inner).len();
        let least_busy = pairs.iter().min_by_key(|pair| load(pair)).cloned();
        match least_busy {
            Some(pair) if load(&pair) == 0 || pairs.len() == MAX_PAIRS => Ok(pair),
            _ => match Self::start() {
                Ok(pair) => {
                    pairs.push(pair.clone());
                    Ok(pair)
                }
                Err(error) => least_busy.ok_or(error),
            },
        }
    }

    fn start() -> io::Result<Arc<Self>> {
        let stores = StoreList::default();
        let dispatcher = spawn("storage", &stores, |store, is_tick| {
            if store.needs_dispatch.swap(false, SeqCst) || is_tick {
                store.dispatch();
            }
        })?;
        let committer = spawn("commit", &stores, |store, is_tick| {
            store.needs_upkeep.fetch_or(is_tick, SeqCst);
            if store.needs_commit.swap(false, SeqCst) || is_tick {
                store.commit(is_tick);
            }
        })?;
        Ok(Arc::new(Self { dispatcher, committer, stores }))
    }

    /// The stores that the pair serves. Neither thread is at work while the guard is held.
    pub(super) fn stores(&self) -> RwLockWriteGuard<'_, Vec<Arc<Store>>> {
        self.stores.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Maps `items` on several threads, for work that mostly waits. The results are in order.
pub(super) fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(BTreeMap::new());
    let run = || {
        loop {
            let index = next.fetch_add(1, SeqCst);
            let Some(item) = items.get(index) else { break };
            let result = work(item);
            lock(&results).insert(index, result);
        }
    };
    thread::scope(|scope| {
        for _ in 1..items.len().min(MAX_PARALLEL) {
            // This thread does the share of any that cannot be started.
            let _ = thread::Builder::new().name("storage".into()).spawn_scoped(scope, run);
        }
        run();
    });
    results.into_inner().unwrap_or_else(PoisonError::into_inner).into_values().collect()
}

/// Starts a thread that calls `serve` for each store whenever it is unparked, and at each tick. It
/// ends once its `Threads` is gone.
fn spawn(name: &str, stores: &StoreList, serve: fn(&Arc<Store>, bool)) -> io::Result<Thread> {
    let stores = Arc::downgrade(stores);
    let handle = thread::Builder::new().name(name.into()).spawn(move || {
        let mut next_tick = Instant::now() + TICK;
        while let Some(stores) = stores.upgrade() {
            let is_tick = Instant::now() >= next_tick;
            if is_tick {
                next_tick = Instant::now() + TICK;
            }
            for store in stores.read().unwrap_or_else(PoisonError::into_inner).iter() {
                serve(store, is_tick);
            }
            thread::park_timeout(next_tick.saturating_duration_since(Instant::now()));
        }
    })?;
    Ok(handle.thread().clone())
}
