//! What the two gateway modes have in common.

use crate::{Arrival, Claims, Connection, Dropped, FlowKey, Listener, Reset, Route};
use std::os::fd::BorrowedFd;

/// A part of a gateway that can be replaced while it runs.
pub enum Part {
    Claims(Claims),
    /// With its index, which is at most one more than the highest so far.
    Listener(usize, Option<Listener>),
}

/// Where a gateway puts what it receives.
pub trait Sink {
    /// Returns false if the message is for no chain, and may pass on.
    fn take(&mut self, arrival: &mut Arrival, data: &[u8]) -> bool;

    /// Takes a new connection, or drops it.
    fn accept(&mut self, arrival: &mut Arrival, connection: Connection);

    /// Whether a chain might want a packet between these addresses, once it is whole.
    fn may_want(&self, addresses: &FlowKey) -> bool;

    /// Whether a frame that belongs to no flow may pass on.
    fn lets_pass(&mut self, frame: [&[u8]; 2], direction: u8) -> bool;

    fn count(&mut self, reason: Dropped, times: usize);
}

/// What a TCP packet that has left says of its connection.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sent {
    /// From an endpoint, the sequence number that follows it.
    pub next: Option<u32>,
    pub flags: u8,
}

/// One worker's way to the network. No method blocks or allocates, `fds` aside.
pub trait Gateway: Send {
    /// Those of its ports.
    fn fds(&self) -> Vec<BorrowedFd<'_>>;

    /// Takes the part, and leaves the one that it had in its place. Only after a `flush`.
    fn exchange(&mut self, part: &mut Part);

    /// As `Port::peek`, for the descriptor with this index in `fds`.
    fn peek(&self, _index: usize) -> Option<bool> {
        None
    }

    /// Takes one batch from the descriptor with this index in `fds`, or from that listener.
    fn receive(&mut self, index: usize, now_ns: u64, sink: &mut dyn Sink);

    /// Sends what a guest wrote, if it belongs to this flow. `data` must be the host's own copy.
    fn send(
        &mut self,
        key: &FlowKey,
        route: &Route,
        direction: u8,
        data: &[u8],
    ) -> Result<Sent, Dropped>;

    /// Sends what `send` has gathered, and tells of each message that could not go.
    fn flush(&mut self, failed: &mut dyn FnMut(Dropped));

    /// An instance has had its turn. A gateway that can send several instances' messages in one call
    /// waits for `flush`.
    fn end_turn(&mut self, _failed: &mut dyn FnMut(Dropped)) {}

    fn reset(&mut self, _: &Reset) {}
}
