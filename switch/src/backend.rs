//! A place that a chain's instances may connect to.

use ahash::RandomState;
use crossbeam_utils::atomic::AtomicCell;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

/// A name's addresses are tried in turn, up to this many.
const MAX_ADDRESSES: usize = 4;
/// Clients' sources are told apart by a keyed hash, and those that meet in one of these share a count.
const SOURCES: usize = 1024;

pub struct Backend {
    pub name: String,
    pub host: String,
    pub port: u16,
    pub max_connections: usize,
    pub connect_timeout_ns: u64,
    addresses: AtomicCell<[Option<SocketAddr>; MAX_ADDRESSES]>,
    /// On all workers.
    connections: AtomicUsize,
    connections_by_source: [AtomicU32; SOURCES],
    hasher: RandomState,
}

/// One of a backend's `max_connections`.
pub struct Ticket {
    pub(crate) backend: Arc<Backend>,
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

/// What one party can be taken to control: an IPv4 address, or an IPv6 /64.
pub fn source_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
    }
}

impl Backend {
    pub fn new(
        name: String,
        host: String,
        port: u16,
        max_connections: usize,
        connect_timeout_ns: u64,
    ) -> Self {
        Self {
            name,
            host,
            port,
            max_connections,
            connect_timeout_ns,
            addresses: AtomicCell::default(),
            connections: AtomicUsize::new(0),
            connections_by_source: [const { AtomicU32::new(0) }; SOURCES],
            hasher: RandomState::new(),
        }
    }

    /// Blocks, so no worker calls it. After a failure the earlier addresses stay.
    pub fn resolve(&self) -> io::Result<()> {
        let mut found = (self.host.as_str(), self.port).to_socket_addrs()?;
        self.addresses.store(std::array::from_fn(|_| found.next()));
        Ok(())
    }

    pub(crate) fn address(&self, index: usize) -> Option<SocketAddr> {
        *self.addresses.load().get(index)?
    }

    /// A connection for the client at this address, if there is one to be had. The last eighth are
    /// kept for sources that have only a few, so that no source can take them all.
    pub fn ticket(self: &Arc<Self>, client: Option<IpAddr>) -> Option<Ticket> {
        let source = client.map(|it| self.hasher.hash_one(source_of(it)) as usize % SOURCES);
        let own = source.map(|source| &self.connections_by_source[source]);
        let reserve = self.max_connections.div_ceil(8);
        let has_many = own.is_some_and(|own| own.load(Relaxed) as usize >= (reserve / 8).max(1));
        let limit = self.max_connections - if has_many { reserve } else { 0 };
        let take = |open| (open < limit).then_some(open + 1);
        self.connections.fetch_update(Relaxed, Relaxed, take).ok()?;
        if let Some(own) = own {
            own.fetch_add(1, Relaxed);
        }
        Some(Ticket { backend: self.clone(), source })
    }
}
