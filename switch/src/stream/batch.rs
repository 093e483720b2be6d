//! Holds the short writes of several turns, so that they leave together.
//!
//! A turn in a sandbox leaves the processor's caches cold, and a peer on the same machine goes back
//! to sleep between writes that are a turn apart. Writes in a row pay for both only once.

use super::Streams;
use mma::abi;

/// Longer data is written at once, since copying it would cost more than its batch saves.
const MAX_WRITE: usize = 4096;
const MAX_WRITES: usize = 64;

/// The default has no room, and only stands in while `send_batch` works through the real batch.
#[derive(Default)]
pub(super) struct Batch {
    /// Each write's stream and length, in order.
    writes: Vec<(u32, usize)>,
    data: Vec<u8>,
}

impl Batch {
    /// Reserves all that a batch can hold, so that a worker never allocates for one.
    pub(super) fn with_room() -> Self {
        let data = Vec::with_capacity(MAX_WRITES * MAX_WRITE);
        Self { writes: Vec::with_capacity(MAX_WRITES), data }
    }
}

impl Streams {
    /// Like `take` for data, but short data waits for `send_batch`, or for whatever else happens to
    /// its stream first. Returns whether it waits. The caller must call `send_batch` before `feed`.
    pub fn take_into_batch(&mut self, id: u32, data: &[u8]) -> bool {
        if data.len() > MAX_WRITE || self.pipe(id).is_some() {
            self.take(id, abi::EVENT_DATA, data);
            return false;
        }
        if self.batch.writes.len() == MAX_WRITES {
            self.send_batch();
        }
        self.all[id as usize].state.is_in_batch = true;
        self.batch.writes.push((id, data.len()));
        self.batch.data.extend(data);
        true
    }

    pub fn send_batch(&mut self) {
        let mut batch = std::mem::take(&mut self.batch);
        let mut rest = &batch.data[..];
        for (id, len) in batch.writes.drain(..) {
            let data;
            (data, rest) = rest.split_at(len);
            self.all[id as usize].state.is_in_batch = false;
            self.take(id, abi::EVENT_DATA, data);
        }
        batch.data.clear();
        self.batch = batch;
    }

    /// Keeps what happens to a stream in order.
    pub(super) fn send_batch_of(&mut self, id: u32) {
        if self.all[id as usize].state.is_in_batch {
            self.send_batch();
        }
    }
}
