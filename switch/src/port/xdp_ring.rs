//! One of the four rings of an AF_XDP socket.

use memmap2::{MmapOptions, MmapRaw};
use socket2::Socket;
use std::cell::Cell;
use std::io;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, Ordering};

/// A ring that is shared with the kernel. This process is either its producer or its consumer.
///
/// The ring has room for all the buffers that could be put in it, so `push` needs no check.
pub(super) struct Ring<T> {
    memory: MmapRaw,
    offsets: libc::xdp_ring_offset,
    /// A power of two.
    entries: u32,
    /// This process's own index: the producer's or the consumer's.
    own_index: Cell<u32>,
    entry: PhantomData<T>,
}

impl<T> Ring<T> {
    pub(super) fn map(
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

    pub(super) fn push(&self, entry: T) {
        // SAFETY: the entry is in the mapping, and is this process's until the shared index moves.
        unsafe { self.advance().write(entry) };
        self.shared_word(self.offsets.producer).store(self.own_index.get(), Ordering::Release);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.shared_word(self.offsets.producer).load(Ordering::Acquire) == self.own_index.get()
    }

    pub(super) fn pop(&self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        // SAFETY: as in `push`.
        let entry = unsafe { self.advance().read() };
        self.shared_word(self.offsets.consumer).store(self.own_index.get(), Ordering::Release);
        Some(entry)
    }

    /// Goes on from where another process stopped pushing.
    pub(super) fn resume_pushing(&self) {
        self.own_index.set(self.shared_word(self.offsets.producer).load(Ordering::Acquire));
    }

    /// Goes on from where another process stopped popping.
    pub(super) fn resume_popping(&self) {
        self.own_index.set(self.shared_word(self.offsets.consumer).load(Ordering::Acquire));
    }

    /// Whether the driver has stopped taking from this ring until it gets a system call.
    pub(super) fn needs_wakeup(&self) -> bool {
        let flags = self.shared_word(self.offsets.flags).load(Ordering::Acquire);
        flags & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// How many entries have been pushed that the kernel has not taken yet.
    pub(super) fn waiting(&self) -> u32 {
        let taken = self.shared_word(self.offsets.consumer).load(Ordering::Acquire);
        self.own_index.get().wrapping_sub(taken)
    }
}
