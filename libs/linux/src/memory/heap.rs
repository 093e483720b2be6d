//! The layer's own heap.

use super::LAYER_HEAP;
use crate::host::{self, abi::PAGE};
use core::alloc::{GlobalAlloc, Layout};
use core::cell::{Cell, UnsafeCell};
use dlmalloc::{Allocator, Dlmalloc};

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
        // SAFETY: see above.
        unsafe { (*self.0.get()).free(pointer, layout.size(), layout.align()) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: see above.
        unsafe { (*self.0.get()).realloc(pointer, layout.size(), layout.align(), size) }
    }
}
