//! AF_XDP. A filter in the driver hands plain packets for chains to a socket on each queue. All else
//! goes on to the host's own stack, where a packet socket still sees it.

use super::af_packet::AfPacket;
use super::hazards::{self, Hazard, Kind};
use super::interface::Interface;
use super::syscalls::{bind, get_option, set_option};
use super::{
    BATCH_BYTES, BATCH_FRAMES, Frame, Link, LossMeter, MAX_HEADER, Opened, Options, Port, boxed,
    ethtool, join, total,
};
use crate::plugin::{Program, kernel};
use crate::wire::offload;
use crate::{Claim, Dropped, FlowKey};
use libc::{SOL_XDP, xdp_desc};
use memmap2::{MmapMut, MmapOptions, MmapRaw};
use socket2::{Domain, Socket, Type};
use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// A queue has this many buffers to send, and at least as many to receive beyond those that the
/// driver keeps in the card's own ring.
const BUFFERS: u32 = 2048;
/// What the kernel keeps of a buffer, before and after the frame.
const RESERVED: usize = 256 + 320;
const MAX_QUEUES: u32 = 256;

/// A ring that the kernel shares. It is large enough for all the buffers that could be put in it.
struct Ring<T> {
    memory: MmapRaw,
    offsets: libc::xdp_ring_offset,
    /// A power of two.
    entries: u32,
    /// This side's index.
    at: Cell<u32>,
    entry: PhantomData<T>,
}

impl<T> Ring<T> {
    fn map(
        socket: &Socket,
        offsets: libc::xdp_ring_offset,
        page: u64,
        entries: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + entries as usize * size_of::<T>();
        let memory = MmapOptions::new().offset(page).len(len).map_raw(socket)?;
        Ok(Self { memory, offsets, entries, at: Cell::new(0), entry: PhantomData })
    }

    fn index(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel gave the offset of an index in the mapping.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().add(offset as usize).cast()) }
    }

    fn step(&self) -> *mut T {
        let entries = self.memory.as_mut_ptr().wrapping_add(self.offsets.desc as usize).cast::<T>();
        let at = self.at.replace(self.at.get().wrapping_add(1));
        entries.wrapping_add((at & (self.entries - 1)) as usize)
    }

    fn push(&self, entry: T) {
        // SAFETY: the entry is in the mapping, and is this side's until the index moves.
        unsafe { self.step().write(entry) };
        self.index(self.offsets.producer).store(self.at.get(), Ordering::Release);
    }

    fn is_empty(&self) -> bool {
        self.index(self.offsets.producer).load(Ordering::Acquire) == self.at.get()
    }

    fn pop(&self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        // SAFETY: as in `push`.
        let entry = unsafe { self.step().read() };
        self.index(self.offsets.consumer).store(self.at.get(), Ordering::Release);
        Some(entry)
    }

    /// Whether the driver has stopped taking from this ring until it gets a system call.
    fn needs_wakeup(&self) -> bool {
        self.index(self.offsets.flags).load(Ordering::Acquire) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// What was pushed and the kernel has not taken.
    fn waiting(&self) -> u32 {
        self.at.get().wrapping_sub(self.index(self.offsets.consumer).load(Ordering::Acquire))
    }
}

struct Queue {
    socket: Arc<Socket>,
    buffers: MmapRaw,
    size: usize,
    zero_copy: bool,
    received: Ring<xdp_desc>,
    to_fill: Ring<u64>,
    to_send: Ring<xdp_desc>,
    sent: Ring<u64>,
    free: RefCell<Vec<u64>>,
    /// Frames that the link refused since the last `flush`.
    refused: Cell<usize>,
}

impl Queue {
    fn bind(interface: &Interface, queue: u32, size: usize) -> io::Result<Self> {
        let in_card = ethtool::receive_ring_size(&interface.name).unwrap_or(0);
        let to_receive = (in_card + BUFFERS).next_power_of_two();
        let socket = Socket::new(Domain::from(libc::AF_XDP), Type::RAW.nonblocking(), None)?;
        let buffers = MmapRaw::from(MmapMut::map_anon((to_receive + BUFFERS) as usize * size)?);
        let (addr, len) = (buffers.as_ptr() as u64, buffers.len() as u64);
        let area = libc::xdp_umem_reg {
            addr,
            len,
            chunk_size: size as u32,
            headroom: 0,
            flags: 0,
            tx_metadata_len: 0,
        };
        set_option(&socket, SOL_XDP, libc::XDP_UMEM_REG, area)?;
        for (ring, entries) in [
            (libc::XDP_RX_RING, to_receive),
            (libc::XDP_UMEM_FILL_RING, to_receive),
            (libc::XDP_TX_RING, BUFFERS),
            (libc::XDP_UMEM_COMPLETION_RING, BUFFERS),
        ] {
            set_option(&socket, SOL_XDP, ring, entries)?;
        }
        // SAFETY: it is all integers.
        let at: libc::xdp_mmap_offsets =
            unsafe { get_option(&socket, SOL_XDP, libc::XDP_MMAP_OFFSETS) }?;
        let buffer = |n: u32| u64::from(n) * size as u64;
        let mut made = Self {
            received: Ring::map(&socket, at.rx, libc::XDP_PGOFF_RX_RING as u64, to_receive)?,
            to_fill: Ring::map(&socket, at.fr, libc::XDP_UMEM_PGOFF_FILL_RING, to_receive)?,
            to_send: Ring::map(&socket, at.tx, libc::XDP_PGOFF_TX_RING as u64, BUFFERS)?,
            sent: Ring::map(&socket, at.cr, libc::XDP_UMEM_PGOFF_COMPLETION_RING, BUFFERS)?,
            free: RefCell::new((to_receive..to_receive + BUFFERS).map(buffer).collect()),
            refused: Cell::new(0),
            zero_copy: false,
            socket: socket.into(),
            buffers,
            size,
        };
        (0..to_receive).for_each(|n| made.to_fill.push(buffer(n)));
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: libc::XDP_USE_NEED_WAKEUP,
            sxdp_ifindex: interface.index,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: 0,
        };
        bind(&made.socket, address)?;
        // SAFETY: it is an integer.
        let options: u32 = unsafe { get_option(&made.socket, SOL_XDP, libc::XDP_OPTIONS) }?;
        made.zero_copy = options & libc::XDP_OPTIONS_ZEROCOPY != 0;
        Ok(made)
    }

    /// The kernel frees the queue of a host that has just ended a little later.
    fn bind_patiently(interface: &Interface, queue: u32, size: usize) -> io::Result<Self> {
        let deadline = Instant::now() + Duration::from_secs(3);
        loop {
            match Self::bind(interface, queue, size) {
                Err(error)
                    if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                result => return result,
            }
        }
    }

    fn with_buffer(&self, address: u64, len: usize, action: impl FnOnce(&mut [u8])) {
        if address as usize + len <= self.buffers.len() {
            // SAFETY: it is in the mapping, and both callers hold the buffer while the kernel does not.
            action(unsafe {
                std::slice::from_raw_parts_mut(self.buffers.as_mut_ptr().add(address as usize), len)
            });
        }
    }

    fn loss_meter(&self) -> LossMeter {
        let socket = self.socket.clone();
        Box::new(move || {
            // SAFETY: it is all integers.
            let counts = unsafe {
                get_option::<libc::xdp_statistics>(&socket, SOL_XDP, libc::XDP_STATISTICS)
            };
            counts.map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full)
        })
    }

    fn has_work(&self) -> bool {
        !self.received.is_empty() || self.to_fill.needs_wakeup()
    }

    fn receive(&self, sink: &mut dyn FnMut(Frame)) {
        let (mut frames, mut bytes) = (0, 0);
        while frames < BATCH_FRAMES && bytes < BATCH_BYTES {
            let Some(entry) = self.received.pop() else { break };
            self.with_buffer(entry.addr, entry.len as usize, |frame| {
                if !self.zero_copy {
                    offload::finish_checksum_if_due(frame);
                }
                sink(Frame::whole(frame));
            });
            self.to_fill.push(entry.addr & !(self.size as u64 - 1));
            (frames, bytes) = (frames + 1, bytes + entry.len as usize);
        }
        // A driver that ran out of buffers does not look for more by itself.
        if self.to_fill.needs_wakeup() {
            let _ = self.socket.recv_with_flags(&mut [], libc::MSG_DONTWAIT);
        }
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        if self.free.borrow().is_empty() {
            self.transmit();
        }
        let (addr, len) = (self.free.borrow_mut().pop().ok_or(Dropped::SendFailed)?, total(parts));
        self.with_buffer(addr, len, |buffer| join(parts, buffer));
        self.to_send.push(xdp_desc { addr, len: len as u32, options: 0 });
        Ok(())
    }

    /// Without zero-copy, one call sends only a few frames.
    fn transmit(&self) {
        let mut before = u32::MAX;
        while (1..before).contains(&self.to_send.waiting()) {
            before = self.to_send.waiting();
            let sent = self.socket.send_with_flags(&[], libc::MSG_DONTWAIT);
            // The call ends with this error at a frame that the link dropped.
            if sent.is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
                self.refused.set(self.refused.get() + 1);
            }
        }
        self.free.borrow_mut().extend(std::iter::from_fn(|| self.sent.pop()));
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        self.transmit();
        (0..self.refused.take()).for_each(|_| failed(Dropped::SendFailed));
    }
}

struct Xdp {
    rest: AfPacket,
    /// A worker without a queue sends through the packet socket.
    queues: Vec<Queue>,
    filter: Arc<Filter>,
}

pub struct Filter {
    program: kernel::Loaded,
    /// The program stays attached while this is open, so never after the daemon's end.
    _attached: OwnedFd,
}

impl Filter {
    /// Has it take this traffic from the host's own stack, or leave it again.
    pub fn set(&self, claim: &Claim, is_claimed: bool) -> io::Result<()> {
        let address = FlowKey::octets(claim.address);
        let key = [&address[..], &claim.port.to_be_bytes(), &[claim.protocol, 0]].concat();
        match (claim.port, is_claimed) {
            (0, _) => Ok(()),
            (_, true) => self.program.set("claims", &key, &[1]),
            (_, false) => self.program.remove("claims", &key),
        }
    }
}

pub(crate) fn open(interface: &Interface, options: &Options) -> io::Result<Opened> {
    if hazards::refuses_xdp(interface) {
        let cause = hazards::XDP_ON_MEMBERS;
        return Err(io::Error::other(format!("{cause}\nLeave xdp: out of the name.")));
    }
    let size = (interface.link.mtu + MAX_HEADER + RESERVED).next_power_of_two().max(2048);
    if size > 4096 {
        return Err(io::Error::other(format!(
            "XDP takes an MTU of up to {}",
            4096 - MAX_HEADER - RESERVED
        )));
    }
    let mut queues = vec![Queue::bind_patiently(interface, 0, size)?];
    for queue in 1..MAX_QUEUES {
        match Queue::bind_patiently(interface, queue, size) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => break,
            bound => queues.push(bound?),
        }
    }

    let filter =
        kernel::Loaded::new(&Program::read(options.xdp_filter).map_err(io::Error::other)?)?;
    let mac = interface.link.mac.unwrap_or_default();
    let longest_frame = (interface.link.mtu + MAX_HEADER).div_ceil(16) as u8;
    let own = [&mac[..], &[options.promiscuous.into(), longest_frame]].concat();
    filter.set("port", &[0; 4], &own)?;
    for (index, queue) in (0u32..).zip(&queues) {
        filter.set("sockets", &index.to_ne_bytes(), &queue.socket.as_raw_fd().to_ne_bytes())?;
    }
    let rest = AfPacket::open(interface, options)?;
    let filter = Arc::new(Filter { _attached: filter.attach(interface.index)?, program: filter });
    interface.keep_tags();

    let mut losses: Vec<_> = queues.iter().map(Queue::loss_meter).collect();
    losses.extend(rest.iter().map(AfPacket::loss_meter));
    let mut hazards = hazards::of_open(interface, Kind::Xdp, options.promiscuous);
    let mut kind = "AF_XDP, copying";
    if queues[0].zero_copy {
        kind = "AF_XDP, zero-copy";
        losses.push(interface.missed_frames());
        hazards.push(Hazard {
            link: interface.name.clone(),
            problem: "zero-copy XDP is untested, and with it the host's own traffic on this card \
                      stops whenever a worker falls behind"
                .into(),
            fix: "Reach the host by another card, or leave xdp: out of the name.".into(),
        });
    }
    let port = |rest| Xdp { rest, queues: Vec::new(), filter: filter.clone() };
    let mut ports: Vec<_> = rest.into_iter().map(port).collect();
    for (index, queue) in queues.into_iter().enumerate() {
        ports[index % options.workers].queues.push(queue);
    }
    Ok(Opened { ports: boxed(ports), kind, losses, hazards })
}

impl Port for Xdp {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.queues.iter().map(|queue| queue.socket.as_fd()).chain(self.rest.fds()).collect()
    }

    fn filter(&self) -> Option<Arc<Filter>> {
        Some(self.filter.clone())
    }

    fn link(&self) -> Link {
        self.rest.link()
    }

    fn peek(&self, index: usize) -> Option<bool> {
        self.queues.get(index).map_or_else(|| self.rest.peek(0), |it| Some(it.has_work()))
    }

    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let Some(queue) = self.queues.get(index) else { return self.rest.receive(0, sink) };
        queue.receive(sink);
        0
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        match self.queues.first() {
            _ if total(parts) > self.link().mtu + MAX_HEADER => Err(Dropped::TooLarge),
            Some(queue) => queue.send(parts),
            None => self.rest.send(parts),
        }
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        match self.queues.first() {
            Some(queue) => queue.flush(failed),
            None => self.rest.flush(failed),
        }
    }
}
