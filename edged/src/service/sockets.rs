//! Who may have one more connection: the tenant's quota, and its part of the host's sockets.

use super::Agenda;
use crate::tenant::Tenant;
use std::os::fd::AsRawFd;
use switch::{Connection, Dropped};

/// Sockets to clients and backends, on one worker.
pub(super) const MAX_STREAMS: usize = 35_000;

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
    /// few connections. A sixteenth of the rest is kept for backends, so that the clients who got in
    /// can be served.
    pub fn of(tenant: &Tenant, peer: Peer) -> Self {
        let descriptors = pool::reserve::socket_ceiling(tenant.host_connections());
        let has_many = tenant.connections() >= descriptors.min(MAX_STREAMS) / 32;
        let part_of = |mut limit: usize| {
            if has_many && tenant.has_neighbours() {
                limit -= limit / 8;
            }
            if peer == Peer::Client {
                limit -= limit / 16;
            }
            limit
        };
        Self { descriptor: part_of(descriptors), streams: part_of(MAX_STREAMS) }
    }
}

/// Turns a new connection away before an instance is started for it.
pub(super) fn check_connection(
    tenant: &Tenant,
    connection: &Connection,
    agenda: &Agenda,
) -> Result<(), Dropped> {
    tenant.check_connection()?;
    let limits = SocketLimits::of(tenant, Peer::Client);
    if connection.as_raw_fd() as usize >= limits.descriptor
        || agenda.streams.len() >= limits.streams
    {
        return Err(Dropped::MaxConnections);
    }
    Ok(())
}
