//! What a gateway says of each message that it receives, and the TCP reset that refuses one.

use crate::client_key::ClientKey;
use crate::{FlowKey, Route};
use bytemuck::{Pod, Zeroable};
use mma::abi::FORWARD;

/// Describes one received packet, datagram or connection. It is plain data, so that it can cross a
/// ring to the worker that owns the client.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Arrival {
    /// When the gateway read the message. The message's deadline counts from this time.
    pub time_ns: u64,
    /// The chain's number, which is the same for all of its versions. A gateway sets the chain that
    /// listens for the message, or `UNCLAIMED` if none does; the lookup's verdict then replaces it.
    pub chain: u32,
    /// Set from the lookup's verdict.
    pub client: ClientKey,
    pub route: Route,
    /// For a TCP packet, the `Reset::number` with which to refuse it.
    pub sequence: u32,
    pub key: FlowKey,
    /// What the message means for its flow: `OPENS`, `CONTINUES`, `REPORTS_ERROR`, `ACCEPTED` or
    /// `RETURNS_COOKIE`.
    pub role: u8,
    /// `FORWARD`, or `REPLY` for a packet from the uplink, the link on the far side of a middlebox.
    pub direction: u8,
    /// The index of the chain's shard among a worker's shards, which is the same on every worker.
    /// Set from the lookup's verdict.
    pub slot: u32,
}

impl Arrival {
    /// The `chain` of a message that no chain listens for.
    pub const UNCLAIMED: u32 = u32::MAX;

    /// A packet that starts a flow, unless its flow exists already.
    pub const OPENS: u8 = 0;
    /// A TCP packet that needs a flow, and is answered with a TCP reset if there is none.
    pub const CONTINUES: u8 = 1;
    /// A reset or an ICMP error, which needs a flow and is never answered.
    pub const REPORTS_ERROR: u8 = 2;
    /// A new connection in socket mode, or a call from another chain. It comes with its `Incoming`.
    pub const ACCEPTED: u8 = 3;
    /// A TCP packet that returns a valid SYN cookie. It starts the flow, since the SYN did not.
    pub const RETURNS_COOKIE: u8 = 4;

    pub fn new(chain: u32, key: FlowKey, route: Route, role: u8) -> Self {
        Self { chain, key, route, role, direction: FORWARD, ..Zeroable::zeroed() }
    }

    /// Returns the TCP reset with which to refuse this message, or `None` if such a message is
    /// refused in silence.
    pub fn reset(&self) -> Option<Reset> {
        let is_answered = matches!(self.role, Self::OPENS | Self::CONTINUES | Self::RETURNS_COOKIE);
        if !self.key.is_tcp() || !is_answered {
            return None;
        }
        let answers_syn = self.role == Self::OPENS;
        Some(Reset { key: self.key, route: self.route, number: self.sequence, answers_syn })
    }
}

/// A TCP reset for a packet gateway to send to a client.
pub struct Reset {
    pub key: FlowKey,
    pub route: Route,
    /// The reset's sequence number; or with `answers_syn`, its acknowledgement number.
    pub number: u32,
    /// Whether the reset answers a SYN, and so is sent as RST+ACK.
    pub answers_syn: bool,
}
