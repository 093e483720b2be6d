//! The thread that makes and destroys a worker's sandboxes.

mod backoff;

use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::warm::{Supply, WarmPool};
use crate::{Owner, Template};
use backoff::Backoff;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::Instant;

/// Destroying a virtual machine is mostly waiting for the kernel, so many go at once.
const MAX_DESTROYERS: usize = 32;

/// Does the work on a thread of its own, if one can be had.
fn spawn_or_run<'a>(scope: &'a thread::Scope<'a, '_>, work: impl FnOnce() + Clone + Send + 'a) {
    if thread::Builder::new().spawn_scoped(scope, work.clone()).is_err() {
        work();
    }
}

/// A pool, as its spawner sees it.
struct Entry {
    supply: Arc<Supply>,
    backoff: Mutex<Backoff>,
}

impl Entry {
    fn backoff(&self) -> MutexGuard<'_, Backoff> {
        self.backoff.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the owner how a try went, and puts the next try off if it failed.
    fn report(&self, result: Result<(), Error>) {
        match self.supply.reported(result) {
            true => self.backoff().succeed(),
            false => self.backoff().fail(Instant::now()),
        }
    }
}

pub struct Spawner {
    cpu: usize,
    thread: OnceLock<Thread>,
    entries: Mutex<Arc<Vec<Arc<Entry>>>>,
}

impl Spawner {
    pub fn new(cpu: usize) -> Self {
        Self { cpu, thread: OnceLock::new(), entries: Mutex::default() }
    }

    fn entries(&self) -> MutexGuard<'_, Arc<Vec<Arc<Entry>>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds an empty pool of at most `capacity` sandbox sets. Waits until a thread has called `run`.
    pub fn pool(
        &self,
        templates: Arc<[Template]>,
        capacity: usize,
        owner: Arc<dyn Owner>,
    ) -> WarmPool {
        let pool = WarmPool::new(templates, capacity, owner, self.thread.wait().clone());
        let entry = Entry { supply: pool.supply.clone(), backoff: Mutex::default() };
        Arc::make_mut(&mut self.entries()).push(Arc::new(entry));
        pool
    }

    fn fill(&self, supply: &Supply) -> Result<(), Error> {
        let pipeline = Pipeline::new(&supply.templates, Some(self.cpu))?;
        supply.existing.fetch_add(1, Relaxed);
        let _ = supply.made.push(pipeline);
        supply.orders.fetch_sub(1, SeqCst);
        Ok(())
    }

    /// The pools that are still in use, or have sandboxes left to destroy.
    fn sweep(&self) -> Arc<Vec<Arc<Entry>>> {
        let mut entries = self.entries();
        let is_closed = |supply: &Supply| supply.is_closed.load(SeqCst);
        if entries.iter().any(|entry| is_closed(&entry.supply)) {
            Arc::make_mut(&mut entries).retain(|entry| {
                let supply = &entry.supply;
                let is_needed = !is_closed(supply) || supply.is_busy.load(SeqCst);
                while let Some(late) = is_closed(supply).then(|| supply.made.pop()).flatten() {
                    let _ = supply.spent.push(late);
                }
                is_needed || supply.existing.load(SeqCst) > 0
            });
        }
        entries.clone()
    }

    /// Serves the pools in turn until `stop` is set, the thread is unparked and all that was spent
    /// is destroyed.
    pub fn run(&self, stop: &AtomicBool) {
        let spawner = self.thread.get_or_init(thread::current);
        let destroyers = &AtomicUsize::new(0);
        thread::scope(|scope| {
            loop {
                let stopping = stop.load(SeqCst);
                let entries = self.sweep();
                let spent: usize = entries.iter().map(|entry| entry.supply.spent.len()).sum();
                if stopping && spent == 0 {
                    return;
                }
                for _ in destroyers.load(SeqCst)..spent.min(MAX_DESTROYERS) {
                    destroyers.fetch_add(1, SeqCst);
                    let entries = entries.clone();
                    let destroy = move || {
                        destroy_spent(&entries, spawner);
                        destroyers.fetch_sub(1, SeqCst);
                        spawner.unpark();
                    };
                    spawn_or_run(scope, destroy);
                }
                let (mut has_tried, mut next_retry) = (false, None::<Instant>);
                for entry in entries.iter() {
                    let supply = &entry.supply;
                    let is_wanted = supply.orders.load(SeqCst) > 0
                        && !(stopping
                            || supply.is_closed.load(SeqCst)
                            || supply.is_busy.load(SeqCst))
                        && supply.existing.load(SeqCst) < supply.made.capacity();
                    if is_wanted && let Some(due) = entry.backoff().wait_until(Instant::now()) {
                        next_retry = Some(next_retry.map_or(due, |next| next.min(due)));
                        continue;
                    }
                    let lacks_snapshot =
                        is_wanted && supply.templates.iter().any(Template::lacks_snapshot);
                    if lacks_snapshot
                        || is_wanted && supply.templates.iter().any(Template::is_micro_vm)
                    {
                        // That waits for a guest, which must not hold up the other pools.
                        supply.is_busy.store(true, SeqCst);
                        let entry = entry.clone();
                        let restore = move || {
                            let supply = &entry.supply;
                            entry.report(match lacks_snapshot {
                                true => {
                                    supply.templates.iter().try_for_each(Template::retake_snapshot)
                                }
                                false => self.fill(supply),
                            });
                            supply.is_busy.store(false, SeqCst);
                            spawner.unpark();
                        };
                        spawn_or_run(scope, restore);
                    } else if is_wanted {
                        entry.report(self.fill(supply));
                        has_tried = true;
                    } else if supply.existing.load(SeqCst) == 0 {
                        supply.templates.iter().for_each(|it| {
                            it.release_snapshot(|| supply.owner.may_release_snapshots())
                        });
                    }
                }
                drop(entries);
                // Making a sandbox may have used up an unpark, so look again after any try.
                match (has_tried, next_retry) {
                    (true, _) => {}
                    (false, Some(due)) => {
                        thread::park_timeout(due.saturating_duration_since(Instant::now()));
                    }
                    (false, None) => thread::park(),
                }
            }
        });
    }
}

fn destroy_spent(entries: &[Arc<Entry>], spawner: &Thread) {
    for supply in entries.iter().map(|entry| &entry.supply) {
        while let Some(pipeline) = supply.spent.pop() {
            drop(pipeline);
            supply.existing.fetch_sub(1, SeqCst);
            spawner.unpark();
        }
    }
}
