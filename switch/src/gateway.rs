//! What the two gateway modes have in common.

use crate::lookup::ClientKey;
use crate::socket_gateway::Listener;
use crate::{Connection, FlowKey};
use ahash::{HashMap, HashSet};
use bytemuck::{Pod, Zeroable};
use mma::abi::{self, FORWARD};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

/// The traffic that a chain gets. The port is 0 for ICMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Claim {
    pub address: IpAddr,
    pub protocol: u8,
    pub port: u16,
}

/// Which chain listens for what.
pub struct Claims {
    pub(crate) chains: HashMap<Claim, u32>,
    pub(crate) addresses: HashSet<IpAddr>,
}

impl FromIterator<(Claim, u32)> for Claims {
    fn from_iter<T: IntoIterator<Item = (Claim, u32)>>(claims: T) -> Self {
        let chains: HashMap<_, _> = claims.into_iter().collect();
        Self { addresses: chains.keys().map(|claim| claim.address).collect(), chains }
    }
}

/// A part of a gateway that can be replaced while it runs.
pub enum Part {
    Claims(Claims),
    /// With its index, which is at most one more than the highest so far.
    Listener(usize, Option<Listener>),
}

/// How a reply gets back. It stays in the host's memory, so no guest can choose it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Route {
    /// For a datagram in socket mode, the listener's index; and the interface, for a link-local client.
    pub socket: u32,
    pub scope: u32,
    /// In packet mode, the link's.
    pub mtu: u32,
    /// In packet mode, the destination and source of a frame that goes each way, and its VLAN tags
    /// as they are on the wire.
    pub macs: [[u8; 12]; 2],
    pub tags: [u8; 8],
    pub tags_len: u8,
    /// Of a flow that passes through: a bit for each way that a frame has come. The other's `macs`
    /// are a mirror image.
    pub seen: u8,
    /// Whether some of its packets came in fragments.
    pub reassembled: u16,
}

impl Route {
    pub(crate) fn learn(&mut self, mut latest: Self) {
        for way in (0..2).filter(|way| (self.seen & !latest.seen) >> way & 1 != 0) {
            latest.macs[way] = self.macs[way];
        }
        latest.seen |= self.seen;
        latest.reassembled |= self.reassembled;
        *self = latest;
    }

    /// Whether the flow's messages are whole IP packets.
    pub fn has_packets(&self) -> bool {
        self.mtu != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Arrival {
    /// When the gateway read it, which is what its deadline counts from.
    pub time_ns: u64,
    /// From a gateway, the number of the chain that listens for it, or `UNCLAIMED`. The lookup has
    /// the last word.
    pub chain: u32,
    pub client: ClientKey,
    pub route: Route,
    /// For a TCP packet, the number that a reset of it would carry.
    pub sequence: u32,
    pub key: FlowKey,
    pub role: u8,
    /// `FORWARD`, unless it comes from the uplink.
    pub direction: u8,
    /// Where workers keep a version of that chain. The lookup sets it.
    pub slot: u32,
}

impl Arrival {
    pub const UNCLAIMED: u32 = u32::MAX;

    /// A packet that starts a flow if it has none.
    pub const OPENS: u8 = 0;
    /// A TCP packet that needs a flow, and is answered with a reset without one.
    pub const CONTINUES: u8 = 1;
    /// A reset or an ICMP error, which needs a flow and is never answered.
    pub const COMPLAINS: u8 = 2;
    /// A new connection in socket mode, which comes with its `Connection`.
    pub const ACCEPTED: u8 = 3;
    /// A TCP packet that shows a SYN cookie, and so starts a flow in place of that SYN.
    pub const PROVES: u8 = 4;

    pub fn new(chain: u32, key: FlowKey, route: Route, role: u8) -> Self {
        Self { chain, key, route, role, direction: FORWARD, ..Zeroable::zeroed() }
    }

    /// The reset to send for a packet that is turned away, if one is due.
    pub fn reset(&self) -> Option<Reset> {
        let (key, route, number) = (self.key, self.route, self.sequence);
        let reset = Reset { key, route, number, of_syn: self.role == Self::OPENS };
        (key.is_tcp() && matches!(self.role, Self::OPENS | Self::CONTINUES | Self::PROVES))
            .then_some(reset)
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
    Filtered,
    Plugin,
    PluginFault,
    NoChain,
    PortFull,
    Overload,
    Memory,
    InstanceQuota,
    PacketQuota,
    NewClientQuota,
    ConnectionQuota,
    BacklogTimeout,
    BackendFull,
    BackendFailed,
    Timeout,
    TokenMalformed,
    TokenOversize,
    TokenForged,
    TokenDenied,
    TokenExpired,
    TokenConstrained,
    TokenEarly,
    TokenReplayed,
    TokenRevoked,
    TokenUnavailable,
}

impl Dropped {
    /// The reason that a guest gave in `EVENT_DROPPED`. A guest can claim only the ones listed here.
    pub fn by_a_stage(kind: u8) -> Self {
        match usize::from(kind) {
            abi::TOKEN_MALFORMED => Self::TokenMalformed,
            abi::TOKEN_OVERSIZE => Self::TokenOversize,
            abi::TOKEN_FORGED => Self::TokenForged,
            abi::TOKEN_DENIED => Self::TokenDenied,
            abi::TOKEN_EXPIRED => Self::TokenExpired,
            abi::TOKEN_CONSTRAINED => Self::TokenConstrained,
            abi::TOKEN_EARLY => Self::TokenEarly,
            abi::TOKEN_REPLAYED => Self::TokenReplayed,
            abi::TOKEN_REVOKED => Self::TokenRevoked,
            abi::TOKEN_UNAVAILABLE => Self::TokenUnavailable,
            abi::DROP_TIMEOUT => Self::Timeout,
            abi::DROP_BACKEND_FULL => Self::BackendFull,
            _ => Self::Filtered,
        }
    }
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
