//! Copies traffic for a packet capture.
//!
//! Each worker and each network port (`Port`) has a `Tap`, which writes to a ring of its own. The
//! capture chooses a `Point` and reads all the rings, through `Taps`. A tap never waits for that
//! reader: a copy that does not fit the ring is counted as lost.

use crate::port::{Frame, Link, Port};
use crate::wire::ethernet::MACS_LEN;
use crate::{Dropped, FlowKey};
use bytemuck::{Pod, Zeroable};
use mma::abi::{FORWARD, Header, MAX_LEN, REPLY};
use mma::{Consumer, Producer};
use std::cell::RefCell;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

const RING_SLOTS: usize = 65_536;

/// The place at which traffic is copied: nowhere, at the ports, or at an edge of a chain, which is
/// the boundary before or after a group.
///
/// For an edge, the high half is the chain's number plus one, so that no edge equals `NONE` or
/// `PORTS`. The low half is the index of the group after the edge.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub struct Point(u64);

impl Point {
    pub const NONE: Self = Self(0);
    pub const PORTS: Self = Self(1);

    /// The edge before the group with this index. If `group` is the number of groups, the edge
    /// after the last.
    pub fn edge(chain: usize, group: usize) -> Self {
        Self(((chain as u64 + 1) << 32) | group as u64)
    }

    /// Returns the `group` of an edge of this chain, or `None` for any other point.
    pub fn group_in(self, chain: usize) -> Option<usize> {
        let is_in_chain = self.0 >> 32 == chain as u64 + 1;
        is_in_chain.then_some(self.0 as u32 as usize)
    }
}

/// Describes one copied frame or payload. In a ring, the copied bytes follow it.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Record {
    /// Nanoseconds since the Unix epoch. `Tap::copy` sets it.
    pub wall_ns: u64,
    /// Where the copy was made. A record can come late, after the next capture has begun at another
    /// point.
    pub point: Point,
    /// The flow, from which a capture makes up the headers of a bare payload.
    pub key: FlowKey,
    /// 1 if the bytes are a bare payload, and 0 if they have their headers.
    pub is_payload: u8,
    pub direction: u8,
    /// 0 for the clients' side and for an edge, 1 for the uplink.
    pub port: u32,
}

/// One copied frame or payload, as the capture reads it.
pub struct Copied {
    pub record: Record,
    pub bytes: Vec<u8>,
}

/// What all the taps have copied since the last `Taps::collect`.
pub struct Collected {
    /// In order of time.
    pub copies: Vec<Copied>,
    /// How many more copies did not fit their ring.
    pub lost: u64,
}

/// What all of a host's taps share.
#[derive(Default)]
pub struct Taps {
    /// The `Point` that is being captured.
    point: AtomicU64,
    lost: AtomicU64,
    rings: Mutex<Vec<Consumer>>,
}

impl Taps {
    /// Makes a new tap, with a ring of its own.
    pub fn tap(self: &Arc<Self>) -> io::Result<Tap> {
        let (ring, consumer) = mma::channel(RING_SLOTS)?;
        self.rings.lock().unwrap_or_else(PoisonError::into_inner).push(consumer);
        Ok(Tap { taps: self.clone(), ring: ring.into() })
    }

    /// Makes all taps copy at this point. `Point::NONE` stops them.
    pub fn watch(&self, point: Point) {
        self.point.store(point.0, Relaxed);
    }

    /// Empties the rings.
    pub fn collect(&self) -> Collected {
        let mut copies = Vec::new();
        let mut buffer = vec![0; MAX_LEN];
        for ring in &mut *self.rings.lock().unwrap_or_else(PoisonError::into_inner) {
            let _ = ring.sync();
            while let Ok(Some(message)) = ring.peek() {
                let (record, bytes) = message.read(&mut buffer).split_at(size_of::<Record>());
                copies.push(Copied {
                    record: bytemuck::pod_read_unaligned(record),
                    bytes: bytes.to_vec(),
                });
                ring.pop();
            }
            ring.release();
        }
        copies.sort_by_key(|copied| copied.record.wall_ns);
        Collected { copies, lost: self.lost.swap(0, Relaxed) }
    }
}

/// The writing end of one capture ring.
pub struct Tap {
    taps: Arc<Taps>,
    ring: RefCell<Producer>,
}

impl Tap {
    /// The point that is being captured. Call `copy` only for traffic at this point.
    pub fn point(&self) -> Point {
        Point(self.taps.point.load(Relaxed))
    }

    /// Copies one frame or payload, which is given in at most three parts.
    pub fn copy(&self, mut record: Record, parts: &[&[u8]]) {
        record.wall_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mut message: [&[u8]; 4] = [bytemuck::bytes_of(&record), &[], &[], &[]];
        message[1..=parts.len()].copy_from_slice(parts);
        let mut ring = self.ring.borrow_mut();
        let _ = ring.sync();
        if ring.push(Header::default(), &message).is_ok() {
            ring.publish();
        } else {
            self.taps.lost.fetch_add(1, Relaxed);
        }
    }
}

/// Wraps a port, and copies its frames while the ports are being captured.
pub struct Tapped {
    pub port: Box<dyn Port>,
    /// 0 for the clients' port, and 1 for the uplink.
    pub index: u8,
    pub tap: Tap,
}

impl Tapped {
    fn is_uplink(&self) -> bool {
        self.index != 0
    }

    fn copy(&self, direction: u8, parts: &[&[u8]]) {
        let port = self.index.into();
        self.tap.copy(Record { point: Point::PORTS, port, direction, ..Record::default() }, parts);
    }
}

impl Port for Tapped {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.port.fds()
    }

    fn link(&self) -> Link {
        self.port.link()
    }

    fn peek(&self, index: usize) -> Option<bool> {
        self.port.peek(index)
    }

    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        if self.tap.point() != Point::PORTS {
            return self.port.receive(index, sink);
        }
        let direction = if self.is_uplink() { REPLY } else { FORWARD };
        self.port.receive(index, &mut |frame| {
            // A VLAN tag that the port took out goes back after the link addresses.
            let (macs, rest) = frame.bytes.split_at(frame.bytes.len().min(MACS_LEN));
            self.copy(direction, &[macs, frame.tag.as_ref().map_or(&[], |tag| tag), rest]);
            sink(frame);
        })
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        if self.tap.point() == Point::PORTS {
            let direction = if self.is_uplink() { FORWARD } else { REPLY };
            self.copy(direction, parts);
        }
        self.port.send(parts)
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        self.port.flush(failed);
    }
}
