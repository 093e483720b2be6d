//! The netmap port: on a card, a port of a VALE switch, or an end of a pipe.
//!
//! Each ring (`netmap_ring`) is opened by itself, so that the rings can be shared out among the
//! workers.

use super::handover::{self, Handover, Kind, Positions};
use super::hazards::{self, PortKind};
use super::interface::Interface;
use super::netmap_ring::{
    self, NIOCRXSYNC, NIOCTXSYNC, NR_RX_RINGS_ONLY, NR_TX_RINGS_ONLY, NS_MOREFRAG, Ring, Slot,
};
use super::{
    BATCH_BYTES, BATCH_FRAMES, Frame, Link, Opened, Options, Port, boxed, copy_parts, relay,
    total_len,
};
use crate::Dropped;
use crate::wire::offload;
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

/// The most rings that a VALE port may have in each direction.
const MAX_RINGS: usize = 16;
/// The MTU of a VALE port or a pipe.
const VIRTUAL_MTU: usize = 1500;
/// The first byte of a unicast link address that is locally administered.
const LOCAL_MAC_PREFIX: u8 = 2;

/// One worker's rings.
struct Netmap {
    link: Link,
    rx_rings: Vec<Ring>,
    /// A worker without a transmit ring sends through a `relay`.
    tx_ring: Option<Ring>,
    /// While open, it keeps the card promiscuous, or accepting all multicast frames.
    membership: Option<Socket>,
}

/// The link of a VALE port or a pipe. Its address is a hash of its name, so a restart keeps it.
fn virtual_link(name: &str) -> Link {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    let [a, b, c, d, e, ..] = hasher.finish().to_be_bytes();
    Link { mac: Some([LOCAL_MAC_PREFIX, a, b, c, d, e]), mtu: VIRTUAL_MTU }
}

/// The card that a netmap port is on, if it is on one.
fn card_of(name: &str) -> io::Result<Option<Interface>> {
    // A VALE port's name has a colon, and a pipe's has a brace.
    (!name.contains([':', '{', '}'])).then(|| Interface::find(name)).transpose()
}

/// What a link has open, before it is shared out among the workers.
struct Rings {
    /// At most one for each worker.
    tx: Vec<Ring>,
    rx: Vec<Ring>,
    membership: Option<Socket>,
}

/// The rings of one link, for a `Handover`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Layout {
    tx: Vec<netmap_ring::Layout>,
    rx: Vec<netmap_ring::Layout>,
    membership: Option<usize>,
    /// The link's address, which for a virtual port another build might derive differently.
    mac: Option<[u8; 6]>,
}

pub(super) fn open(name: &str, options: &Options) -> io::Result<Opened> {
    let card = card_of(name)?;
    if let Some(card) = &card {
        card.disable_tag_stripping();
        // Without a driver of its own, netmap gets packets after GRO, too long for its buffers.
        card.disable_coalescing();
    }

    // A card's number of rings is fixed, so it is asked for none. A virtual port is made with one
    // for each worker.
    let wanted_rings = if card.is_some() { 0 } else { options.workers.min(MAX_RINGS) as u16 };
    let first = Ring::open(name, 0, NR_TX_RINGS_ONLY, wanted_rings)?;
    let (tx_ring_count, rx_ring_count) = (first.port_tx_rings, first.port_rx_rings);
    let mut tx = vec![first];
    for index in (0..tx_ring_count).take(options.workers).skip(1) {
        tx.push(Ring::open(name, index, NR_TX_RINGS_ONLY, wanted_rings)?);
    }
    let rx =
        (0..rx_ring_count).map(|index| Ring::open(name, index, NR_RX_RINGS_ONLY, wanted_rings));
    let rx = rx.collect::<io::Result<_>>()?;
    // This comes last, since some drivers forget promiscuous mode as they reset the card for netmap.
    let membership = card.as_ref().map(|card| card.membership_socket(options.promiscuous));
    let link = card.as_ref().map_or_else(|| virtual_link(name), |card| card.link);
    share_out(Rings { tx, rx, membership: membership.transpose()? }, link, card, options)
}

pub(super) fn inherit(
    name: &str,
    options: &Options,
    layout: Layout,
    files: &mut Descriptors,
) -> io::Result<Opened> {
    let card = card_of(name)?;
    let link = card.as_ref().map_or(Link { mac: layout.mac, mtu: VIRTUAL_MTU }, |card| card.link);
    let mut map = |rings: Vec<netmap_ring::Layout>| -> io::Result<Vec<Ring>> {
        rings.into_iter().map(|ring| Ring::inherit(ring, files)).collect()
    };
    let (tx, rx) = (map(layout.tx)?, map(layout.rx)?);
    let membership = layout.membership.map(|index| files.take(index)).transpose()?;
    share_out(Rings { tx, rx, membership: membership.map(Socket::from) }, link, card, options)
}

/// Makes a port of each worker's share of the rings.
fn share_out(
    Rings { tx, rx, membership }: Rings,
    link: Link,
    card: Option<Interface>,
    options: &Options,
) -> io::Result<Opened> {
    let mut files = Descriptors::default();
    let layout = Layout {
        tx: tx.iter().map(|ring| ring.layout(&mut files)).collect::<io::Result<_>>()?,
        rx: rx.iter().map(|ring| ring.layout(&mut files)).collect::<io::Result<_>>()?,
        membership: membership.as_ref().map(|socket| files.add(socket)).transpose()?,
        mac: link.mac,
    };
    let handover = Handover { layout: handover::Layout(Kind::Netmap(layout)), files };

    let empty_port = |_| Netmap { link, rx_rings: Vec::new(), tx_ring: None, membership: None };
    let mut ports: Vec<_> = (0..options.workers).map(empty_port).collect();
    let tx_ring_count = tx.len();
    for (port, ring) in ports.iter_mut().zip(tx) {
        port.tx_ring = Some(ring);
    }
    for (index, ring) in rx.into_iter().enumerate() {
        ports[index % options.workers].rx_rings.push(ring);
    }
    ports[0].membership = membership;

    let mut losses = Vec::new();
    let mut hazards = Vec::new();
    if let Some(card) = &card {
        losses.push(card.missed_frames());
        hazards = hazards::of_open_port(card, PortKind::Netmap, options.promiscuous);
    }
    let ports = relay::share_transmit_queues(boxed(ports), tx_ring_count)?;
    Ok(Opened { ports, kind: "netmap", losses, hazards, handover })
}

impl Port for Netmap {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.rx_rings.iter().map(|ring| ring.file.as_fd()).collect()
    }

    fn link(&self) -> Link {
        self.link
    }

    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let ring = &self.rx_rings[index];
        // A frame that spans slots is passed on once, as truncated, and its other slots are
        // skipped.
        let mut deliver = |slot: &mut Slot, buffer: &mut [u8]| {
            let len = buffer.len().min(slot.len.into());
            let has_more = slot.flags & NS_MOREFRAG != 0;
            let is_continuation = ring.is_mid_frame.replace(has_more);
            if !is_continuation {
                offload::finish_checksum_if_due(&mut buffer[..len]);
                sink(Frame { truncated: has_more, ..Frame::whole(&buffer[..len]) });
            }
            Some(len)
        };
        let (mut frames, mut bytes) = (0, 0);
        while frames < BATCH_FRAMES && bytes < BATCH_BYTES {
            let Some(len) = ring.with_next_slot(&mut deliver) else { break };
            frames += 1;
            bytes += len;
        }
        ring.sync(NIOCRXSYNC);
        0
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        let ring = self.tx_ring.as_ref().ok_or(Dropped::SendFailed)?;
        let len = total_len(parts);
        let mut failure = Dropped::SendFailed;
        let mut fill = |slot: &mut Slot, buffer: &mut [u8]| {
            let Some(buffer) = buffer.get_mut(..len) else {
                failure = Dropped::TooLarge;
                return None;
            };
            copy_parts(parts, buffer);
            slot.len = len as u16;
            slot.flags = 0;
            Some(())
        };
        ring.needs_sync.set(true);
        if ring.with_next_slot(&mut fill).is_some() {
            return Ok(());
        }
        // The ring may be full. A sync frees the slots whose frames have left.
        ring.sync(NIOCTXSYNC);
        ring.with_next_slot(&mut fill).ok_or(failure)
    }

    fn flush(&self, _: &mut dyn FnMut(Dropped)) {
        if let Some(ring) = &self.tx_ring
            && ring.needs_sync.take()
        {
            ring.sync(NIOCTXSYNC);
        }
    }

    fn save(&self, positions: &mut Positions) {
        for ring in &self.rx_rings {
            positions.put(ring.is_mid_frame.get().into());
        }
    }

    fn resume(&self, positions: &mut Positions) -> Option<()> {
        for ring in &self.rx_rings {
            ring.is_mid_frame.set(positions.take()? != 0);
        }
        Some(())
    }
}
