//! The thread that makes and destroys a worker's sandboxes.

use crate::Template;
use crate::pipeline::Pipeline;
use crate::sandbox::Error;
use crate::warm::{Supply, WarmPool};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;

const RETRY_AFTER: Duration = Duration::from_millis(200);

/// Destroying a virtual machine is mostly waiting for the kernel, so many go at once.
const MAX_DESTROYERS: usize = 32;

/// Does the work on a thread of its own, if one can be had.
fn aside<'a>(scope: &'a thread::Scope<'a, '_>, work: impl FnOnce() + Clone + Send + 'a) {
    if thread::Builder::new().spawn_scoped(scope, work.clone()).is_err() {
        work();
    }
}

/// Whom a pool is for. The keeper's threads call it.
pub trait Owner: Send + Sync {
    /// After each try at an order.
    fn report(&self, result: Result<(), Error>);
    /// Whether the pool's snapshots are to go, once it has no sandboxes.
    fn may_forget(&self) -> bool;
}

pub struct Keeper {
    cpu: usize,
    thread: OnceLock<Thread>,
    supplies: Mutex<Arc<Vec<Arc<Supply>>>>,
}

impl Keeper {
    pub fn new(cpu: usize) -> Self {
        Self { cpu, thread: OnceLock::new(), supplies: Mutex::default() }
    }

    fn supplies(&self) -> MutexGuard<'_, Arc<Vec<Arc<Supply>>>> {
        self.supplies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds an empty pool of at most `capacity` sandbox sets. Waits until a thread has called `run`.
    pub fn pool(
        &self,
        templates: Arc<[Template]>,
        capacity: usize,
        owner: Arc<dyn Owner>,
    ) -> WarmPool {
        let pool = WarmPool::new(templates, capacity, owner, self.thread.wait().clone());
        Arc::make_mut(&mut self.supplies()).push(pool.supply.clone());
        pool
    }

    /// Returns whether it made one.
    fn fill(&self, supply: &Supply) -> bool {
        supply.reported(Pipeline::new(&supply.templates, Some(self.cpu)).map(|pipeline| {
            supply.existing.fetch_add(1, Relaxed);
            let _ = supply.made.push(pipeline);
            supply.orders.fetch_sub(1, SeqCst);
        }))
    }

    /// The supplies that are still in use, or have sandboxes left to destroy.
    fn sweep(&self) -> Arc<Vec<Arc<Supply>>> {
        let mut supplies = self.supplies();
        let is_closed = |supply: &Supply| supply.is_closed.load(SeqCst);
        if supplies.iter().any(|supply| is_closed(supply)) {
            Arc::make_mut(&mut supplies).retain(|supply| {
                let is_needed = !is_closed(supply) || supply.is_busy.load(SeqCst);
                while let Some(late) = is_closed(supply).then(|| supply.made.pop()).flatten() {
                    let _ = supply.spent.push(late);
                }
                is_needed || supply.existing.load(SeqCst) > 0
            });
        }
        supplies.clone()
    }

    /// Serves the pools in turn until `stop` is set, the thread is unparked and all that was spent
    /// is destroyed.
    pub fn run(&self, stop: &AtomicBool) {
        let keeper = self.thread.get_or_init(thread::current);
        let destroyers = &AtomicUsize::new(0);
        thread::scope(|scope| {
            loop {
                let stopping = stop.load(SeqCst);
                let supplies = self.sweep();
                let spent: usize = supplies.iter().map(|supply| supply.spent.len()).sum();
                if stopping && spent == 0 {
                    return;
                }
                for _ in destroyers.load(SeqCst)..spent.min(MAX_DESTROYERS) {
                    destroyers.fetch_add(1, SeqCst);
                    let supplies = supplies.clone();
                    let destroy = move || {
                        destroy_spent(&supplies, keeper);
                        destroyers.fetch_sub(1, SeqCst);
                        keeper.unpark();
                    };
                    aside(scope, destroy);
                }
                let (mut made, mut failed) = (false, false);
                for supply in supplies.iter() {
                    let is_wanted = supply.orders.load(SeqCst) > 0
                        && !(stopping
                            || supply.is_closed.load(SeqCst)
                            || supply.is_busy.load(SeqCst))
                        && supply.existing.load(SeqCst) < supply.made.capacity();
                    let is_forgotten =
                        is_wanted && supply.templates.iter().any(Template::is_forgotten);
                    if is_forgotten
                        || is_wanted && supply.templates.iter().any(Template::is_micro_vm)
                    {
                        // That waits for a guest, which must not hold up the other pools.
                        let supply = supply.clone();
                        supply.is_busy.store(true, SeqCst);
                        let restore = move || {
                            let recall = || supply.templates.iter().try_for_each(Template::recall);
                            if !(if is_forgotten {
                                supply.reported(recall())
                            } else {
                                self.fill(&supply)
                            }) {
                                thread::sleep(RETRY_AFTER);
                            }
                            supply.is_busy.store(false, SeqCst);
                            keeper.unpark();
                        };
                        aside(scope, restore);
                    } else if is_wanted {
                        *(if self.fill(supply) { &mut made } else { &mut failed }) = true;
                    } else if supply.existing.load(SeqCst) == 0 {
                        supply
                            .templates
                            .iter()
                            .for_each(|it| it.forget(|| supply.owner.may_forget()));
                    }
                }
                drop(supplies);
                // Making a sandbox may have used up an unpark, so look again after any try.
                match (made, failed) {
                    (true, _) => {}
                    (false, true) => thread::sleep(RETRY_AFTER),
                    (false, false) => thread::park(),
                }
            }
        });
    }
}

fn destroy_spent(supplies: &[Arc<Supply>], keeper: &Thread) {
    for supply in supplies {
        while let Some(pipeline) = supply.spent.pop() {
            drop(pipeline);
            supply.existing.fetch_sub(1, SeqCst);
            keeper.unpark();
        }
    }
}
