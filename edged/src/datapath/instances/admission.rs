//! Admission policy: which instance a packet without a flow belongs to, which instances may take
//! sandboxes now, and how long a packet may wait for them.

use super::instance::{BacklogKind, Instance, InstanceId};
use super::sandboxes::Sandboxes;
use super::state::State;
use super::table::InstanceTable;
use switch::{Arrival, Dropped};

/// While this many instances hold sandboxes without having had a turn in them, packets for
/// instances without sandboxes wait in a backlog, so that a burst of clients needs few sandboxes
/// and does not fill the scheduler.
pub const MAX_FRESH: usize = 16;

/// That limit for a chain. `queued_jobs` is how many the worker's scheduler has, for all chains.
///
/// A program's request touches megabytes. So its clients start one at a time, and each can get the
/// sandbox that the last one left in the cache. But while other chains have work too, the program
/// needs a queue of its own in the scheduler, or it would not get its share.
pub fn max_fresh<S: Sandboxes>(
    instances: &InstanceTable<S>,
    has_large_sandboxes: bool,
    queued_jobs: usize,
) -> usize {
    let own_jobs = || instances.count_in_foreground() + instances.count(State::Background);
    if has_large_sandboxes && queued_jobs <= own_jobs() { 1 } else { MAX_FRESH }
}

/// More waiting newcomers than this mean overload. A smaller number may only mean that the chain is
/// slow to start.
const OVERLOAD_NEWCOMERS: usize = 64;
/// How long a newcomer's packet may wait in overload. By then its sender has given up or tried
/// again.
const MAX_PACKET_WAIT_NS: u64 = 2_000_000_000;
/// How long a newcomer's accepted connection may wait in overload. Such a client is more patient.
const MAX_CONNECTION_WAIT_NS: u64 = 5_000_000_000;
/// How long anything else may wait.
const MAX_WAIT_NS: u64 = 60_000_000_000;

/// Which instance gets an arrival (a packet, datagram or connection) that has no flow.
#[derive(Debug, PartialEq)]
pub enum Match {
    Existing(InstanceId),
    New,
    /// A new instance, which takes the client over from the instance with this id.
    Replacing(InstanceId),
    /// No instance: the arrival needs a flow, and cannot open one.
    None,
}

/// Finds the instance for an arrival that has no flow. `is_backlogged` says whether an instance has
/// a packet in a backlog.
pub fn match_instance<S: Sandboxes>(
    instances: &InstanceTable<S>,
    arrival: &Arrival,
    is_backlogged: impl Fn(&Instance<S>) -> bool,
) -> Match {
    match arrival.role {
        Arrival::OPENS | Arrival::ACCEPTED | Arrival::RETURNS_COOKIE => {
            match instances.find(&arrival.client) {
                None => Match::New,
                // The chain has an instance for each flow, and the client has reused its ports
                // before the old flow's instance heard of the close.
                Some(id) if arrival.client.is_flow() && instances[id].delivered > 0 => {
                    Match::Replacing(id)
                }
                Some(id) => Match::Existing(id),
            }
        }
        // The packet that opens this connection, with a SYN cookie, may still be in a backlog.
        Arrival::CONTINUES => match instances.find(&arrival.client) {
            Some(id) if is_backlogged(&instances[id]) => Match::Existing(id),
            _ => Match::None,
        },
        _ => Match::None,
    }
}

/// How hard an instance tries to get sandboxes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effort {
    /// It does not try, and waits.
    None,
    /// It takes a spare, if there is one.
    TakeSpare,
    /// It takes a spare, or else parks an idle instance and takes that instance's sandboxes.
    ParkAnother,
}

/// How hard an instance without sandboxes may try to get some now. `for_newcomer` applies if the
/// instance has not started; one that has started may always park another.
pub fn allowed_effort<S: Sandboxes>(
    instances: &InstanceTable<S>,
    id: InstanceId,
    for_newcomer: Effort,
    max_fresh: usize,
) -> Effort {
    match instances[id].state() {
        // These get sandboxes from the shard's maintenance, in the order in which they blocked.
        State::ParkedBlocked => Effort::None,
        // The instance is in the scheduler already, so `max_fresh` has nothing to keep out.
        State::ParkedRunnable => Effort::ParkAnother,
        _ if instances.count_fresh() >= max_fresh => Effort::None,
        State::Waiting => for_newcomer,
        _ => Effort::ParkAnother,
    }
}

/// Whether newcomers are unlikely to be served soon, so that their waits are to be cut short.
pub fn is_overloaded<S: Sandboxes>(instances: &InstanceTable<S>, is_pool_failing: bool) -> bool {
    instances.count(State::Waiting) > OVERLOAD_NEWCOMERS || is_pool_failing
}

/// Whether an arrival has been in its backlog for so long that it is to be refused.
pub fn has_waited_too_long(
    arrival: &Arrival,
    backlog: BacklogKind,
    is_overloaded: bool,
    now_ns: u64,
) -> bool {
    let max_wait_ns = if backlog != BacklogKind::Newcomers || !is_overloaded {
        MAX_WAIT_NS
    } else if arrival.role == Arrival::ACCEPTED {
        MAX_CONNECTION_WAIT_NS
    } else {
        MAX_PACKET_WAIT_NS
    };
    now_ns >= arrival.time_ns + max_wait_ns
}

/// Whether a packet was dropped only because it came at a bad moment. TCP will send such a packet
/// again, so its connection is not reset.
pub fn is_transient(reason: Dropped, arrival: &Arrival) -> bool {
    match reason {
        Dropped::RingFull | Dropped::BacklogFull | Dropped::BacklogTimeout => true,
        Dropped::Overload | Dropped::PacketQuota | Dropped::NewClientQuota => true,
        Dropped::PoolMax => arrival.role == Arrival::CONTINUES,
        _ => false,
    }
}
