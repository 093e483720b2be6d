//! The netmap port: on a card, a port of a VALE switch, or an end of a pipe.
//!
//! It uses version 14 of netmap's interface, whose structures `net/netmap.h` describes. A ring is
//! an array of *slots*, each of which names one frame's buffer. Each ring is opened by itself, so
//! that the rings can be shared out among the workers.

use super::hazards::{self, PortKind};
use super::interface::Interface;
use super::{
    BATCH_BYTES, BATCH_FRAMES, Frame, Link, Opened, Options, Port, boxed, copy_parts, relay,
    total_len,
};
use crate::Dropped;
use crate::wire::offload;
use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use socket2::Socket;
use std::cell::Cell;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

const API_VERSION: u16 = 14;
const NIOCCTRL: libc::Ioctl = nix::request_code_readwrite!(b'i', 151, size_of::<Request>());
const NIOCTXSYNC: libc::Ioctl = nix::request_code_none!(b'i', 148);
const NIOCRXSYNC: libc::Ioctl = nix::request_code_none!(b'i', 149);
const NETMAP_REQ_REGISTER: u16 = 1;
/// The mode that registers a single ring, and the flags that choose its direction.
const NR_REG_ONE_NIC: u32 = 4;
const NR_RX_RINGS_ONLY: u64 = 0x2000;
const NR_TX_RINGS_ONLY: u64 = 0x4000;
/// A slot's flag: the frame goes on in the next slot.
const NS_MOREFRAG: u16 = 0x20;

/// Where `netmap_if` has its table of rings' offsets.
const RING_OFFSETS_AT: usize = 56;
/// Where `netmap_ring` has its slots.
const SLOTS_AT: usize = 256;

/// The most rings that a VALE port may have in each direction.
const MAX_RINGS: usize = 16;
/// The MTU of a VALE port or a pipe.
const VIRTUAL_MTU: usize = 1500;
/// The first byte of a unicast link address that is locally administered.
const LOCAL_MAC_PREFIX: u8 = 2;

/// `struct nmreq_header`.
#[repr(C)]
#[derive(Zeroable)]
struct Request {
    version: u16,
    kind: u16,
    reserved: u32,
    name: [u8; 64],
    options: u64,
    body: u64,
}

/// `struct nmreq_register`.
#[repr(C)]
#[derive(Zeroable)]
struct Registration {
    /// Where the port's `netmap_if` is in the mapping.
    offset: u64,
    memory_size: u64,
    tx_slots: u32,
    rx_slots: u32,
    tx_rings: u16,
    rx_rings: u16,
    /// The rings to and from the host's own stack.
    host_tx_rings: u16,
    host_rx_rings: u16,
    memory_id: u16,
    ring_index: u16,
    mode: u32,
    extra_buffers: u32,
    flags: u64,
}

/// The start of `struct netmap_ring`. The slots from `head` up to `tail` are this process's.
#[repr(C)]
struct RingHeader {
    /// Where the buffers start, relative to the ring.
    buffers_offset: i64,
    slot_count: u32,
    buffer_size: u32,
    id_and_direction: u32,
    head: u32,
    cursor: u32,
    tail: u32,
}

/// `struct netmap_slot`.
#[repr(C)]
struct Slot {
    buffer_index: u32,
    len: u16,
    flags: u16,
    pointer: u64,
}

/// One transmit ring or receive ring, with a descriptor of its own.
struct Ring {
    file: File,
    memory: MmapRaw,
    /// Where the ring is in `memory`.
    offset: usize,
    /// How many rings the whole netmap port has, in each direction.
    port_tx_rings: u16,
    port_rx_rings: u16,
    /// For a transmit ring: slots have been filled since the last `flush`.
    needs_sync: Cell<bool>,
    /// For a receive ring: the next slot continues a frame that did not fit one buffer.
    is_mid_frame: Cell<bool>,
}

fn open_device() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/netmap").map_err(|error| {
        let advice = if error.kind() == ErrorKind::NotFound {
            " (is the netmap module loaded?)"
        } else {
            ""
        };
        io::Error::other(format!("/dev/netmap: {error}{advice}"))
    })
}

impl Ring {
    /// Opens one ring of the netmap port `name`. `direction` is `NR_TX_RINGS_ONLY` or
    /// `NR_RX_RINGS_ONLY`. If this creates the port, it asks for `wanted_rings` in each direction.
    fn open(name: &str, index: u16, direction: u64, wanted_rings: u16) -> io::Result<Self> {
        let file = open_device()?;
        let mut body = Registration {
            tx_rings: wanted_rings,
            rx_rings: wanted_rings,
            ring_index: index,
            mode: NR_REG_ONE_NIC,
            flags: direction,
            ..Zeroable::zeroed()
        };
        let mut request = Request {
            version: API_VERSION,
            kind: NETMAP_REQ_REGISTER,
            body: &raw mut body as u64,
            ..Zeroable::zeroed()
        };
        // The name must leave room for its terminating zero.
        if name.len() >= request.name.len() {
            return Err(Errno::ENAMETOOLONG.into());
        }
        request.name[..name.len()].copy_from_slice(name.as_bytes());
        // SAFETY: the request and its body are what the kernel expects.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), NIOCCTRL, &mut request) })?;
        let memory = MmapOptions::new().len(body.memory_size as usize).map_raw(&file)?;

        // The table lists the transmit rings, the host stack's transmit rings, and then the receive
        // rings. The table has an entry for one transmit ring of the host stack even if there is no
        // such ring.
        let rings_before = if direction == NR_TX_RINGS_ONLY {
            0
        } else {
            body.tx_rings + body.host_tx_rings.max(1)
        };
        let table_at = body.offset as usize + RING_OFFSETS_AT;
        let entry_at = table_at + size_of::<isize>() * usize::from(rings_before + index);
        // SAFETY: the table is in the mapping, and has an entry for this ring.
        let relative_offset = unsafe { memory.as_ptr().add(entry_at).cast::<isize>().read() };
        if relative_offset == 0 {
            return Err(io::Error::other("netmap gave no ring"));
        }
        Ok(Self {
            file,
            memory,
            offset: (body.offset as usize).wrapping_add_signed(relative_offset),
            port_tx_rings: body.tx_rings,
            port_rx_rings: body.rx_rings,
            needs_sync: Cell::new(false),
            is_mid_frame: Cell::new(false),
        })
    }

    /// Hands the used slots to the kernel, and gets new ones. `request` is one of the two `SYNC`s.
    fn sync(&self, request: libc::Ioctl) {
        // SAFETY: neither request takes an argument.
        unsafe { libc::ioctl(self.file.as_raw_fd(), request, 0) };
    }

    /// Calls `action` with the next slot and its buffer, if the ring has one. The slot is used up
    /// unless `action` returns `None`.
    fn with_next_slot<T>(
        &self,
        action: impl FnOnce(&mut Slot, &mut [u8]) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: the kernel has put the ring, its slots and their buffers at these offsets in the
        // mapping. It touches the header only during this thread's calls, and the slots from the
        // head to the tail not at all.
        unsafe {
            let start = self.memory.as_mut_ptr().add(self.offset);
            let ring = &mut *start.cast::<RingHeader>();
            if ring.head == ring.tail {
                return None;
            }
            let slot = &mut *start.add(SLOTS_AT).cast::<Slot>().add(ring.head as usize);
            let size = ring.buffer_size as usize;
            let buffer =
                start.offset(ring.buffers_offset as isize).add(slot.buffer_index as usize * size);
            let result = action(slot, std::slice::from_raw_parts_mut(buffer, size))?;
            ring.head = if ring.head + 1 == ring.slot_count { 0 } else { ring.head + 1 };
            ring.cursor = ring.head;
            Some(result)
        }
    }
}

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

pub(super) fn open(name: &str, options: &Options) -> io::Result<Opened> {
    // A VALE port's name has a colon, and a pipe's has a brace.
    let is_card = !name.contains([':', '{', '}']);
    let card = if is_card { Some(Interface::find(name)?) } else { None };
    let link = if let Some(card) = &card {
        card.disable_tag_stripping();
        // Without a driver of its own, netmap gets packets after GRO, too long for its buffers.
        card.disable_coalescing();
        card.link
    } else {
        virtual_link(name)
    };

    // A card's number of rings is fixed, so it is asked for none. A virtual port is made with one
    // for each worker.
    let wanted_rings = if is_card { 0 } else { options.workers.min(MAX_RINGS) as u16 };
    let first = Ring::open(name, 0, NR_TX_RINGS_ONLY, wanted_rings)?;
    let (tx_ring_count, rx_ring_count) = (first.port_tx_rings, first.port_rx_rings);
    let empty_port = |_| Netmap { link, rx_rings: Vec::new(), tx_ring: None, membership: None };
    let mut ports: Vec<_> = (0..options.workers).map(empty_port).collect();
    ports[0].tx_ring = Some(first);
    for (index, port) in (1..tx_ring_count).zip(&mut ports[1..]) {
        port.tx_ring = Some(Ring::open(name, index, NR_TX_RINGS_ONLY, wanted_rings)?);
    }
    for index in 0..rx_ring_count {
        let ring = Ring::open(name, index, NR_RX_RINGS_ONLY, wanted_rings)?;
        ports[usize::from(index) % options.workers].rx_rings.push(ring);
    }

    let mut losses = Vec::new();
    let mut hazards = Vec::new();
    if let Some(card) = &card {
        // This comes last, since some drivers forget promiscuous mode as they reset the card for
        // netmap.
        ports[0].membership = Some(card.membership_socket(options.promiscuous)?);
        losses.push(card.missed_frames());
        hazards = hazards::of_open_port(card, PortKind::Netmap, options.promiscuous);
    }
    let ports = relay::share_transmit_queues(boxed(ports), tx_ring_count.into())?;
    Ok(Opened { ports, kind: "netmap", losses, hazards })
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
}
