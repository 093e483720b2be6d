//! How the far end of a pipe tells a worker that one of the worker's own ends has news.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const BITS: usize = u64::BITS as usize;

/// A set of numbers, which any thread may add to without waiting, and one worker empties.
pub struct Doorbell {
    words: Box<[AtomicU64]>,
    /// A bit for each of `words` that may not be zero.
    summary: Box<[AtomicU64]>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Doorbell {
    /// Makes a doorbell for the numbers below `capacity`. `wake` is called after each ring, and is to
    /// wake the worker if it is asleep.
    pub fn new(capacity: usize, wake: Box<dyn Fn() + Send + Sync>) -> Self {
        let zeros = |count| (0..count).map(|_| AtomicU64::new(0)).collect();
        let words = capacity.div_ceil(BITS);
        Self { words: zeros(words), summary: zeros(words.div_ceil(BITS)), wake }
    }

    pub(crate) fn ring(&self, number: u32) {
        let word = number as usize / BITS;
        self.words[word].fetch_or(1 << (number as usize % BITS), SeqCst);
        self.summary[word / BITS].fetch_or(1 << (word % BITS), SeqCst);
        (self.wake)();
    }

    /// Wakes the worker for something other than a pipe.
    pub fn wake(&self) {
        (self.wake)();
    }

    pub fn has_rung(&self) -> bool {
        self.summary.iter().any(|word| word.load(SeqCst) != 0)
    }

    /// Takes each number that has been rung since the last call.
    pub fn answer(&self, mut take: impl FnMut(u32)) {
        for (index, summary) in self.summary.iter().enumerate() {
            for word in take_bits(summary).map(|bit| index * BITS + bit) {
                take_bits(&self.words[word]).for_each(|bit| take((word * BITS + bit) as u32));
            }
        }
    }
}

/// Clears a word, and yields the positions of the bits that were set.
fn take_bits(word: &AtomicU64) -> impl Iterator<Item = usize> {
    let mut bits = if word.load(SeqCst) == 0 { 0 } else { word.swap(0, SeqCst) };
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}
