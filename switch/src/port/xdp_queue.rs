//! An AF_XDP socket on one of a card's queues, with its buffers (the UMEM) and its four rings.
//!
//! A receive buffer goes to the kernel by the fill ring, and comes back with a frame by the RX
//! ring. A transmit buffer goes by the TX ring, and comes back by the completion ring. A ring names
//! a buffer by its offset in the UMEM.

use super::handover::Positions;
use super::interface::Interface;
use super::syscalls::{bind, get_option, set_option};
use super::xdp_ring::Ring;
use super::{BATCH_BYTES, BATCH_FRAMES, Frame, LossMeter, copy_parts, ethtool, total_len};
use crate::Dropped;
use crate::wire::offload;
use libc::{SOL_XDP, xdp_desc};
use memmap2::MmapRaw;
use mma::Descriptors;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

const TX_BUFFERS: u32 = 2048;
/// How many numbers a queue saves.
pub(super) const POSITIONS: usize = (TX_BUFFERS / u32::BITS) as usize;
/// A queue has at least this many receive buffers, beyond those that the driver keeps in the card's
/// own ring.
const MIN_SPARE_RX_BUFFERS: u32 = 2048;

/// For how long a busy queue is tried again, and the pause before each try.
const BIND_TIMEOUT: Duration = Duration::from_secs(3);
const BIND_PAUSE: Duration = Duration::from_millis(20);

/// One queue, for a `Handover`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Layout {
    socket: usize,
    umem: usize,
    buffer_size: usize,
    rx_buffers: u32,
}

pub(super) struct Queue {
    pub socket: Arc<Socket>,
    pub is_zero_copy: bool,
    /// The receive buffers, and then the transmit buffers.
    umem: MmapRaw,
    /// The UMEM is a file in memory, so that the daemon's successor can map it too.
    umem_file: File,
    /// A power of two.
    buffer_size: usize,
    rx_buffers: u32,
    rx: Ring<xdp_desc>,
    fill: Ring<u64>,
    tx: Ring<xdp_desc>,
    completion: Ring<u64>,
    /// The transmit buffers that are in no ring.
    free_tx_buffers: RefCell<Vec<u64>>,
    /// How many frames the link has refused since the last `flush`.
    refused: Cell<usize>,
    /// Another daemon has the rings until `resume`, so a `flush` must not touch them.
    is_borrowed: Cell<bool>,
}

fn is_zero_copy(socket: &Socket) -> io::Result<bool> {
    // SAFETY: the option is an integer.
    let options: u32 = unsafe { get_option(socket, SOL_XDP, libc::XDP_OPTIONS) }?;
    Ok(options & libc::XDP_OPTIONS_ZEROCOPY != 0)
}

impl Queue {
    fn bind(interface: &Interface, queue_index: u32, buffer_size: usize) -> io::Result<Self> {
        let in_card = ethtool::receive_ring_size(&interface.name).unwrap_or(0);
        let rx_buffers = (in_card + MIN_SPARE_RX_BUFFERS).next_power_of_two();
        let socket = Socket::new(Domain::from(libc::AF_XDP), Type::RAW.nonblocking(), None)?;
        let umem_file = File::from(memfd_create("edgectl-xdp", MFdFlags::MFD_CLOEXEC)?);
        umem_file.set_len(u64::from(rx_buffers + TX_BUFFERS) * buffer_size as u64)?;
        let umem = MmapRaw::map_raw(&umem_file)?;
        let (addr, len) = (umem.as_ptr() as u64, umem.len() as u64);
        let registration = libc::xdp_umem_reg {
            addr,
            len,
            chunk_size: buffer_size as u32,
            headroom: 0,
            flags: 0,
            tx_metadata_len: 0,
        };
        set_option(&socket, SOL_XDP, libc::XDP_UMEM_REG, registration)?;
        for (ring, entries) in [
            (libc::XDP_RX_RING, rx_buffers),
            (libc::XDP_UMEM_FILL_RING, rx_buffers),
            (libc::XDP_TX_RING, TX_BUFFERS),
            (libc::XDP_UMEM_COMPLETION_RING, TX_BUFFERS),
        ] {
            set_option(&socket, SOL_XDP, ring, entries)?;
        }
        let mut queue = Self::map(socket, umem_file, umem, buffer_size, rx_buffers)?;
        for buffer in 0..rx_buffers {
            queue.fill.push(queue.offset_of(buffer));
        }
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: libc::XDP_USE_NEED_WAKEUP,
            sxdp_ifindex: interface.index,
            sxdp_queue_id: queue_index,
            sxdp_shared_umem_fd: 0,
        };
        bind(&queue.socket, address)?;
        queue.is_zero_copy = is_zero_copy(&queue.socket)?;
        Ok(queue)
    }

    /// Makes a queue of a socket that has its UMEM and its rings.
    fn map(
        socket: Socket,
        umem_file: File,
        umem: MmapRaw,
        buffer_size: usize,
        rx_buffers: u32,
    ) -> io::Result<Self> {
        // SAFETY: the structure is all integers.
        let offsets: libc::xdp_mmap_offsets =
            unsafe { get_option(&socket, SOL_XDP, libc::XDP_MMAP_OFFSETS) }?;
        let completion_at = libc::XDP_UMEM_PGOFF_COMPLETION_RING;
        let queue = Self {
            rx: Ring::map(&socket, offsets.rx, libc::XDP_PGOFF_RX_RING as u64, rx_buffers)?,
            fill: Ring::map(&socket, offsets.fr, libc::XDP_UMEM_PGOFF_FILL_RING, rx_buffers)?,
            tx: Ring::map(&socket, offsets.tx, libc::XDP_PGOFF_TX_RING as u64, TX_BUFFERS)?,
            completion: Ring::map(&socket, offsets.cr, completion_at, TX_BUFFERS)?,
            free_tx_buffers: RefCell::default(),
            refused: Cell::new(0),
            is_borrowed: Cell::new(false),
            is_zero_copy: false,
            socket: socket.into(),
            umem_file,
            umem,
            buffer_size,
            rx_buffers,
        };
        let tx_buffers = (0..TX_BUFFERS).map(|buffer| queue.offset_of(rx_buffers + buffer));
        queue.free_tx_buffers.replace(tx_buffers.collect());
        Ok(queue)
    }

    fn offset_of(&self, buffer: u32) -> u64 {
        u64::from(buffer) * self.buffer_size as u64
    }

    pub(super) fn layout(&self, files: &mut Descriptors) -> io::Result<Layout> {
        Ok(Layout {
            socket: files.add(&self.socket)?,
            umem: files.add(&self.umem_file)?,
            buffer_size: self.buffer_size,
            rx_buffers: self.rx_buffers,
        })
    }

    /// Maps another daemon's queue, whose buffers must have at least `needed_size` bytes.
    pub(super) fn inherit(
        layout: Layout,
        needed_size: usize,
        files: &mut Descriptors,
    ) -> io::Result<Self> {
        if layout.buffer_size < needed_size {
            return Err(io::Error::other(
                "its MTU has outgrown XDP's buffers, which takes a restart",
            ));
        }
        let socket = Socket::from(files.take(layout.socket)?);
        let umem_file = File::from(files.take(layout.umem)?);
        let umem = MmapRaw::map_raw(&umem_file)?;
        let mut queue = Self::map(socket, umem_file, umem, layout.buffer_size, layout.rx_buffers)
            .map_err(|error| match error.kind() {
            ErrorKind::ResourceBusy => io::Error::other("a reload with xdp: needs Linux 6.4"),
            _ => error,
        })?;
        queue.is_zero_copy = is_zero_copy(&queue.socket)?;
        queue.is_borrowed.set(true);
        Ok(queue)
    }

    /// Saves a bit for each transmit buffer, which is set if the buffer is free. The rings show the
    /// rest.
    pub(super) fn save(&self, positions: &mut Positions) {
        let mut bitmap = [0; POSITIONS];
        for &offset in self.free_tx_buffers.borrow().iter() {
            let buffer = (offset / self.buffer_size as u64) as u32 - self.rx_buffers;
            bitmap[(buffer / u32::BITS) as usize] |= 1 << (buffer % u32::BITS);
        }
        bitmap.into_iter().for_each(|word| positions.put(word));
    }

    pub(super) fn resume(&self, positions: &mut Positions) -> Option<()> {
        let mut free = self.free_tx_buffers.borrow_mut();
        free.clear();
        for first in (0..TX_BUFFERS).step_by(u32::BITS as usize) {
            let word = positions.take()?;
            let bits = (0..u32::BITS).filter(|bit| word & (1 << bit) != 0);
            free.extend(bits.map(|bit| self.offset_of(self.rx_buffers + first + bit)));
        }
        self.rx.resume_popping();
        self.fill.resume_pushing();
        self.tx.resume_pushing();
        self.completion.resume_popping();
        self.is_borrowed.set(false);
        Some(())
    }

    /// Binds a socket to one of the card's queues, and tries again while that queue is busy. After
    /// a daemon has ended, the kernel takes a moment to free its queues.
    pub(super) fn bind_with_retries(
        interface: &Interface,
        queue_index: u32,
        buffer_size: usize,
    ) -> io::Result<Self> {
        let deadline = Instant::now() + BIND_TIMEOUT;
        loop {
            match Self::bind(interface, queue_index, buffer_size) {
                Err(error)
                    if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline =>
                {
                    std::thread::sleep(BIND_PAUSE);
                }
                result => return result,
            }
        }
    }

    /// Calls `action` with `len` bytes at this offset in the UMEM, unless they are out of bounds.
    fn with_buffer(&self, address: u64, len: usize, action: impl FnOnce(&mut [u8])) {
        if address as usize + len <= self.umem.len() {
            // SAFETY: the bytes are in the mapping, and the callers pass only buffers that are in
            // no ring, which the kernel does not touch.
            action(unsafe {
                std::slice::from_raw_parts_mut(self.umem.as_mut_ptr().add(address as usize), len)
            });
        }
    }

    pub(super) fn loss_meter(&self) -> LossMeter {
        let socket = self.socket.clone();
        Box::new(move || {
            // SAFETY: the structure is all integers.
            let counts = unsafe {
                get_option::<libc::xdp_statistics>(&socket, SOL_XDP, libc::XDP_STATISTICS)
            };
            counts.map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full)
        })
    }

    /// Whether `receive` has anything to do: a frame to read, or a driver to wake.
    pub(super) fn has_work(&self) -> bool {
        !self.rx.is_empty() || self.fill.needs_wakeup()
    }

    pub(super) fn receive(&self, sink: &mut dyn FnMut(Frame)) {
        let (mut frames, mut bytes) = (0, 0);
        while frames < BATCH_FRAMES && bytes < BATCH_BYTES {
            let Some(entry) = self.rx.pop() else { break };
            self.with_buffer(entry.addr, entry.len as usize, |frame| {
                // Only a frame from this machine can have an unfinished checksum, and such a frame
                // is copied.
                if !self.is_zero_copy {
                    offload::finish_checksum_if_due(frame);
                }
                sink(Frame::whole(frame));
            });
            // The frame starts some way into its buffer, and the fill ring needs the buffer's
            // start.
            self.fill.push(entry.addr & !(self.buffer_size as u64 - 1));
            frames += 1;
            bytes += entry.len as usize;
        }
        // A driver that ran out of buffers does not look for more by itself.
        if self.fill.needs_wakeup() {
            let _ = self.socket.recv_with_flags(&mut [], libc::MSG_DONTWAIT);
        }
    }

    /// Queues a frame in the TX ring. The frame must fit a buffer.
    pub(super) fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        if self.free_tx_buffers.borrow().is_empty() {
            self.transmit();
        }
        let addr = self.free_tx_buffers.borrow_mut().pop().ok_or(Dropped::SendFailed)?;
        let len = total_len(parts);
        self.with_buffer(addr, len, |buffer| copy_parts(parts, buffer));
        self.tx.push(xdp_desc { addr, len: len as u32, options: 0 });
        Ok(())
    }

    /// Has the kernel send what is in the TX ring, and takes back the buffers that it has finished
    /// with.
    ///
    /// Without zero-copy, one system call sends only a few frames. So the call is repeated for as
    /// long as it makes progress.
    fn transmit(&self) {
        let mut waiting_before = u32::MAX;
        loop {
            let waiting = self.tx.waiting();
            if waiting == 0 || waiting >= waiting_before {
                break;
            }
            waiting_before = waiting;
            let sent = self.socket.send_with_flags(&[], libc::MSG_DONTWAIT);
            // The call ends with this error at a frame that the link dropped.
            if sent.is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
                self.refused.set(self.refused.get() + 1);
            }
        }
        self.free_tx_buffers.borrow_mut().extend(std::iter::from_fn(|| self.completion.pop()));
    }

    pub(super) fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        if self.is_borrowed.get() {
            return;
        }
        self.transmit();
        for _ in 0..self.refused.take() {
            failed(Dropped::SendFailed);
        }
    }
}
