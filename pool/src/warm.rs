//! Keeps sandboxes ready for one chain on one worker.
//!
//! The worker takes, resets and reuses them. Making and destroying them can block, so a spawner
//! thread does that, and the two meet only in queues of fixed size.

use crate::pipeline::Pipeline;
use crate::sandbox::Error;
use crate::{Owner, Template};
use crossbeam_queue::ArrayQueue;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::Thread;

pub(crate) struct Supply {
    pub templates: Arc<[Template]>,
    /// Ordered and not yet in `made`.
    pub orders: AtomicUsize,
    pub made: ArrayQueue<Pipeline>,
    pub spent: ArrayQueue<Pipeline>,
    /// Made and not yet destroyed. The spawner holds it to the queues' size, so no push fails.
    pub existing: AtomicUsize,
    /// A thread is waiting for a guest on its behalf.
    pub is_busy: AtomicBool,
    /// Its pool is gone.
    pub is_closed: AtomicBool,
    /// The last try at an order failed.
    is_failing: AtomicBool,
    pub owner: Arc<dyn Owner>,
}

impl Supply {
    /// Tells the owner, and returns whether it was a success.
    pub fn reported(&self, result: Result<(), Error>) -> bool {
        let is_done = result.is_ok();
        self.is_failing.store(!is_done, SeqCst);
        self.owner.report(result);
        is_done
    }
}

pub struct WarmPool {
    pub(crate) supply: Arc<Supply>,
    spawner: Thread,
    /// The most recently used is last: its pages are still in the cache.
    ready: Vec<Pipeline>,
    /// The places in `ready` that `prime_one` has yet to look at.
    unprimed: Range<usize>,
    used: Vec<Pipeline>,
    /// Of those in `ready`.
    size: usize,
    /// Ordered and not yet in `ready`.
    expected: usize,
    /// The least that `ready` has held since `restart_low_water`.
    low_water: usize,
}

impl WarmPool {
    pub(crate) fn new(
        templates: Arc<[Template]>,
        capacity: usize,
        owner: Arc<dyn Owner>,
        spawner: Thread,
    ) -> Self {
        let supply = Supply {
            templates,
            orders: AtomicUsize::new(0),
            made: ArrayQueue::new(capacity),
            spent: ArrayQueue::new(capacity),
            existing: AtomicUsize::new(0),
            is_busy: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            is_failing: AtomicBool::new(false),
            owner,
        };
        Self {
            supply: Arc::new(supply),
            spawner,
            ready: Vec::with_capacity(capacity),
            unprimed: 0..0,
            used: Vec::with_capacity(capacity),
            size: 0,
            expected: 0,
            low_water: 0,
        }
    }

    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    /// Those that are ready, or only have to be reset.
    pub fn spare(&self) -> usize {
        self.ready.len() + self.used.len()
    }

    /// The guests' memory in those that are ready.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether the spawner cannot make sandboxes at present, as when the host is out of processes.
    pub fn is_failing(&self) -> bool {
        self.supply.is_failing.load(SeqCst)
    }

    /// Whether `collect` would find any.
    pub fn has_new(&self) -> bool {
        !self.supply.made.is_empty()
    }

    pub fn take(&mut self) -> Option<Pipeline> {
        loop {
            while self.ready.is_empty() && self.reset_one() {}
            let mut taken = self.ready.pop()?;
            self.size -= taken.size();
            self.low_water = self.low_water.min(self.ready.len());
            self.unprimed.end = self.unprimed.end.min(self.ready.len());
            if !taken.is_lost() {
                return Some(taken);
            }
            self.destroy(taken);
        }
    }

    /// Gives one new spare its first run, if its sandboxes left that to the worker's own thread, so
    /// that no client waits for it. The next to be taken comes first. Returns whether there was one.
    pub fn prime_one(&mut self) -> bool {
        self.unprimed.by_ref().rev().any(|place| self.ready[place].prime())
    }

    fn add(&mut self, pipeline: Pipeline) {
        self.size += pipeline.size();
        self.ready.push(pipeline);
    }

    /// Takes back sandboxes for `reset_one` to wipe.
    pub fn give_back(&mut self, pipeline: Pipeline) {
        self.used.push(pipeline);
    }

    pub fn destroy(&self, pipeline: Pipeline) {
        let _ = self.supply.spent.push(pipeline);
        self.spawner.unpark();
    }

    /// Returns whether there was one to reset.
    pub fn reset_one(&mut self) -> bool {
        let Some(mut pipeline) = self.used.pop() else { return false };
        if pipeline.recycle() {
            self.add(pipeline)
        } else {
            self.destroy(pipeline)
        }
        true
    }

    pub fn needs_reset(&self) -> bool {
        !self.used.is_empty()
    }

    /// Takes over what the spawner has made, and returns how many that was.
    pub fn collect(&mut self) -> usize {
        let expected = self.expected;
        while let Some(pipeline) = self.supply.made.pop() {
            self.expected -= 1;
            let first =
                if self.unprimed.is_empty() { self.ready.len() } else { self.unprimed.start };
            self.add(pipeline);
            self.unprimed = first..self.ready.len();
        }
        expected - self.expected
    }

    /// Has the spawner make what is missing to `target` spares.
    pub fn grow(&mut self, target: usize) {
        let missing = target.saturating_sub(self.spare() + self.expected);
        if missing > 0 {
            self.expected += missing;
            self.supply.orders.fetch_add(missing, SeqCst);
            self.spawner.unpark();
        }
    }

    /// Destroys up to this many spares at once, and has the spawner see whether the snapshots can go.
    pub fn shed(&mut self, count: usize) {
        for pipeline in self.ready.drain(..count.min(self.ready.len())) {
            self.size -= pipeline.size();
            let _ = self.supply.spent.push(pipeline);
        }
        let Range { start, end } = self.unprimed;
        self.unprimed = start.saturating_sub(count)..end.saturating_sub(count);
        self.low_water = self.low_water.min(self.ready.len());
        self.spawner.unpark();
    }

    /// The fewest spares that have been ready at any time since `restart_low_water`. That many have
    /// not been needed in that time.
    pub fn low_water(&self) -> usize {
        self.low_water
    }

    pub fn restart_low_water(&mut self) {
        self.low_water = self.ready.len();
    }
}

impl Drop for WarmPool {
    fn drop(&mut self) {
        self.collect();
        while let Some(pipeline) = self.ready.pop().or_else(|| self.used.pop()) {
            self.destroy(pipeline);
        }
        self.supply.is_closed.store(true, SeqCst);
        self.spawner.unpark();
    }
}
