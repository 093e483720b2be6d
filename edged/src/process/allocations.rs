//! The daemon's global allocator, which wraps the system's. It adds three things:
//!
//! - It counts the allocations and frees that workers make. A worker's loop promises to make none,
//!   and the status shows the count as `packet_path_allocations`.
//! - It puts large tables on huge pages, within `on_huge_pages`.
//! - When an allocation fails, it unmaps the ballast (address space that `pool::reserve` holds back
//!   for this) and tries again.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};

const HUGE_PAGE_SIZE: usize = 2 << 20;
/// A smaller allocation is never put on huge pages.
const MIN_SIZE_FOR_HUGE_PAGES: usize = 512 << 10;

thread_local!(static IS_WATCHED: Cell<bool> = const { Cell::new(false) });
thread_local!(static WANTS_HUGE_PAGES: Cell<bool> = const { Cell::new(false) });

/// The calls that watched threads have made to the allocator.
static WATCHED_CALLS: AtomicU64 = AtomicU64::new(0);
/// The threads that are being watched, and have passed the self-test.
static WATCHED_THREADS: AtomicUsize = AtomicUsize::new(0);
/// Held during a self-test, so that each sees only its own calls in `WATCHED_CALLS`.
static SELF_TEST: Mutex<()> = Mutex::new(());

/// A guard that has the allocator count this thread's calls, until the guard is dropped.
pub(crate) struct Watch {
    has_passed_self_test: bool,
}

impl Watch {
    /// Starts counting. As a self-test it allocates and checks that the count rises, so that a
    /// count of zero cannot just mean that this allocator is not installed.
    pub(crate) fn start() -> Self {
        /// An allocation, a zeroed allocation, and the freeing of each.
        const SELF_TEST_CALLS: u64 = 4;
        let _lock = SELF_TEST.lock().unwrap_or_else(PoisonError::into_inner);
        let before = WATCHED_CALLS.load(SeqCst);
        IS_WATCHED.set(true);
        drop(black_box((Box::new(1u8), vec![0u8; 1])));
        let has_passed_self_test = WATCHED_CALLS.load(SeqCst) >= before + SELF_TEST_CALLS;
        if has_passed_self_test {
            WATCHED_CALLS.fetch_sub(SELF_TEST_CALLS, SeqCst);
            WATCHED_THREADS.fetch_add(1, SeqCst);
        }
        Self { has_passed_self_test }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        IS_WATCHED.set(false);
        if self.has_passed_self_test {
            WATCHED_THREADS.fetch_sub(1, SeqCst);
        }
    }
}

/// The calls that the workers have made to the allocator, or `None` unless all `workers` are
/// watched.
pub(crate) fn count(workers: usize) -> Option<u64> {
    (WATCHED_THREADS.load(SeqCst) == workers).then(|| WATCHED_CALLS.load(SeqCst))
}

fn count_call_if_watched() {
    if IS_WATCHED.get() {
        WATCHED_CALLS.fetch_add(1, SeqCst);
    }
}

/// A failed allocation aborts a Rust program, so this releases the ballast and tries once more.
fn retry_without_ballast(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let pointer = allocate();
    if !pointer.is_null() {
        return pointer;
    }
    pool::reserve::release_ballast();
    allocate()
}

/// Calls `make`. If `wanted`, its large allocations go on transparent huge pages, except zeroed
/// ones.
///
/// That saves TLB misses when thousands of instances are spread over a table. The cost is memory,
/// since the first touch of a huge page commits all of it.
pub(crate) fn on_huge_pages<T>(wanted: bool, make: impl FnOnce() -> T) -> T {
    WANTS_HUGE_PAGES.set(wanted);
    let made = make();
    WANTS_HUGE_PAGES.set(false);
    made
}

/// The layout rounded up to whole huge pages, if this allocation is to go on them.
fn huge_page_layout(layout: Layout) -> Option<Layout> {
    if layout.size() < MIN_SIZE_FOR_HUGE_PAGES || !WANTS_HUGE_PAGES.get() {
        return None;
    }
    Some(layout.align_to(HUGE_PAGE_SIZE).ok()?.pad_to_align())
}

/// The allocator. A program installs it with `#[global_allocator]`.
pub struct Counting;

// SAFETY: every call goes on to the system's allocator. Its `free` ignores the layout, so a block
// may be freed with a smaller layout than `huge_page_layout` gave it.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count_call_if_watched();
        // SAFETY: the caller keeps the same contract, and `madvise` covers only the new block.
        unsafe {
            let Some(layout) = huge_page_layout(layout) else {
                return retry_without_ballast(|| System.alloc(layout));
            };
            let pointer = retry_without_ballast(|| System.alloc(layout));
            libc::madvise(pointer.cast(), layout.size(), libc::MADV_HUGEPAGE);
            pointer
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count_call_if_watched();
        // SAFETY: the caller keeps the same contract.
        retry_without_ballast(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count_call_if_watched();
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
