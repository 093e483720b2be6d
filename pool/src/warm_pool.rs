//! The warm pool: the spare sandboxes of one chain on one worker. A *spare* is a whole `Pipeline`:
//! a sandbox for each of the chain's groups. To *reset* a spare is to copy the snapshot back into
//! its memory.
//!
//! The worker takes, resets and reuses spares, and decides how many there are to be. Making and
//! destroying them can block, so the spawner thread does that. The two meet only in `SharedPool`.

use crate::pipeline::{NEVER, Pipeline};
use crate::sandbox::Error;
use crate::slice::{Slice, Stop};
use crate::{Owner, Template};
use crossbeam_queue::ArrayQueue;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::Thread;

/// A spare that has kept more bytes of its clients' pages than this, for each group, is *large*.
const LARGE_SPARE_SIZE: usize = 1 << 20;
/// A large spare is destroyed once it has gone unused for this long, or at most twice this.
const LARGE_SPARE_LINGER_NS: u64 = 2_000_000_000;

/// The part of a warm pool that the worker and the spawner both use.
pub(crate) struct SharedPool {
    pub templates: Arc<[Template]>,
    /// How many spares the worker has ordered and the spawner has not yet made.
    pub orders: AtomicUsize,
    /// New spares on their way to the worker.
    pub made: ArrayQueue<Pipeline>,
    /// Pipelines on their way to the spawner, to be destroyed.
    pub spent: ArrayQueue<Pipeline>,
    /// How many pipelines have been made and not yet destroyed. The spawner keeps this within the
    /// queues' capacity, so no push fails.
    pub existing: AtomicUsize,
    /// One of the spawner's threads is restoring a microVM or retaking a snapshot for this pool.
    pub is_busy: AtomicBool,
    /// The `WarmPool` has been dropped.
    pub is_closed: AtomicBool,
    /// The spawner's last attempt to make a spare failed.
    is_failing: AtomicBool,
    pub owner: Arc<dyn Owner>,
}

impl SharedPool {
    /// Sends a pipeline to the spawner to be destroyed, or to `doomed` if it is large.
    fn discard(&self, pipeline: Pipeline, doomed: &mut Vec<Pipeline>) {
        if is_large(&pipeline) {
            doomed.push(pipeline);
        } else {
            let _ = self.spent.push(pipeline);
        }
    }

    /// Records the result of an attempt to make a spare, and tells the owner. Returns whether it
    /// succeeded.
    pub fn report_attempt(&self, result: Result<(), Error>) -> bool {
        let has_succeeded = result.is_ok();
        self.is_failing.store(!has_succeeded, SeqCst);
        self.owner.report(result);
        has_succeeded
    }
}

/// The worker's side of a warm pool. No method allocates or blocks.
pub struct WarmPool {
    pub(crate) shared: Arc<SharedPool>,
    spawner: Thread,
    /// A stack of spares that equal the snapshot. The one on top was used last, so its pages are
    /// most likely to be in the cache.
    ready: Vec<Pipeline>,
    /// The indices in `ready` that `prime_one` has yet to look at.
    unprimed: Range<usize>,
    /// Spares that have served an instance, and have not been reset yet. The last is reset next.
    used: VecDeque<Pipeline>,
    /// Large pipelines that are to be destroyed, once their memory has been freed in slices. If the
    /// spawner freed it, Linux could keep the worker from its core for milliseconds at a time.
    doomed: Vec<Pipeline>,
    /// The bytes of guest memory in `ready` and `used`.
    size: usize,
    /// How many spares have been ordered and not yet collected.
    expected: usize,
    /// The least that `ready` has held since `restart_low_water`.
    low_water: usize,
    /// Whether `ready` may hold a large spare.
    may_have_large: bool,
    /// When `shed_large` next acts, or `NEVER`; and the least that `ready` has held since it last did.
    large_due_ns: u64,
    large_low_water: usize,
}

impl WarmPool {
    pub(crate) fn new(
        templates: Arc<[Template]>,
        capacity: usize,
        owner: Arc<dyn Owner>,
        spawner: Thread,
    ) -> Self {
        // MicroVMs that a reload hands over come on top of those that the spawner has made.
        let adopted = if templates.iter().any(Template::is_micro_vm) { capacity } else { 0 };
        let shared = SharedPool {
            templates,
            orders: AtomicUsize::new(0),
            made: ArrayQueue::new(capacity),
            spent: ArrayQueue::new(capacity + adopted),
            existing: AtomicUsize::new(0),
            is_busy: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            is_failing: AtomicBool::new(false),
            owner,
        };
        Self {
            shared: Arc::new(shared),
            spawner,
            ready: Vec::with_capacity(capacity),
            unprimed: 0..0,
            used: VecDeque::with_capacity(capacity),
            doomed: Vec::with_capacity(capacity),
            size: 0,
            expected: 0,
            low_water: 0,
            may_have_large: false,
            large_due_ns: NEVER,
            large_low_water: 0,
        }
    }

    /// How many spares can be taken without a reset.
    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    /// How many spares are ready, or only have to be reset.
    pub fn spare(&self) -> usize {
        self.ready.len() + self.used.len()
    }

    /// The bytes of guest memory in the spares.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether the spawner cannot make sandboxes at present, as when the host is out of processes.
    pub fn is_failing(&self) -> bool {
        self.shared.is_failing.load(SeqCst)
    }

    /// Whether the spawner has made spares that `collect` has not taken over.
    pub fn has_new(&self) -> bool {
        !self.shared.made.is_empty()
    }

    /// Takes a spare, resetting a used one if none is ready and one slice is enough. A spare whose
    /// sandbox has died is skipped.
    pub fn take(&mut self) -> Option<Pipeline> {
        let mut slice = Slice::default();
        loop {
            while self.ready.is_empty() && self.reset_within(&mut slice) {}
            let mut taken = self.ready.pop()?;
            self.size -= taken.size();
            self.note_low_water();
            self.unprimed.end = self.unprimed.end.min(self.ready.len());
            if !taken.is_lost() {
                return Some(taken);
            }
            self.destroy(taken);
        }
    }

    /// Gives one new spare its first run, so that no client waits for that. Only `kvm` on kernels
    /// before Linux 6.13 leaves this run to the worker's own thread. The spare that will be taken
    /// next comes first. Returns whether any spare needed it.
    pub fn prime_one(&mut self) -> bool {
        self.unprimed.by_ref().rev().any(|index| self.ready[index].prime())
    }

    fn add(&mut self, pipeline: Pipeline) {
        self.size += pipeline.size();
        self.may_have_large |= is_large(&pipeline);
        self.ready.push(pipeline);
    }

    /// Counts a pipeline that has come from the daemon before, as if `take` had given it.
    pub fn count_adopted(&mut self) {
        self.shared.existing.fetch_add(1, SeqCst);
    }

    /// Takes back sandboxes for `reset_one` to wipe.
    pub fn give_back(&mut self, pipeline: Pipeline) {
        self.size += pipeline.size();
        self.used.push_back(pipeline);
    }

    /// Has the spawner destroy sandboxes that cannot be reused.
    pub fn destroy(&mut self, pipeline: Pipeline) {
        self.shared.discard(pipeline, &mut self.doomed);
        self.spawner.unpark();
    }

    /// Does one slice of freeing a large pipeline that is to be destroyed.
    pub fn free_one(&mut self) {
        let Some(mut pipeline) = self.doomed.pop() else { return };
        if pipeline.free_memory(&mut Slice::default()) == Err(Stop::SliceEnded) {
            self.doomed.push(pipeline);
        } else {
            let _ = self.shared.spent.push(pipeline);
            self.spawner.unpark();
        }
    }

    /// Does one slice of resetting a used spare, and destroys a spare that cannot be reset.
    pub fn reset_one(&mut self) {
        self.reset_within(&mut Slice::default());
    }

    /// Returns whether a used spare was finished with.
    fn reset_within(&mut self, slice: &mut Slice) -> bool {
        let Some(mut pipeline) = self.used.pop_back() else { return false };
        self.size -= pipeline.size();
        match pipeline.recycle(slice) {
            Ok(()) => self.add(pipeline),
            Err(Stop::Failed) => self.destroy(pipeline),
            Err(Stop::SliceEnded) => {
                // The others go first, since they may be quick.
                self.size += pipeline.size();
                self.used.push_front(pipeline);
                return false;
            }
        }
        true
    }

    /// Whether `reset_one` or `free_one` has anything to do.
    pub fn has_work(&self) -> bool {
        !self.used.is_empty() || !self.doomed.is_empty()
    }

    /// Takes over the spares that the spawner has made, and returns how many there were.
    pub fn collect(&mut self) -> usize {
        let mut collected = 0;
        while let Some(pipeline) = self.shared.made.pop() {
            collected += 1;
            let first =
                if self.unprimed.is_empty() { self.ready.len() } else { self.unprimed.start };
            self.add(pipeline);
            self.unprimed = first..self.ready.len();
        }
        self.expected -= collected;
        collected
    }

    /// Orders as many spares as are missing to `target`, counting those that are on order already.
    pub fn grow(&mut self, target: usize) {
        let missing = target.saturating_sub(self.spare() + self.expected);
        if missing > 0 {
            self.expected += missing;
            self.shared.orders.fetch_add(missing, SeqCst);
            self.spawner.unpark();
        }
    }

    /// Destroys up to `count` ready spares, the least recently used first. The spawner then also
    /// checks whether the snapshots can be released.
    pub fn shed(&mut self, count: usize) {
        for pipeline in self.ready.drain(..count.min(self.ready.len())) {
            self.size -= pipeline.size();
            self.shared.discard(pipeline, &mut self.doomed);
        }
        let Range { start, end } = self.unprimed;
        self.unprimed = start.saturating_sub(count)..end.saturating_sub(count);
        self.note_low_water();
        self.spawner.unpark();
    }

    /// Destroys the large spares that no client has needed for a while, since a spare gives up pages
    /// only as clients use it. Returns when to call this again, or `NEVER`.
    pub fn shed_large(&mut self, now_ns: u64) -> u64 {
        if now_ns >= self.large_due_ns {
            for pipeline in self.ready.extract_if(..self.large_low_water, |it| is_large(it)) {
                self.size -= pipeline.size();
                self.shared.discard(pipeline, &mut self.doomed);
            }
            if !self.unprimed.is_empty() {
                self.unprimed = 0..self.ready.len();
            }
            self.note_low_water();
            self.spawner.unpark();
            self.may_have_large = self.ready.iter().any(is_large);
            self.large_due_ns = NEVER;
        }
        if self.may_have_large && self.large_due_ns == NEVER {
            self.large_due_ns = now_ns + LARGE_SPARE_LINGER_NS;
            self.large_low_water = self.ready.len();
        }
        self.large_due_ns
    }

    fn note_low_water(&mut self) {
        self.low_water = self.low_water.min(self.ready.len());
        self.large_low_water = self.large_low_water.min(self.ready.len());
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

fn is_large(spare: &Pipeline) -> bool {
    spare.growth() > LARGE_SPARE_SIZE * spare.group_count()
}

impl Drop for WarmPool {
    fn drop(&mut self) {
        self.collect();
        for pipeline in self.ready.drain(..).chain(self.used.drain(..)).chain(self.doomed.drain(..))
        {
            let _ = self.shared.spent.push(pipeline);
        }
        self.shared.is_closed.store(true, SeqCst);
        self.spawner.unpark();
    }
}
