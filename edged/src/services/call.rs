//! A host call that another thread answers, and the queue by which it returns to its worker.
//!
//! A shard makes all of its `Call`s in advance, and they only move between queues that have room
//! for them all. So neither side allocates, and no push can fail.

use crossbeam_queue::ArrayQueue;
use mma::abi;
use std::sync::Arc;

/// Why a call was not carried out. Each becomes an `ABI_ANSWER_` status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Failure {
    /// The call is malformed, or the guest may not make it. An honest guest never gets this.
    Refused,
    /// The host has no room for the call now, and the guest may make it again.
    Busy,
    /// The call was in order, and the answer is no.
    Failed,
    /// A write would pass a limit of `storage`, or the disk is full.
    Full,
}

/// The status of an answer, for its header.
pub(crate) fn status<T>(result: &Result<T, Failure>) -> u8 {
    let status = match result {
        Ok(_) => abi::ANSWER_OK,
        Err(Failure::Refused) => abi::ANSWER_REFUSED,
        Err(Failure::Busy) => abi::ANSWER_BUSY,
        Err(Failure::Failed) => abi::ANSWER_FAILED,
        Err(Failure::Full) => abi::ANSWER_FULL,
    };
    status as u8
}

/// A number of a shard's calls, and the bytes that each one's body holds.
#[derive(Clone, Copy)]
pub(crate) struct Buffers {
    pub count: usize,
    /// At most `abi::MAX_LEN`.
    pub size: usize,
}

impl Buffers {
    /// The bytes that the calls take, with their places in the queues.
    pub(crate) fn memory(&self) -> usize {
        const QUEUES: usize = 4;
        self.count * (self.size + QUEUES * size_of::<Call>())
    }
}

/// It does not say who called. The shard knows that by `index`, and forgets it if the caller ends.
pub(crate) struct Call {
    pub index: usize,
    /// One of the `CALL_` constants.
    pub kind: u8,
    /// The request, and then the answer. It must not grow past its capacity.
    pub body: Vec<u8>,
    /// An answer that did not fit in `body`. The worker gives it back to the service to be freed.
    pub long_answer: Option<Vec<u8>>,
    pub result: Result<(), Failure>,
    /// The processor time that the answer took, which the shard charges to its tenant.
    pub cost_ns: u64,
    /// For the counters of `storage`: whether the call has ended a transaction that is now on the
    /// disk, and how many commits the store has made since its last answer.
    pub is_stored: bool,
    pub commits: u64,
}

impl Call {
    pub(crate) fn new(index: usize, body_size: usize) -> Self {
        Self {
            index,
            kind: 0,
            body: Vec::with_capacity(body_size),
            long_answer: None,
            result: Ok(()),
            cost_ns: 0,
            is_stored: false,
            commits: 0,
        }
    }

    pub(crate) fn answer(&self) -> &[u8] {
        self.long_answer.as_ref().unwrap_or(&self.body)
    }
}

/// Makes a worker look at its shards' `Answers`.
pub(crate) type Wake = Box<dyn Fn() + Send + Sync>;

/// One shard's calls that have been answered.
pub(crate) struct Answers {
    queue: ArrayQueue<Call>,
    wake: Wake,
}

impl Answers {
    pub(crate) fn new(calls: usize, wake: Wake) -> Arc<Self> {
        Arc::new(Self { queue: ArrayQueue::new(calls.max(1)), wake })
    }

    pub(crate) fn push(&self, call: Call) {
        self.push_without_waking(call);
        self.wake();
    }

    /// For a batch of answers, which `wake` must follow.
    pub(crate) fn push_without_waking(&self, call: Call) {
        let _ = self.queue.push(call);
    }

    pub(crate) fn wake(&self) {
        (self.wake)();
    }

    pub(crate) fn pop(&self) -> Option<Call> {
        self.queue.pop()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}
