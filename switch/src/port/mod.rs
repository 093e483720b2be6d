//! Ways to an Ethernet link, behind one trait.

mod af_packet;
mod devices;
mod ethtool;
pub mod hazards;
mod interface;
mod memory;
mod netmap;
mod relay;
mod syscalls;
mod xdp;

pub use memory::Memory;
pub use xdp::Filter;

use crate::Dropped;
use af_packet::AfPacket;
use hazards::{Hazard, Kind};
use interface::Interface;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// A batch ends after this many frames or bytes. The bytes fit any inbox.
pub const BATCH_FRAMES: usize = 256;
pub const BATCH_BYTES: usize = 96 << 10;
/// An Ethernet header with two VLAN tags.
const MAX_HEADER: usize = 22;

pub struct Frame<'a> {
    pub bytes: &'a [u8],
    /// The outer VLAN tag, if it was taken out of the bytes.
    pub tag: Option<[u8; 4]>,
    pub truncated: bool,
    /// The protocol and the size of the packets that the sender left to the hardware to cut it into.
    pub segments: Option<(u8, usize)>,
    /// Whether the card or the kernel vouches for the TCP or UDP checksum. The field itself may then
    /// be wrong: a card that joins segments (LRO) checks each, and leaves the first one's there.
    pub checksum_is_verified: bool,
}

impl<'a> Frame<'a> {
    pub fn whole(bytes: &'a [u8]) -> Self {
        Self { bytes, tag: None, truncated: false, segments: None, checksum_is_verified: false }
    }
}

#[derive(Clone, Copy)]
pub struct Link {
    /// With none, the port takes any address as its own.
    pub mac: Option<[u8; 6]>,
    pub mtu: usize,
}

/// One worker's share of a link. No method blocks or allocates, `fds` aside.
pub trait Port: Send {
    fn fds(&self) -> Vec<BorrowedFd<'_>>;
    fn link(&self) -> Link;
    /// What has to be told of claims, if the kernel does not hand over every frame.
    fn filter(&self) -> Option<Arc<Filter>> {
        None
    }
    /// Whether that descriptor has a frame, if this can be seen without a system call.
    fn peek(&self, _index: usize) -> Option<bool> {
        None
    }
    /// Takes a batch from the descriptor with this index in `fds`; `sink` may send. Returns how many
    /// frames were lost for want of room since the last call, as far as that is known.
    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize;
    /// Sends the parts as one frame, by the next `flush` at the latest.
    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped>;
    fn flush(&self, _failed: &mut dyn FnMut(Dropped)) {}
}

pub struct Options<'a> {
    pub workers: usize,
    /// Whether frames for other stations are wanted too.
    pub promiscuous: bool,
    /// The compiled `libs/lookup/xdp.c`.
    pub xdp_filter: &'a [u8],
}

/// Gives the number of frames that were lost so far before a port could read them, beyond those that
/// `Port::receive` has reported. It asks the kernel, so it is not for a worker to call.
pub type LossMeter = Box<dyn Fn() -> u64 + Send + Sync>;

pub struct Opened {
    /// One for each worker.
    pub ports: Vec<Box<dyn Port>>,
    pub kind: &'static str,
    pub losses: Vec<LossMeter>,
    pub hazards: Vec<Hazard>,
}

fn boxed<P: Port + 'static>(ports: Vec<P>) -> Vec<Box<dyn Port>> {
    ports.into_iter().map(|port| Box::new(port) as _).collect()
}

/// What `open` takes, without the kind of port before it.
pub fn link_name(name: &str) -> &str {
    ["packet:", "xdp:", "netmap:"].iter().find_map(|kind| name.strip_prefix(kind)).unwrap_or(name)
}

/// `name` is an interface, with or without `packet:`, `xdp:` or `netmap:` before it, or a VALE port.
pub fn open(name: &str, options: &Options) -> io::Result<Opened> {
    let packet = |name| {
        let interface = Interface::find(name)?;
        let ports = AfPacket::open(&interface, options)?;
        Ok(Opened {
            losses: ports.iter().map(AfPacket::loss_meter).collect(),
            ports: boxed(ports),
            kind: "AF_PACKET",
            hazards: hazards::of_open(&interface, Kind::Packet, options.promiscuous),
        })
    };
    match name.split_once(':') {
        Some(("packet", name)) => packet(name),
        Some(("xdp", name)) => xdp::open(&Interface::find(name)?, options),
        Some(("netmap", name)) => netmap::open(name, options),
        Some((switch, _)) if switch.starts_with("vale") => netmap::open(name, options),
        Some(_) => Err(io::Error::other(
            "only packet:, xdp:, netmap: or a VALE switch may come before a name",
        )),
        // XDP is never chosen unasked: it can reset a card, and put the host's own traffic at risk.
        None => packet(name),
    }
}

fn total(parts: &[&[u8]]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// Writes the parts one after another. They must fit.
fn join(parts: &[&[u8]], to: &mut [u8]) {
    parts.iter().fold(0, |at, part| {
        to[at..at + part.len()].copy_from_slice(part);
        at + part.len()
    });
}

/// The kernel cuts this down to what its settings allow.
pub(crate) const SOCKET_BUFFER: usize = 4 << 20;
