//! What no client is waiting for: keeping spare sandboxes, and keeping within the memory budgets.

use super::backlog::Queue;
use super::parking::{AT_LEISURE, AT_ONCE, Patience, Rest, STALE};
use super::{Handle, Service, WorkerContext};
use crate::telemetry::counters::Count;
use crate::tenancy::budget::{Pressure, Usage};
use pool::pipeline::NEVER;
use std::sync::atomic::Ordering::Relaxed;

/// So many waiting instances get sandboxes in a round, so that they cannot crowd out the rest.
pub(super) const STARTS_IN_ROUND: usize = 8;
/// How often a chain that is short of memory looks again.
const RECHECK_NS: u64 = 200_000_000;
/// The worker's own records of an instance and its first flow.
const RECORD_SIZE: usize = 640;

impl Service {
    /// Does a little of it, and returns whether there is more.
    pub fn tend(&mut self, context: &mut WorkerContext, scratch: &mut [u8]) -> bool {
        self.at_tenant_s_cost(|service| service.look_after_pool(context, scratch))
    }

    fn look_after_pool(&mut self, context: &mut WorkerContext, scratch: &mut [u8]) -> bool {
        let is_sweeping = self.sweep(context);
        self.pool.reset_one();
        let created = self.pool.collect();
        self.counters().add(Count::Created, created * self.chain.templates.len());
        self.keep_house(context, scratch);
        self.house_wanting(STARTS_IN_ROUND, context);
        self.replay_backlogs(context, scratch);
        let expiry_ns = self.expire_backlogs(context, scratch);
        let is_priming = !self.is_waiting() && self.pool.prime_one();
        self.publish_levels();

        let pressure = self.chain.tenant.pressure();
        context.pressure = context.pressure.max(pressure);
        let is_short = pressure >= Pressure::Tight
            || self.pool.spare() < self.spares_wanted().min(STARTS_IN_ROUND);
        let patience = if context.now_ns < context.descriptors_short_until_ns {
            self.shed_extra_spares();
            AT_ONCE
        } else if is_short {
            STALE
        } else {
            AT_LEISURE
        };
        if self.idle_until_ns(patience) <= context.now_ns {
            self.park_one(patience, context);
        }
        let due_ns = self
            .steer_pool(pressure, context.now_ns)
            .min(self.idle_until_ns(patience))
            .min(expiry_ns);
        context.set_timer(self.handle(Handle::POOL), due_ns);
        self.publish_levels();
        let may_house = self.pool.ready() > 0 || self.resting.can_park();
        is_sweeping
            || is_priming
            || self.pool.needs_reset()
            || due_ns <= context.now_ns
            || (may_house && self.needs_sandboxes())
    }

    /// Whether an instance is waiting for sandboxes, if only for housekeeping.
    pub fn needs_sandboxes(&self) -> bool {
        self.is_waiting() || self.has_housekeeping()
    }

    /// Whether a live client is waiting for sandboxes.
    pub(super) fn is_waiting(&self) -> bool {
        !self.backlogs[Queue::Started].is_empty()
            || !self.backlogs[Queue::Newcomers].is_empty()
            || self.resting.count(Rest::Wanting) > 0
    }

    /// Whether `tend` has something to do that came from another thread.
    pub fn has_news(&self) -> bool {
        self.pool.has_new() || self.chain.tenant.pressure() >= Pressure::Tight
    }

    fn idle_until_ns(&self, patience: Patience) -> u64 {
        self.next_to_park(patience).map_or(NEVER, |(due_ns, _)| due_ns)
    }

    fn housed(&self) -> usize {
        self.instances.len() - self.waiting - self.resting.parked
    }

    /// The spares that anyone could come for.
    pub(super) fn warm_now(&self) -> usize {
        let newcomers = self.chain.max_instances().saturating_sub(self.chain.live.load(Relaxed));
        if self.standing.is_draining { 0 } else { self.warm.min(newcomers + self.resting.parked) }
    }

    /// Destroys the spares beyond the warm ones now, where they would otherwise linger.
    fn shed_extra_spares(&mut self) {
        let extra = self.pool.ready().saturating_sub(self.warm + self.waiting);
        if extra > 0 {
            self.pool.shed(extra);
        }
    }

    /// Returns when it wants to be called again.
    fn steer_pool(&mut self, pressure: Pressure, now_ns: u64) -> u64 {
        let (mut needed, mut room) = (self.waiting, usize::MAX);
        if self.chain.parks() {
            // Most of those that wait will get the sandboxes of one that went before.
            needed = (needed + usize::from(self.is_waiting())).min(2 * STARTS_IN_ROUND);
            room = self.chain.max_in_sandboxes(self.place).saturating_sub(self.housed());
        }
        let target = room.min(needed + self.spares_wanted());
        if pressure >= Pressure::Tight {
            let excess = self.pool.ready().saturating_sub(self.instances.len().min(1));
            if excess > 0 || self.instances.is_empty() {
                self.pool.shed(excess);
            }
            let all_are_kept = self.housed() == self.resting.count(Rest::Kept);
            let may_grow = all_are_kept || pressure < Pressure::Full && !self.resting.can_park();
            let is_needed = needed > 0 || self.has_housekeeping();
            self.pool.grow(target.min((is_needed && may_grow).into()));
            return now_ns + RECHECK_NS;
        }
        let mut due_ns = self.pool.shrink(target, now_ns).unwrap_or(NEVER);
        if self.pool.spare() < target && self.idle_until_ns(STALE) > now_ns {
            let affordable =
                self.pool.spare() + self.chain.tenant.room_for_spares() / self.chain.spare_size;
            let mut wanted =
                target.min(affordable.max((needed > 0 || self.has_housekeeping()).into()));
            if self.resting.can_park() {
                // Making one takes as long as dozens of parkings, and from the same core.
                let is_thrashing = std::mem::take(&mut self.resting.is_thrashing);
                let more =
                    if is_thrashing { STARTS_IN_ROUND } else { (!self.needs_sandboxes()).into() };
                wanted = wanted.min(self.pool.spare() + more);
            }
            self.pool.grow(wanted);
            if affordable < target {
                due_ns = due_ns.min(now_ns + RECHECK_NS);
            }
        }
        due_ns
    }

    pub(super) fn publish_levels(&mut self) {
        let mut usage = Usage {
            needed: self.size + self.instances.len() * RECORD_SIZE,
            spare: self.pool.size() + self.pool.ready() * self.chain.overhead(),
        };
        let mut image_size = 0;
        if self.place == 0 {
            image_size = self.chain.image_size;
            usage.needed += image_size;
            let is_idle = self.chain.live.load(Relaxed) == 0;
            *(if is_idle { &mut usage.spare } else { &mut usage.needed }) +=
                self.chain.snapshots_size();
        }
        if usage != self.usage {
            self.chain.tenant.account(std::mem::replace(&mut self.usage, usage), usage);
        }
        let (counters, groups) = (self.counters(), self.chain.templates.len());
        counters.set(Count::Warm, self.pool.ready());
        counters.set(Count::Sandboxes, (self.pool.ready() + self.housed()) * groups);
        counters.set(Count::Parked, self.resting.parked);
        counters.set(Count::Memory, usage.needed + usage.spare - image_size);
    }

    /// If memory is over its limit, the idle instance that is to give way, after what sorts it among
    /// other chains'. One that can be parked comes first, because that loses nothing. Unless
    /// `may_evict`, none is ended for the host's limit alone.
    pub fn next_to_give_way(&self, may_evict: bool) -> Option<(impl Ord + use<>, u32)> {
        let tenant = &self.chain.tenant;
        let rests = [Rest::Passing, Rest::Idle, Rest::Kept, Rest::Stranger, Rest::Known];
        let kinds = if may_evict || tenant.is_over_own_memory() { rests.len() } else { 2 };
        let firsts = rests.into_iter().take(kinds).filter_map(|rest| self.resting.first(rest));
        let ranked = firsts.map(|id| {
            let it = &self.instances[id as usize];
            let is_lost = !matches!(it.rest, Some(Rest::Passing | Rest::Idle));
            ((is_lost, !tenant.is_over_own_memory(), it.is_established, it.last_seen_ns), id)
        });
        (tenant.pressure() >= Pressure::Over).then(|| ranked.min())?
    }

    pub fn give_way(&mut self, id: u32, context: &mut WorkerContext) {
        if !self.park_one(STALE, context) && !context.streams.shed_buffers() {
            self.end(id, Count::Evicted, context);
        }
        self.publish_levels();
    }
}
