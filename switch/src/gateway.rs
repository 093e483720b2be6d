//! What the two gateway modes have in common.

use crate::FlowKey;
use bytemuck::{Pod, Zeroable};
use std::{net::IpAddr, os::fd::BorrowedFd};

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
    pub key: FlowKey,
    pub padding: u16,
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
    fn send(&mut self, key: &FlowKey, route: &Route, data: &[u8]) -> Result<(), Dropped>;
}
