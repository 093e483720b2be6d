//! Copies traffic for a packet capture.
//!
//! Each worker and each network port (`Port`) has a `Tap`, which writes to a ring of its own. The
//! capture chooses a `Point` and reads all the rings, through `Taps`. A tap never waits for that
//! reader: a copy that does not fit the ring is counted as lost.

use crate::port::{Frame, Link, Port, Positions};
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

/// Where in a chain a capture copies the clients' traffic, and what else it copies.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    /// The index of a group. The number of groups stands for the chain's far end.
    pub group: u8,
    /// How many of that group's stages come before the place. With 0, it lies between two groups.
    pub stage: u8,
    /// Whether the chain's connections to backends are copied too.
    pub with_backends: bool,
    pub content: Content,
}

/// What the clients' streams hold at a `Place`.
#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub enum Content {
    /// No `tls` stage comes before the place.
    AsSent,
    /// What `tls` has decrypted.
    Decrypted,
    /// The same, on its way to the `http` stage.
    DecryptedHttp,
}

impl Place {
    /// Whether the place is just before the group with this index.
    pub fn is_before(self, group: usize) -> bool {
        usize::from(self.group) == group && self.stage == 0
    }

    /// Whether the place is between two stages of the group with this index.
    pub fn is_inside(self, group: usize) -> bool {
        usize::from(self.group) == group && self.stage != 0
    }
}

/// The point at which traffic is copied: nowhere, at the ports, or at a `Place` in a chain.
///
/// For a chain, the high half is the chain's number plus one, so that no such point equals `NONE`
/// or `PORTS`. The low half has a byte for each field of the place.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub struct Point(u64);

impl Point {
    pub const NONE: Self = Self(0);
    pub const PORTS: Self = Self(1);

    pub fn in_chain(chain: u32, place: Place) -> Self {
        let Place { group, stage, with_backends, content } = place;
        let low = u32::from_le_bytes([group, stage, with_backends.into(), content as u8]);
        Self(((u64::from(chain) + 1) << 32) | u64::from(low))
    }

    /// Returns the place of a point in this chain, or `None` for any other point.
    pub fn place_in(self, chain: u32) -> Option<Place> {
        if self.0 >> 32 != u64::from(chain) + 1 {
            return None;
        }
        let [group, stage, with_backends, content] = (self.0 as u32).to_le_bytes();
        let content = Content::from_repr(content)?;
        Some(Place { group, stage, with_backends: with_backends != 0, content })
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
    /// 0 for the clients' side and within a chain, 1 for the uplink.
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
    /// How many more copies were lost, as when a ring was full.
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
            self.count_loss();
        }
    }

    /// Counts a frame or payload that the capture should have had.
    pub fn count_loss(&self) {
        self.taps.lost.fetch_add(1, Relaxed);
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

    fn save(&self, positions: &mut Positions) {
        self.port.save(positions);
    }

    fn resume(&self, positions: &mut Positions) -> Option<()> {
        self.port.resume(positions)
    }
}
