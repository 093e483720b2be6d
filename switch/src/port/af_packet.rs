//! The AF_PACKET port, which works on any Ethernet interface. Each worker has a packet socket,
//! which receives into a mapped `TPACKET_V2` ring and sends with `sendmmsg`.

use super::handover::{self, Handover, Kind, Positions};
use super::hazards::{self, PortKind};
use super::interface::Interface;
use super::syscalls::{bind, get_option, set_option};
use super::{
    BATCH_BYTES, BATCH_FRAMES, Frame, Link, LossMeter, Opened, Options, Port, SOCKET_BUFFER,
    Segmentation, boxed,
};
use crate::Dropped;
use crate::send_batch::SendBatch;
use crate::wire::{TCP, UDP, VLAN, offload};
use bytemuck::{Pod, Zeroable};
use libc::{SOL_PACKET, sockaddr_ll, tpacket2_hdr};
use memmap2::{MmapOptions, MmapRaw};
use mma::Descriptors;
use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The ring's layout: it has a slot for each frame. A frame that is too long for a slot is copied
/// to the socket's ordinary queue, and its slot is marked with `TP_STATUS_COPY`.
const SLOT_SIZE: usize = 2048;
const SLOTS: usize = 4096;
const BLOCK_SIZE: usize = 64 << 10;
/// Enough for the longest IP packet, with its link header and its `OffloadHeader`.
const LONG_FRAME_SIZE: usize = 66 << 10;
/// How many batches are read and discarded to empty a new ring.
const BATCHES_TO_DRAIN: usize = SLOTS / 32;

/// `struct virtio_net_hdr`, which precedes each frame and says what work was left to the hardware.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct OffloadHeader {
    flags: u8,
    gso_type: u8,
    header_len: u16,
    gso_size: u16,
    checksum_start: u16,
    checksum_offset: u16,
}

impl OffloadHeader {
    const LEN: usize = size_of::<Self>();
    /// In `flags`.
    const NEEDS_CHECKSUM: u8 = 1;
    /// The values of `gso_type`, to which `GSO_ECN` may be added.
    const GSO_NONE: u8 = 0;
    const GSO_TCPV4: u8 = 1;
    const GSO_TCPV6: u8 = 4;
    const GSO_UDP_L4: u8 = 5;
    const GSO_ECN: u8 = 0x80;

    fn segmentation(&self) -> Option<Segmentation> {
        let size = self.gso_size.into();
        match self.gso_type & !Self::GSO_ECN {
            Self::GSO_NONE => None,
            Self::GSO_TCPV4 | Self::GSO_TCPV6 => Some(Segmentation { protocol: TCP, size }),
            Self::GSO_UDP_L4 => Some(Segmentation { protocol: UDP, size }),
            _ => Some(Segmentation { protocol: 0, size: 0 }),
        }
    }
}

pub struct AfPacket {
    socket: Arc<Socket>,
    link: Link,
    ring: MmapRaw,
    /// The index of the slot to read next.
    next_index: Cell<usize>,
    /// Where a frame that is too long for a slot is read to.
    long_frame: RefCell<Vec<u8>>,
    outgoing: RefCell<SendBatch>,
}

/// The sockets on one link, for a `Handover`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Layout {
    interface_index: u32,
    /// A file for each worker.
    sockets: Vec<usize>,
}

impl Layout {
    pub(super) fn of(
        ports: &[AfPacket],
        interface: &Interface,
        files: &mut Descriptors,
    ) -> io::Result<Self> {
        let sockets =
            ports.iter().map(|port| files.add(&port.socket)).collect::<io::Result<_>>()?;
        Ok(Self { interface_index: interface.index, sockets })
    }

    pub(super) fn into_ports(
        self,
        interface: &Interface,
        files: &mut Descriptors,
    ) -> io::Result<Vec<AfPacket>> {
        if interface.index != self.interface_index {
            let problem = "it has been replaced since the host started, which takes a restart";
            return Err(io::Error::other(problem));
        }
        let port_on = |socket| AfPacket::map(files.take(socket)?.into(), interface.link);
        self.sockets.into_iter().map(port_on).collect()
    }
}

/// Returns how many frames found no room in the socket's ring, and resets that count.
fn take_drops(socket: &Socket) -> u32 {
    // SAFETY: the structure is two integers.
    let counts =
        unsafe { get_option::<libc::tpacket_stats>(socket, SOL_PACKET, libc::PACKET_STATISTICS) };
    counts.map_or(0, |counts| counts.tp_drops)
}

pub(super) fn open(interface: &Interface, options: &Options) -> io::Result<Opened> {
    describe(AfPacket::open_for_workers(interface, options)?, interface, options)
}

pub(super) fn inherit(
    interface: &Interface,
    options: &Options,
    layout: Layout,
    files: &mut Descriptors,
) -> io::Result<Opened> {
    describe(layout.into_ports(interface, files)?, interface, options)
}

fn describe(ports: Vec<AfPacket>, interface: &Interface, options: &Options) -> io::Result<Opened> {
    let mut files = Descriptors::default();
    let layout = handover::Layout(Kind::Packet(Layout::of(&ports, interface, &mut files)?));
    Ok(Opened {
        handover: Handover { layout, files },
        losses: ports.iter().map(AfPacket::loss_meter).collect(),
        ports: boxed(ports),
        kind: "AF_PACKET",
        hazards: hazards::of_open_port(interface, PortKind::Packet, options.promiscuous),
    })
}

/// Rebuilds the VLAN tag that the kernel or the card took out of a frame, if there was one.
fn stripped_tag(header: &tpacket2_hdr) -> Option<[u8; 4]> {
    if header.tp_status & libc::TP_STATUS_VLAN_VALID == 0 {
        return None;
    }
    let ether_type = if header.tp_vlan_tpid == 0 { VLAN } else { header.tp_vlan_tpid };
    Some(((u32::from(ether_type) << 16) | u32::from(header.tp_vlan_tci)).to_be_bytes())
}

impl AfPacket {
    /// Opens a port for each worker. The kernel spreads flows among them by a hash.
    pub(super) fn open_for_workers(
        interface: &Interface,
        options: &Options,
    ) -> io::Result<Vec<Self>> {
        // The first socket gets a new fanout group from the kernel, and the others join that group.
        let mut fanout = (libc::PACKET_FANOUT_HASH | libc::PACKET_FANOUT_FLAG_UNIQUEID) << 16;
        let mut ports = Vec::new();
        if options.promiscuous {
            interface.disable_coalescing();
        }
        for _ in 0..options.workers {
            let port = Self::open_one(interface, options.promiscuous)?;
            if options.workers > 1 {
                set_option(&port.socket, SOL_PACKET, libc::PACKET_FANOUT, fanout)?;
                // SAFETY: the option is an integer.
                fanout = unsafe { get_option(&port.socket, SOL_PACKET, libc::PACKET_FANOUT) }?;
            }
            ports.push(port);
        }
        // Until it joined the fanout group, each socket got its own copy of every frame. Discard
        // those copies.
        for port in &ports {
            for _ in 0..BATCHES_TO_DRAIN {
                port.receive(0, &mut |_| {});
            }
        }
        Ok(ports)
    }

    fn open_one(interface: &Interface, promiscuous: bool) -> io::Result<Self> {
        let socket = interface.membership_socket(promiscuous)?;
        if setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER).is_err() {
            socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        }
        socket.set_send_buffer_size(SOCKET_BUFFER)?;
        for option in
            [libc::PACKET_VNET_HDR, libc::PACKET_IGNORE_OUTGOING, libc::PACKET_COPY_THRESH]
        {
            set_option(&socket, SOL_PACKET, option, 1)?;
        }
        set_option(&socket, SOL_PACKET, libc::PACKET_VERSION, libc::tpacket_versions::TPACKET_V2)?;
        let layout = libc::tpacket_req {
            tp_block_size: BLOCK_SIZE as u32,
            tp_block_nr: (SLOTS * SLOT_SIZE / BLOCK_SIZE) as u32,
            tp_frame_size: SLOT_SIZE as u32,
            tp_frame_nr: SLOTS as u32,
        };
        set_option(&socket, SOL_PACKET, libc::PACKET_RX_RING, layout)?;

        // SAFETY: zero is valid for this C structure.
        let mut address: sockaddr_ll = unsafe { std::mem::zeroed() };
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
        address.sll_ifindex = interface.index as i32;
        bind(&socket, address)?;
        Self::map(socket, interface.link)
    }

    /// Makes a port of a socket that has its ring.
    fn map(socket: Socket, link: Link) -> io::Result<Self> {
        Ok(Self {
            ring: MmapOptions::new().len(SLOTS * SLOT_SIZE).map_raw(&socket)?,
            socket: socket.into(),
            link,
            next_index: Cell::new(0),
            long_frame: RefCell::new(vec![0; LONG_FRAME_SIZE]),
            outgoing: RefCell::default(),
        })
    }

    /// Counts the losses that `receive` misses. The kernel flags a loss only on the next frame, so
    /// `receive` does not learn of the losses at the end of a burst.
    pub(super) fn loss_meter(&self) -> LossMeter {
        let (socket, total) = (self.socket.clone(), AtomicU64::new(0));
        Box::new(move || {
            let new = take_drops(&socket).into();
            total.fetch_add(new, Ordering::Relaxed) + new
        })
    }

    /// Returns the slot to read next, and its `TP_STATUS_` flags.
    fn next_slot(&self) -> (*mut u8, u32) {
        let slot = self.ring.as_mut_ptr().wrapping_add(self.next_index.get() * SLOT_SIZE);
        // SAFETY: a slot lies in the mapping, and starts with its status.
        (slot, unsafe { AtomicU32::from_ptr(slot.cast()) }.load(Ordering::Acquire))
    }

    /// Passes a slot's frame to `sink`. Returns the frame's length, or `None` if it cannot be read.
    fn deliver(&self, slot: &mut [u8], sink: &mut dyn FnMut(Frame)) -> Option<usize> {
        // SAFETY: a slot starts with these two C structures, aligned.
        let (header, from) = unsafe {
            let from = slot.as_ptr().add(libc::TPACKET2_HDRLEN - size_of::<sockaddr_ll>());
            (slot.as_ptr().cast::<tpacket2_hdr>().read(), from.cast::<sockaddr_ll>().read())
        };
        let mut long_frame = self.long_frame.borrow_mut();
        let received = if header.tp_status & libc::TP_STATUS_COPY == 0 {
            let start = usize::from(header.tp_mac);
            slot.get_mut(
                start.checked_sub(OffloadHeader::LEN)?..start + header.tp_snaplen as usize,
            )?
        } else {
            // A pending error makes the first read fail. The frame must still be read, or the next
            // long frame's slot would get this frame.
            let mut read = || recv(self.socket.as_raw_fd(), &mut long_frame, MsgFlags::empty());
            let len = read().or_else(|_| read()).ok()?;
            &mut long_frame[..len]
        };
        let (offloads, bytes) = received.split_first_chunk_mut::<{ OffloadHeader::LEN }>()?;
        let offloads: OffloadHeader = bytemuck::cast(*offloads);
        if offloads.flags & OffloadHeader::NEEDS_CHECKSUM != 0 {
            offload::finish_checksum(
                bytes,
                offloads.checksum_start.into(),
                offloads.checksum_offset.into(),
            );
        }
        if from.sll_pkttype != libc::PACKET_OUTGOING {
            let segmentation = offloads.segmentation();
            // A frame of several segments was never on a wire as it is, so it has no checksum to
            // check.
            let checksum_is_verified =
                segmentation.is_some() || header.tp_status & libc::TP_STATUS_CSUM_VALID != 0;
            sink(Frame {
                bytes,
                tag: stripped_tag(&header),
                truncated: bytes.len() < header.tp_len as usize,
                segmentation,
                checksum_is_verified,
            });
        }
        Some(bytes.len())
    }
}

impl Port for AfPacket {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    fn link(&self) -> Link {
        self.link
    }

    fn peek(&self, _: usize) -> Option<bool> {
        let (_, flags) = self.next_slot();
        Some(flags & libc::TP_STATUS_USER != 0)
    }

    fn receive(&self, _: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let (mut frames, mut bytes) = (0, 0);
        let mut all_flags = 0;
        while frames < BATCH_FRAMES && bytes < BATCH_BYTES {
            let (slot, flags) = self.next_slot();
            if flags & libc::TP_STATUS_USER == 0 {
                break;
            }
            // SAFETY: the kernel leaves the slot alone until its status is given back.
            unsafe {
                bytes += self
                    .deliver(std::slice::from_raw_parts_mut(slot, SLOT_SIZE), sink)
                    .unwrap_or(0);
                AtomicU32::from_ptr(slot.cast()).store(libc::TP_STATUS_KERNEL, Ordering::Release);
            }
            self.next_index.set((self.next_index.get() + 1) % SLOTS);
            frames += 1;
            all_flags |= flags;
        }
        if frames == 0 {
            // A wake-up without a frame means that the link went down, so clear that error. The
            // socket resumes by itself when the link is back.
            let _ = self.socket.take_error();
        }
        if all_flags & libc::TP_STATUS_LOSING == 0 { 0 } else { take_drops(&self.socket) as usize }
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        let mut message: [&[u8]; 4] = [&[0; OffloadHeader::LEN], &[], &[], &[]];
        message[1..=parts.len()].copy_from_slice(parts);
        self.outgoing.borrow_mut().add(self.socket.as_fd(), &[], &[], &message);
        Ok(())
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        self.outgoing.borrow_mut().flush(failed);
    }

    fn save(&self, positions: &mut Positions) {
        positions.put(self.next_index.get() as u32);
    }

    fn resume(&self, positions: &mut Positions) -> Option<()> {
        self.next_index.set(Some(positions.take()? as usize).filter(|&index| index < SLOTS)?);
        Some(())
    }
}
