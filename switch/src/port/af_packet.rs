//! A port on any Ethernet interface: a packet socket, which receives into a mapped ring.

use super::SOCKET_BUFFER;
use super::interface::Interface;
use super::syscalls::{bind, get_option, set_option};
use super::{BATCH_BYTES, BATCH_FRAMES, Frame, Link, LossMeter, Options, Port};
use crate::Dropped;
use crate::send_batch::SendBatch;
use crate::wire::{TCP, UDP, VLAN, offload};
use libc::{SOL_PACKET, tpacket2_hdr};
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};
use socket2::Socket;
use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// A frame that is too long for a slot waits whole in the socket's own queue.
const SLOT: usize = 2048;
const SLOTS: usize = 4096;
const BLOCK: usize = 64 << 10;

/// Each frame comes after a `virtio_net_hdr`, which says what the sender left to the hardware.
const OFFLOAD_HEADER: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
const WITH_ECN: u8 = 0x80;

pub struct AfPacket {
    socket: Arc<Socket>,
    link: Link,
    ring: MmapRaw,
    next: Cell<usize>,
    long_frame: RefCell<Vec<u8>>,
    outgoing: RefCell<SendBatch>,
}

/// The frames that found no room in the socket's ring since anyone last asked.
fn take_drops(socket: &Socket) -> u32 {
    // SAFETY: it is two integers.
    let counts =
        unsafe { get_option::<libc::tpacket_stats>(socket, SOL_PACKET, libc::PACKET_STATISTICS) };
    counts.map_or(0, |counts| counts.tp_drops)
}

impl AfPacket {
    /// One port for each worker. The kernel spreads flows among them.
    pub fn open(interface: &Interface, options: &Options) -> io::Result<Vec<Self>> {
        let mut fanout = (libc::PACKET_FANOUT_HASH | libc::PACKET_FANOUT_FLAG_UNIQUEID) << 16;
        let mut ports = Vec::new();
        if options.promiscuous {
            interface.keep_apart();
        }
        for _ in 0..options.workers {
            let port = Self::one(interface, options.promiscuous)?;
            if options.workers > 1 {
                set_option(&port.socket, SOL_PACKET, libc::PACKET_FANOUT, fanout)?;
                // SAFETY: it is an integer.
                fanout = unsafe { get_option(&port.socket, SOL_PACKET, libc::PACKET_FANOUT) }?;
            }
            ports.push(port);
        }
        // Until it joined the others, each socket got its own copy of every frame.
        for port in &ports {
            (0..SLOTS / 32).for_each(|_| _ = port.receive(0, &mut |_| {}));
        }
        Ok(ports)
    }

    fn one(interface: &Interface, promiscuous: bool) -> io::Result<Self> {
        let socket = interface.listener(promiscuous)?;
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
        let shape = libc::tpacket_req {
            tp_block_size: BLOCK as u32,
            tp_block_nr: (SLOTS * SLOT / BLOCK) as u32,
            tp_frame_size: SLOT as u32,
            tp_frame_nr: SLOTS as u32,
        };
        set_option(&socket, SOL_PACKET, libc::PACKET_RX_RING, shape)?;
        let ring = MmapOptions::new().len(SLOTS * SLOT).map_raw(&socket)?;

        // SAFETY: zero is valid for this C structure.
        let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
        address.sll_ifindex = interface.index as i32;
        bind(&socket, address)?;
        let (next, long_frame) = (Cell::new(0), RefCell::new(vec![0; 66 << 10]));
        Ok(Self {
            socket: socket.into(),
            link: interface.link,
            ring,
            next,
            long_frame,
            outgoing: RefCell::default(),
        })
    }

    /// `receive` hears of a loss only with the next frame, and so not of those at a burst's end.
    pub(super) fn loss_meter(&self) -> LossMeter {
        let (socket, total) = (self.socket.clone(), AtomicU64::new(0));
        Box::new(move || {
            let new = take_drops(&socket).into();
            total.fetch_add(new, Ordering::Relaxed) + new
        })
    }

    /// With its status.
    fn next_slot(&self) -> (*mut u8, u32) {
        let slot = self.ring.as_mut_ptr().wrapping_add(self.next.get() * SLOT);
        // SAFETY: a slot lies in the mapping, and starts with its status.
        (slot, unsafe { AtomicU32::from_ptr(slot.cast()) }.load(Ordering::Acquire))
    }

    /// Returns the frame's length.
    fn take(&self, slot: &mut [u8], sink: &mut dyn FnMut(Frame)) -> Option<usize> {
        // SAFETY: a slot starts with these two C structures, aligned.
        let (header, from) = unsafe {
            let from = slot.as_ptr().add(libc::TPACKET2_HDRLEN - size_of::<libc::sockaddr_ll>());
            (slot.as_ptr().cast::<tpacket2_hdr>().read(), from.cast::<libc::sockaddr_ll>().read())
        };
        let mut long_frame = self.long_frame.borrow_mut();
        let received = if header.tp_status & libc::TP_STATUS_COPY == 0 {
            let start = usize::from(header.tp_mac);
            slot.get_mut(start.checked_sub(OFFLOAD_HEADER)?..start + header.tp_snaplen as usize)?
        } else {
            // An error that is pending comes first, and the frame must not stay behind.
            let mut read = || recv(self.socket.as_raw_fd(), &mut long_frame, MsgFlags::empty());
            let len = read().or_else(|_| read()).ok()?;
            &mut long_frame[..len]
        };
        let (left, bytes) = received.split_first_chunk_mut::<OFFLOAD_HEADER>()?;
        let field = |at: usize| u16::from_ne_bytes([left[at], left[at + 1]]).into();
        if left[0] & NEEDS_CHECKSUM != 0 {
            offload::finish_checksum(bytes, field(6), field(8));
        }
        let segments = match left[1] & !WITH_ECN {
            0 => None,
            1 | 4 => Some((TCP, field(4))),
            5 => Some((UDP, field(4))),
            _ => Some((0, 0)),
        };
        let tag = (header.tp_status & libc::TP_STATUS_VLAN_VALID != 0).then(|| {
            let kind = if header.tp_vlan_tpid == 0 { VLAN } else { header.tp_vlan_tpid };
            (u32::from(kind) << 16 | u32::from(header.tp_vlan_tci)).to_be_bytes()
        });
        if from.sll_pkttype != libc::PACKET_OUTGOING {
            let truncated = bytes.len() < header.tp_len as usize;
            // A run of segments was never on a wire as it is, so no checksum of its own is due.
            let checksum_is_verified =
                segments.is_some() || header.tp_status & libc::TP_STATUS_CSUM_VALID != 0;
            sink(Frame { bytes, tag, truncated, segments, checksum_is_verified });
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
        Some(self.next_slot().1 & libc::TP_STATUS_USER != 0)
    }

    fn receive(&self, _: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let (mut frames, mut bytes, mut seen) = (0, 0, 0);
        while frames < BATCH_FRAMES && bytes < BATCH_BYTES {
            let (slot, flags) = self.next_slot();
            if flags & libc::TP_STATUS_USER == 0 {
                break;
            }
            // SAFETY: the kernel leaves the slot alone until its status is given back.
            unsafe {
                bytes += self.take(std::slice::from_raw_parts_mut(slot, SLOT), sink).unwrap_or(0);
                AtomicU32::from_ptr(slot.cast()).store(libc::TP_STATUS_KERNEL, Ordering::Release);
            }
            self.next.set((self.next.get() + 1) % SLOTS);
            (frames, seen) = (frames + 1, seen | flags);
        }
        if frames == 0 {
            // The link went down. The socket goes on by itself when it is back.
            let _ = self.socket.take_error();
        }
        if seen & libc::TP_STATUS_LOSING == 0 { 0 } else { take_drops(&self.socket) as usize }
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        let mut all: [&[u8]; 4] = [&[0; OFFLOAD_HEADER], &[], &[], &[]];
        all[1..=parts.len()].copy_from_slice(parts);
        self.outgoing.borrow_mut().add(self.socket.as_fd(), &[], &[], &all);
        Ok(())
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        self.outgoing.borrow_mut().flush(failed);
    }
}
