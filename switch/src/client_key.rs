//! The key that decides which flows share an instance. The lookup gives one to each flow.

use crate::FlowKey;
use bytemuck::{Pod, Zeroable};
use std::hash::{Hash, Hasher};

/// Identifies a client. Flows of one chain that have the same key reach the same instance.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct ClientKey {
    /// Part or all of a `FlowKey`, or a plugin's key, padded with zeros.
    bytes: [u8; 43],
    /// An `Origin`, which keeps keys of different kinds from being equal.
    origin: u8,
    /// The id of the client's subscriber, or 0 if it has none.
    pub subscriber: u32,
}

/// What a `ClientKey` was made from.
#[repr(u8)]
pub(crate) enum Origin {
    /// Something that several flows have in common: an address, a subscriber or the chain itself.
    Common = 0,
    /// One flow's whole `FlowKey`.
    Flow = 1,
    /// A key that a plugin chose.
    Plugin = 2,
    /// The key of a call to a `per-key` chain.
    Key = 3,
}

impl ClientKey {
    pub(crate) fn new(bytes: &[u8], origin: Origin) -> Self {
        let mut key = Self { origin: origin as u8, ..Self::zeroed() };
        key.bytes[..bytes.len()].copy_from_slice(bytes);
        key
    }

    /// The one client of a shared chain.
    pub fn of_shared() -> Self {
        Self::new(&[], Origin::Common)
    }

    /// The client that has all flows from this flow's address.
    pub fn of_address(flow: &FlowKey) -> Self {
        let common = FlowKey { client: flow.client, vlans: flow.vlans, ..FlowKey::default() };
        Self::new(bytemuck::bytes_of(&common), Origin::Common)
    }

    /// The client of a `per-flow` chain that is one call from another chain. `serial` is unique to
    /// the call. No flow has such a key, since its protocol would be 0.
    pub fn of_call(serial: [u64; 2]) -> Self {
        Self::new(bytemuck::bytes_of(&serial), Origin::Flow)
    }

    /// The client of a `per-key` chain, by the digest of its key.
    pub fn of_key(digest: &[u8; 32]) -> Self {
        Self::new(digest, Origin::Key)
    }

    /// For a client of a `per-key` chain, the first byte of its key's digest.
    pub fn first_byte(&self) -> u8 {
        self.bytes[0]
    }

    /// Whether the key belongs to a single TCP connection that ends on this host, or to a call.
    pub fn is_tcp_flow(&self) -> bool {
        let flow: FlowKey = bytemuck::pod_read_unaligned(&self.bytes[..size_of::<FlowKey>()]);
        self.is_flow() && (flow.is_tcp() || flow.protocol == 0)
    }

    /// Whether the key belongs to a single flow, as in a chain with an instance for each flow.
    pub fn is_flow(&self) -> bool {
        self.origin == Origin::Flow as u8
    }
}

impl Hash for ClientKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(bytemuck::bytes_of(self));
    }
}
