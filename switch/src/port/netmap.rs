//! netmap: a card, a port of a VALE switch, or an end of a pipe. This speaks version 14 of its
//! interface, whose structures `net/netmap.h` describes.

use super::hazards::{self, Kind};
use super::interface::Interface;
use super::{
    BATCH_BYTES, BATCH_FRAMES, Frame, Link, Opened, Options, Port, boxed, join, relay, total,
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

const CONTROL: libc::Ioctl = nix::request_code_readwrite!(b'i', 151, size_of::<Request>());
const SYNC_SENDING: libc::Ioctl = nix::request_code_none!(b'i', 148);
const SYNC_RECEIVING: libc::Ioctl = nix::request_code_none!(b'i', 149);
const ONE_RING: u32 = 4;
const RECEIVING_ONLY: u64 = 0x2000;
const SENDING_ONLY: u64 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x20;
/// The most that a VALE port may have.
const MAX_RINGS: usize = 16;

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

#[repr(C)]
#[derive(Zeroable)]
struct Registration {
    offset: u64,
    memory_size: u64,
    slots: [u32; 2],
    /// Sending, receiving, and the same for the host's stack.
    rings: [u16; 4],
    memory_id: u16,
    ring: u16,
    mode: u32,
    extra_buffers: u32,
    flags: u64,
}

#[repr(C)]
struct RingHeader {
    buffers: i64,
    slots: u32,
    buffer_size: u32,
    id_and_direction: u32,
    head: u32,
    cursor: u32,
    tail: u32,
}

#[repr(C)]
struct Slot {
    buffer: u32,
    len: u16,
    flags: u16,
    pointer: u64,
}

/// Where `netmap_if` has its rings' offsets, and where `netmap_ring` has its slots.
const RING_OFFSETS: usize = 56;
const SLOTS: usize = 256;

struct Ring {
    file: File,
    memory: MmapRaw,
    offset: usize,
    /// Slots were used since the last sync; or, in receiving, a frame goes on in the next.
    pending: Cell<bool>,
}

impl Ring {
    /// `rings` is a wish for a port that this creates. Also returns how many it has, each way.
    fn open(name: &str, index: u16, side: u64, rings: u16) -> io::Result<(Self, [u16; 2])> {
        let file = File::options().read(true).write(true).open("/dev/netmap").map_err(|error| {
            let advice = if error.kind() == ErrorKind::NotFound {
                " (is the netmap module loaded?)"
            } else {
                ""
            };
            io::Error::other(format!("/dev/netmap: {error}{advice}"))
        })?;
        let mut body = Registration {
            rings: [rings, rings, 0, 0],
            ring: index,
            mode: ONE_RING,
            flags: side,
            ..Zeroable::zeroed()
        };
        let mut request =
            Request { version: 14, kind: 1, body: &raw mut body as u64, ..Zeroable::zeroed() };
        request.name[..63]
            .get_mut(..name.len())
            .ok_or(Errno::ENAMETOOLONG)?
            .copy_from_slice(name.as_bytes());
        // SAFETY: the request and its body are what the kernel expects.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), CONTROL, &mut request) })?;
        let memory = MmapOptions::new().len(body.memory_size as usize).map_raw(&file)?;
        // The table has a place for a ring to the host's stack even if there is none.
        let before = if side == SENDING_ONLY { 0 } else { body.rings[0] + body.rings[2].max(1) };
        let at = body.offset as usize + RING_OFFSETS + 8 * usize::from(before + index);
        // SAFETY: the kernel has laid out the mapping so.
        let distance = unsafe { memory.as_ptr().add(at).cast::<isize>().read() };
        if distance == 0 {
            return Err(io::Error::other("netmap gave no ring"));
        }
        let offset = (body.offset as usize).wrapping_add_signed(distance);
        Ok((
            Self { file, memory, offset, pending: Cell::new(false) },
            [body.rings[0], body.rings[1]],
        ))
    }

    fn sync(&self, request: libc::Ioctl) {
        // SAFETY: it takes no argument.
        unsafe { libc::ioctl(self.file.as_raw_fd(), request, 0) };
    }

    /// Uses the next slot and its buffer, if there is one.
    fn next<T>(&self, action: impl FnOnce(&mut Slot, &mut [u8]) -> Option<T>) -> Option<T> {
        // SAFETY: the kernel has laid out the mapping so. It touches the header only in this thread's
        // calls, and the slots from the head to the tail not at all.
        unsafe {
            let start = self.memory.as_mut_ptr().add(self.offset);
            let ring = &mut *start.cast::<RingHeader>();
            if ring.head == ring.tail {
                return None;
            }
            let (slot, size) = (
                &mut *start.add(SLOTS).cast::<Slot>().add(ring.head as usize),
                ring.buffer_size as usize,
            );
            let buffer = start.offset(ring.buffers as isize).add(slot.buffer as usize * size);
            let result = action(slot, std::slice::from_raw_parts_mut(buffer, size))?;
            ring.head = if ring.head + 1 == ring.slots { 0 } else { ring.head + 1 };
            ring.cursor = ring.head;
            Some(result)
        }
    }
}

struct Netmap {
    link: Link,
    receiving: Vec<Ring>,
    sending: Option<Ring>,
    /// Holds the card in promiscuous mode, or has it take all multicast frames.
    listener: Option<Socket>,
}

pub(crate) fn open(name: &str, options: &Options) -> io::Result<Opened> {
    let is_card = !name.contains([':', '{', '}']);
    let card = is_card.then(|| Interface::find(name)).transpose()?;
    let link = if let Some(card) = &card {
        card.keep_tags();
        // Without a driver of its own, netmap gets packets after GRO, and its buffers are short.
        card.keep_apart();
        card.link
    } else {
        // A local address that is the same after a restart.
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let [a, b, c, d, e, ..] = hasher.finish().to_be_bytes();
        Link { mac: Some([2, a, b, c, d, e]), mtu: 1500 }
    };
    let wish = if is_card { 0 } else { options.workers.min(MAX_RINGS) as u16 };
    let (first, [sending, receiving]) = Ring::open(name, 0, SENDING_ONLY, wish)?;
    let port = |_| Netmap { link, receiving: Vec::new(), sending: None, listener: None };
    let mut ports: Vec<_> = (0..options.workers).map(port).collect();
    ports[0].sending = Some(first);
    for (index, port) in (1..sending).zip(&mut ports[1..]) {
        port.sending = Some(Ring::open(name, index, SENDING_ONLY, wish)?.0);
    }
    for index in 0..receiving {
        let (ring, _) = Ring::open(name, index, RECEIVING_ONLY, wish)?;
        ports[usize::from(index) % options.workers].receiving.push(ring);
    }
    let (mut losses, mut hazards) = (Vec::new(), Vec::new());
    if let Some(card) = &card {
        // This comes last, since some drivers forget the mode as they reset the card for netmap.
        ports[0].listener = Some(card.listener(options.promiscuous)?);
        losses.push(card.missed_frames());
        hazards = hazards::of_open(card, Kind::Netmap, options.promiscuous);
    }
    let ports = relay::share(boxed(ports), sending.into())?;
    Ok(Opened { ports, kind: "netmap", losses, hazards })
}

impl Port for Netmap {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.receiving.iter().map(|ring| ring.file.as_fd()).collect()
    }

    fn link(&self) -> Link {
        self.link
    }

    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let (ring, mut frames, mut bytes) = (&self.receiving[index], 0, 0);
        let mut take = |slot: &mut Slot, buffer: &mut [u8]| {
            let (len, goes_on) =
                (buffer.len().min(slot.len.into()), slot.flags & MORE_FRAGMENTS != 0);
            if !ring.pending.replace(goes_on) {
                offload::finish_checksum_if_due(&mut buffer[..len]);
                sink(Frame { truncated: goes_on, ..Frame::whole(&buffer[..len]) });
            }
            Some(len)
        };
        while frames < BATCH_FRAMES && bytes < BATCH_BYTES {
            let Some(len) = ring.next(&mut take) else { break };
            (frames, bytes) = (frames + 1, bytes + len);
        }
        ring.sync(SYNC_RECEIVING);
        0
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        let (ring, len) = (self.sending.as_ref().ok_or(Dropped::SendFailed)?, total(parts));
        let mut why = Dropped::SendFailed;
        let mut put = |slot: &mut Slot, buffer: &mut [u8]| {
            why = Dropped::TooLarge;
            join(parts, buffer.get_mut(..len)?);
            (slot.len, slot.flags) = (len as u16, 0);
            Some(())
        };
        ring.pending.set(true);
        let put = ring.next(&mut put).or_else(|| {
            ring.sync(SYNC_SENDING);
            ring.next(&mut put)
        });
        put.ok_or(why)
    }

    fn flush(&self, _: &mut dyn FnMut(Dropped)) {
        self.sending
            .iter()
            .filter(|ring| ring.pending.take())
            .for_each(|ring| ring.sync(SYNC_SENDING));
    }
}
