//! Lookup plugins: eBPF programs in the style of XDP. `libs/lookup/edge_lookup.h` is their interface.

pub mod interpreter;
pub mod kernel;
mod lookups;
mod map;
mod program;
mod verify;

pub use lookups::Lookups;
pub use map::{Map, MapError, Shape};
pub use program::{Instruction, Program, ReadError};
pub use verify::{Refusal, verify};

use crate::wire::ethernet::{self, Ethernet};
use crate::wire::{self, TCP, UDP};
use crate::{Arrival, FlowKey};
use bytemuck::{Pod, Zeroable};
use std::sync::Arc;

const META: usize = size_of::<Meta>();
/// How much of a frame a plugin sees.
const SHOWN: usize = 256;

const FIRST_CHAIN: u32 = 16;
const EVERY_PACKET: u32 = 1 << 30;

pub(crate) type Key = [u8; 40];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    ByRules,
    /// A host has one other link, so to broadcast is to pass.
    Pass,
    Drop,
    Chain(u32),
}

#[derive(Clone, Copy)]
pub(crate) struct Answer {
    pub action: Action,
    pub key: Option<Key>,
    pub every_packet: bool,
}

/// `struct edge_meta_`, which lies before the frame.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Meta {
    key: Key,
    has_key: u8,
    from_uplink: u8,
    ip_version: u8,
    protocol: u8,
    len: u32,
    addresses: [[u8; 16]; 2],
    ports: [u16; 2],
    vlans: [u16; 2],
    client_mac: [u8; 8],
}

/// A plugin's own copy of the start of a frame.
pub(crate) struct View {
    bytes: [u8; META + SHOWN],
    len: usize,
}

impl View {
    /// In socket mode, the headers are made up.
    pub(crate) fn of_arrival(Arrival { key, route, direction, .. }: &Arrival, data: &[u8]) -> Self {
        let link = ethernet::header(route, *direction, ethernet::kind_of(key.client_address()));
        let made_up = wire::describe(key, *direction, [0; 2], data);
        let parts = [&link[..], if route.has_packets() { &[][..] } else { &made_up[..] }, data];
        Self::of(&parts, *direction, Some(key))
    }

    /// The first part is the Ethernet header.
    pub(crate) fn of(parts: &[&[u8]], direction: u8, flow: Option<&FlowKey>) -> Self {
        let len = parts.iter().map(|part| part.len() as u32).sum();
        let mut meta = Meta { len, from_uplink: direction, ..Meta::zeroed() };
        if let Ok(link) = Ethernet::parse(parts[0], None) {
            meta.vlans = link.vlans;
            meta.client_mac[..6].copy_from_slice(&link.route.macs[usize::from(direction)][6..]);
        }
        if let Some(flow) = flow {
            meta.ip_version = if flow.client_address().is_ipv4() { 4 } else { 6 };
            (meta.protocol, meta.addresses) = (flow.protocol as u8, [flow.client, flow.service]);
            if matches!(meta.protocol, TCP | UDP) {
                meta.ports = [flow.client_port, flow.service_port];
            }
        }
        let mut view = Self { bytes: [0; _], len: 0 };
        for part in [bytemuck::bytes_of(&meta)].iter().chain(parts) {
            let part = &part[..part.len().min(view.bytes.len() - view.len)];
            view.bytes[view.len..][..part.len()].copy_from_slice(part);
            view.len += part.len();
        }
        view
    }
}

#[derive(Clone)]
pub struct Plugin {
    pub program: Arc<Program>,
    /// In the order of the program's.
    pub maps: Vec<Arc<Map>>,
    /// Each load has its own.
    revision: u64,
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
        let maps = program.maps.iter().map(map).collect();
        Self { maps, program: program.into(), revision: map::new_revision() }
    }

    /// Changes when a plugin is loaded, and when the operator changes what these lookups find.
    pub(crate) fn fingerprint(&self, lookups: &Lookups) -> u64 {
        lookups.fingerprint(self.revision, &self.maps)
    }

    /// Gives None if the program faults, which the verifier should have ruled out.
    pub(crate) fn run(&self, mut view: View, now_ns: u64, lookups: &mut Lookups) -> Option<Answer> {
        let result = interpreter::run(
            &self.program.code,
            &self.maps,
            &mut view.bytes[..view.len],
            META,
            now_ns,
            lookups,
        )? as u32;
        let action = match result & !EVERY_PACKET {
            0 => Action::ByRules,
            1 | 3 => Action::Pass,
            2 => Action::Drop,
            other => Action::Chain(other.wrapping_sub(FIRST_CHAIN)),
        };
        let meta: Meta = bytemuck::pod_read_unaligned(&view.bytes[..META]);
        let key = (meta.has_key != 0).then_some(meta.key);
        Some(Answer { action, key, every_packet: result & EVERY_PACKET != 0 })
    }
}
