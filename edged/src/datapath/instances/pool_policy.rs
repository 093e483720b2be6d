//! Warm pool policy: how many spare sandboxes a shard keeps, and when it makes or destroys them.
//!
//! The warm pool aims at chain.yaml's `pool.warm` spares, plus some for the instances that are
//! waiting. The policy prefers parking an idle instance to making a sandbox, and gives its spares
//! up when memory is short.

use super::parking::{self, IdleLimits, LONG_IDLE_NS};
use super::sandboxes::{Sandboxes, SparePool};
use super::state::State;
use super::table::InstanceTable;
use crate::tenancy::budget::Pressure;
use pool::pipeline::NEVER;

/// How many `ParkedBlocked` instances a shard wakes in one round of the worker's loop, and for how
/// many newcomers it parks another instance. The limit leaves time in each round for the instances
/// that are running already.
pub const STARTS_PER_ROUND: usize = 8;
/// Spares beyond the target are destroyed once they have gone unused for this long.
pub(super) const LINGER_NS: u64 = 2_000_000_000;
/// How often a shard that is short of memory checks whether it still is.
const MEMORY_RECHECK_NS: u64 = 200_000_000;
/// How many of the warm spares may go to housekeeping (parked instances' closes and timers) without
/// being replaced.
const HOUSEKEEPING_SPARES: usize = 8;
/// While idle instances could be parked instead, a pool that prefers parking makes at most one sandbox
/// in this time.
const SLOW_GROWTH_INTERVAL_NS: u64 = 200_000_000;

/// What a chain's manifest and its tenant's quota allow on this worker.
#[derive(Clone, Copy, Debug)]
pub struct PoolLimits {
    /// This worker's part of `pool.warm`.
    pub warm: usize,
    /// The most instances that may have sandboxes at one time.
    pub max_in_sandboxes: usize,
    /// Whether the chain's idle instances can be parked.
    pub chain_parks: bool,
    /// The bytes that one spare takes.
    pub spare_size: usize,
    /// Whether the chain has a program, whose sandbox takes tens of milliseconds to make on the
    /// worker's own core; or keys, most of which get a request and are then idle for long.
    pub prefers_parking: bool,
}

/// Who wants sandboxes at this moment.
#[derive(Clone, Copy)]
pub struct Demand {
    /// How many more clients the chain has room for.
    pub possible_newcomers: usize,
    /// This version of the chain takes no new clients, and so keeps no spares in reserve.
    pub is_draining: bool,
    /// A client's packet or connection is waiting for sandboxes.
    pub has_waiting_clients: bool,
    /// A parked instance has a close or a timer to handle.
    pub has_housekeeping: bool,
}

/// The resources that are left for new sandboxes. The memory is that of the tenant's budget or of
/// the host's, whichever is tighter.
#[derive(Clone, Copy)]
pub struct Headroom {
    pub memory_pressure: Pressure,
    /// The bytes that new spares may take.
    pub memory_for_spares: usize,
    pub is_short_of_descriptors: bool,
}

pub struct PoolPolicy {
    pub limits: PoolLimits,
    /// An instance was woken soon after it went idle, so more sandboxes would pay.
    is_thrashing: bool,
    /// When the spares that have stayed unused beyond the target are destroyed.
    linger_until_ns: Option<u64>,
    /// When a pool that prefers parking may next make a sandbox in place of that.
    next_growth_ns: u64,
}

impl PoolPolicy {
    pub fn new(limits: PoolLimits) -> Self {
        Self { limits, is_thrashing: false, linger_until_ns: None, next_growth_ns: 0 }
    }

    /// Notes that a parked instance has been woken.
    pub fn note_wake(&mut self, idle_since_ns: u64, now_ns: u64) {
        if now_ns < idle_since_ns + LONG_IDLE_NS {
            self.is_thrashing = true;
        }
    }

    /// The spares to keep in reserve, which is no more than there are clients who could come for
    /// one.
    pub fn spares_wanted<S: Sandboxes>(
        &self,
        instances: &InstanceTable<S>,
        demand: Demand,
    ) -> usize {
        let possible_clients = demand.possible_newcomers + instances.count_parked();
        let warm = if demand.is_draining { 0 } else { self.limits.warm.min(possible_clients) };
        if demand.has_housekeeping { warm.saturating_sub(HOUSEKEEPING_SPARES).max(1) } else { warm }
    }

    /// Whether instances that cannot be parked hold all the sandboxes that the chain may have, so
    /// that waiting for some is pointless.
    pub fn is_exhausted<S: Sandboxes>(&self, instances: &InstanceTable<S>) -> bool {
        self.limits.chain_parks
            && instances.count(State::Unparkable) >= self.limits.max_in_sandboxes
    }

    /// Parks an instance if one is due, and grows or shrinks the pool. Returns when to call this
    /// again if nothing happens before, or `NEVER`.
    pub fn maintain<S: Sandboxes>(
        &mut self,
        pool: &mut impl SparePool<S>,
        instances: &mut InstanceTable<S>,
        arena: &mut S::Arena,
        demand: Demand,
        headroom: Headroom,
        now_ns: u64,
    ) -> u64 {
        let is_short_of_spares =
            pool.spare() < self.spares_wanted(instances, demand).min(STARTS_PER_ROUND);
        let idle_limits = if headroom.is_short_of_descriptors {
            self.shed_extra_spares(pool, instances);
            IdleLimits::SHORT_OF_DESCRIPTORS
        } else if is_short_of_spares && self.limits.prefers_parking {
            IdleLimits::PREFERRING_PARKING
        } else if is_short_of_spares || headroom.memory_pressure >= Pressure::Tight {
            IdleLimits::SHORT_OF_SANDBOXES
        } else {
            IdleLimits::RELAXED
        };
        if parking::next_due_ns(instances, idle_limits) <= now_ns {
            parking::park_next(instances, pool, arena, idle_limits);
        }
        let is_parking =
            parking::continue_parking(instances, pool, arena, headroom.memory_pressure);
        let resize_due_ns = self.resize(pool, instances, demand, headroom, now_ns);
        if is_parking {
            return now_ns;
        }
        resize_due_ns.min(parking::next_due_ns(instances, idle_limits))
    }

    /// Destroys the spares beyond the warm ones now, where they would otherwise linger.
    fn shed_extra_spares<S: Sandboxes>(
        &self,
        pool: &mut impl SparePool<S>,
        instances: &InstanceTable<S>,
    ) {
        let extra = pool.ready().saturating_sub(self.limits.warm + instances.count(State::Waiting));
        if extra > 0 {
            pool.shed(extra);
        }
    }

    /// Grows or shrinks the pool. Returns the time at which to do so again, or `NEVER`.
    fn resize<S: Sandboxes>(
        &mut self,
        pool: &mut impl SparePool<S>,
        instances: &InstanceTable<S>,
        demand: Demand,
        headroom: Headroom,
        now_ns: u64,
    ) -> u64 {
        let for_waiting = self.spares_for_waiting(instances, demand);
        let target = self.room(instances).min(for_waiting + self.spares_wanted(instances, demand));
        let needs_one = for_waiting > 0 || demand.has_housekeeping;

        if headroom.memory_pressure >= Pressure::Tight {
            shed_under_pressure(pool, instances);
            if needs_one && may_grow_under_pressure(instances, headroom.memory_pressure) {
                pool.grow(target.min(1));
            }
            return now_ns + MEMORY_RECHECK_NS;
        }

        let linger_until_ns = self.shed_lingering(pool, target, now_ns);
        let is_parking_due = || {
            instances.has_parkable()
                && parking::next_due_ns(instances, IdleLimits::SHORT_OF_SANDBOXES) <= now_ns
        };
        if pool.spare() >= target || is_parking_due() {
            return linger_until_ns;
        }

        let affordable = pool.spare() + headroom.memory_for_spares / self.limits.spare_size;
        // An instance that waits gets one spare even if the budget has no room for spares.
        let mut wanted = target.min(if needs_one { affordable.max(1) } else { affordable });
        if instances.has_parkable() {
            wanted = wanted.min(pool.spare() + self.growth_beside_parking(demand));
        }
        if self.limits.prefers_parking && instances.has_idle() && wanted > pool.spare() {
            if now_ns < self.next_growth_ns {
                return linger_until_ns.min(self.next_growth_ns);
            }
            self.next_growth_ns = now_ns + SLOW_GROWTH_INTERVAL_NS;
            wanted = pool.spare() + 1;
        }
        pool.grow(wanted);
        if affordable < target {
            return linger_until_ns.min(now_ns + MEMORY_RECHECK_NS);
        }
        linger_until_ns
    }

    /// How many spares to make for the instances that are waiting.
    fn spares_for_waiting<S: Sandboxes>(
        &self,
        instances: &InstanceTable<S>,
        demand: Demand,
    ) -> usize {
        let newcomers = instances.count(State::Waiting);
        if !self.limits.chain_parks {
            return newcomers;
        }
        // The clients that wait may all be parked, and so not among `newcomers`: add one for them.
        // A few spares serve a long queue, since most instances get the sandboxes of one that went
        // before.
        let waiting = if demand.has_waiting_clients { newcomers + 1 } else { newcomers };
        waiting.min(2 * STARTS_PER_ROUND)
    }

    /// How many spares `pool.max` leaves room for. A chain that does not park is held to that limit
    /// when its clients are admitted.
    fn room<S: Sandboxes>(&self, instances: &InstanceTable<S>) -> usize {
        if !self.limits.chain_parks {
            return usize::MAX;
        }
        self.limits.max_in_sandboxes.saturating_sub(instances.count_in_sandboxes())
    }

    /// How many spares to add while an idle instance could be parked instead. Making a sandbox
    /// takes as long as parking dozens of instances, and uses the worker's own core.
    fn growth_beside_parking(&mut self, demand: Demand) -> usize {
        if std::mem::take(&mut self.is_thrashing) {
            STARTS_PER_ROUND
        } else if demand.has_waiting_clients || demand.has_housekeeping {
            0
        } else {
            1
        }
    }

    /// Destroys the spares beyond `target` that no instance has needed for `LINGER_NS`. Returns
    /// when the next may be due, or `NEVER`.
    fn shed_lingering<S>(
        &mut self,
        pool: &mut impl SparePool<S>,
        target: usize,
        now_ns: u64,
    ) -> u64 {
        if self.linger_until_ns.is_some_and(|until_ns| now_ns >= until_ns) {
            self.linger_until_ns = None;
            pool.shed(pool.low_water().saturating_sub(target));
        }
        if self.linger_until_ns.is_none() && pool.ready() > target {
            self.linger_until_ns = Some(now_ns + LINGER_NS);
            pool.restart_low_water();
        }
        self.linger_until_ns.unwrap_or(NEVER)
    }
}

/// Destroys all spares, but for one if the shard has instances.
fn shed_under_pressure<S: Sandboxes>(pool: &mut impl SparePool<S>, instances: &InstanceTable<S>) {
    if instances.is_empty() {
        // Even with no spares, this has the spawner see whether the snapshots can go too.
        pool.shed(pool.ready());
    } else if pool.ready() > 1 {
        pool.shed(pool.ready() - 1);
    }
}

/// Whether a sandbox may be made although memory is short, because none can be had by parking.
fn may_grow_under_pressure<S: Sandboxes>(instances: &InstanceTable<S>, pressure: Pressure) -> bool {
    let none_will_be_freed = instances.count_in_sandboxes() == instances.count(State::Unparkable);
    none_will_be_freed || (pressure < Pressure::Full && !instances.has_parkable())
}
