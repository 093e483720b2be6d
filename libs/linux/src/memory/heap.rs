//! The layer's own heap.

use super::LAYER_HEAP;
use crate::host::{self, abi::PAGE};
use core::alloc::{GlobalAlloc, Layout};
use core::cell::{Cell, UnsafeCell};
use dlmalloc::{Allocator, Dlmalloc};

/// The pages of a block of this size, such as a large file, go back to the host when it is freed.
const LARGE: usize = 1 << 20;

/// Gives back the whole pages among these bytes, which then read as zero.
fn discard(start: *mut u8, len: usize) {
    let pages = start.addr().next_multiple_of(PAGE)..(start.addr() + len) / PAGE * PAGE;
    if !pages.is_empty() {
        host::sync_memory(pages);
    }
}

/// Hands out the addresses of `LAYER_HEAP` in order, and takes back those at the end.
struct Addresses {
    end: Cell<usize>,
}

// SAFETY: no address is handed out twice, and each is zero when it is.
unsafe impl Allocator for Addresses {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let start = self.end.get();
        if size > LAYER_HEAP.end - start {
            return (core::ptr::null_mut(), 0, 0);
        }
        self.end.set(start + size);
        (start as *mut u8, size, 0)
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        core::ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, old_size: usize, new_size: usize) -> bool {
        let unused = start.addr() + new_size..start.addr() + old_size;
        let is_last = unused.end == self.end.get();
        if is_last {
            self.end.set(unused.start);
            host::sync_memory(unused);
        }
        is_last
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        self.free_part(start, size, 0)
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        PAGE
    }
}

pub struct Heap(UnsafeCell<Dlmalloc<Addresses>>);

// SAFETY: a sandbox has one processor, and nothing interrupts the layer.
unsafe impl Sync for Heap {}

impl Heap {
    #[expect(clippy::new_without_default, reason = "a static needs a const function")]
    pub const fn new() -> Self {
        let addresses = Addresses { end: Cell::new(LAYER_HEAP.start) };
        Self(UnsafeCell::new(Dlmalloc::new_with_allocator(addresses)))
    }
}

// SAFETY: each method passes its caller's promises on to dlmalloc.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe { (*self.0.get()).malloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if layout.size() >= LARGE {
            discard(pointer, layout.size());
        }
        // SAFETY: see above.
        unsafe { (*self.0.get()).free(pointer, layout.size(), layout.align()) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if layout.size() < LARGE || size < layout.size() {
            // SAFETY: see above.
            return unsafe {
                (*self.0.get()).realloc(pointer, layout.size(), layout.align(), size)
            };
        }
        // A large block moves a part at a time, so that it is never in memory twice.
        // SAFETY: see above. Both blocks have at least `layout.size()` bytes.
        unsafe {
            let new = (*self.0.get()).malloc(size, layout.align());
            if !new.is_null() {
                for offset in (0..layout.size()).step_by(LARGE) {
                    let len = LARGE.min(layout.size() - offset);
                    new.add(offset).copy_from_nonoverlapping(pointer.add(offset), len);
                    discard(pointer.add(offset), len);
                }
                self.dealloc(pointer, layout);
            }
            new
        }
    }
}
