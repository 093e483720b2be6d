//! Copies the snapshot's pages back over a sandbox's, through the processor's caches or past them.
//!
//! A sandbox that is reused at once should keep its pages in the cache. But where many sandboxes take
//! turns, a page has left the cache before its next use, and an ordinary copy would first fetch each
//! line that it is about to overwrite. Non-temporal stores are then about three times as fast.

use super::{Page, ZERO_PAGE};
use crate::arch;
use std::cell::Cell;

/// A sandbox's pages are taken to leave the cache if more than this many pages are restored from one
/// of its resets to the next, its own included.
const CACHED_PAGES: usize = 512;

thread_local! {
    /// How many pages this thread's resets have covered.
    static PAGES_RESTORED: Cell<usize> = const { Cell::new(0) };
}

/// One sandbox's way of restoring pages.
#[derive(Default)]
pub(super) struct Restorer {
    /// `PAGES_RESTORED` as of the sandbox's last reset.
    restored_at_last_reset: usize,
    bypasses_cache: bool,
}

impl Restorer {
    /// Chooses how to restore the pages of a reset that has this many.
    pub fn begin(&mut self, pages: usize) {
        /// A few pages are mostly the stack and the rings, which every client needs at once.
        const FEW_PAGES: usize = 16;
        let restored = PAGES_RESTORED.get().wrapping_add(pages);
        PAGES_RESTORED.set(restored);
        let reuse_distance = restored.wrapping_sub(self.restored_at_last_reset);
        self.restored_at_last_reset = restored;
        self.bypasses_cache = pages > FEW_PAGES && reuse_distance > CACHED_PAGES;
    }

    /// Overwrites `contents` with `original`, or with zeros. Call `flush` before the page is used.
    pub fn restore(&self, contents: &mut Page, original: Option<&Page>) {
        match original {
            _ if self.bypasses_cache => {
                // SAFETY: a page of a mapping is aligned, and the caller flushes.
                unsafe { arch::copy_past_cache(contents, original.unwrap_or(&ZERO_PAGE)) }
            }
            Some(original) => *contents = *original,
            None => contents.fill(0),
        }
    }

    /// Waits for the stores of `restore`.
    pub fn flush(&self) {
        if self.bypasses_cache {
            arch::finish_copies();
        }
    }
}
