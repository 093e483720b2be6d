//! Who may have one more connection: the tenant's quota, and its part of the host's sockets.

use super::WorkerContext;
use crate::tenancy::tenant::Tenant;
use pool::reserve::SocketCeilings;
use std::os::fd::AsRawFd;
use switch::{Connection, Dropped};

/// Sockets to clients and backends, on one worker.
pub(super) const MAX_STREAMS: usize = 35_000;
/// For how long descriptors count as short after a connection got one of the last.
const SHORTAGE_NS: u64 = 250_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Peer {
    Client,
    Backend,
}

/// What a tenant's next socket must stay below.
pub(super) struct SocketLimits {
    /// The number of its descriptor.
    pub descriptor: usize,
    /// The number of sockets that the worker has.
    pub streams: usize,
}

impl SocketLimits {
    /// Where there are several tenants, the last eighth of each limit is kept for those that have
    /// few connections.
    pub fn of(tenant: &Tenant, peer: Peer) -> Self {
        let ceilings = SocketCeilings::with(tenant.host_connections());
        let (descriptor, streams) = match peer {
            Peer::Client => (ceilings.clients, MAX_STREAMS - MAX_STREAMS / 16),
            Peer::Backend => (ceilings.backends, MAX_STREAMS),
        };
        let many = (descriptor.min(streams) / 64).max(8);
        if tenant.has_neighbours() && tenant.connections() >= many {
            return Self {
                descriptor: descriptor - descriptor / 8,
                streams: streams - streams / 8,
            };
        }
        Self { descriptor, streams }
    }
}

/// Turns a new connection away before an instance is started for it. One that has a descriptor in
/// the last eighth of the range makes idle sandboxes give theirs up.
pub(super) fn check_connection(
    tenant: &Tenant,
    connection: &Connection,
    context: &mut WorkerContext,
) -> Result<(), Dropped> {
    tenant.check_connection()?;
    let limits = SocketLimits::of(tenant, Peer::Client);
    let descriptor = connection.as_raw_fd() as usize;
    if descriptor >= limits.descriptor - limits.descriptor / 8 {
        context.descriptors_short_until_ns = context.now_ns + SHORTAGE_NS;
    }
    if descriptor >= limits.descriptor || context.streams.len() >= limits.streams {
        return Err(Dropped::MaxConnections);
    }
    Ok(())
}
