//! A plugin's answer for one flow, in the form in which a daemon hands it to its successor.

use super::cache_key::CacheKey;
use crate::plugin::{Action, Answer, ChosenKey, MapReads};
use bytemuck::{Pod, Zeroable};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SavedAnswer {
    pub(super) key: CacheKey,
    pub(super) reads: MapReads,
    /// The plugin's result, as a little-endian number.
    result: [u8; 4],
    client_key: ChosenKey,
    has_client_key: u8,
    is_protected: u8,
}

impl SavedAnswer {
    pub(super) fn new(key: CacheKey, answer: Answer, reads: MapReads, is_protected: bool) -> Self {
        Self {
            key,
            reads,
            result: answer.action.to_result().to_le_bytes(),
            client_key: answer.key.unwrap_or([0; _]),
            has_client_key: answer.key.is_some().into(),
            is_protected: is_protected.into(),
        }
    }

    pub(super) fn answer(&self) -> Answer {
        Answer {
            action: Action::of_result(u32::from_le_bytes(self.result)),
            key: (self.has_client_key != 0).then_some(self.client_key),
            every_packet: false,
        }
    }

    pub(super) fn is_protected(&self) -> bool {
        self.is_protected != 0
    }
}
