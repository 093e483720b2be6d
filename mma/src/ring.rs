//! A wait-free ring with one producer and one consumer, either of which may be hostile.
//!
//! Each end keeps both indices in its own memory. It reads the other end's index once for a batch,
//! in `sync`, and each header once, in `peek`. No reference to a slot is ever made: bytes are only
//! copied in and out, so a peer that writes meanwhile can garble its own message and nothing else.

use crate::abi::{EVENT_DATA, EVENT_PAD, HEADER_SIZE, Header, MAX_LEN, SLOT};
use memmap2::{MmapMut, MmapRaw};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{io, marker::PhantomData, ptr};

#[cfg(test)]
mod model;

/// Slots that data leaves free, so that a connection's opening or closing still fits.
const RESERVE: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Corrupt {
    #[error("a ring index is out of range")]
    Index,
    #[error("a message's length does not fit its ring")]
    Length,
    #[error("a message has an event or direction that a guest may not send")]
    Event,
}

#[derive(Debug, PartialEq)]
pub struct Full;

/// Where a ring lies in a mapping, as byte offsets.
#[derive(Clone)]
pub struct Ring {
    _memory: Arc<MmapRaw>,
    /// The mapping's address, which is nearer to hand here.
    base: usize,
    head: usize,
    tail: usize,
    start: usize,
    slots: u32,
    #[cfg(test)]
    model: Arc<model::Model>,
}

impl Ring {
    pub fn new(memory: Arc<MmapRaw>, head: usize, tail: usize, start: usize, slots: usize) -> Self {
        assert!(slots.is_power_of_two() && slots < 1 << 31);
        assert!(start + slots * SLOT <= memory.len() && head.max(tail) + 4 <= memory.len());
        assert!((head | tail | start).is_multiple_of(4));
        Self {
            base: memory.as_mut_ptr().expose_provenance(),
            _memory: memory,
            head,
            tail,
            start,
            slots: slots as u32,
            #[cfg(test)]
            model: Arc::new(model::Model::new(slots)),
        }
    }

    #[cfg(not(test))]
    fn index(&self, offset: usize) -> &std::sync::atomic::AtomicU32 {
        // SAFETY: `new` checked that both offsets are aligned and inside the mapping.
        unsafe { &*ptr::with_exposed_provenance(self.base + offset) }
    }

    fn slot(&self, index: u32) -> *mut u8 {
        let offset = self.start + (index & (self.slots - 1)) as usize * SLOT;
        ptr::with_exposed_provenance_mut(self.base + offset)
    }

    fn slots_to_end(&self, index: u32) -> u32 {
        self.slots - (index & (self.slots - 1))
    }

    fn rewind(&self) {
        self.index(self.head).store(0, Ordering::Release);
        self.index(self.tail).store(0, Ordering::Release);
    }
}

fn slots_for(len: usize) -> u32 {
    (HEADER_SIZE + len).div_ceil(SLOT) as u32
}

/// A ring in the host's own memory.
pub fn channel(slots: usize) -> io::Result<(Producer, Consumer)> {
    const LINE: usize = 128;
    let memory = MmapMut::map_anon(2 * LINE + slots * SLOT)?;
    let ring = Ring::new(Arc::new(memory.into()), 0, LINE, 2 * LINE, slots);
    Ok((Producer::new(ring.clone()), Consumer::new(ring)))
}

/// A message that is still in its ring. The header is the host's checked copy.
pub struct Message<'a> {
    pub header: Header,
    body: *const u8,
    ring: PhantomData<&'a Ring>,
}

impl Message<'_> {
    /// Copies as much of the body as fits, and returns the copy.
    pub fn read<'b>(&self, buffer: &'b mut [u8]) -> &'b mut [u8] {
        let len = buffer.len().min(self.header.len as usize);
        // SAFETY: `peek` checked that the body lies in the ring, which outlives `self`.
        unsafe { ptr::copy_nonoverlapping(self.body, buffer.as_mut_ptr(), len) };
        &mut buffer[..len]
    }
}

pub struct Producer {
    ring: Ring,
    head: u32,
    published: u32,
    tail: u32,
    /// The position of the first slot, as of the last rewind.
    origin: u32,
}

impl Producer {
    pub fn new(ring: Ring) -> Self {
        Self { ring, head: 0, published: 0, tail: 0, origin: 0 }
    }

    /// The position after the last message. Positions count slots, and no rewind changes them.
    pub fn pushed(&self) -> u32 {
        self.origin.wrapping_add(self.head)
    }

    /// Slots that had not been consumed at the last `sync`.
    pub fn used(&self) -> usize {
        self.head.wrapping_sub(self.tail) as usize
    }

    /// Whether all before this position had been consumed by then.
    pub fn has_passed(&self, position: u32) -> bool {
        self.pushed().wrapping_sub(position) as usize >= self.used()
    }

    /// Whether everything pushed had been consumed at the last `sync`.
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// The address at which a message goes into a ring that was rewound.
    pub fn first_slot(&self) -> usize {
        self.ring.slot(0).addr()
    }

    /// Learns what was consumed, and returns whether anything was.
    pub fn sync(&mut self) -> Result<bool, Corrupt> {
        let tail = self.ring.index(self.ring.tail).load(Ordering::Acquire);
        let consumed = tail.wrapping_sub(self.tail);
        if consumed > self.head.wrapping_sub(self.tail) {
            return Err(Corrupt::Index);
        }
        self.tail = tail;
        Ok(consumed > 0)
    }

    /// The longest data that fits now.
    pub fn room(&self) -> usize {
        let free = (self.ring.slots - self.head.wrapping_sub(self.tail)).saturating_sub(RESERVE);
        let to_end = self.ring.slots_to_end(self.head);
        let slots = free.min(to_end).max(free.saturating_sub(to_end));
        (slots as usize * SLOT).saturating_sub(HEADER_SIZE).min(MAX_LEN)
    }

    /// Adds one message made of `parts`. The consumer sees it after `publish`.
    pub fn push(&mut self, header: Header, parts: &[&[u8]]) -> Result<(), Full> {
        let mut to = self.reserve_slots(header, parts.iter().map(|part| part.len()).sum())?;
        for part in parts {
            // SAFETY: `reserve_slots` set aside room for all the parts.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), to, part.len()) };
            to = to.wrapping_add(part.len());
        }
        Ok(())
    }

    /// Adds a copy of a message that lies in another ring.
    pub fn copy(&mut self, message: &Message) -> Result<(), Full> {
        let len = message.header.len as usize;
        let to = self.reserve_slots(message.header, len)?;
        // SAFETY: `reserve_slots` set aside `len` bytes, and `peek` checked the source.
        unsafe { ptr::copy(message.body, to, len) };
        Ok(())
    }

    fn reserve_slots(&mut self, header: Header, len: usize) -> Result<*mut u8, Full> {
        if len > MAX_LEN {
            return Err(Full);
        }
        let need = slots_for(len);
        let to_end = self.ring.slots_to_end(self.head);
        let pad = if need > to_end { to_end } else { 0 };
        let reserve = if header.event == EVENT_DATA { RESERVE } else { 0 };
        if self.head.wrapping_sub(self.tail) + pad + need + reserve > self.ring.slots {
            return Err(Full);
        }
        if pad > 0 {
            self.put(Header::new(EVENT_PAD, 0), pad);
        }
        Ok(self.put(Header { len: len as u32, ..header }, need))
    }

    fn put(&mut self, header: Header, slots: u32) -> *mut u8 {
        #[cfg(test)]
        self.ring.model.write(self.head, slots);
        let slot = self.ring.slot(self.head);
        // SAFETY: a slot is inside the mapping, aligned, and larger than a header.
        unsafe { slot.cast::<Header>().write_volatile(header) };
        self.head = self.head.wrapping_add(slots);
        slot.wrapping_add(HEADER_SIZE)
    }

    pub fn publish(&mut self) {
        self.publish_to(self.pushed());
    }

    /// Publishes what is before a position that `pushed` gave. Returns the index that it had reached.
    pub fn publish_to(&mut self, position: u32) -> u32 {
        let (before, held_back) = (self.published, self.pushed().wrapping_sub(position));
        self.published = self.head.wrapping_sub(held_back.min(self.head.wrapping_sub(before)));
        self.ring.index(self.ring.head).store(self.published, Ordering::Release);
        before
    }

    /// Reads back what was published since `publish_to` gave this index.
    pub fn published_since(&self, index: u32) -> Consumer {
        Consumer { ring: self.ring.clone(), head: self.published, tail: index, peeked: 0 }
    }

    /// Forgets all messages and starts again at the first slot. The consumer must be at rest.
    pub fn rewind(&mut self) {
        (self.origin, self.head, self.published, self.tail) = (self.pushed(), 0, 0, 0);
        self.ring.rewind();
    }

    /// Reads back what had not been consumed at the last `sync`.
    pub fn unconsumed(&self) -> Consumer {
        Consumer { ring: self.ring.clone(), head: self.head, tail: self.tail, peeked: 0 }
    }
}

pub struct Consumer {
    ring: Ring,
    head: u32,
    tail: u32,
    /// Slots in the message that `peek` last returned.
    peeked: u32,
}

impl Consumer {
    pub fn new(ring: Ring) -> Self {
        Self { ring, head: 0, tail: 0, peeked: 0 }
    }

    /// Whether everything that was there at the last `sync` has been popped.
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Learns what was published.
    pub fn sync(&mut self) -> Result<(), Corrupt> {
        let head = self.ring.index(self.ring.head).load(Ordering::Acquire);
        if head.wrapping_sub(self.tail) > self.ring.slots {
            return Err(Corrupt::Index);
        }
        self.head = head;
        Ok(())
    }

    pub fn peek(&mut self) -> Result<Option<Message<'_>>, Corrupt> {
        self.peeked = 0;
        while !self.is_empty() {
            let slot = self.ring.slot(self.tail);
            // SAFETY: a slot is inside the mapping and aligned, and any bytes are a valid header.
            let header = unsafe { slot.cast::<Header>().read_volatile() };
            let (len, to_end) = (header.len as usize, self.ring.slots_to_end(self.tail));
            let slots = if header.event == EVENT_PAD { to_end } else { slots_for(len) };
            if len > MAX_LEN || slots > to_end || slots > self.head.wrapping_sub(self.tail) {
                return Err(Corrupt::Length);
            }
            #[cfg(test)]
            self.ring.model.read(self.tail, slots);
            if header.event != EVENT_PAD {
                self.peeked = slots;
                let body = slot.wrapping_add(HEADER_SIZE);
                return Ok(Some(Message { header, body, ring: PhantomData }));
            }
            self.tail = self.tail.wrapping_add(slots);
        }
        Ok(None)
    }

    /// Moves past the message that `peek` returned. The producer learns of it after `release`.
    pub fn pop(&mut self) {
        self.tail = self.tail.wrapping_add(std::mem::take(&mut self.peeked));
    }

    pub fn release(&self) {
        self.ring.index(self.ring.tail).store(self.tail, Ordering::Release);
    }

    /// Forgets all messages and starts again at the first slot. The producer must be at rest.
    pub fn rewind(&mut self) {
        (self.head, self.tail, self.peeked) = (0, 0, 0);
        self.ring.rewind();
    }
}
