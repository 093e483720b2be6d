//! The thread that makes and destroys a worker's sandboxes.

use crate::Template;
use crate::pipeline::Pipeline;
use crate::sandbox::Error;
use crate::warm::{Supply, WarmPool};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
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
        let mut pool = WarmPool::new(templates, capacity);
        for _ in 0..warm {
            pool.add(self.make(&pool.supply)?);
        }
        self.supplies.push(pool.supply.clone());
        Ok(pool)
    }

    fn make(&self, supply: &Supply) -> Result<Pipeline, Error> {
        let pipeline = Pipeline::new(&supply.templates, Some(self.cpu))?;
        supply.existing.fetch_add(1, Relaxed);
        Ok(pipeline)
    }

    /// Serves the pools in turn until `stop` is set, the thread is unparked and all that was spent
    /// is destroyed. After each try at an order, `report` gets the pool's index and the result.
    /// `may_forget` says whether that pool's snapshots are to go, once it has no sandboxes.
    pub fn run(
        &self,
        stop: &AtomicBool,
        may_forget: impl Fn(usize) -> bool,
        report: impl Fn(usize, Result<(), Error>) + Sync,
    ) {
        let destroyers = AtomicUsize::new(0);
        let reported = |index: usize, result: Result<(), Error>| {
            let is_done = result.is_ok();
            report(index, result);
            is_done
        };
        let fill = |supply: &Supply| {
            let _ = supply.made.push(self.make(supply)?);
            supply.orders.fetch_sub(1, SeqCst);
            Ok(())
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
                    let is_wanted = !(stopping || supply.is_busy.load(SeqCst))
                        && supply.existing.load(SeqCst) < supply.made.capacity()
                        && supply.orders.load(SeqCst) > 0;
                    let is_forgotten =
                        is_wanted && supply.templates.iter().any(Template::is_forgotten);
                    if is_forgotten
                        || is_wanted && supply.templates.iter().any(Template::is_micro_vm)
                    {
                        // That waits for a guest, which must not hold up the other pools.
                        let keeper = thread::current();
                        supply.is_busy.store(true, SeqCst);
                        let restore = move || {
                            let result = match is_forgotten {
                                true => supply.templates.iter().try_for_each(Template::recall),
                                false => fill(supply),
                            };
                            if !reported(index, result) {
                                thread::sleep(RETRY_AFTER);
                            }
                            supply.is_busy.store(false, SeqCst);
                            keeper.unpark();
                        };
                        aside(scope, restore);
                    } else if is_wanted {
                        *(if reported(index, fill(supply)) { &mut made } else { &mut failed }) =
                            true;
                    } else if supply.existing.load(SeqCst) == 0 {
                        supply.templates.iter().for_each(|it| it.forget(|| may_forget(index)));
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
            while let Some(pipeline) = supply.spent.pop() {
                drop(pipeline);
                supply.existing.fetch_sub(1, SeqCst);
                keeper.unpark();
            }
        }
    }
}
