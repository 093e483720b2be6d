//! Lookup plugins: the operator's eBPF programs, in the style of XDP, that choose a flow's chain
//! and client. `libs/lookup/edge_lookup.h` is their interface.
//!
//! `verify` reads a `Program` from an object file and proves it safe. A `Plugin` is that program
//! with its maps, and the lookup runs it, in the `interpreter`, on a `View` of a packet.

mod instruction;
pub mod interpreter;
pub mod kernel;
mod map;
mod map_reads;
mod memory;
mod program;
mod verify;
mod view;

pub use instruction::Instruction;
pub use map::{Map, MapError, Shape};
pub use map_reads::MapReads;
pub use program::{Program, ReadError};
pub use verify::{Refusal, SourceLine, verify};
pub(crate) use view::{ChosenKey, View};

use std::sync::Arc;
use view::META_LEN;

/// A program's results, as `edge_lookup.h` defines them.
const BY_RULES: u32 = 0;
const PASS: u32 = 1;
const DROP: u32 = 2;
const BROADCAST: u32 = 3;
/// The result for a chain is its number plus this.
const FIRST_CHAIN: u32 = 16;
/// A flag that may be added to any result.
const EVERY_PACKET: u32 = 1 << 30;

/// What a plugin wants done with a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    /// Leave the choice to the chains' own rules.
    ByRules,
    /// Give the packet to no chain, and forward it.
    Pass,
    Drop,
    /// Give the packet to the chain with this number.
    Chain(u32),
}

impl Action {
    pub(crate) fn of_result(result: u32) -> Self {
        match result {
            BY_RULES => Self::ByRules,
            // A frame can leave only by the one link that it did not come from, so to broadcast is
            // to pass.
            PASS | BROADCAST => Self::Pass,
            DROP => Self::Drop,
            chain => Self::Chain(chain.wrapping_sub(FIRST_CHAIN)),
        }
    }

    pub(crate) fn to_result(self) -> u32 {
        match self {
            Self::ByRules => BY_RULES,
            Self::Pass => PASS,
            Self::Drop => DROP,
            Self::Chain(chain) => chain.wrapping_add(FIRST_CHAIN),
        }
    }
}

/// The outcome of one run of a plugin.
#[derive(Clone, Copy)]
pub(crate) struct Answer {
    pub action: Action,
    /// The key of the client that the flow belongs to, or `None` to leave that to the chain.
    pub key: Option<ChosenKey>,
    /// The plugin wants to see the flow's next packet too, so this answer must not be kept.
    pub every_packet: bool,
}

/// A loaded plugin. A clone shares the program and the maps.
#[derive(Clone)]
pub struct Plugin {
    pub program: Arc<Program>,
    /// In the order of `Program::maps`.
    pub maps: Vec<Arc<Map>>,
    /// A number that is new for each load. It goes into `fingerprint`, and so invalidates the
    /// stored answers of earlier plugins.
    revision: u64,
}

impl Plugin {
    /// Makes a plugin of a verified program. It takes over each map of `previous` that has the same
    /// name and shape, but its globals start afresh.
    pub fn new(program: Program, previous: Option<&Self>) -> Self {
        let old_maps = previous.map_or(&[][..], |previous| &previous.maps);
        let map_for = |shape: &Shape| match old_maps.iter().find(|map| map.shape == *shape) {
            Some(old) if !shape.is_section() => old.clone(),
            _ => Arc::new(Map::new(shape.clone())),
        };
        let maps = program.maps.iter().map(map_for).collect();
        Self { maps, program: program.into(), revision: map::new_revision() }
    }

    /// A hash that changes when a plugin is loaded, and when the operator changes what these reads
    /// would find.
    pub(crate) fn fingerprint(&self, reads: &MapReads) -> u64 {
        reads.fingerprint(self.revision, &self.maps)
    }

    /// Runs the plugin, and adds the map keys that it reads to `reads`. Returns `None` if the
    /// program faults, which the verifier should have ruled out.
    pub(crate) fn run(&self, mut view: View, now_ns: u64, reads: &mut MapReads) -> Option<Answer> {
        let code = &self.program.code;
        let result =
            interpreter::run(code, &self.maps, view.bytes_mut(), META_LEN, now_ns, reads)? as u32;
        let action = Action::of_result(result & !EVERY_PACKET);
        Some(Answer { action, key: view.chosen_key(), every_packet: result & EVERY_PACKET != 0 })
    }
}

#[test]
fn the_results_are_those_of_edge_lookup_h() {
    let header = include_str!("../../../libs/lookup/edge_lookup.h");
    let definitions = [
        format!("EDGE_BY_RULES {BY_RULES}"),
        format!("EDGE_PASS {PASS}"),
        format!("EDGE_DROP {DROP}"),
        format!("EDGE_BROADCAST {BROADCAST}"),
        format!("EDGE_EVERY_PACKET {EVERY_PACKET:#x}"),
        format!("EDGE_KEY_SIZE {}", size_of::<ChosenKey>()),
    ];
    for definition in definitions {
        let expected = || ["#define"].into_iter().chain(definition.split(' '));
        let is_found = header.lines().any(|line| line.split_whitespace().take(3).eq(expected()));
        assert!(is_found, "{definition}");
    }
}
