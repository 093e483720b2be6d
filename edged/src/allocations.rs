//! Counts the times that a worker's loop uses the allocator, which it promises never to do.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

thread_local!(static ON_PACKET_PATH: Cell<bool> = const { Cell::new(false) });
static COUNT: AtomicU64 = AtomicU64::new(0);

pub(crate) fn watch_this_thread(watch: bool) {
    ON_PACKET_PATH.set(watch);
}

pub(crate) fn count() -> u64 {
    COUNT.load(Relaxed)
}

fn note() {
    if ON_PACKET_PATH.get() {
        COUNT.fetch_add(1, Relaxed);
    }
}

pub struct Counting;

// SAFETY: every call goes on unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note();
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note();
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        note();
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
