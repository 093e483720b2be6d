//! The interface between a worker and the network. `PacketGateway` and `SocketGateway` implement
//! `Gateway`; the worker implements `Sink`, to take what they receive.

use crate::wire::ip::{Ip, Transport};
use crate::{Arrival, Claims, Connection, Dropped, FlowKey, Listener, PacketGateway, Reset, Route};
use std::os::fd::BorrowedFd;

/// A part of a gateway that `Gateway::exchange` can replace while the gateway runs.
pub enum Part {
    /// For a packet gateway: which chain listens on which address, protocol and port.
    Claims(Claims),
    /// For a socket gateway: an index, and the listener to put there, or `None` to remove the
    /// listener that is there. The index is below `MAX_LISTENERS`.
    Listener { index: usize, listener: Option<Listener> },
}

/// Where a gateway puts what it receives.
pub trait Sink {
    /// Takes a packet or a datagram. Returns false if no chain wants the packet, which the gateway
    /// may then forward.
    fn take(&mut self, arrival: &mut Arrival, data: &[u8]) -> bool;

    /// Takes a new connection. Dropping the connection refuses it.
    fn accept(&mut self, arrival: &mut Arrival, connection: Connection);

    /// Whether a chain might want a packet between these addresses. The gateway asks this about a
    /// fragment, whose TCP or UDP ports are unknown, to decide whether to reassemble the packet or
    /// forward the fragment as it is.
    fn may_want(&self, addresses: &FlowKey) -> bool;

    /// Whether a frame that belongs to no flow, such as ARP, may be forwarded. `frame` is its
    /// Ethernet header and its payload.
    fn lets_pass(&mut self, frame: [&[u8]; 2], direction: u8) -> bool;

    /// Counts `times` dropped messages. `times` may be 0.
    fn count(&mut self, reason: Dropped, times: usize);
}

/// What the flow table needs to know of a TCP packet that was sent. It is empty for other messages.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sent {
    /// For a flow that ends on this host: the sequence number after the packet's last.
    pub next_sequence: Option<u32>,
    /// For a flow that passes through: the packet's TCP flags.
    pub tcp_flags: u8,
}

impl Sent {
    /// What another host's gateway will find in a packet that a guest has written on this flow.
    pub fn of(key: &FlowKey, route: &Route, packet: &[u8]) -> Self {
        let ip = Ip::parse(packet).ok().filter(|_| route.has_packets());
        match ip.as_ref().map(|(ip, _)| ip.transport()) {
            Some(Ok(Transport::Tcp(segment))) if key.is_through() => {
                Self { next_sequence: None, tcp_flags: segment.flags }
            }
            Some(Ok(Transport::Tcp(segment))) => {
                Self { next_sequence: Some(segment.next), tcp_flags: 0 }
            }
            _ => Self::default(),
        }
    }
}

/// One worker's access to the network. No method blocks, and only `fds` allocates.
pub trait Gateway: Send {
    /// The descriptors of the gateway's network ports (see `Port`), for the worker to poll. Socket
    /// mode's listeners are not among them.
    fn fds(&self) -> Vec<BorrowedFd<'_>>;

    /// Swaps `part` with the gateway's own, so that the caller can free the old one. A part for the
    /// other kind of gateway is left alone. Call it only after a `flush`.
    fn exchange(&mut self, part: &mut Part);

    /// Whether the descriptor with this index in `fds` has a frame waiting, or `None` if only a
    /// system call could tell.
    fn peek(&self, _index: usize) -> Option<bool> {
        None
    }

    /// Passes one batch of messages to `sink`. `index` is that of a descriptor in `fds`, or in
    /// socket mode that of a listener.
    fn receive(&mut self, index: usize, now_ns: u64, sink: &mut dyn Sink);

    /// Sends what a guest wrote, by the next `flush` at the latest. A packet that does not belong
    /// to this flow is refused. `data` must be the host's own copy, which the guest cannot change.
    fn send(
        &mut self,
        key: &FlowKey,
        route: &Route,
        direction: u8,
        data: &[u8],
    ) -> Result<Sent, Dropped>;

    /// Sends what `send` has queued, and calls `failed` for each message that could not be sent.
    fn flush(&mut self, failed: &mut dyn FnMut(Dropped));

    /// Called after each instance's turn. A gateway flushes here, unless it can send several
    /// instances' messages in one system call.
    fn end_turn(&mut self, _failed: &mut dyn FnMut(Dropped)) {}

    /// Sends a TCP reset. Only packet mode needs this.
    fn reset(&mut self, _: &Reset) {}

    /// This gateway, if it is packet mode's.
    fn as_packet_gateway(&mut self) -> Option<&mut PacketGateway> {
        None
    }
}
