//! How a flow's packets leave.

use bytemuck::{Pod, Zeroable};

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
