//! Keeps sandboxes ready for one chain on one worker.
//!
//! The worker takes, resets and reuses them. Making and destroying them can block, so a keeper
//! thread does that, and the two meet only in queues of fixed size.

use crate::sandbox::Error;
use crate::{Sandbox, Template};
use crossbeam_queue::ArrayQueue;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

/// One sandbox for each of a chain's groups.
pub type Sandboxes = Box<[Box<dyn Sandbox>]>;

/// Sandboxes beyond the warm ones go once they have been unused for this long.
const LINGER_NS: u64 = 2_000_000_000;

const RETRY_AFTER: Duration = Duration::from_millis(200);

/// Destroying a virtual machine is mostly waiting for the kernel, so many go at once.
const MAX_DESTROYERS: usize = 32;

struct Supply {
    templates: Arc<[Template]>,
    /// Ordered and not yet in `made`.
    orders: AtomicUsize,
    made: ArrayQueue<Sandboxes>,
    spent: ArrayQueue<Sandboxes>,
    /// Made and not yet destroyed. The keeper holds it to the queues' size, so no push fails.
    existing: AtomicUsize,
    /// A thread is making a microVM for it.
    restoring: AtomicBool,
}

pub struct WarmPool {
    supply: Arc<Supply>,
    keeper: Thread,
    /// The most recently used is last: its pages are still in the cache.
    ready: Vec<Sandboxes>,
    used: Vec<Sandboxes>,
    /// Ordered and not yet in `ready`.
    expected: usize,
    /// The fewest spare sandboxes since `linger_until` was set.
    low_water: usize,
    linger_until: Option<u64>,
}

impl WarmPool {
    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    /// Whether `collect` would find any.
    pub fn has_new(&self) -> bool {
        !self.supply.made.is_empty()
    }

    pub fn take(&mut self) -> Option<Sandboxes> {
        while self.ready.is_empty() && self.reset_one() {}
        let taken = self.ready.pop();
        self.low_water = self.low_water.min(self.ready.len());
        taken
    }

    /// Takes back sandboxes for `reset_one` to wipe.
    pub fn give_back(&mut self, sandboxes: Sandboxes) {
        self.used.push(sandboxes);
    }

    pub fn destroy(&self, sandboxes: Sandboxes) {
        let _ = self.supply.spent.push(sandboxes);
        self.keeper.unpark();
    }

    /// Returns whether there was one to reset.
    pub fn reset_one(&mut self) -> bool {
        let Some(mut sandboxes) = self.used.pop() else { return false };
        if sandboxes.iter_mut().all(|sandbox| sandbox.recycle()) {
            self.ready.push(sandboxes);
        } else {
            self.destroy(sandboxes);
        }
        true
    }

    pub fn needs_reset(&self) -> bool {
        !self.used.is_empty()
    }

    /// Takes over what the keeper has made, and returns how many that was.
    pub fn collect(&mut self) -> usize {
        let expected = self.expected;
        while let Some(sandboxes) = self.supply.made.pop() {
            self.expected -= 1;
            self.ready.push(sandboxes);
        }
        expected - self.expected
    }

    /// Grows or shrinks toward `target` spare sandboxes. Returns when it wants to be called again.
    pub fn steer(&mut self, target: usize, now_ns: u64) -> Option<u64> {
        let missing = target.saturating_sub(self.ready.len() + self.used.len() + self.expected);
        if missing > 0 {
            self.expected += missing;
            self.supply.orders.fetch_add(missing, SeqCst);
            self.keeper.unpark();
        }
        if self.linger_until.is_some_and(|until| now_ns >= until) {
            self.linger_until = None;
            for sandboxes in self.ready.drain(..self.low_water.saturating_sub(target)) {
                let _ = self.supply.spent.push(sandboxes);
            }
            self.keeper.unpark();
        }
        if self.linger_until.is_none() && self.ready.len() > target {
            self.linger_until = Some(now_ns + LINGER_NS);
            self.low_water = self.ready.len();
        }
        self.linger_until
    }
}

impl Drop for WarmPool {
    fn drop(&mut self) {
        self.collect();
        while let Some(sandboxes) = self.ready.pop().or_else(|| self.used.pop()) {
            self.destroy(sandboxes);
        }
    }
}

/// Does the work on a thread of its own, if one can be had.
fn aside<'a>(scope: &'a thread::Scope<'a, '_>, work: impl FnOnce() + Clone + Send + 'a) {
    if thread::Builder::new().spawn_scoped(scope, work.clone()).is_err() {
        work();
    }
}

/// Makes and destroys the sandboxes of one worker.
pub struct Keeper {
    cpu: usize,
    supplies: Vec<Arc<Supply>>,
}

impl Keeper {
    pub fn new(cpu: usize) -> Self {
        Self { cpu, supplies: Vec::new() }
    }

    /// Adds a pool of at most `capacity` sandbox sets, with `warm` of them ready. Call this on the
    /// thread that will call `run`.
    pub fn pool(
        &mut self,
        templates: Arc<[Template]>,
        warm: usize,
        capacity: usize,
    ) -> Result<WarmPool, Error> {
        let supply = Arc::new(Supply {
            templates,
            orders: AtomicUsize::new(0),
            made: ArrayQueue::new(capacity),
            spent: ArrayQueue::new(capacity),
            existing: AtomicUsize::new(0),
            restoring: AtomicBool::new(false),
        });
        let mut ready = Vec::with_capacity(capacity);
        for _ in 0..warm {
            ready.push(self.make(&supply)?);
        }
        self.supplies.push(supply.clone());
        let used = Vec::with_capacity(capacity);
        Ok(WarmPool {
            supply,
            keeper: thread::current(),
            ready,
            used,
            expected: 0,
            low_water: 0,
            linger_until: None,
        })
    }

    fn make(&self, supply: &Supply) -> Result<Sandboxes, Error> {
        let sandboxes = supply.templates.iter().map(|template| template.sandbox(Some(self.cpu)));
        let sandboxes = sandboxes.collect::<Result<_, _>>()?;
        supply.existing.fetch_add(1, Relaxed);
        Ok(sandboxes)
    }

    /// Serves the pools in turn until `stop` is set, the thread is unparked and all that was spent
    /// is destroyed. After each try at an order, `report` gets the pool's index and the result.
    pub fn run(&self, stop: &AtomicBool, report: impl Fn(usize, Result<(), Error>) + Sync) {
        let destroyers = AtomicUsize::new(0);
        let fill = |index: usize, supply: &Supply| {
            let result = self.make(supply).map(|sandboxes| {
                supply.orders.fetch_sub(1, SeqCst);
                let _ = supply.made.push(sandboxes);
            });
            let is_made = result.is_ok();
            report(index, result);
            is_made
        };
        thread::scope(|scope| {
            loop {
                let stopping = stop.load(SeqCst);
                let spent: usize = self.supplies.iter().map(|supply| supply.spent.len()).sum();
                if stopping && spent == 0 {
                    return;
                }
                for _ in destroyers.load(SeqCst)..spent.min(MAX_DESTROYERS) {
                    let (keeper, destroyers) = (thread::current(), &destroyers);
                    destroyers.fetch_add(1, SeqCst);
                    let destroy = move || {
                        self.destroy_spent(&keeper);
                        destroyers.fetch_sub(1, SeqCst);
                        keeper.unpark();
                    };
                    aside(scope, destroy);
                }
                let (mut made, mut failed) = (false, false);
                for (index, supply) in self.supplies.iter().enumerate() {
                    let is_wanted = !(stopping || supply.restoring.load(SeqCst))
                        && supply.existing.load(SeqCst) < supply.made.capacity()
                        && supply.orders.load(SeqCst) > 0;
                    if is_wanted && supply.templates.iter().any(Template::is_micro_vm) {
                        // That waits for a guest, which must not hold up the other pools.
                        let keeper = thread::current();
                        supply.restoring.store(true, SeqCst);
                        let restore = move || {
                            if !fill(index, supply) {
                                thread::sleep(RETRY_AFTER);
                            }
                            supply.restoring.store(false, SeqCst);
                            keeper.unpark();
                        };
                        aside(scope, restore);
                    } else if is_wanted {
                        *(if fill(index, supply) { &mut made } else { &mut failed }) = true;
                    }
                }
                // Making a sandbox may have used up an unpark, so look again after any try.
                match (made, failed) {
                    (true, _) => {}
                    (false, true) => thread::sleep(RETRY_AFTER),
                    (false, false) => thread::park(),
                }
            }
        });
    }

    fn destroy_spent(&self, keeper: &Thread) {
        for supply in &self.supplies {
            while let Some(sandboxes) = supply.spent.pop() {
                drop(sandboxes);
                supply.existing.fetch_sub(1, SeqCst);
                keeper.unpark();
            }
        }
    }
}
