//! One ring of a netmap port.
//!
//! It uses version 14 of netmap's interface, whose structures `net/netmap.h` describes. A ring is
//! an array of *slots*, each of which names one frame's buffer.

use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};
use mma::Descriptors;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

const API_VERSION: u16 = 14;
const NIOCCTRL: libc::Ioctl = nix::request_code_readwrite!(b'i', 151, size_of::<Request>());
pub(super) const NIOCTXSYNC: libc::Ioctl = nix::request_code_none!(b'i', 148);
pub(super) const NIOCRXSYNC: libc::Ioctl = nix::request_code_none!(b'i', 149);
const NETMAP_REQ_REGISTER: u16 = 1;
/// The mode that registers a single ring, and the flags that choose its direction.
const NR_REG_ONE_NIC: u32 = 4;
pub(super) const NR_RX_RINGS_ONLY: u64 = 0x2000;
pub(super) const NR_TX_RINGS_ONLY: u64 = 0x4000;
/// A slot's flag: the frame goes on in the next slot.
pub(super) const NS_MOREFRAG: u16 = 0x20;

/// Where `netmap_if` has its table of rings' offsets.
const RING_OFFSETS_AT: usize = 56;
/// Where `netmap_ring` has its slots.
const SLOTS_AT: usize = 256;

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
pub(super) struct Slot {
    buffer_index: u32,
    pub len: u16,
    pub flags: u16,
    pointer: u64,
}

/// One transmit ring or receive ring, with a descriptor of its own.
pub(super) struct Ring {
    pub file: File,
    memory: MmapRaw,
    /// Where the ring is in `memory`.
    offset: usize,
    /// How many rings the whole netmap port has, in each direction.
    pub port_tx_rings: u16,
    pub port_rx_rings: u16,
    /// For a transmit ring: slots have been filled since the last `flush`.
    pub needs_sync: Cell<bool>,
    /// For a receive ring: the next slot continues a frame that did not fit one buffer.
    pub is_mid_frame: Cell<bool>,
}

/// One ring, for a `Handover`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Layout {
    file: usize,
    memory_size: usize,
    offset: usize,
    port_tx_rings: u16,
    port_rx_rings: u16,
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
    pub(super) fn open(
        name: &str,
        index: u16,
        direction: u64,
        wanted_rings: u16,
    ) -> io::Result<Self> {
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

    pub(super) fn layout(&self, files: &mut Descriptors) -> io::Result<Layout> {
        let Self { offset, port_tx_rings, port_rx_rings, .. } = *self;
        let file = files.add(&self.file)?;
        Ok(Layout { file, memory_size: self.memory.len(), offset, port_tx_rings, port_rx_rings })
    }

    /// Maps another daemon's ring. The ring's own header says how far that daemon has got.
    pub(super) fn inherit(layout: Layout, files: &mut Descriptors) -> io::Result<Self> {
        let Layout { file, memory_size, offset, port_tx_rings, port_rx_rings } = layout;
        let file = File::from(files.take(file)?);
        Ok(Self {
            memory: MmapOptions::new().len(memory_size).map_raw(&file)?,
            file,
            offset,
            port_tx_rings,
            port_rx_rings,
            needs_sync: Cell::new(false),
            is_mid_frame: Cell::new(false),
        })
    }

    /// Hands the used slots to the kernel, and gets new ones. `request` is one of the two `SYNC`s.
    pub(super) fn sync(&self, request: libc::Ioctl) {
        // SAFETY: neither request takes an argument.
        unsafe { libc::ioctl(self.file.as_raw_fd(), request, 0) };
    }

    /// Calls `action` with the next slot and its buffer, if the ring has one. The slot is used up
    /// unless `action` returns `None`.
    pub(super) fn with_next_slot<T>(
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
