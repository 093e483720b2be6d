//! The checks that turn a packet away as it comes from the gateway, before any instance is made for
//! it: a stop, SYN cookies, overload and the tenant's packet quota.

use crate::chain::Chain;
use crate::datapath::context::WorkerContext;
use crate::datapath::shard::lifecycle::Lifecycle;
use crate::telemetry::counters::Count;
use crate::tenancy::rate::RateLimit;
use std::sync::atomic::Ordering::Relaxed;
use switch::{Arrival, Dropped, Flow};

const UNPROVEN_SYNS_PER_SECOND: u64 = 2;
const UNPROVEN_SYNS_BURST: u64 = 64;

/// Decides which SYNs get an instance at once, and which must first return a SYN cookie.
pub struct SynGate {
    /// A token bucket of the SYNs that are taken on trust. A token is refunded when its handshake
    /// completes, so only spoofed SYNs drain the bucket. `None` if the chain cannot use cookies.
    unproven_syns: Option<RateLimit>,
}

impl SynGate {
    pub fn new(chain: &Chain) -> Self {
        let bucket = || RateLimit::new(UNPROVEN_SYNS_PER_SECOND, UNPROVEN_SYNS_BURST);
        Self { unproven_syns: chain.accepts_syn_cookies().then(bucket) }
    }

    /// Screens a packet that has no flow. Returns true if it is a SYN that has been answered with a
    /// cookie, and so goes no further. A packet that returns a valid cookie gets the role
    /// `RETURNS_COOKIE`.
    pub fn intercepts(
        &self,
        lifecycle: &Lifecycle,
        arrival: &mut Arrival,
        packet: &[u8],
        context: &mut WorkerContext,
    ) -> bool {
        let Some(unproven_syns) = &self.unproven_syns else { return false };
        if !arrival.key.is_tcp() {
            return false;
        }
        let now_ns = context.now_ns;
        let replies = &mut context.network.replies;
        if arrival.role == Arrival::CONTINUES
            && replies.has_valid_cookie(&arrival.key, packet, now_ns)
        {
            arrival.role = Arrival::RETURNS_COOKIE;
        }
        // While the chain is behind its deadline, `check_load` drops a SYN, which is cheaper than
        // answering it.
        if arrival.role != Arrival::OPENS || lifecycle.run_queue.is_behind(&lifecycle.instances) {
            return false;
        }
        if has_room_for_unproven(&lifecycle.scope.chain, now_ns) && unproven_syns.allow(now_ns) {
            return false;
        }
        replies.challenge(arrival, packet, now_ns);
        lifecycle.scope.counters().add(Count::SynCookies, 1);
        true
    }

    /// Watches the packets of a half-open flow, and refunds its SYN's token when the handshake
    /// completes.
    pub fn follow_handshake(&self, flow: &mut Flow, arrival: &Arrival) {
        let acknowledges_syn_ack =
            arrival.role == Arrival::CONTINUES && flow.sequence == Some(arrival.sequence);
        if flow.is_half_open && acknowledges_syn_ack {
            flow.is_half_open = false;
            if let Some(unproven_syns) = &self.unproven_syns {
                unproven_syns.refund();
            }
        }
    }
}

/// Whether a packet without a flow would open one on a host that is stopping. Calls, connections
/// whose handshake is done, and traffic through a middlebox are still taken.
pub fn is_too_late(arrival: &Arrival, context: &WorkerContext) -> bool {
    context.stop.is_some() && arrival.role == Arrival::OPENS && !arrival.key.is_through()
}

/// Whether a SYN may be taken on trust. Its address may be spoofed, so it gets an instance only
/// while less than half of each limit is used.
fn has_room_for_unproven(chain: &Chain, now_ns: u64) -> bool {
    if chain.is_shared() {
        return true;
    }
    chain.instance_count.load(Relaxed) < chain.max_instances().div_ceil(2)
        && !chain.tenant.is_half_full(now_ns)
}

/// Sheds load while the chain is behind its deadline, and applies the tenant's packet quota. The
/// sender on an open TCP connection to a service slows down by itself, so overload sheds only
/// datagrams, new connections and a middlebox's packets.
pub fn check_load(
    lifecycle: &Lifecycle,
    arrival: &Arrival,
    has_flow: bool,
    now_ns: u64,
) -> Result<(), Dropped> {
    let may_be_shed = matches!(arrival.role, Arrival::OPENS | Arrival::ACCEPTED);
    if may_be_shed && lifecycle.run_queue.is_behind(&lifecycle.instances) {
        return Err(Dropped::Overload);
    }
    if !lifecycle.scope.chain.tenant.allows_packet(has_flow, now_ns) {
        return Err(Dropped::PacketQuota);
    }
    Ok(())
}
