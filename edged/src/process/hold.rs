//! Makes threads wait until something may be used, such as a file that an older daemon still writes.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long a request waits for what an older daemon has yet to hand over.
const PATIENCE: Duration = Duration::from_secs(10);

/// It starts lifted. A worker must not use it.
#[derive(Default)]
pub(crate) struct Hold {
    is_placed: Mutex<bool>,
    lifted: Condvar,
}

impl Hold {
    pub(crate) const fn new() -> Self {
        Self { is_placed: Mutex::new(false), lifted: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, bool> {
        self.is_placed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Blocks while a thread has the result of `pass`.
    pub(crate) fn place(&self) {
        *self.lock() = true;
    }

    pub(crate) fn lift(&self) {
        *self.lock() = false;
        self.lifted.notify_all();
    }

    pub(crate) fn is_placed(&self) -> bool {
        *self.lock()
    }

    /// Waits until the hold is lifted. It cannot be placed again until the result is dropped.
    pub(crate) fn pass(&self) -> MutexGuard<'_, bool> {
        let passed = self.lifted.wait_while(self.lock(), |is_placed| *is_placed);
        passed.unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a bounded time. Returns whether the hold is lifted.
    pub(crate) fn await_lifted(&self) -> bool {
        self.await_lifted_within(PATIENCE)
    }

    pub(crate) fn await_lifted_within(&self, timeout: Duration) -> bool {
        let waited = self.lifted.wait_timeout_while(self.lock(), timeout, |is_placed| *is_placed);
        !*waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
