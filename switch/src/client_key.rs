//! The key that decides which flows share an instance.

use bytemuck::{Pod, Zeroable};
use std::hash::{Hash, Hasher};

/// Flows of one chain with the same key meet the same instance.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct ClientKey {
    bytes: [u8; 43],
    origin: u8,
    /// Or 0.
    pub subscriber: u32,
}

impl ClientKey {
    pub(crate) const FLOW: u8 = 1;
    pub(crate) const CHOSEN: u8 = 2;

    pub(crate) fn of(bytes: &[u8], origin: u8) -> Self {
        let mut key = Self { origin, ..Self::zeroed() };
        key.bytes[..bytes.len()].copy_from_slice(bytes);
        key
    }

    /// Whether only one flow has it.
    pub fn is_flow(&self) -> bool {
        self.origin == Self::FLOW
    }
}

impl Hash for ClientKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(bytemuck::bytes_of(self));
    }
}
