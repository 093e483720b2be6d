//! A server that a chain's instances may connect to: its addresses, and its limit on connections.
//!
//! All workers share one `Backend`. `stream` makes the connections.

use crate::failover::Failover;
use ahash::RandomState;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

/// Connections are counted by a keyed hash of the client's source (see `source_of`), in this many
/// buckets. Sources that collide share a count.
const SOURCE_BUCKETS: usize = 1024;
/// One in this many of `max_connections` is reserved for sources that have few connections.
const RESERVE_DIVISOR: usize = 8;
/// A source with at least `reserve / MANY_DIVISOR` connections has many, and may not use the
/// reserve.
const MANY_DIVISOR: usize = 8;

pub struct Backend {
    pub name: String,
    /// For a `chain://` backend, which has no addresses: the chain, as `tenant/name`.
    pub chain: Option<String>,
    pub failover: Failover,
    /// The backend's URLs are `tls://`. Guests do the TLS, and the host refuses plain text.
    pub is_tls: bool,
    pub max_connections: usize,
    pub connect_timeout_ns: u64,
    /// The number of open connections, on all workers together.
    connections: AtomicUsize,
    connections_by_source: [AtomicU32; SOURCE_BUCKETS],
    hasher: RandomState,
}

/// The right to one of a backend's `max_connections`. Dropping the ticket gives the right back.
pub struct Ticket {
    pub(crate) backend: Arc<Backend>,
    /// The bucket of `connections_by_source` that counts this connection, or `None` if it is not
    /// for any one client.
    source: Option<usize>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.backend.connections.fetch_sub(1, Relaxed);
        if let Some(source) = self.source {
            self.backend.connections_by_source[source].fetch_sub(1, Relaxed);
        }
    }
}

/// Returns an address's source: the unit that one party is assumed to control, and that limits are
/// applied to. That is an IPv4 address, or an IPv6 /64.
pub fn source_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() & (u128::MAX << 64)).into()),
    }
}

impl Backend {
    pub fn new(
        name: String,
        failover: Failover,
        is_tls: bool,
        max_connections: usize,
        connect_timeout_ns: u64,
    ) -> Self {
        Self {
            name,
            chain: None,
            failover,
            is_tls,
            max_connections,
            connect_timeout_ns,
            connections: AtomicUsize::new(0),
            connections_by_source: [const { AtomicU32::new(0) }; SOURCE_BUCKETS],
            hasher: RandomState::new(),
        }
    }

    /// Takes one of the backend's connections for this client, or returns `None` at the limit.
    /// Without a `client`, the connection counts toward no source.
    ///
    /// The last eighth of the connections is reserved for sources that have only a few, so that no
    /// source can take them all.
    pub fn ticket(self: &Arc<Self>, client: Option<IpAddr>) -> Option<Ticket> {
        let source =
            client.map(|client| self.hasher.hash_one(source_of(client)) as usize % SOURCE_BUCKETS);
        let source_count = source.map(|source| &self.connections_by_source[source]);
        let reserve = self.max_connections.div_ceil(RESERVE_DIVISOR);
        let many = (reserve / MANY_DIVISOR).max(1);
        let has_many = source_count.is_some_and(|count| count.load(Relaxed) as usize >= many);
        let limit = if has_many { self.max_connections - reserve } else { self.max_connections };
        let add_one = |open| (open < limit).then_some(open + 1);
        self.connections.fetch_update(Relaxed, Relaxed, add_one).ok()?;
        if let Some(count) = source_count {
            count.fetch_add(1, Relaxed);
        }
        Some(Ticket { backend: self.clone(), source })
    }
}
