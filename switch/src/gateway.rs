//! What the two gateway modes have in common.

use crate::FlowKey;
use bytemuck::{Pod, Zeroable};
use socket2::Socket;
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, FromRawFd};

/// The traffic that a chain gets. The port is 0 for ICMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Claim {
    pub address: IpAddr,
    pub protocol: u8,
    pub port: u16,
}

/// How a reply gets back. It stays in the host's memory, so no guest can choose it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Route {
    /// In socket mode, the socket; and the interface, for a link-local client.
    pub socket: u32,
    pub scope: u32,
    /// In packet mode, the link's.
    pub mtu: u32,
    /// In packet mode, the next hop and its VLAN tags as they are on the wire.
    pub mac: [u8; 6],
    pub tags_len: u16,
    pub tags: [u8; 8],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Arrival {
    pub chain: u32,
    pub route: Route,
    /// For a TCP packet, the number that a reset of it would carry.
    pub sequence: u32,
    pub key: FlowKey,
    pub role: u16,
}

impl Arrival {
    /// A packet that starts a flow if it has none.
    pub const OPENS: u16 = 0;
    /// A TCP packet that needs a flow, and is answered with a reset without one.
    pub const CONTINUES: u16 = 1;
    /// A reset or an ICMP error, which needs a flow and is never answered.
    pub const COMPLAINS: u16 = 2;
    /// A new connection in socket mode. Its descriptor is `route.socket`, and whoever has the
    /// arrival owns that: it must end in exactly one call of `socket` or `refuse`.
    pub const ACCEPTED: u16 = 3;

    pub fn socket(&self) -> Option<Socket> {
        // SAFETY: see `ACCEPTED`.
        (self.role == Self::ACCEPTED)
            .then(|| unsafe { Socket::from_raw_fd(self.route.socket as i32) })
    }

    /// Turns it away. Returns the reset to send for that, if one is due.
    pub fn refuse(&self) -> Option<Reset> {
        self.socket().iter().for_each(crate::stream::reset);
        let (key, route, number) = (self.key, self.route, self.sequence);
        let reset = Reset { key, route, number, of_syn: self.role == Self::OPENS };
        (key.is_tcp() && matches!(self.role, Self::OPENS | Self::CONTINUES)).then_some(reset)
    }
}

pub struct Reset {
    pub key: FlowKey,
    pub route: Route,
    /// Its sequence number; or for a SYN, what it acknowledges.
    pub number: u32,
    pub of_syn: bool,
}

/// Why a message went no further. `docs/commands.md` explains each.
#[derive(
    Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray, strum::EnumCount,
)]
#[strum(serialize_all = "snake_case")]
pub enum Dropped {
    Malformed,
    Checksum,
    TooLarge,
    Unclaimed,
    Fragment,
    HandoffFull,
    PoolMax,
    MaxClients,
    MaxConnections,
    BacklogFull,
    RingFull,
    InstanceEnded,
    ChainEnd,
    NoFlow,
    Forged,
    SendFailed,
    LogLimit,
}

pub type Sink<'a> = &'a mut dyn FnMut(Result<(&Arrival, &[u8]), Dropped>);

/// One worker's way to the network. No method blocks or allocates, `fds` aside.
pub trait Gateway: Send {
    fn fds(&self) -> Vec<BorrowedFd<'_>>;

    /// Takes one batch from the descriptor with this index in `fds`.
    fn receive(&mut self, index: usize, now_ns: u64, sink: Sink);

    /// Sends what a guest wrote, if it belongs to this flow. `data` must be the host's own copy.
    /// For a TCP packet, returns the sequence number that follows it.
    fn send(&mut self, key: &FlowKey, route: &Route, data: &[u8]) -> Result<Option<u32>, Dropped>;

    /// Sends what `send` has gathered, and tells of each message that could not go.
    fn flush(&mut self, failed: &mut dyn FnMut(Dropped));

    /// An instance has had its turn. A gateway that can send several instances' messages in one call
    /// waits for `flush`.
    fn end_turn(&mut self, _failed: &mut dyn FnMut(Dropped)) {}

    fn reset(&mut self, _: &Reset) {}
}
