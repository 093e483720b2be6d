//! The AF_XDP port.
//!
//! A filter in the driver (`xdp_filter`) redirects the frames that it can tell are for a chain to
//! an AF_XDP socket on each of the card's queues (`xdp_queue`). Every other frame goes on to the
//! kernel's network stack, where an AF_PACKET port still sees it. So each worker's port has sockets
//! of both kinds.

use super::af_packet::{self, AfPacket};
use super::handover::{self, Handover, Kind, Positions};
use super::hazards::{self, Hazard, PortKind};
use super::interface::Interface;
use super::xdp_filter::{self, Filter};
use super::xdp_queue::{self, Queue};
use super::{Frame, Link, Opened, Options, Port, boxed, total_len};
use crate::Dropped;
use crate::wire::ethernet::MAX_HEADER_LEN;
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

/// The kernel takes buffers of these two sizes.
const MIN_BUFFER_SIZE: usize = 2048;
const MAX_BUFFER_SIZE: usize = 4096;
/// The bytes of each buffer that the kernel keeps for itself, before the frame and after it.
const KERNEL_RESERVED: usize = 256 + 320;
/// The size of the filter's map of sockets.
const MAX_QUEUES: u32 = 256;
/// The most numbers that one port saves, which is more than any other kind of port does.
pub(super) const MAX_POSITIONS: usize = MAX_QUEUES as usize * xdp_queue::POSITIONS + 1;

/// The sockets on one link, for a `Handover`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Layout {
    fallbacks: af_packet::Layout,
    queues: Vec<xdp_queue::Layout>,
    /// The file that keeps the filter attached.
    attachment: usize,
}

struct Xdp {
    /// Receives the frames that the filter passes. A worker without a queue also sends through it.
    fallback: AfPacket,
    /// This worker's share of the card's queues. It sends on the first.
    queues: Vec<Queue>,
    filter: Arc<Filter>,
}

/// The size of a buffer that holds the link's longest frame.
fn buffer_size(link: Link) -> io::Result<usize> {
    let overhead = MAX_HEADER_LEN + KERNEL_RESERVED;
    let size = (link.mtu + overhead).next_power_of_two().max(MIN_BUFFER_SIZE);
    if size > MAX_BUFFER_SIZE {
        let max_mtu = MAX_BUFFER_SIZE - overhead;
        return Err(io::Error::other(format!("XDP takes an MTU of up to {max_mtu}")));
    }
    Ok(size)
}

/// Binds a socket to each of the card's queues. The first index that the kernel refuses is their
/// count.
fn bind_queues(interface: &Interface) -> io::Result<Vec<Queue>> {
    let size = buffer_size(interface.link)?;
    let mut queues = vec![Queue::bind_with_retries(interface, 0, size)?];
    for index in 1..MAX_QUEUES {
        match Queue::bind_with_retries(interface, index, size) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => break,
            bound => queues.push(bound?),
        }
    }
    Ok(queues)
}

pub(super) fn open(interface: &Interface, options: &Options) -> io::Result<Opened> {
    if hazards::refuses_xdp(interface) {
        let cause = hazards::XDP_ON_MEMBERS;
        return Err(io::Error::other(format!("{cause}\nLeave xdp: out of the name.")));
    }
    let queues = bind_queues(interface)?;
    let sockets = queues.iter().map(|queue| queue.socket.as_raw_fd());
    let program = xdp_filter::load(interface, options, sockets)?;
    let fallbacks = AfPacket::open_for_workers(interface, options)?;
    let filter = Filter::attach(program, interface)?;
    interface.disable_tag_stripping();
    share_out(queues, fallbacks, filter, interface, options)
}

/// The filter is loaded anew, and stays out of the traffic until `Filter::take_over`.
pub(super) fn inherit(
    interface: &Interface,
    options: &Options,
    layout: Layout,
    files: &mut Descriptors,
) -> io::Result<Opened> {
    let fallbacks = layout.fallbacks.into_ports(interface, files)?;
    let size = buffer_size(interface.link)?;
    let queues = layout.queues.into_iter().map(|queue| Queue::inherit(queue, size, files));
    let queues = queues.collect::<io::Result<Vec<_>>>()?;
    let sockets = queues.iter().map(|queue| queue.socket.as_raw_fd());
    let program = xdp_filter::load(interface, options, sockets)?;
    let filter = Filter::beside(program, files.take(layout.attachment)?);
    share_out(queues, fallbacks, filter, interface, options)
}

/// Makes a port of each worker's packet socket and its share of the queues.
fn share_out(
    queues: Vec<Queue>,
    fallbacks: Vec<AfPacket>,
    filter: Filter,
    interface: &Interface,
    options: &Options,
) -> io::Result<Opened> {
    let mut files = Descriptors::default();
    let layout = Layout {
        fallbacks: af_packet::Layout::of(&fallbacks, interface, &mut files)?,
        queues: queues.iter().map(|queue| queue.layout(&mut files)).collect::<io::Result<_>>()?,
        attachment: files.add(&filter.attachment)?,
    };
    let handover = Handover { layout: handover::Layout(Kind::Xdp(layout)), files };
    let filter = Arc::new(filter);

    let mut losses: Vec<_> = queues.iter().map(Queue::loss_meter).collect();
    losses.extend(fallbacks.iter().map(AfPacket::loss_meter));
    let mut hazards = hazards::of_open_port(interface, PortKind::Xdp, options.promiscuous);
    let is_zero_copy = queues.iter().any(|queue| queue.is_zero_copy);
    if is_zero_copy {
        losses.push(interface.missed_frames());
        hazards.push(Hazard {
            link: interface.name.clone(),
            problem: "zero-copy XDP is untested, and with it the host's own traffic on this card \
                      stops whenever a worker falls behind"
                .into(),
            fix: "Reach the host by another card, or leave xdp: out of the name.".into(),
        });
    }

    let new_port = |fallback| Xdp { fallback, queues: Vec::new(), filter: filter.clone() };
    let mut ports: Vec<_> = fallbacks.into_iter().map(new_port).collect();
    for (index, queue) in queues.into_iter().enumerate() {
        ports[index % options.workers].queues.push(queue);
    }
    let kind = if is_zero_copy { "AF_XDP, zero-copy" } else { "AF_XDP, copying" };
    Ok(Opened { ports: boxed(ports), kind, losses, hazards, handover })
}

impl Port for Xdp {
    /// The queues' sockets, and then the packet socket.
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.queues.iter().map(|queue| queue.socket.as_fd()).chain(self.fallback.fds()).collect()
    }

    fn filter(&self) -> Option<Arc<Filter>> {
        Some(self.filter.clone())
    }

    fn link(&self) -> Link {
        self.fallback.link()
    }

    fn peek(&self, index: usize) -> Option<bool> {
        match self.queues.get(index) {
            Some(queue) => Some(queue.has_work()),
            None => self.fallback.peek(0),
        }
    }

    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let Some(queue) = self.queues.get(index) else { return self.fallback.receive(0, sink) };
        queue.receive(sink);
        0
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        if total_len(parts) > self.link().mtu + MAX_HEADER_LEN {
            return Err(Dropped::TooLarge);
        }
        match self.queues.first() {
            Some(queue) => queue.send(parts),
            None => self.fallback.send(parts),
        }
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        match self.queues.first() {
            Some(queue) => queue.flush(failed),
            None => self.fallback.flush(failed),
        }
    }

    fn save(&self, positions: &mut Positions) {
        self.queues.iter().for_each(|queue| queue.save(positions));
        self.fallback.save(positions);
    }

    fn resume(&self, positions: &mut Positions) -> Option<()> {
        self.queues.iter().try_for_each(|queue| queue.resume(positions))?;
        self.fallback.resume(positions)
    }
}
