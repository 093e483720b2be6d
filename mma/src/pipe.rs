//! A pipe carries a stream of bytes each way between two instances, which may be on different
//! workers. To its users it is much like a pair of non-blocking sockets, but it needs no system call
//! and no descriptor.
//!
//! Both ends are the host's: no guest can reach a pipe's memory. Each direction is a plain buffer.
//! Its writer appends, its reader consumes, and the writer starts again at the buffer's first byte
//! whenever the reader has caught up, so short exchanges keep to one page.

mod saved;

pub use saved::Restorer;

use crate::Doorbell;
use crate::abi::PAGE;
use crossbeam_queue::ArrayQueue;
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::{io, ptr};

/// The most bytes that each direction holds.
pub const BUFFER_SIZE: usize = 64 << 10;

// The states of an end, in the order in which it may pass through them.
const OPEN: u8 = 0;
/// It writes no more.
const ENDED: u8 = 1;
/// It has been dropped after it had ended.
const CLOSED: u8 = 2;
/// It has been aborted, or dropped before it had ended.
const RESET: u8 = 3;

/// What has become of an end. It only ever moves on to a later state.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[repr(u8)]
pub enum State {
    Open = OPEN,
    Ended = ENDED,
    Closed = CLOSED,
    Reset = RESET,
}

impl State {
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Open, Self::Ended, Self::Closed, Self::Reset].get(usize::from(number)).copied()
    }

    fn of(side: &Side) -> Self {
        Self::from_number(side.state.load(SeqCst)).unwrap_or(Self::Reset)
    }
}

/// Three numbers that the pipe's opener sets and either end may read.
pub type Label = [u64; 3];

/// What one end shares with the other. All zeros are an end that is open and has written nothing.
#[repr(C)]
struct Side {
    /// The unread part of the buffer that this end writes: its start, and in the high half its end.
    unread: AtomicU64,
    /// Whom to tell of news: 1 more than the worker's index in the high half, and the number to ring
    /// on its doorbell. It is 0 until the end has a listener.
    listener: AtomicU64,
    /// How far into its buffer this end has written since the pages were last freed.
    touched: AtomicU32,
    state: AtomicU8,
    /// The buffer was too full for a write.
    wants_room: AtomicBool,
    /// See `End::mark_idle`.
    is_idle: AtomicBool,
}

#[repr(C, align(128))]
struct Shared {
    sides: [Side; 2],
    label: [AtomicU64; 3],
    dropped_ends: AtomicU8,
}

/// The pipes that one worker opens. Both mappings are sparse.
struct Arena {
    shared: MmapRaw,
    buffers: MmapRaw,
    /// The pipes whose ends have both been dropped, on whichever thread.
    returned: ArrayQueue<u32>,
    /// Indexed by worker.
    doorbells: Arc<[Doorbell]>,
}

/// One worker's supply of pipes.
pub struct Pipes {
    arena: Arc<Arena>,
    /// The most recently used is last, since its pages are the most likely to be in the cache.
    free: Vec<u32>,
    never_used: std::ops::Range<u32>,
}

impl Pipes {
    pub fn new(capacity: usize, doorbells: Arc<[Doorbell]>) -> io::Result<Self> {
        let map = |len| MmapOptions::new().len(len).no_reserve_swap().map_anon().map(MmapRaw::from);
        let arena = Arena {
            shared: map(capacity * size_of::<Shared>())?,
            buffers: map(capacity * 2 * BUFFER_SIZE)?,
            returned: ArrayQueue::new(capacity),
            doorbells,
        };
        let free = Vec::with_capacity(capacity);
        Ok(Self { arena: Arc::new(arena), free, never_used: 0..capacity as u32 })
    }

    /// Returns the two ends of a new pipe, or `None` if all pipes are in use.
    pub fn open(&mut self) -> Option<(End, End)> {
        self.free.extend(std::iter::from_fn(|| self.arena.returned.pop()));
        let pipe = self.free.pop().or_else(|| self.never_used.next())?;
        let end = |side| End { arena: self.arena.clone(), index: 2 * pipe + side };
        Some((end(0), end(1)))
    }
}

/// The other end has gone, so nothing more can be written.
#[derive(Debug, PartialEq)]
pub struct Broken;

/// The result of `End::read`.
#[derive(Debug, PartialEq)]
pub enum Read {
    Data(usize),
    /// There is nothing now, and the doorbell will ring when there is.
    Empty,
    /// The other end has written all that it will.
    Ended,
    /// The other end has failed. All that it wrote before has been read.
    Reset,
}

/// One end of a pipe. Dropping it resets the pipe, unless it has been shut down.
pub struct End {
    arena: Arc<Arena>,
    /// Twice the pipe's index, plus 0 or 1 for the side.
    index: u32,
}

fn unpack(unread: u64) -> std::ops::Range<usize> {
    unread as u32 as usize..(unread >> 32) as usize
}

impl End {
    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is aligned and has a `Shared` for each pipe, and any bytes that those
        // atomics have held, zeros too, are valid in them.
        unsafe { &*self.arena.shared.as_ptr().cast::<Shared>().add(self.index as usize / 2) }
    }

    fn own(&self) -> &Side {
        &self.shared().sides[self.index as usize % 2]
    }

    fn peer(&self) -> &Side {
        &self.shared().sides[1 - self.index as usize % 2]
    }

    /// The address of byte `at` in the buffer that the end with this index writes.
    fn buffer(&self, index: u32, at: usize) -> *mut u8 {
        self.arena.buffers.as_mut_ptr().wrapping_add(index as usize * BUFFER_SIZE + at)
    }

    fn tell_peer(&self) {
        self.tell(self.peer());
    }

    /// Has this end's listener look at it, as if there were news.
    pub fn ring_own_doorbell(&self) {
        self.tell(self.own());
    }

    fn tell(&self, side: &Side) {
        let listener = side.listener.load(SeqCst);
        if let Some(worker) = (listener >> 32).checked_sub(1) {
            self.arena.doorbells[worker as usize].ring(listener as u32);
        }
    }

    /// Has `number` rung on this worker's doorbell from now on, when there is data, room or a change
    /// of state. It may be rung once more after the end has been dropped.
    pub fn listen(&self, worker: usize, number: u32) {
        self.own().listener.store((worker as u64 + 1) << 32 | u64::from(number), SeqCst);
    }

    pub fn stop_listening(&self) {
        self.own().listener.store(0, SeqCst);
    }

    /// The arguments of the other end's `listen`.
    pub fn peer_listener(&self) -> Option<(usize, u32)> {
        let listener = self.peer().listener.load(SeqCst);
        Some(((listener >> 32).checked_sub(1)? as usize, listener as u32))
    }

    /// Whether the two are the ends of one pipe.
    pub fn is_opposite(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.arena, &other.arena) && self.index == other.index ^ 1
    }

    /// Copies as much of `data` as fits, and returns how much that was. After a short write, the
    /// doorbell rings once there is room.
    pub fn write(&mut self, data: &[u8]) -> Result<usize, Broken> {
        if self.peer().state.load(SeqCst) >= CLOSED {
            return Err(Broken);
        }
        let own = self.own();
        // This is set before `unread` is looked at, so that a reader which empties the buffer after
        // the look sees it.
        own.wants_room.store(true, SeqCst);
        let mut unread = unpack(own.unread.load(SeqCst));
        if unread.is_empty() {
            own.unread.store(0, SeqCst); // the reader changes it only while it is not empty
            unread = 0..0;
        }
        let len = data.len().min(BUFFER_SIZE - unread.end);
        // SAFETY: the range is within this end's buffer, and the reader keeps to the bytes before it.
        unsafe {
            ptr::copy_nonoverlapping(data.as_ptr(), self.buffer(self.index, unread.end), len)
        };
        own.touched.fetch_max((unread.end + len) as u32, SeqCst);
        if len == data.len() {
            own.wants_room.store(false, SeqCst);
        }
        if len > 0 {
            own.unread.fetch_add((len as u64) << 32, SeqCst);
            self.tell_peer();
        }
        Ok(len)
    }

    /// Copies what the other end has written into `buffer`, which must not be empty.
    pub fn read(&mut self, buffer: &mut [u8]) -> Read {
        let peer = self.peer();
        // The state is read first, since data may come just before an end.
        let state = peer.state.load(SeqCst);
        let unread = unpack(peer.unread.load(SeqCst));
        if unread.is_empty() {
            return match state {
                OPEN => Read::Empty,
                RESET => Read::Reset,
                _ => Read::Ended,
            };
        }
        let len = unread.len().min(buffer.len());
        let from = self.buffer(self.index ^ 1, unread.start);
        // SAFETY: the writer has finished with these bytes, and leaves them until they are consumed.
        unsafe { ptr::copy_nonoverlapping(from, buffer.as_mut_ptr(), len) };
        let left = unpack(peer.unread.fetch_add(len as u64, SeqCst) + len as u64);
        if left.is_empty() && peer.wants_room.load(SeqCst) {
            self.tell_peer();
        }
        Read::Data(len)
    }

    /// Tells the other end that nothing more will be written.
    pub fn shut_down(&self) {
        self.own().state.fetch_max(ENDED, SeqCst);
        self.tell_peer();
    }

    /// Makes the other end see a failure, even after a `shut_down`.
    pub fn abort(&self) {
        self.own().state.store(RESET, SeqCst);
    }

    /// Says that this end is being closed only because it has no more use, so that the other end's
    /// owner is in no hurry to hear of that.
    pub fn mark_idle(&self) {
        self.own().is_idle.store(true, SeqCst);
    }

    /// Whether the other end has ended after `mark_idle`, and all that it wrote has been read.
    pub fn has_peer_left_idle(&self) -> bool {
        self.has_peer_ended() && self.peer().is_idle.load(SeqCst) && self.unread() == 0
    }

    /// Whether the other end writes no more.
    pub fn has_peer_ended(&self) -> bool {
        self.peer().state.load(SeqCst) != OPEN
    }

    pub fn state(&self) -> State {
        State::of(self.own())
    }

    pub fn peer_state(&self) -> State {
        State::of(self.peer())
    }

    /// Whether the other end has called `mark_idle`.
    pub fn is_peer_idle(&self) -> bool {
        self.peer().is_idle.load(SeqCst)
    }

    pub fn is_reset(&self) -> bool {
        self.peer().state.load(SeqCst) == RESET
    }

    /// How many bytes this end has yet to read.
    pub fn unread(&self) -> usize {
        unpack(self.peer().unread.load(SeqCst)).len()
    }

    /// How many bytes the other end has yet to read.
    pub fn unsent(&self) -> usize {
        unpack(self.own().unread.load(SeqCst)).len()
    }

    /// Frees all but the first page of this end's buffer if that is empty. Returns the bytes of the
    /// further pages that the buffer still has.
    pub fn trim(&mut self) -> usize {
        if self.unsent() == 0 {
            self.free_pages(self.index);
        }
        (self.own().touched.load(SeqCst) as usize).next_multiple_of(PAGE).saturating_sub(PAGE)
    }

    /// Nothing may be reading or writing the buffer of the end with this index.
    fn free_pages(&self, index: u32) {
        if self.shared().sides[index as usize % 2].touched.swap(0, SeqCst) as usize > PAGE {
            let (buffers, start) = (&self.arena.buffers, index as usize * BUFFER_SIZE + PAGE);
            // SAFETY: nothing refers to these pages, and any bytes are valid in them.
            let _ = unsafe {
                buffers.unchecked_advise_range(UncheckedAdvice::DontNeed, start, BUFFER_SIZE - PAGE)
            };
        }
    }

    pub fn label(&self) -> Label {
        self.shared().label.each_ref().map(|word| word.load(SeqCst))
    }

    /// The other end may see some of the numbers change before the others.
    pub fn set_label(&self, label: Label) {
        for (word, value) in self.shared().label.iter().zip(label) {
            word.store(value, SeqCst);
        }
    }

    /// The end as plain data, which can cross a ring.
    pub fn as_raw(&self) -> [usize; 2] {
        [Arc::as_ptr(&self.arena).expose_provenance(), self.index as usize]
    }

    /// # Safety
    /// `raw` must be that of an end which has been forgotten, and be used only once.
    pub unsafe fn from_raw([arena, index]: [usize; 2]) -> Self {
        // SAFETY: the caller promises that the forgotten end has left this reference.
        let arena = unsafe { Arc::from_raw(ptr::with_exposed_provenance(arena)) };
        Self { arena, index: index as u32 }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let state = &self.own().state;
        state.store(if state.load(SeqCst) == ENDED { CLOSED } else { RESET }, SeqCst);
        self.own().listener.store(0, SeqCst);
        self.tell_peer();
        let shared = self.shared();
        if shared.dropped_ends.fetch_add(1, SeqCst) == 0 {
            return;
        }
        for (side, index) in shared.sides.iter().zip(self.index & !1..) {
            self.free_pages(index);
            side.unread.store(0, SeqCst);
            side.state.store(OPEN, SeqCst);
            side.is_idle.store(false, SeqCst);
        }
        shared.dropped_ends.store(0, SeqCst);
        let _ = self.arena.returned.push(self.index / 2);
    }
}
