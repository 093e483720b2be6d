//! A place that a chain's instances may connect to.

use crossbeam_utils::atomic::AtomicCell;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A name's addresses are tried in turn, up to this many.
const MAX_ADDRESSES: usize = 4;

pub struct Backend {
    pub name: String,
    pub host: String,
    pub port: u16,
    pub max_connections: usize,
    pub connect_timeout_ns: u64,
    addresses: AtomicCell<[Option<SocketAddr>; MAX_ADDRESSES]>,
    /// On all workers.
    connections: AtomicUsize,
}

/// One of a backend's `max_connections`.
pub(crate) struct Ticket(pub Arc<Backend>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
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
        let (addresses, connections) = Default::default();
        Self { name, host, port, max_connections, connect_timeout_ns, addresses, connections }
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

    pub(crate) fn ticket(self: &Arc<Self>) -> Option<Ticket> {
        let take = |open| (open < self.max_connections).then_some(open + 1);
        self.connections.fetch_update(Relaxed, Relaxed, take).ok().map(|_| Ticket(self.clone()))
    }
}
