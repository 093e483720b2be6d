//! The spawner: the thread that makes and destroys one worker's sandboxes, because both can block.
//!
//! Each of the worker's warm pools shares a pair of queues and a count of *orders* (spares that it
//! wants made) with the spawner, and wakes the spawner after a change. "Park" in this file is
//! `thread::park`, and has nothing to do with parked instances. The spawner serves the warm pools
//! round-robin, one pipeline (an instance's set of sandboxes) at a time. Work that waits for a
//! guest or for the kernel goes to short-lived helper threads.

mod backoff;

use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::warm_pool::{SharedPool, WarmPool};
use crate::{Owner, Template};
use backoff::Backoff;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Scope, Thread};
use std::time::Instant;

/// The most threads that destroy sandboxes at once. Destroying a virtual machine is mostly waiting
/// for the kernel, so it pays to do many in parallel.
const MAX_DESTROYERS: usize = 32;

/// Runs `work` on a new thread, or on this one if no thread can be started.
fn spawn_or_run<'a>(scope: &'a Scope<'a, '_>, work: impl FnOnce() + Clone + Send + 'a) {
    if thread::Builder::new().spawn_scoped(scope, work.clone()).is_err() {
        work();
    }
}

/// The spawner's record of one warm pool.
struct Entry {
    shared: Arc<SharedPool>,
    backoff: Mutex<Backoff>,
}

impl Entry {
    fn backoff(&self) -> MutexGuard<'_, Backoff> {
        self.backoff.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the warm pool's owner how an attempt went, and backs off if it failed.
    fn report(&self, result: Result<(), Error>) {
        let has_succeeded = self.shared.report_attempt(result);
        if has_succeeded {
            self.backoff().succeed();
        } else {
            self.backoff().fail(Instant::now());
        }
    }

    /// Whether the warm pool has ordered a pipeline that the spawner is free to start on.
    fn has_open_order(&self) -> bool {
        let shared = &self.shared;
        shared.orders.load(SeqCst) > 0
            && !shared.is_closed.load(SeqCst)
            && !shared.is_busy.load(SeqCst)
            && shared.existing.load(SeqCst) < shared.made.capacity()
    }

    /// Frees the chain's snapshots if the warm pool has no sandboxes, and its owner agrees.
    fn release_unused_snapshots(&self) {
        let shared = &self.shared;
        if shared.existing.load(SeqCst) == 0 {
            for template in shared.templates.iter() {
                template.release_snapshot(|| shared.owner.may_release_snapshots());
            }
        }
    }
}

/// Makes and destroys the sandboxes of one worker's warm pools, on the thread that calls `run`.
pub struct Spawner {
    /// The worker's CPU, to which its sandboxes are pinned.
    cpu: usize,
    thread: OnceLock<Thread>,
    /// Copy-on-write, so that the spawner's threads hold no lock while they work through the list.
    entries: Mutex<Arc<Vec<Arc<Entry>>>>,
}

impl Spawner {
    pub fn new(cpu: usize) -> Self {
        Self { cpu, thread: OnceLock::new(), entries: Mutex::default() }
    }

    fn entries(&self) -> MutexGuard<'_, Arc<Vec<Arc<Entry>>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds an empty warm pool of at most `capacity` pipelines. Blocks until a thread has called
    /// `run`.
    pub fn pool(
        &self,
        templates: Arc<[Template]>,
        capacity: usize,
        owner: Arc<dyn Owner>,
    ) -> WarmPool {
        let pool = WarmPool::new(templates, capacity, owner, self.thread.wait().clone());
        let entry = Entry { shared: pool.shared.clone(), backoff: Mutex::default() };
        Arc::make_mut(&mut self.entries()).push(Arc::new(entry));
        pool
    }

    /// Fills one of a warm pool's orders.
    fn make_pipeline(&self, shared: &SharedPool) -> Result<(), Error> {
        let pipeline = Pipeline::new(&shared.templates, Some(self.cpu))?;
        shared.existing.fetch_add(1, Relaxed);
        let _ = shared.made.push(pipeline);
        shared.orders.fetch_sub(1, SeqCst);
        Ok(())
    }

    /// Removes each closed warm pool that has no sandboxes left, and returns the others.
    fn prune_closed_pools(&self) -> Arc<Vec<Arc<Entry>>> {
        let mut entries = self.entries();
        let is_closed = |shared: &SharedPool| shared.is_closed.load(SeqCst);
        if entries.iter().any(|entry| is_closed(&entry.shared)) {
            Arc::make_mut(&mut entries).retain(|entry| {
                let shared = &entry.shared;
                let is_in_use = !is_closed(shared) || shared.is_busy.load(SeqCst);
                // Nothing will collect a pipeline that was finished after its warm pool closed.
                while is_closed(shared)
                    && let Some(pipeline) = shared.made.pop()
                {
                    let _ = shared.spent.push(pipeline);
                }
                is_in_use || shared.existing.load(SeqCst) > 0
            });
        }
        entries.clone()
    }

    /// Serves the warm pools until `stop` is set and every discarded pipeline is destroyed. After
    /// setting `stop`, unpark the thread.
    pub fn run(&self, stop: &AtomicBool) {
        let spawner = self.thread.get_or_init(thread::current);
        let destroyers = &AtomicUsize::new(0);
        thread::scope(|scope| {
            loop {
                let stopping = stop.load(SeqCst);
                let entries = self.prune_closed_pools();
                let spent: usize = entries.iter().map(|entry| entry.shared.spent.len()).sum();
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
                let mut has_tried = false;
                let mut next_retry: Option<Instant> = None;
                for entry in entries.iter() {
                    if stopping || !entry.has_open_order() {
                        entry.release_unused_snapshots();
                    } else if let Some(due) = entry.backoff().wait_until(Instant::now()) {
                        next_retry = Some(next_retry.map_or(due, |next| next.min(due)));
                    } else {
                        has_tried |= self.serve_order(entry, scope, spawner) == Served::Inline;
                    }
                }
                drop(entries);
                if has_tried {
                    // Making a sandbox may have consumed an unpark, so look again before parking.
                    continue;
                }
                match next_retry {
                    Some(due) => {
                        thread::park_timeout(due.saturating_duration_since(Instant::now()))
                    }
                    None => thread::park(),
                }
            }
        });
    }

    /// Takes one step on a warm pool's order: retakes its snapshots if they were released, or else
    /// makes a pipeline.
    fn serve_order<'a>(
        &'a self,
        entry: &Arc<Entry>,
        scope: &'a Scope<'a, '_>,
        spawner: &'a Thread,
    ) -> Served {
        let shared = &entry.shared;
        let lacks_snapshot = shared.templates.iter().any(Template::lacks_snapshot);
        if !lacks_snapshot && !shared.templates.iter().any(Template::is_micro_vm) {
            entry.report(self.make_pipeline(shared));
            return Served::Inline;
        }
        // Running init and restoring a microVM both wait for a guest, which must not hold up the
        // other warm pools.
        shared.is_busy.store(true, SeqCst);
        let entry = entry.clone();
        spawn_or_run(scope, move || {
            let shared = &entry.shared;
            let result = if lacks_snapshot {
                shared.templates.iter().try_for_each(Template::retake_snapshot)
            } else {
                self.make_pipeline(shared)
            };
            entry.report(result);
            shared.is_busy.store(false, SeqCst);
            spawner.unpark();
        });
        Served::ByHelper
    }
}

/// Which thread worked on an order.
#[derive(PartialEq)]
enum Served {
    /// The spawner's own, which has finished.
    Inline,
    /// A helper thread, which unparks the spawner when it finishes.
    ByHelper,
}

/// Destroys every pipeline that the warm pools have discarded.
fn destroy_spent(entries: &[Arc<Entry>], spawner: &Thread) {
    for shared in entries.iter().map(|entry| &entry.shared) {
        while let Some(pipeline) = shared.spent.pop() {
            drop(pipeline);
            shared.existing.fetch_sub(1, SeqCst);
            spawner.unpark();
        }
    }
}
