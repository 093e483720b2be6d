//! Ports, through which the packet gateway sends and receives Ethernet frames. A port here is one
//! worker's access to a link (a network interface), and not a TCP or UDP port.
//!
//! `open` chooses AF_PACKET, AF_XDP or netmap by a link's name, and gives each worker a `Port` of
//! that kind. `Memory` is a port for replays and tests.

mod af_packet;
mod devices;
mod ethtool;
mod handover;
pub mod hazards;
mod interface;
mod memory;
mod netmap;
mod netmap_ring;
mod relay;
mod syscalls;
mod xdp;
mod xdp_filter;
mod xdp_queue;
mod xdp_ring;

pub use handover::{Handover, Layout, Positions, inherit};
pub use memory::Memory;
pub use xdp_filter::Filter;

use crate::Dropped;
use hazards::Hazard;
use interface::Interface;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// A received batch ends once it has this many frames, or this many bytes. A batch of that size
/// fits any instance's inbox.
pub const BATCH_FRAMES: usize = 256;
pub const BATCH_BYTES: usize = 96 << 10;

/// The size to ask for, for each of a socket's buffers. The kernel lowers it to what its settings
/// allow.
pub(crate) const SOCKET_BUFFER: usize = 4 << 20;

/// Describes a frame that stands for several packets: its sender left it to the card to split them
/// (GSO), or they were joined as they came in (GRO or LRO).
#[derive(Clone, Copy)]
pub struct Segmentation {
    /// `TCP` or `UDP`; or 0 for a kind that cannot be split.
    pub protocol: u8,
    /// The bytes of data in each of those packets.
    pub size: usize,
}

/// A received frame, with what the card or the kernel says about it.
pub struct Frame<'a> {
    pub bytes: &'a [u8],
    /// The outer VLAN tag, if it was taken out of the bytes.
    pub tag: Option<[u8; 4]>,
    /// The frame was longer than the port's buffer, so `bytes` is only its start.
    pub truncated: bool,
    pub segmentation: Option<Segmentation>,
    /// Whether the card or the kernel vouches for the TCP or UDP checksum. The field itself may
    /// then be wrong: a card that joins segments (LRO) checks each, and leaves the first one's
    /// there.
    pub checksum_is_verified: bool,
}

impl<'a> Frame<'a> {
    /// A frame that is just these bytes, with nothing left to an offload.
    pub fn whole(bytes: &'a [u8]) -> Self {
        Self { bytes, tag: None, truncated: false, segmentation: None, checksum_is_verified: false }
    }
}

/// The properties of the link that a port is on.
#[derive(Clone, Copy)]
pub struct Link {
    /// The port's link address. With `None`, the port takes any address as its own.
    pub mac: Option<[u8; 6]>,
    pub mtu: usize,
}

/// One worker's share of a link. No method blocks, and only `fds` allocates.
pub trait Port: Send {
    /// The descriptors to poll for received frames.
    fn fds(&self) -> Vec<BorrowedFd<'_>>;

    fn link(&self) -> Link;

    /// The filter that must be told which addresses and port numbers chains listen on, or `None` if
    /// the kernel hands this port every frame.
    fn filter(&self) -> Option<Arc<Filter>> {
        None
    }

    /// Whether the descriptor with this index in `fds` has a frame waiting, or `None` if only a
    /// system call could tell.
    fn peek(&self, _index: usize) -> Option<bool> {
        None
    }

    /// Passes a batch of frames to `sink`, from the descriptor with this index in `fds`. `sink` may
    /// send on this port. Returns how many frames are known to have been lost for lack of room
    /// since the last call.
    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize;

    /// Sends up to three parts as one frame, by the next `flush` at the latest.
    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped>;

    /// Sends what `send` has queued, and calls `failed` for each frame that could not be sent.
    fn flush(&self, _failed: &mut dyn FnMut(Dropped)) {}

    /// Records how far the port has got in its rings. Call it only after a `flush`.
    fn save(&self, _: &mut Positions) {}

    /// Has an inherited port go on from where its predecessor was saved. Returns `None` if the
    /// positions are not those of such a port.
    fn resume(&self, _: &mut Positions) -> Option<()> {
        Some(())
    }
}

pub struct Options<'a> {
    pub workers: usize,
    /// Whether frames for other stations are wanted too, as they are on a host with an uplink.
    pub promiscuous: bool,
    /// The compiled `libs/lookup/xdp.c`.
    pub xdp_filter: &'a [u8],
}

/// Returns how many frames have been lost so far before a port could read them, apart from those
/// that `Port::receive` has reported. It asks the kernel, so a worker must not call it.
pub type LossMeter = Box<dyn Fn() -> u64 + Send + Sync>;

/// The ports on one link, and what the operator is told about them.
pub struct Opened {
    /// One for each worker.
    pub ports: Vec<Box<dyn Port>>,
    /// The kind of port, as `edgectl status` shows it.
    pub kind: &'static str,
    /// The counts of frames that were lost on the link. Add them up.
    pub losses: Vec<LossMeter>,
    /// The link's settings that lose traffic.
    pub hazards: Vec<Hazard>,
    pub handover: Handover,
}

fn boxed<P: Port + 'static>(ports: Vec<P>) -> Vec<Box<dyn Port>> {
    ports.into_iter().map(|port| Box::new(port) as _).collect()
}

/// Strips the prefix that chooses a kind of port from a name that `open` takes.
pub fn link_name(name: &str) -> &str {
    ["packet:", "xdp:", "netmap:"].iter().find_map(|kind| name.strip_prefix(kind)).unwrap_or(name)
}

/// Opens a port for each worker on one link.
///
/// `name` is a VALE port, or an interface with an optional prefix: `packet:`, `xdp:` or `netmap:`.
pub fn open(name: &str, options: &Options) -> io::Result<Opened> {
    match name.split_once(':') {
        Some(("packet", name)) => af_packet::open(&Interface::find(name)?, options),
        Some(("xdp", name)) => xdp::open(&Interface::find(name)?, options),
        Some(("netmap", name)) => netmap::open(name, options),
        Some((switch, _)) if switch.starts_with("vale") => netmap::open(name, options),
        Some(_) => Err(io::Error::other(
            "only packet:, xdp:, netmap: or a VALE switch may come before a name",
        )),
        // XDP is never chosen unasked: it can reset a card, and put the host's own traffic at risk.
        None => af_packet::open(&Interface::find(name)?, options),
    }
}

fn total_len(parts: &[&[u8]]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// Copies the parts to the start of `buffer`, one after another. They must fit.
fn copy_parts(parts: &[&[u8]], buffer: &mut [u8]) {
    let mut at = 0;
    for part in parts {
        buffer[at..at + part.len()].copy_from_slice(part);
        at += part.len();
    }
}
