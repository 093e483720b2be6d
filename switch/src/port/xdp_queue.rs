//! An AF_XDP socket on one of a card's queues, with its buffers (the UMEM) and its four rings.
//!
//! A receive buffer goes to the kernel by the fill ring, and comes back with a frame by the RX
//! ring. A transmit buffer goes by the TX ring, and comes back by the completion ring. A ring names
//! a buffer by its offset in the UMEM.

use super::interface::Interface;
use super::syscalls::{bind, get_option, set_option};
use super::{BATCH_BYTES, BATCH_FRAMES, Frame, LossMeter, copy_parts, ethtool, total_len};
use crate::Dropped;
use crate::wire::offload;
use libc::{SOL_XDP, xdp_desc};
use memmap2::{MmapMut, MmapOptions, MmapRaw};
use socket2::{Domain, Socket, Type};
use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

const TX_BUFFERS: u32 = 2048;
/// A queue has at least this many receive buffers, beyond those that the driver keeps in the card's
/// own ring.
const MIN_SPARE_RX_BUFFERS: u32 = 2048;

/// For how long a busy queue is tried again, and the pause before each try.
const BIND_TIMEOUT: Duration = Duration::from_secs(3);
const BIND_PAUSE: Duration = Duration::from_millis(20);

/// A ring that is shared with the kernel. This process is either its producer or its consumer.
///
/// The ring has room for all the buffers that could be put in it, so `push` needs no check.
struct Ring<T> {
    memory: MmapRaw,
    offsets: libc::xdp_ring_offset,
    /// A power of two.
    entries: u32,
    /// This process's own index: the producer's or the consumer's.
    own_index: Cell<u32>,
    entry: PhantomData<T>,
}

impl<T> Ring<T> {
    fn map(
        socket: &Socket,
        offsets: libc::xdp_ring_offset,
        mmap_offset: u64,
        entries: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + entries as usize * size_of::<T>();
        let memory = MmapOptions::new().offset(mmap_offset).len(len).map_raw(socket)?;
        Ok(Self { memory, offsets, entries, own_index: Cell::new(0), entry: PhantomData })
    }

    /// The producer's index, the consumer's index or the flags, by its offset in the mapping.
    fn shared_word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel gave the offset of an aligned word in the mapping.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().add(offset as usize).cast()) }
    }

    /// Returns the entry at this process's index, and moves that index on. The kernel is not told.
    fn advance(&self) -> *mut T {
        let entries = self.memory.as_mut_ptr().wrapping_add(self.offsets.desc as usize).cast::<T>();
        let index = self.own_index.get();
        self.own_index.set(index.wrapping_add(1));
        entries.wrapping_add((index & (self.entries - 1)) as usize)
    }

    fn push(&self, entry: T) {
        // SAFETY: the entry is in the mapping, and is this process's until the shared index moves.
        unsafe { self.advance().write(entry) };
        self.shared_word(self.offsets.producer).store(self.own_index.get(), Ordering::Release);
    }

    fn is_empty(&self) -> bool {
        self.shared_word(self.offsets.producer).load(Ordering::Acquire) == self.own_index.get()
    }

    fn pop(&self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        // SAFETY: as in `push`.
        let entry = unsafe { self.advance().read() };
        self.shared_word(self.offsets.consumer).store(self.own_index.get(), Ordering::Release);
        Some(entry)
    }

    /// Whether the driver has stopped taking from this ring until it gets a system call.
    fn needs_wakeup(&self) -> bool {
        let flags = self.shared_word(self.offsets.flags).load(Ordering::Acquire);
        flags & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// How many entries have been pushed that the kernel has not taken yet.
    fn waiting(&self) -> u32 {
        let taken = self.shared_word(self.offsets.consumer).load(Ordering::Acquire);
        self.own_index.get().wrapping_sub(taken)
    }
}

pub(super) struct Queue {
    pub socket: Arc<Socket>,
    pub is_zero_copy: bool,
    /// The receive buffers, and then the transmit buffers.
    umem: MmapRaw,
    /// A power of two.
    buffer_size: usize,
    rx: Ring<xdp_desc>,
    fill: Ring<u64>,
    tx: Ring<xdp_desc>,
    completion: Ring<u64>,
    /// The transmit buffers that are in no ring.
    free_tx_buffers: RefCell<Vec<u64>>,
    /// How many frames the link has refused since the last `flush`.
    refused: Cell<usize>,
}

impl Queue {
    fn bind(interface: &Interface, queue_index: u32, buffer_size: usize) -> io::Result<Self> {
        let in_card = ethtool::receive_ring_size(&interface.name).unwrap_or(0);
        let rx_buffers = (in_card + MIN_SPARE_RX_BUFFERS).next_power_of_two();
        let socket = Socket::new(Domain::from(libc::AF_XDP), Type::RAW.nonblocking(), None)?;
        let umem =
            MmapRaw::from(MmapMut::map_anon((rx_buffers + TX_BUFFERS) as usize * buffer_size)?);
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
        // SAFETY: the structure is all integers.
        let offsets: libc::xdp_mmap_offsets =
            unsafe { get_option(&socket, SOL_XDP, libc::XDP_MMAP_OFFSETS) }?;
        let offset_of = |buffer: u32| u64::from(buffer) * buffer_size as u64;
        let mut queue = Self {
            rx: Ring::map(&socket, offsets.rx, libc::XDP_PGOFF_RX_RING as u64, rx_buffers)?,
            fill: Ring::map(&socket, offsets.fr, libc::XDP_UMEM_PGOFF_FILL_RING, rx_buffers)?,
            tx: Ring::map(&socket, offsets.tx, libc::XDP_PGOFF_TX_RING as u64, TX_BUFFERS)?,
            completion: Ring::map(
                &socket,
                offsets.cr,
                libc::XDP_UMEM_PGOFF_COMPLETION_RING,
                TX_BUFFERS,
            )?,
            free_tx_buffers: RefCell::new(
                (rx_buffers..rx_buffers + TX_BUFFERS).map(offset_of).collect(),
            ),
            refused: Cell::new(0),
            is_zero_copy: false,
            socket: socket.into(),
            umem,
            buffer_size,
        };
        for buffer in 0..rx_buffers {
            queue.fill.push(offset_of(buffer));
        }
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: libc::XDP_USE_NEED_WAKEUP,
            sxdp_ifindex: interface.index,
            sxdp_queue_id: queue_index,
            sxdp_shared_umem_fd: 0,
        };
        bind(&queue.socket, address)?;
        // SAFETY: the option is an integer.
        let options: u32 = unsafe { get_option(&queue.socket, SOL_XDP, libc::XDP_OPTIONS) }?;
        queue.is_zero_copy = options & libc::XDP_OPTIONS_ZEROCOPY != 0;
        Ok(queue)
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
        self.transmit();
        for _ in 0..self.refused.take() {
            failed(Dropped::SendFailed);
        }
    }
}
