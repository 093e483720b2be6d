//! A worker's timers: at most one for each instance, and one for each shard's maintenance.

use crate::datapath::instances::InstanceId;
use hashbrown::DefaultHashBuilder;
use pool::pipeline::NEVER;
use priority_queue::PriorityQueue;
use std::cmp::Reverse;

/// Names an instance within its worker: in the scheduler, the timers and epoll.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle {
    /// The index of the instance's shard in the worker's table of shards.
    pub slot: usize,
    pub instance: InstanceId,
}

impl Handle {
    const MAINTENANCE: InstanceId = InstanceId::MAX;

    /// The handle of a shard's maintenance timer, which names no instance.
    pub fn for_maintenance(slot: usize) -> Self {
        Self { slot, instance: Self::MAINTENANCE }
    }

    pub fn is_for_maintenance(self) -> bool {
        self.instance == Self::MAINTENANCE
    }

    /// The handle as an epoll token. The tokens below 2^32 are the gateway's and the TCP sockets',
    /// so one is added to the slot to keep slot 0 clear of them.
    pub(super) fn token(self) -> u64 {
        (self.slot as u64 + 1) << 32 | u64::from(self.instance)
    }

    pub fn from_token(token: u64) -> Option<Self> {
        let slot = (token >> 32).checked_sub(1)?;
        Some(Self { slot: slot as usize, instance: token as InstanceId })
    }
}

pub struct Timers(PriorityQueue<Handle, Reverse<u64>, DefaultHashBuilder>);

impl Timers {
    pub fn new(capacity: usize) -> Self {
        // A hash table that stays at most half full never has to grow, and so never allocates.
        Self(PriorityQueue::with_capacity_and_default_hasher(2 * capacity + 2))
    }

    /// Sets or moves the handle's timer. A time of `NEVER` cancels it.
    pub fn set(&mut self, handle: Handle, due_ns: u64) {
        if due_ns == NEVER {
            self.cancel(handle);
        } else {
            self.0.push(handle, Reverse(due_ns));
        }
    }

    pub fn cancel(&mut self, handle: Handle) {
        self.0.remove(&handle);
    }

    pub fn next_due_ns(&self) -> Option<u64> {
        self.0.peek().map(|(_, &Reverse(due_ns))| due_ns)
    }

    /// Takes the earliest timer, if it is due.
    pub fn pop_due(&mut self, now_ns: u64) -> Option<Handle> {
        let (handle, _) = self.0.pop_if(|_, &mut Reverse(due_ns)| due_ns <= now_ns)?;
        Some(handle)
    }
}
