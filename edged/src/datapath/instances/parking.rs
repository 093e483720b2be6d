//! Parking policy: which idle instance gives up its sandboxes and when, and which instance is
//! evicted when memory is over its limit.
//!
//! A parked instance is the difference between its memory and the snapshot, kept in the worker's
//! parking arena. The instance can be resumed in any sandboxes of its chain.

use super::admission::Effort;
use super::instance::InstanceId;
use super::sandboxes::{Sandboxes, SparePool};
use super::state::State;
use super::table::InstanceTable;
use crate::tenancy::budget::Pressure;
use pool::pipeline::NEVER;

/// An instance that has been idle for this long is parked, however many spares there are.
pub const LONG_IDLE_NS: u64 = 1_000_000_000;
const SHORT_IDLE_NS: u64 = 5_000_000;
/// The most instances that are parked to get sandboxes for one other instance. Parking the first
/// may not be enough, since a large instance takes several slices to park or to reset.
const MAX_PARKED_FOR_ONE: usize = 2;

/// While an instance is being parked, the host holds it twice. So once memory is full, an instance
/// that then takes more than this is left in its sandboxes.
pub(super) const MAX_SIZE_WHEN_FULL: usize = 8 << 20;

/// How long an instance may stay idle in its sandboxes. A client is *established* once it has sent
/// a second packet or has proved its address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IdleLimits {
    unestablished_ns: u64,
    established_ns: u64,
}

impl IdleLimits {
    pub const RELAXED: Self = Self { unestablished_ns: LONG_IDLE_NS, established_ns: LONG_IDLE_NS };

    /// Past these limits, parking an instance is better than making a sandbox. Established clients
    /// keep the long limit: with a short one, a busy set of them would be parked between packets,
    /// and the cost of waking would slow them until they all looked idle.
    pub const SHORT_OF_SANDBOXES: Self =
        Self { unestablished_ns: SHORT_IDLE_NS, established_ns: LONG_IDLE_NS };

    /// A pool that prefers parking seldom makes a sandbox to order, so it gets a spare ready before a
    /// client waits.
    pub const PREFERRING_PARKING: Self = Self::SHORT_OF_DESCRIPTORS;

    /// Sandboxes hold file descriptors. While those are short, slowing established clients is
    /// better than refusing new ones.
    pub const SHORT_OF_DESCRIPTORS: Self =
        Self { unestablished_ns: SHORT_IDLE_NS, established_ns: SHORT_IDLE_NS };
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    due_ns: u64,
    id: InstanceId,
}

/// The idle instance that is the first to reach its limit.
fn first_due<S: Sandboxes>(instances: &InstanceTable<S>, limits: IdleLimits) -> Option<Candidate> {
    let oldest = |state, limit_ns| {
        let id = instances.oldest(state)?;
        Some(Candidate { due_ns: instances[id].idle_since_ns + limit_ns, id })
    };
    let unestablished = oldest(State::IdleUnestablished, limits.unestablished_ns);
    let established = oldest(State::IdleEstablished, limits.established_ns);
    unestablished.into_iter().chain(established).min()
}

/// When the next instance is due to be parked, or `NEVER` if none is idle.
pub fn next_due_ns<S: Sandboxes>(instances: &InstanceTable<S>, limits: IdleLimits) -> u64 {
    first_due(instances, limits).map_or(NEVER, |candidate| candidate.due_ns)
}

/// Tries to park the idle instance that is due first, even if its time has not come, and gives its
/// sandboxes to the pool. Returns false if no instance is idle.
pub fn park_next<S: Sandboxes>(
    instances: &mut InstanceTable<S>,
    pool: &mut impl SparePool<S>,
    arena: &mut S::Arena,
    limits: IdleLimits,
) -> bool {
    let Some(candidate) = first_due(instances, limits) else { return false };
    if let Some(sandboxes) = instances.park(candidate.id, arena) {
        pool.give_back(sandboxes);
    }
    true
}

/// Saves one more slice of the oldest `Parking` instance. Returns false if there is none.
pub fn continue_parking<S: Sandboxes>(
    instances: &mut InstanceTable<S>,
    pool: &mut impl SparePool<S>,
    arena: &mut S::Arena,
    pressure: Pressure,
) -> bool {
    let Some(id) = instances.oldest(State::Parking) else { return false };
    if pressure >= Pressure::Full && instances[id].size() > MAX_SIZE_WHEN_FULL {
        instances.stop_parking(id, arena);
    } else if let Some(sandboxes) = instances.park(id, arena) {
        pool.give_back(sandboxes);
    }
    true
}

/// Takes a step in parking any instance, to free memory. Returns false if none can be parked.
pub fn park_for_memory<S: Sandboxes>(
    instances: &mut InstanceTable<S>,
    pool: &mut impl SparePool<S>,
    arena: &mut S::Arena,
) -> bool {
    continue_parking(instances, pool, arena, Pressure::Over)
        || park_next(instances, pool, arena, IdleLimits::SHORT_OF_SANDBOXES)
}

/// Finds sandboxes for an instance that a client is waiting for.
pub fn obtain_sandboxes<S: Sandboxes>(
    instances: &mut InstanceTable<S>,
    pool: &mut impl SparePool<S>,
    arena: &mut S::Arena,
    effort: Effort,
) -> Option<S> {
    match effort {
        Effort::None => None,
        Effort::TakeSpare => pool.take(),
        Effort::ParkAnother => {
            for _ in 0..MAX_PARKED_FOR_ONE {
                if let Some(spare) = pool.take() {
                    return Some(spare);
                }
                if !instances.has_parkable() {
                    return None;
                }
                park_next(instances, pool, arena, IdleLimits::SHORT_OF_SANDBOXES);
            }
            pool.take()
        }
    }
}

/// Finds sandboxes for housekeeping (a parked instance's close or timer), which must not make the
/// warm pool grow. In order of preference: a spare beyond `spares_wanted`, an idle instance's
/// sandboxes, or any spare.
pub fn borrow_sandboxes<S: Sandboxes>(
    instances: &mut InstanceTable<S>,
    pool: &mut impl SparePool<S>,
    arena: &mut S::Arena,
    spares_wanted: usize,
) -> Option<S> {
    if pool.spare() <= spares_wanted && instances.has_parkable() {
        park_next(instances, pool, arena, IdleLimits::SHORT_OF_SANDBOXES);
    }
    pool.take()
}

/// An idle instance that could free memory. Candidates of all chains are compared, field by field
/// in this order, and the least goes first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionCandidate {
    /// False for an instance that can be parked, which loses nothing.
    must_end: bool,
    is_tenant_within_quota: bool,
    is_established: bool,
    last_seen_ns: u64,
    pub id: InstanceId,
}

/// The memory limit that has been passed.
#[derive(Clone, Copy, PartialEq)]
pub enum Overdraft {
    /// The tenant's own quota.
    Tenant,
    /// The host's limit, only just now: other workers may yet free enough without ending any
    /// instance.
    HostBriefly,
    /// The host's limit, by far or for too long.
    Host,
}

/// The instance of this table that is the first to give up memory.
pub fn next_to_evict<S: Sandboxes>(
    instances: &InstanceTable<S>,
    overdraft: Overdraft,
) -> Option<EvictionCandidate> {
    let oldest = |state, must_end| {
        let id = instances.oldest(state)?;
        Some(EvictionCandidate {
            must_end,
            is_tenant_within_quota: overdraft != Overdraft::Tenant,
            is_established: instances[id].is_established,
            last_seen_ns: instances[id].last_seen_ns,
            id,
        })
    };
    let parkable = [State::IdleUnestablished, State::IdleEstablished, State::Parking];
    let to_park = parkable.into_iter().filter_map(|state| oldest(state, false)).min();
    if to_park.is_some() || overdraft == Overdraft::HostBriefly {
        return to_park;
    }
    let others = [State::Unparkable, State::ParkedUnestablished, State::ParkedEstablished];
    others.into_iter().filter_map(|state| oldest(state, true)).min()
}
