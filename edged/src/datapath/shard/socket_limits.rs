//! Whether a tenant may have one more socket: by its quota, and by its part of the host's sockets.

use crate::datapath::context::{Network, WorkerContext};
use crate::tenancy::tenant::Tenant;
use pool::reserve::SocketCeilings;
use std::os::fd::RawFd;
use switch::Dropped;

/// For how long descriptors count as short after a connection got one of the last.
const SHORTAGE_NS: u64 = 250_000_000;
/// Clients may not take the last sixteenth of a worker's sockets, so that instances can still reach
/// backends.
const MAX_CLIENT_STREAMS: usize = Network::MAX_STREAMS - Network::MAX_STREAMS / 16;

/// Who is at the other end of a socket.
#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Client,
    Backend,
}

/// What a tenant's next socket must stay below.
pub struct SocketLimits {
    /// The limit on the number of its file descriptor. Linux gives out the lowest free number, so
    /// this limits how many descriptors the daemon has open.
    pub descriptor: usize,
    /// The limit on how many sockets the worker has.
    pub streams: usize,
    /// From this descriptor on, idle sandboxes make room. The ceiling falls once connections are many,
    /// and they must have done so by then.
    shortage: usize,
}

fn without_last_eighth(limit: usize) -> usize {
    limit - limit / 8
}

impl SocketLimits {
    /// On a host with several tenants, the last eighth of each limit is kept for the tenants that
    /// have few connections.
    pub fn of(tenant: &Tenant, peer: Peer) -> Self {
        let ceilings = SocketCeilings::for_connections(tenant.host_connections());
        let (descriptor, streams) = match peer {
            Peer::Client => (ceilings.clients, MAX_CLIENT_STREAMS),
            Peer::Backend => (ceilings.backends, Network::MAX_STREAMS),
        };
        let many_connections = (descriptor.min(streams) / 64).max(8);
        let has_many = tenant.has_other_tenants() && tenant.connections() >= many_connections;
        let own_part = |limit| if has_many { without_last_eighth(limit) } else { limit };
        Self {
            descriptor: own_part(descriptor),
            streams: own_part(streams),
            shortage: without_last_eighth(own_part(ceilings.clients_later)),
        }
    }
}

/// Checks a new connection or call, before an instance is started for it. A connection whose
/// descriptor is in the last eighth of the range also marks descriptors as short, so that idle
/// sandboxes are given up to free theirs.
pub fn check_connection(
    tenant: &Tenant,
    descriptor: Option<RawFd>,
    context: &mut WorkerContext,
) -> Result<(), Dropped> {
    tenant.check_connection()?;
    let limits = SocketLimits::of(tenant, Peer::Client);
    let descriptor = descriptor.unwrap_or(0) as usize; // a call has none
    if descriptor >= limits.shortage {
        context.network.descriptors_short_until_ns = context.now_ns + SHORTAGE_NS;
    }
    if descriptor >= limits.descriptor || context.network.streams.len() >= limits.streams {
        return Err(Dropped::MaxConnections);
    }
    Ok(())
}
