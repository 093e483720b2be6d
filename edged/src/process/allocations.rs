//! The daemon's allocator. It counts the times that a worker's loop uses it, which a worker promises
//! never to do; puts large tables on huge pages when asked; and falls back on the ballast.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};

thread_local!(static ON_PACKET_PATH: Cell<bool> = const { Cell::new(false) });
thread_local!(static WANTS_HUGE: Cell<bool> = const { Cell::new(false) });
static COUNT: AtomicU64 = AtomicU64::new(0);
/// The threads that are being watched, and whose trial allocations were counted.
static WATCHED: AtomicUsize = AtomicUsize::new(0);
/// Held during a trial, so that each trial sees only its own allocations in the count.
static TRIAL: Mutex<()> = Mutex::new(());

/// While it lives, the thread's uses of the allocator are counted.
pub(crate) struct Watch {
    is_proven: bool,
}

impl Watch {
    /// Makes trial allocations, to prove that a count of zero means that there were none.
    pub(crate) fn start() -> Self {
        /// An allocation, a zeroed one, and the freeing of each.
        const TRIAL_USES: u64 = 4;
        let _alone = TRIAL.lock().unwrap_or_else(PoisonError::into_inner);
        let before = COUNT.load(SeqCst);
        ON_PACKET_PATH.set(true);
        drop(black_box((Box::new(1u8), vec![0u8; 1])));
        let is_proven = COUNT.load(SeqCst) >= before + TRIAL_USES;
        if is_proven {
            COUNT.fetch_sub(TRIAL_USES, SeqCst);
            WATCHED.fetch_add(1, SeqCst);
        }
        Self { is_proven }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        ON_PACKET_PATH.set(false);
        WATCHED.fetch_sub(self.is_proven.into(), SeqCst);
    }
}

/// None unless all of this many workers are being watched.
pub(crate) fn count(workers: usize) -> Option<u64> {
    (WATCHED.load(SeqCst) == workers).then(|| COUNT.load(SeqCst))
}

fn note() {
    if ON_PACKET_PATH.get() {
        COUNT.fetch_add(1, SeqCst);
    }
}

/// A failed allocation aborts a Rust program, so it is tried again without the ballast.
fn or_without_ballast(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let pointer = allocate();
    if !pointer.is_null() {
        return pointer;
    }
    pool::reserve::release_ballast();
    allocate()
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
            let Some(layout) = huge(layout) else {
                return or_without_ballast(|| System.alloc(layout));
            };
            let pointer = or_without_ballast(|| System.alloc(layout));
            libc::madvise(pointer.cast(), layout.size(), libc::MADV_HUGEPAGE);
            pointer
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note();
        // SAFETY: the caller keeps the same contract.
        or_without_ballast(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        note();
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
