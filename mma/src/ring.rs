//! A wait-free single-producer, single-consumer ring of messages. Either end may be hostile.
//!
//! A ring is an array of 64-byte slots and two shared indices, which count slots and wrap at 2^32:
//! the producer advances the *head*, and the consumer the *tail*. A message is a header and a body
//! in consecutive slots. It never wraps: an `EVENT_PAD` header skips the slots up to the array's
//! end.
//!
//! Each end keeps its own copy of both indices. It reads the other end's index once per batch, in
//! `sync`, and each header once, in `peek`, and checks the copy. No reference to a slot is ever
//! made. Bytes are only copied in and out, so if the other end writes meanwhile, it can garble that
//! message and nothing else.

use crate::abi::{EVENT_DATA, EVENT_PAD, HEADER_SIZE, Header, MAX_LEN, SLOT};
use memmap2::{MmapMut, MmapRaw};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{io, marker::PhantomData, ptr};

#[cfg(test)]
mod model;

/// Slots that data messages must leave free, so that a control message such as `OPEN` or `CLOSE`
/// still fits.
const CONTROL_RESERVE: u32 = 64;
const INDEX_SIZE: usize = size_of::<u32>();

/// How the other end of a ring broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Corrupt {
    #[error("a ring index is out of range")]
    Index,
    #[error("a message's length does not fit its ring")]
    Length,
    #[error("a message has an event or direction that a guest may not send")]
    Event,
}

/// There is no room for the message.
#[derive(Debug, PartialEq)]
pub struct Full;

/// Where a ring's indices and slots lie in a shared mapping. Offsets are in bytes.
#[derive(Clone)]
pub struct Ring {
    _memory: Arc<MmapRaw>,
    /// The mapping's address, copied here to save a load through the `Arc`.
    base: usize,
    head_offset: usize,
    tail_offset: usize,
    slots_offset: usize,
    slots: u32,
    #[cfg(test)]
    model: Arc<model::Model>,
}

impl Ring {
    /// Describes a ring of `slots` slots, a power of two. Panics if it does not fit in `memory`.
    pub fn new(
        memory: Arc<MmapRaw>,
        head_offset: usize,
        tail_offset: usize,
        slots_offset: usize,
        slots: usize,
    ) -> Self {
        assert!(slots.is_power_of_two() && slots < 1 << 31);
        assert!(slots_offset + slots * SLOT <= memory.len());
        assert!(head_offset.max(tail_offset) + INDEX_SIZE <= memory.len());
        assert!((head_offset | tail_offset | slots_offset).is_multiple_of(INDEX_SIZE));
        Self {
            base: memory.as_mut_ptr().expose_provenance(),
            _memory: memory,
            head_offset,
            tail_offset,
            slots_offset,
            slots: slots as u32,
            #[cfg(test)]
            model: Arc::new(model::Model::new(slots)),
        }
    }

    /// The shared index at `offset`, which must be `head_offset` or `tail_offset`.
    #[cfg(not(test))]
    fn index(&self, offset: usize) -> &std::sync::atomic::AtomicU32 {
        // SAFETY: `new` checked that both offsets are aligned and inside the mapping.
        unsafe { &*ptr::with_exposed_provenance(self.base + offset) }
    }

    fn slot(&self, index: u32) -> *mut u8 {
        let offset = self.slots_offset + (index & (self.slots - 1)) as usize * SLOT;
        ptr::with_exposed_provenance_mut(self.base + offset)
    }

    /// Slots from `index` to the end of the array.
    fn slots_to_end(&self, index: u32) -> u32 {
        self.slots - (index & (self.slots - 1))
    }

    fn rewind(&self) {
        self.index(self.head_offset).store(0, Ordering::Release);
        self.index(self.tail_offset).store(0, Ordering::Release);
    }
}

/// Slots in a message whose body has `len` bytes.
fn slots_for(len: usize) -> u32 {
    (HEADER_SIZE + len).div_ceil(SLOT) as u32
}

/// Makes a ring in the host's own memory, and returns both of its ends.
pub fn channel(slots: usize) -> io::Result<(Producer, Consumer)> {
    // Each index gets a pair of cache lines to itself, so that the two ends never write to one
    // line.
    const SPACING: usize = 128;
    let memory = MmapMut::map_anon(2 * SPACING + slots * SLOT)?;
    let ring = Ring::new(Arc::new(memory.into()), 0, SPACING, 2 * SPACING, slots);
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

/// The writing end of a ring.
///
/// An *index* returns to 0 when the ring is rewound. A *position* also counts slots, but carries on
/// across rewinds, so callers can hold one to mark a place in the stream of messages.
pub struct Producer {
    ring: Ring,
    /// The index after the last message that was pushed.
    head: u32,
    /// The head as the consumer sees it.
    published: u32,
    /// The consumer's tail, as of the last `sync`.
    tail: u32,
    /// The position that index 0 stands for.
    origin: u32,
}

impl Producer {
    pub fn new(ring: Ring) -> Self {
        Self { ring, head: 0, published: 0, tail: 0, origin: 0 }
    }

    /// The position after the last message that was pushed.
    pub fn pushed(&self) -> u32 {
        self.origin.wrapping_add(self.head)
    }

    /// Slots that had not been consumed at the last `sync`.
    pub fn used(&self) -> usize {
        self.head.wrapping_sub(self.tail) as usize
    }

    /// Whether every message before `position` had been consumed at the last `sync`.
    pub fn has_passed(&self, position: u32) -> bool {
        self.pushed().wrapping_sub(position) as usize >= self.used()
    }

    /// Whether everything pushed had been consumed at the last `sync`.
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// The address of the first slot, where the next message goes after a rewind. For prefetching.
    pub fn first_slot(&self) -> usize {
        self.ring.slot(0).addr()
    }

    /// Reads and checks the consumer's tail. Returns whether the tail has moved.
    pub fn sync(&mut self) -> Result<bool, Corrupt> {
        let tail = self.ring.index(self.ring.tail_offset).load(Ordering::Acquire);
        let consumed = tail.wrapping_sub(self.tail);
        if consumed > self.head.wrapping_sub(self.tail) {
            return Err(Corrupt::Index);
        }
        self.tail = tail;
        Ok(consumed > 0)
    }

    /// The longest body of a data message that would fit, in bytes.
    pub fn room(&self) -> usize {
        let free =
            (self.ring.slots - self.head.wrapping_sub(self.tail)).saturating_sub(CONTROL_RESERVE);
        let to_end = self.ring.slots_to_end(self.head);
        // A message cannot wrap, so it gets the free slots before the array's end or those after.
        let slots = free.min(to_end).max(free.saturating_sub(to_end));
        (slots as usize * SLOT).saturating_sub(HEADER_SIZE).min(MAX_LEN)
    }

    /// Adds one message made of `parts`. The consumer sees the message after `publish`.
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

    /// Takes the slots for a body of `len` bytes and writes the header, after padding if the
    /// message would wrap. Returns where the body goes.
    fn reserve_slots(&mut self, header: Header, len: usize) -> Result<*mut u8, Full> {
        if len > MAX_LEN {
            return Err(Full);
        }
        let needed = slots_for(len);
        let to_end = self.ring.slots_to_end(self.head);
        let padding = if needed > to_end { to_end } else { 0 };
        let reserve = if header.event == EVENT_DATA { CONTROL_RESERVE } else { 0 };
        if self.head.wrapping_sub(self.tail) + padding + needed + reserve > self.ring.slots {
            return Err(Full);
        }
        if padding > 0 {
            self.write_header(Header::new(EVENT_PAD, 0), padding);
        }
        Ok(self.write_header(Header { len: len as u32, ..header }, needed))
    }

    /// Writes a header at the head, and advances the head by `slots`. Returns where the body goes.
    fn write_header(&mut self, header: Header, slots: u32) -> *mut u8 {
        #[cfg(test)]
        self.ring.model.write(self.head, slots);
        let slot = self.ring.slot(self.head);
        // SAFETY: a slot is inside the mapping, aligned, and larger than a header.
        unsafe { slot.cast::<Header>().write_volatile(header) };
        self.head = self.head.wrapping_add(slots);
        slot.wrapping_add(HEADER_SIZE)
    }

    /// Lets the consumer see every message that was pushed.
    pub fn publish(&mut self) {
        self.publish_to(self.pushed());
    }

    /// Lets the consumer see the messages before `position`, a value from `pushed`. A message that
    /// is published already stays published. Returns the previous published index, for
    /// `published_since`.
    pub fn publish_to(&mut self, position: u32) -> u32 {
        let published_before = self.published;
        let unpublished = self.head.wrapping_sub(published_before);
        let held_back = self.pushed().wrapping_sub(position).min(unpublished);
        self.published = self.head.wrapping_sub(held_back);
        self.ring.index(self.ring.head_offset).store(self.published, Ordering::Release);
        published_before
    }

    /// A reader of the messages published after `index`, a value from `publish_to`.
    pub fn published_since(&self, index: u32) -> Consumer {
        Consumer { ring: self.ring.clone(), head: self.published, tail: index, peeked: 0 }
    }

    /// Discards all messages and starts again at the first slot. The consumer must not be running.
    pub fn rewind(&mut self) {
        self.origin = self.pushed();
        self.head = 0;
        self.published = 0;
        self.tail = 0;
        self.ring.rewind();
    }

    /// A reader of the messages that had not been consumed at the last `sync`.
    pub fn unconsumed(&self) -> Consumer {
        Consumer { ring: self.ring.clone(), head: self.head, tail: self.tail, peeked: 0 }
    }
}

/// The reading end of a ring.
pub struct Consumer {
    ring: Ring,
    /// The producer's head, as of the last `sync`.
    head: u32,
    /// The index of the next message.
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

    /// Reads and checks the producer's head, which makes newly published messages visible to
    /// `peek`.
    pub fn sync(&mut self) -> Result<(), Corrupt> {
        let head = self.ring.index(self.ring.head_offset).load(Ordering::Acquire);
        if head.wrapping_sub(self.tail) > self.ring.slots {
            return Err(Corrupt::Index);
        }
        self.head = head;
        Ok(())
    }

    /// Returns the next message without consuming it, once its length is checked. Skips padding.
    pub fn peek(&mut self) -> Result<Option<Message<'_>>, Corrupt> {
        self.peeked = 0;
        while !self.is_empty() {
            let slot = self.ring.slot(self.tail);
            // SAFETY: a slot is inside the mapping and aligned, and any bytes are a valid header.
            let header = unsafe { slot.cast::<Header>().read_volatile() };
            let len = header.len as usize;
            let to_end = self.ring.slots_to_end(self.tail);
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

    /// Publishes the tail, so that the producer can reuse the slots of popped messages.
    pub fn release(&self) {
        self.ring.index(self.ring.tail_offset).store(self.tail, Ordering::Release);
    }

    /// Discards all messages and starts again at the first slot. The producer must not be running.
    pub fn rewind(&mut self) {
        self.head = 0;
        self.tail = 0;
        self.peeked = 0;
        self.ring.rewind();
    }
}
