//! How a flow's packets leave this host. A gateway records a `Route` from each message that it
//! receives, the flow table keeps the latest, and the gateway gets it back with each reply.

use bytemuck::{Pod, Zeroable};
use mma::abi::{FORWARD, REPLY};

/// Turns `FORWARD` into `REPLY`, and `REPLY` into `FORWARD`.
pub(crate) fn opposite(direction: u8) -> u8 {
    direction ^ 1
}

/// The link addresses at the start of an Ethernet frame, in their order on the wire.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct MacPair {
    pub destination: [u8; 6],
    pub source: [u8; 6],
}

/// All that a gateway needs, besides the `FlowKey`, to send on a flow. It stays in the host's
/// memory, so no guest can choose where its packets go.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Route {
    /// Socket mode: the index of the listener that received the datagram.
    pub socket: u16,
    /// The number of the other host whose gateway has the flow's client, or 0 for this host's. The
    /// other fields are then that gateway's.
    pub peer: u16,
    /// Socket mode: the IPv6 scope id, which is the interface of a link-local client.
    pub scope: u32,
    /// Packet mode: the MTU of the clients' link. It is 0 in socket mode.
    pub mtu: u32,
    /// Packet mode: the link addresses of a frame that leaves, indexed by its direction.
    pub macs: [MacPair; 2],
    /// Packet mode: the VLAN tags as they are on the wire, in the first `tags_len` bytes.
    pub tags: [u8; 8],
    pub tags_len: u8,
    /// For a flow that passes through: bit `1 << direction` is set once a frame has come in that
    /// direction. Until then, that direction's `macs` are the other direction's, swapped.
    pub seen_directions: u8,
    /// 1 if any of the flow's packets came in fragments, else 0.
    pub reassembled: u8,
    /// How many hosts have passed the flow's latest packet on.
    pub hops: u8,
}

impl Route {
    /// Updates the route from the flow's latest packet. Link addresses that were seen on the wire
    /// are never replaced by ones that were only inferred from the other direction.
    pub(crate) fn learn(&mut self, mut latest: Self) {
        let seen_only_before = self.seen_directions & !latest.seen_directions;
        for direction in [FORWARD, REPLY].map(usize::from) {
            if seen_only_before & (1 << direction) != 0 {
                latest.macs[direction] = self.macs[direction];
            }
        }
        latest.seen_directions |= self.seen_directions;
        latest.reassembled |= self.reassembled;
        *self = latest;
    }

    /// Whether the flow's messages are whole IP packets, as they are in packet mode.
    pub fn has_packets(&self) -> bool {
        self.mtu != 0
    }
}
