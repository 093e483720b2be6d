//! Who holds sandboxes: starting an instance in some, parking an idle one, and waking it.

use super::{Service, WorkerContext, settings};
use crate::telemetry::counters::Count;
use pool::clock;
use pool::list::{Links, List};
use pool::pipeline::Pipeline;
use rand::RngExt;
use strum::EnumCount;
use switch::Dropped;

/// The most instances that are parked to make room for one. A large one's sandboxes are not reused.
const TRIES: usize = 2;
/// So that a long time without any turn does not all fall on the next.
pub(super) const MAX_OWED_NS: u64 = 10_000_000;
/// Others wait in a backlog, so that a crowd needs few sandboxes and does not fill the scheduler.
const MAX_FRESH: usize = 16;

/// After how long an idle instance is parked, if its client is not established and if it is.
pub type Patience = [u64; 2];
pub const AT_LEISURE: Patience = [1_000_000_000; 2];
/// After this, parking it is better than making a sandbox. A short time for established clients would
/// trap a crowd of them: waking slows them down until they look idle.
pub const STALE: Patience = [5_000_000, AT_LEISURE[1]];
/// While descriptors are short. Slowing established clients is then better than refusing new ones.
pub const AT_ONCE: Patience = [STALE[0]; 2];

/// Where an instance is while it is not in the scheduler. Each list has the oldest first.
#[derive(Clone, Copy, PartialEq, EnumCount)]
pub enum Rest {
    /// It is idle, and its client is not established; or is.
    Passing,
    Idle,
    /// It is idle, and cannot be parked.
    Kept,
    /// It is parked, and its client is not established; or is.
    Stranger,
    Known,
    /// It is parked and has work, for which there were no sandboxes.
    Wanting,
    /// It is parked, and has only a close or a timer to see to.
    Deferred,
}

pub struct Resting {
    lists: [(List, usize); Rest::COUNT],
    links: Links,
    pub parked: usize,
    /// One was woken soon after it went idle, so another sandbox would pay.
    pub is_thrashing: bool,
    /// Time spent outside turns, as on resets and parking, that the tenant has not been charged.
    pub owed_ns: u64,
}

impl Resting {
    pub fn new(capacity: usize) -> Self {
        Self {
            lists: Default::default(),
            links: Links::new(capacity),
            parked: 0,
            is_thrashing: false,
            owed_ns: 0,
        }
    }

    pub fn first(&self, rest: Rest) -> Option<u32> {
        self.lists[rest as usize].0.first()
    }

    pub fn count(&self, rest: Rest) -> usize {
        self.lists[rest as usize].1
    }

    pub fn can_park(&self) -> bool {
        self.count(Rest::Passing) + self.count(Rest::Idle) > 0
    }
}

/// How far a newcomer may go for sandboxes. An established client always may park another.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    Nothing,
    Spare,
    Idle,
}

impl Service {
    pub(super) fn set_rest(&mut self, id: u32, rest: Option<Rest>) {
        let Resting { lists, links, .. } = &mut self.resting;
        if let Some(old) = std::mem::replace(&mut self.instances[id as usize].rest, rest) {
            links.remove(&mut lists[old as usize].0, id);
            lists[old as usize].1 -= 1;
        }
        if let Some(new) = rest {
            links.push(&mut lists[new as usize].0, id);
            lists[new as usize].1 += 1;
        }
    }

    pub(super) fn at_tenant_s_cost<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let (owed_ns, start_ns) = (self.resting.owed_ns, clock::now_ns());
        let result = work(self);
        self.resting.owed_ns = (owed_ns + clock::now_ns() - start_ns).min(MAX_OWED_NS);
        result
    }

    pub(super) fn resize(&mut self, id: u32, size: usize) {
        self.size =
            self.size + size - std::mem::replace(&mut self.instances[id as usize].size, size);
    }

    /// The idle instance that is the first to be due for parking, after when that is.
    pub(super) fn next_to_park(&self, patience: Patience) -> Option<(u64, u32)> {
        let due = |(rest, after_ns): (Rest, u64)| {
            self.resting
                .first(rest)
                .map(|id| (self.instances[id as usize].idle_since_ns + after_ns, id))
        };
        [Rest::Passing, Rest::Idle].into_iter().zip(patience).filter_map(due).min()
    }

    /// Returns false if none is idle.
    pub(super) fn park_one(&mut self, patience: Patience, context: &mut WorkerContext) -> bool {
        let Some((_, id)) = self.next_to_park(patience) else { return false };
        let instance = &mut self.instances[id as usize];
        let Some(mut pipeline) = instance.pipeline.take() else { return false };
        instance.parked = pipeline.park(&mut context.arena);
        let (size, rest) = if let Some(parked) = &instance.parked {
            self.pool.give_back(pipeline);
            self.resting.parked += 1;
            (parked.diff.size(), if instance.is_established { Rest::Known } else { Rest::Stranger })
        } else {
            (self.chain.overhead() + instance.pipeline.insert(pipeline).size(), Rest::Kept)
        };
        self.resize(id, size);
        self.set_rest(id, Some(rest));
        true
    }

    fn obtain(&mut self, claim: Claim, context: &mut WorkerContext) -> Option<Pipeline> {
        for _ in 0..TRIES {
            let taken = self.pool.take();
            if taken.is_some() || claim != Claim::Idle || !self.park_one(STALE, context) {
                return taken;
            }
        }
        self.pool.take()
    }

    /// Starts or wakes the instance if need be, and returns whether it then has sandboxes. If it did
    /// not have them before, it must be enqueued.
    pub(super) fn house(
        &mut self,
        id: u32,
        claim: Claim,
        context: &mut WorkerContext,
    ) -> Result<bool, Dropped> {
        let instance = &self.instances[id as usize];
        let (has_started, is_wanting) =
            (instance.has_started(), instance.rest == Some(Rest::Wanting));
        if instance.pipeline.is_some() {
            return Ok(true);
        }
        if !has_started && !self.chain.tenant.has_room_for(self.chain.spare_size) {
            return Err(Dropped::Memory);
        }
        let claim = if has_started { Claim::Idle } else { claim };
        let is_housed = !is_wanting
            && claim != Claim::Nothing
            && (self.fresh < MAX_FRESH || instance.queued)
            && self.at_tenant_s_cost(|service| {
                service
                    .obtain(claim, context)
                    .map(|pipeline| service.move_in(id, pipeline, context))
                    .is_some()
            });
        let is_hopeless = || {
            self.chain.parks()
                && self.resting.count(Rest::Kept) >= self.chain.max_in_sandboxes(self.place)
        };
        if is_housed || !is_hopeless() { Ok(is_housed) } else { Err(Dropped::PoolMax) }
    }

    pub(super) fn move_in(&mut self, id: u32, mut pipeline: Pipeline, context: &mut WorkerContext) {
        self.resize(id, self.chain.overhead() + pipeline.size());
        self.set_rest(id, None);
        pipeline.set_middlebox(self.chain.manifest.is_middlebox());
        let (instance, counters) =
            (&mut self.instances[id as usize], &self.chain.counters[self.worker]);
        let (revision, settings) = settings::of(&self.subscribers, &instance.client);
        if let Some(parked) = instance.parked.take() {
            pipeline.resume(parked, &mut context.arena);
            self.resting.parked -= 1;
            self.resting.is_thrashing |= context.now_ns < instance.idle_since_ns + STALE[1];
            instance.outdated = instance.revision != revision;
            counters.add(Count::Woken, 1);
        } else {
            pipeline.start(settings, || context.entropy.random());
            self.waiting -= 1;
            self.housekeeping.starts += 1;
            instance.started_ns = context.now_ns;
            instance.revision = revision;
            counters.add(Count::Started, 1);
        }
        (instance.pipeline, instance.is_fresh) = (Some(pipeline), true);
        self.fresh += 1;
        self.update_settings(id);
        self.publish_levels();
    }

    /// Wakes those that wait with work other than a packet, as far as there are sandboxes.
    pub(super) fn house_wanting(&mut self, most: usize, context: &mut WorkerContext) {
        for _ in 0..most {
            let Some(id) = self.resting.first(Rest::Wanting) else { return };
            let Some(pipeline) = self.obtain(Claim::Idle, context) else { return };
            self.move_in(id, pipeline, context);
            self.schedule(id, context.now_ns, false, context);
        }
    }
}
