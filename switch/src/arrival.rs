//! What a gateway says of a message that it has received.

use crate::client_key::ClientKey;
use crate::{FlowKey, Route};
use bytemuck::{Pod, Zeroable};
use mma::abi::FORWARD;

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
