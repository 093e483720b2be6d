//! When each message came, and from that: how urgent its instance is, and whether it was in time.
//!
//! All of this is in the host's own memory. A guest can only say that it has finished a message, and
//! so give up that message's deadline for a later one.

use super::{Handle, Service, WorkerContext};
use crate::chain::Chain;
use crate::telemetry::counters::Count;
use pool::list::{Links, List};
use pool::scheduler::{Class, Job, PATIENCE_NS};
use slab::Slab;
use std::time::Duration;

/// A batch joins only messages whose deadlines lie this close together.
const WINDOW_NS: u64 = 8_000_000;
/// A longer deadline is scheduled as this, which is as far as the scheduler sees.
const HORIZON_NS: u64 = 1_000_000_000;
/// Without a deadline, one message may take this long before that counts as an overrun.
const LONG: Duration = Duration::from_millis(25);
/// On one worker, beyond each instance's first. Past it, a message shares an earlier one's.
const MAX_STAMPS: usize = 1 << 18;

/// Messages that came together, and the position after them in the first inbox.
#[derive(Clone, Copy)]
struct Stamp {
    time_ns: u64,
    end: u32,
    count: u32,
}

/// The stamps of the messages that an instance has not finished.
#[derive(Default)]
pub struct Held {
    oldest: Option<Stamp>,
    later: List,
}

impl Held {
    pub fn since_ns(&self) -> Option<u64> {
        self.oldest.map(|stamp| stamp.time_ns)
    }
}

pub struct Stamps {
    all: Slab<Stamp>,
    links: Links,
}

impl Default for Stamps {
    fn default() -> Self {
        Self { all: Slab::with_capacity(MAX_STAMPS), links: Links::new(MAX_STAMPS) }
    }
}

impl Stamps {
    /// Without a deadline, a batch of the gateway's is timed as a whole.
    pub fn add(&mut self, held: &mut Held, chain: &Chain, time_ns: u64, end: u32) {
        let (new, is_full) = (Stamp { time_ns, end, count: 1 }, self.all.len() == MAX_STAMPS);
        let last = self.links.last(held.later).map(|id| &mut self.all[id as usize]);
        match last.or(held.oldest.as_mut()) {
            None => held.oldest = Some(new),
            Some(last)
                if is_full || last.time_ns == time_ns && chain.manifest.deadline_ns.is_none() =>
            {
                (last.end, last.count) = (end, last.count.saturating_add(1))
            }
            Some(_) => self.links.push(&mut held.later, self.all.insert(new) as u32),
        }
    }

    fn pop_if(&mut self, held: &mut Held, is_done: impl FnOnce(u32) -> bool) -> Option<Stamp> {
        let stamp = held.oldest.take_if(|stamp| is_done(stamp.end))?;
        held.oldest = self.links.pop(&mut held.later).map(|id| self.all.remove(id as usize));
        Some(stamp)
    }

    /// Where the next batch ends, if that is before the last message.
    pub fn batch_end(&self, held: &Held) -> Option<u32> {
        let first = held.oldest?;
        let mut end = first.end;
        for stamp in self.links.iter(held.later).map(|id| self.all[id as usize]) {
            if stamp.time_ns > first.time_ns + WINDOW_NS {
                return Some(end);
            }
            end = stamp.end;
        }
        None
    }
}

/// Whether a chain keeps up with its deadline on this worker.
#[derive(Default)]
pub struct Pace {
    /// Its instances in the scheduler's foreground.
    queued: usize,
    /// The last of those to run had waited for longer than the deadline.
    was_late: bool,
}

impl Pace {
    pub fn is_behind(&self) -> bool {
        self.was_late && self.queued > 0
    }
}

impl Service {
    pub(super) fn enqueue(&mut self, id: u32, context: &mut WorkerContext) {
        if !self.instances[id as usize].queued {
            self.pace.was_late &= self.pace.queued > 0;
            self.schedule(id, context.now_ns, false, context);
        }
    }

    /// `since_ns` is when the instance last began to wait for the core.
    pub(super) fn schedule(
        &mut self,
        id: u32,
        since_ns: u64,
        preempted: bool,
        context: &mut WorkerContext,
    ) {
        self.set_rest(id, None);
        let instance = &mut self.instances[id as usize];
        instance.queued = true;
        // A newcomer's wait for sandboxes does not put it ahead of other clients.
        let came_ns = instance
            .held
            .oldest
            .map_or(context.now_ns, |stamp| stamp.time_ns.max(instance.started_ns));
        let class = match self.chain.manifest.deadline_ns {
            _ if instance.overran => Class::Background,
            Some(deadline_ns) => Class::Due(came_ns + deadline_ns.min(HORIZON_NS)),
            None if preempted => Class::Unfinished,
            None => Class::Due(came_ns + PATIENCE_NS),
        };
        self.pace.queued += usize::from(class != Class::Background);
        let (item, tenant) = (self.handle(id), self.chain.tenant.index);
        context
            .scheduler
            .push(Job { item, tenant, class, since_ns: since_ns.max(came_ns) }, context.now_ns);
    }

    /// Whether it is in the background and late. If it were fed on, it might never be idle again.
    pub(super) fn is_swamped(&self, id: u32, now_ns: u64) -> bool {
        let instance = &self.instances[id as usize];
        let oldest = || instance.held.oldest.zip(self.chain.manifest.deadline_ns);
        instance.overran
            && oldest().is_some_and(|(stamp, deadline_ns)| now_ns > stamp.time_ns + deadline_ns)
    }

    pub(super) fn begin_turn(&mut self, job: &Job<Handle>, now_ns: u64) {
        self.pace.queued -= usize::from(job.class != Class::Background);
        let instance = &mut self.instances[job.item.instance as usize];
        self.fresh -= usize::from(std::mem::take(&mut instance.is_fresh));
        if let (Class::Due(_), Some(deadline_ns), Some(pipeline)) =
            (job.class, self.chain.manifest.deadline_ns, &instance.pipeline)
        {
            let waited_ns = now_ns.saturating_sub(job.since_ns + pipeline.busy().as_nanos() as u64);
            self.pace.was_late = waited_ns > deadline_ns;
        }
    }

    /// Counts the messages that a turn has finished, and sees whether the instance has overrun.
    pub(super) fn settle(&mut self, id: u32, is_idle: bool, context: &mut WorkerContext) {
        let (instance, counters) =
            (&mut self.instances[id as usize], &self.chain.counters[self.worker]);
        let (Some(pipeline), deadline_ns) =
            (&mut instance.pipeline, self.chain.manifest.deadline_ns)
        else {
            return;
        };
        let age_ns = |stamp: Stamp| context.now_ns.saturating_sub(stamp.time_ns);
        while let Some(stamp) =
            context.stamps.pop_if(&mut instance.held, |end| is_idle || pipeline.has_finished(end))
        {
            counters.time(age_ns(stamp), stamp.count as usize);
            if let Some(deadline_ns) = deadline_ns {
                let result = if age_ns(stamp) <= deadline_ns {
                    Count::DeadlinesMet
                } else {
                    Count::DeadlinesMissed
                };
                counters.add(result, stamp.count as usize);
            }
        }
        let overran = !is_idle && {
            let is_late =
                instance.held.oldest.zip(deadline_ns).is_some_and(|(stamp, it)| age_ns(stamp) > it);
            let allowed = if is_late {
                Duration::ZERO
            } else {
                deadline_ns.map_or(LONG, Duration::from_nanos)
            };
            instance.overran || pipeline.busy() > allowed
        };
        if overran {
            pipeline.demote();
            counters.add(Count::Overruns, usize::from(!instance.overran));
        }
        instance.overran = overran;
    }

    pub(super) fn abandon_messages(&mut self, id: u32, context: &mut WorkerContext) {
        while let Some(stamp) =
            context.stamps.pop_if(&mut self.instances[id as usize].held, |_| true)
        {
            if self.chain.manifest.deadline_ns.is_some() {
                self.counters().add(Count::DeadlinesMissed, stamp.count as usize);
            }
        }
    }
}
