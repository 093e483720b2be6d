//! Counts the times that a worker's loop uses the allocator, which it promises never to do; and
//! puts large tables on huge pages when asked.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

thread_local!(static ON_PACKET_PATH: Cell<bool> = const { Cell::new(false) });
thread_local!(static WANTS_HUGE: Cell<bool> = const { Cell::new(false) });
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

const HUGE_PAGE: usize = 2 << 20;
const LARGE: usize = 512 << 10;

/// Thousands of instances spread a table over more small pages than the processor can keep track of.
/// Each huge one takes all of its memory at the first touch.
pub(crate) fn on_huge_pages<T>(wanted: bool, make: impl FnOnce() -> T) -> T {
    WANTS_HUGE.set(wanted);
    let made = make();
    WANTS_HUGE.set(false);
    made
}

fn huge(layout: Layout) -> Option<Layout> {
    let aligned =
        layout.align_to(HUGE_PAGE).ok().filter(|_| layout.size() >= LARGE && WANTS_HUGE.get());
    aligned.as_ref().map(Layout::pad_to_align)
}

pub struct Counting;

// SAFETY: every call goes on to the system's allocator, whose `free` needs no layout.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note();
        // SAFETY: the caller keeps the same contract, and the advice is about the new memory alone.
        unsafe {
            let Some(layout) = huge(layout) else { return System.alloc(layout) };
            let pointer = System.alloc(layout);
            libc::madvise(pointer.cast(), layout.size(), libc::MADV_HUGEPAGE);
            pointer
        }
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
