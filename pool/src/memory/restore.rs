//! Copies the snapshot's pages back over a sandbox's, through the processor's caches or past them.
//!
//! A sandbox that is reused at once should keep its pages in the cache. The pages are scattered, so
//! each copy prefetches the next one's. But where many sandboxes take turns, a page has left the
//! cache before its next use, and an ordinary copy would first fetch each line that it is about to
//! overwrite. Non-temporal stores are then about three times as fast.

use super::{Page, ZERO_PAGE};
use crate::arch;
use std::cell::Cell;

/// A few pages are mostly the stack and the rings, which are in the cache and are needed at once.
const FEW_PAGES: usize = 16;
/// A sandbox's pages are taken to leave the cache if more than this many pages of other sandboxes,
/// and more than it has itself, are restored from one of its resets to the next.
const OTHER_PAGES: usize = 512;
/// They also do if the sandbox has more than this many.
const MAX_CACHED_PAGES: usize = 1024;

thread_local! {
    /// How many pages this thread's resets have covered.
    static PAGES_RESTORED: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Default)]
enum Method {
    #[default]
    Plain,
    Prefetching,
    PastCache,
}

/// One sandbox's way of restoring pages.
#[derive(Default)]
pub(super) struct Restorer {
    /// `PAGES_RESTORED` as of the sandbox's last reset.
    restored_at_last_reset: usize,
    method: Method,
    /// The addresses of a page and of its original, whose copy waits for the next page to be known.
    pending: Option<[usize; 2]>,
}

impl Restorer {
    /// Chooses how to restore the pages of a reset that has this many.
    pub fn begin(&mut self, pages: usize) {
        let others = PAGES_RESTORED.get().wrapping_sub(self.restored_at_last_reset);
        self.restored_at_last_reset = PAGES_RESTORED.get().wrapping_add(pages);
        PAGES_RESTORED.set(self.restored_at_last_reset);
        self.method = if pages <= FEW_PAGES {
            Method::Plain
        } else if pages > MAX_CACHED_PAGES || others > OTHER_PAGES.max(pages) {
            Method::PastCache
        } else {
            Method::Prefetching
        };
    }

    /// Overwrites `contents` with `original`, or with zeros.
    ///
    /// # Safety
    ///
    /// `contents` must be a page of a mapping. Until `flush`, both pages must stay mapped, and
    /// nothing may use `contents`.
    pub unsafe fn restore(&mut self, contents: &mut Page, original: Option<&Page>) {
        match (self.method, original) {
            (Method::Plain, Some(original)) => *contents = *original,
            (Method::Plain, None) => contents.fill(0),
            // SAFETY: a page of a mapping is aligned, and the caller flushes.
            (Method::PastCache, _) => unsafe {
                arch::copy_past_cache(contents, original.unwrap_or(&ZERO_PAGE));
            },
            (Method::Prefetching, _) => {
                let original = original.unwrap_or(&ZERO_PAGE).as_ptr();
                let next =
                    [contents.as_mut_ptr().expose_provenance(), original.expose_provenance()];
                self.copy_pending(next);
                self.pending = Some(next);
            }
        }
    }

    /// Makes the pending copy, and meanwhile prefetches the two pages at `next`.
    fn copy_pending(&mut self, next: [usize; 2]) {
        const LINE: usize = 64;
        let Some([to, from]) = self.pending.take() else { return };
        for offset in (0..size_of::<Page>()).step_by(LINE) {
            arch::prefetch(next[0] + offset);
            arch::prefetch(next[1] + offset);
            let to = std::ptr::with_exposed_provenance_mut::<[u8; LINE]>(to + offset);
            // SAFETY: the caller of `restore` has promised that both pages are still there.
            unsafe { *to = *std::ptr::with_exposed_provenance(from + offset) };
        }
    }

    /// Finishes the copies of `restore`.
    pub fn flush(&mut self) {
        if let Some(last) = self.pending {
            self.copy_pending(last);
        }
        if matches!(self.method, Method::PastCache) {
            arch::finish_copies();
        }
    }
}
