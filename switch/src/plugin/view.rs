//! What a plugin sees of a message: metadata about its flow, and a copy of the start of its frame.

use crate::flow_key::Vlans;
use crate::wire::ethernet::{self, Ethernet};
use crate::wire::{self, TCP, TcpNumbers, UDP};
use crate::{Arrival, FlowKey};
use bytemuck::{Pod, Zeroable};

pub(super) const META_LEN: usize = size_of::<Meta>();
/// How many bytes of a frame a plugin sees.
const MAX_FRAME_LEN: usize = 256;

/// A client's key, as a plugin sets it with `edge_set_key`.
pub(crate) type ChosenKey = [u8; 40];

/// `struct edge_meta_` of `edge_lookup.h`, which lies just before the frame. The plugin writes the
/// first two fields, and the host writes the rest.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Meta {
    key: ChosenKey,
    has_key: u8,
    from_uplink: u8,
    ip_version: u8,
    protocol: u8,
    /// The length of the whole frame.
    len: u32,
    client: [u8; 16],
    remote: [u8; 16],
    client_port: u16,
    remote_port: u16,
    vlans: Vlans,
    client_mac: [u8; 6],
    unused: u16,
}

/// A `Meta` and the start of a frame. It is a copy, so a plugin cannot change the real packet.
pub(crate) struct View {
    bytes: [u8; META_LEN + MAX_FRAME_LEN],
    len: usize,
}

impl View {
    /// The view of a received message. In socket mode the message has no headers, so they are made
    /// up.
    pub(crate) fn of_arrival(arrival: &Arrival, data: &[u8]) -> Self {
        let Arrival { key, route, direction, .. } = arrival;
        let link_header =
            ethernet::header(route, *direction, ethernet::kind_of(key.client_address()));
        if route.has_packets() {
            return Self::of_frame(&[&link_header, data], *direction, Some(key));
        }
        let made_up = wire::made_up_headers(key, *direction, TcpNumbers::default(), data);
        Self::of_frame(&[&link_header, &made_up, data], *direction, Some(key))
    }

    /// The view of a frame that is given in parts, of which the first is its Ethernet header.
    /// `flow` is `None` for a frame that belongs to no flow, such as ARP.
    pub(crate) fn of_frame(parts: &[&[u8]], direction: u8, flow: Option<&FlowKey>) -> Self {
        let len = parts.iter().map(|part| part.len() as u32).sum();
        let mut meta = Meta { len, from_uplink: direction, ..Meta::zeroed() };
        if let Ok(link) = Ethernet::parse(parts[0], None) {
            meta.vlans = link.vlans;
            // The client is the source of a `FORWARD` frame, and the destination of a `REPLY`
            // frame. `Ethernet::parse` has swapped the two addresses in `macs[REPLY]`.
            meta.client_mac = link.route.macs[usize::from(direction)].source;
        }
        if let Some(flow) = flow {
            meta.ip_version = if flow.client_address().is_ipv4() { 4 } else { 6 };
            meta.protocol = flow.protocol as u8;
            meta.client = flow.client;
            meta.remote = flow.service;
            if matches!(meta.protocol, TCP | UDP) {
                meta.client_port = flow.client_port;
                meta.remote_port = flow.service_port;
            }
        }
        let mut view = Self { bytes: [0; _], len: 0 };
        view.append(bytemuck::bytes_of(&meta));
        for part in parts {
            view.append(part);
        }
        view
    }

    /// Appends as much of `part` as fits.
    fn append(&mut self, part: &[u8]) {
        let part = &part[..part.len().min(self.bytes.len() - self.len)];
        self.bytes[self.len..][..part.len()].copy_from_slice(part);
        self.len += part.len();
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }

    /// The client's key that the plugin has left in the metadata, if any.
    pub(super) fn chosen_key(&self) -> Option<ChosenKey> {
        let meta: Meta = bytemuck::pod_read_unaligned(&self.bytes[..META_LEN]);
        (meta.has_key != 0).then_some(meta.key)
    }
}
