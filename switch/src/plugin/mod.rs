//! Lookup plugins: eBPF programs in the style of XDP. `libs/lookup/edge_lookup.h` is their interface.

pub mod kernel;
pub mod machine;
mod map;
mod program;
mod verify;

pub use map::{Map, MapError, Shape};
pub use program::{Instruction, Program, ReadError};
pub use verify::{Refusal, verify};

use std::sync::Arc;

/// The layout of `struct edge_meta_`, which lies before the frame.
const META: usize = 64;
const HAS_KEY: usize = 40;
const FROM_UPLINK: usize = 41;
const LEN: usize = 44;
/// How much of a frame a plugin sees.
const SHOWN: usize = 256;

const FIRST_CHAIN: u32 = 16;
const EVERY_PACKET: u32 = 1 << 30;

pub type Key = [u8; 40];

#[derive(Debug, PartialEq)]
pub enum Action {
    ByRules,
    /// A host has one other link, so to broadcast is to pass.
    Pass,
    Drop,
    Chain(u32),
}

pub struct Answer {
    pub action: Action,
    pub key: Option<Key>,
    pub every_packet: bool,
}

/// A plugin's own copy of the start of a frame.
pub struct View {
    bytes: [u8; META + SHOWN],
    len: usize,
}

impl View {
    pub fn of(parts: &[&[u8]], direction: u8) -> Self {
        let mut view = Self { bytes: [0; _], len: META };
        for part in parts {
            let part = &part[..part.len().min(view.bytes.len() - view.len)];
            view.bytes[view.len..][..part.len()].copy_from_slice(part);
            view.len += part.len();
        }
        let len: usize = parts.iter().map(|part| part.len()).sum();
        view.bytes[LEN..LEN + 4].copy_from_slice(&(len as u32).to_le_bytes());
        view.bytes[FROM_UPLINK] = direction;
        view
    }
}

#[derive(Clone)]
pub struct Plugin {
    pub program: Arc<Program>,
    /// In the order of the program's.
    pub maps: Vec<Arc<Map>>,
}

impl Plugin {
    /// It takes over each map of `previous` that has the same name and shape.
    pub fn new(program: Program, previous: Option<&Self>) -> Self {
        let map = |shape: &Shape| {
            let kept = previous.and_then(|it| {
                it.maps.iter().find(|map| map.shape == *shape && !shape.is_section())
            });
            kept.cloned().unwrap_or_else(|| Arc::new(Map::new(shape.clone())))
        };
        Self { maps: program.maps.iter().map(map).collect(), program: program.into() }
    }

    /// Gives None if the program faults, which the verifier should have ruled out.
    pub fn run(&self, mut view: View, now_ns: u64) -> Option<Answer> {
        let result = machine::run(
            &self.program.code,
            &self.maps,
            &mut view.bytes[..view.len],
            META,
            now_ns,
        )? as u32;
        let action = match result & !EVERY_PACKET {
            0 => Action::ByRules,
            1 | 3 => Action::Pass,
            2 => Action::Drop,
            other => Action::Chain(other.wrapping_sub(FIRST_CHAIN)),
        };
        let key = view.bytes.first_chunk().copied().filter(|_| view.bytes[HAS_KEY] != 0);
        Some(Answer { action, key, every_packet: result & EVERY_PACKET != 0 })
    }
}
