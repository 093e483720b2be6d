//! Takes the connections that come from a chain's load balancers. Each starts with a PROXY header,
//! which is read before the lookup, so that the real client chooses the instance and the worker.
//!
//! The tenant says which sources to trust, so a header must be able to mislead only that tenant's
//! chain. `Dispatch::steer` enforces that, with `Chain::trusts_header_from`.

use super::Worker;
use super::dispatch::Dispatch;
use crate::chain::Chain;
use crate::datapath::shard::socket_limits::{self, Peer, SocketLimits};
use nix::sys::epoll::EpollFlags;
use std::os::fd::AsRawFd;
use switch::proxy_protocol::{Header, Pending, read_header};
use switch::stream::Charge;
use switch::{Arrival, Connection, Dropped};

/// The most connections that time out in one round, so that many at once hold up no client.
const TIMEOUTS_PER_ROUND: usize = 64;

impl Worker {
    /// Handles an epoll event for a connection that waits for its header.
    pub(super) fn on_header_event(&mut self, id: u32, flags: EpollFlags) {
        let Some((pending, header)) = self.context.network.awaiting_header.notice(id, flags) else {
            return;
        };
        let Pending { arrival, connection, charge, .. } = pending;
        drop(charge); // the connection is charged again when an instance takes it
        self.split().1.follow_header(arrival, connection, header);
    }

    /// Resets the connections whose header has not come in time.
    pub(super) fn expire_headers(&mut self) {
        for _ in 0..TIMEOUTS_PER_ROUND {
            let awaiting_header = &mut self.context.network.awaiting_header;
            let Some(pending) = awaiting_header.pop_expired(self.context.now_ns) else { break };
            self.split().1.refuse(&pending.arrival, Dropped::ProxyTimeout);
        }
    }
}

impl Dispatch<'_> {
    /// The newest version of the chain whose socket has accepted a connection.
    fn listening_chain(&self, arrival: &Arrival) -> Option<&Chain> {
        Some(self.shards.get(self.lookup.slot_of(arrival.chain)?)?.chain())
    }

    /// Whether a new connection is from one of its chain's load balancers.
    pub(super) fn expects_header(&self, arrival: &Arrival) -> bool {
        self.listening_chain(arrival).is_some_and(|chain| chain.trusts_header_from(&arrival.key))
    }

    /// Takes a new connection from a load balancer.
    pub(super) fn accept_proxied(&mut self, arrival: Arrival, connection: Connection) {
        let header = read_header(&connection, &arrival.key, false);
        self.follow_header(arrival, connection, header);
    }

    fn follow_header(&mut self, arrival: Arrival, connection: Connection, header: Header) {
        match header {
            Header::Read(key) => self.steer_connection(
                &mut Arrival { key, ..arrival },
                connection,
                Some(arrival.key),
            ),
            Header::Incomplete => {
                if let Err(reason) = self.wait_for_header(arrival, connection) {
                    self.refuse(&arrival, reason);
                }
            }
            Header::Malformed => self.refuse(&arrival, Dropped::ProxyMalformed),
            Header::Absent => connection.close(),
        }
    }

    /// A waiting connection counts as one of its tenant's, within the same limits as any other.
    fn wait_for_header(&mut self, arrival: Arrival, connection: Connection) -> Result<(), Dropped> {
        let shard = self.lookup.slot_of(arrival.chain).and_then(|slot| self.shards.get(slot));
        let Chain { tenant, manifest, .. } = shard.ok_or(Dropped::NoChain)?.chain();
        let settings = manifest.proxy_protocol.as_ref().ok_or(Dropped::NoChain)?;
        socket_limits::check_connection(tenant, Some(connection.as_raw_fd()), self.context)?;
        let awaiting_header = &mut self.context.network.awaiting_header;
        if awaiting_header.count() >= SocketLimits::of(tenant, Peer::Client).streams {
            return Err(Dropped::ProxyFull);
        }
        tenant.count_connection()?;
        let charge = Charge::new(tenant.clone());
        let pending = Pending { arrival, connection, tenant: tenant.index as usize, charge };
        let is_added = awaiting_header.add(pending, self.context.now_ns + settings.timeout_ns);
        if is_added { Ok(()) } else { Err(Dropped::ProxyFull) }
    }

    /// Counts a drop for the chain that listens for the connection.
    fn refuse(&self, arrival: &Arrival, reason: Dropped) {
        let counters = match self.listening_chain(arrival) {
            Some(chain) => &chain.counters,
            None => &self.shared.counters,
        };
        counters[self.worker].count_drop(reason);
    }
}
