//! The arrival times of the messages that instances have yet to finish. Deadlines count from these
//! times.
//!
//! The times are in the host's own memory. A guest can only say that it has finished a message, and
//! so give up that message's deadline for a later one.

use pool::list::{Links, List};
use slab::Slab;

/// One turn takes only messages that arrived within this long of the oldest, so that their
/// deadlines lie close together.
const BATCH_WINDOW_NS: u64 = 8_000_000;
/// The most `Stamp`s on one worker, not counting each instance's first. Past it, a message shares
/// the stamp of the message before it.
const MAX_STAMPS: usize = 1 << 18;

/// The arrival time of one or more consecutive messages.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub time_ns: u64,
    /// The position after the last of the messages, in the first group's inbox.
    end: u32,
    pub messages: u32,
}

/// The stamps of one instance's unfinished messages, oldest first.
#[derive(Default)]
pub struct Unfinished {
    /// Held inline, since most instances have no other.
    oldest: Option<Stamp>,
    /// In the worker's `ArrivalTimes`.
    later: List,
}

impl Unfinished {
    /// When the oldest unfinished message arrived.
    pub fn since_ns(&self) -> Option<u64> {
        self.oldest.map(|stamp| stamp.time_ns)
    }
}

/// The storage for the stamps of all of a worker's instances.
pub struct ArrivalTimes {
    stamps: Slab<Stamp>,
    links: Links,
}

impl Default for ArrivalTimes {
    fn default() -> Self {
        Self { stamps: Slab::with_capacity(MAX_STAMPS), links: Links::new(MAX_STAMPS) }
    }
}

impl ArrivalTimes {
    /// Records a message that ends at position `end` of the first inbox. In a chain without a
    /// deadline, messages that arrived at the same time share a stamp.
    pub fn add(&mut self, unfinished: &mut Unfinished, has_deadline: bool, time_ns: u64, end: u32) {
        let new = Stamp { time_ns, end, messages: 1 };
        let Some(oldest) = &mut unfinished.oldest else {
            unfinished.oldest = Some(new);
            return;
        };
        let is_full = self.stamps.len() == MAX_STAMPS;
        let newest = match self.links.last(unfinished.later) {
            Some(index) => &mut self.stamps[index as usize],
            None => oldest,
        };
        if is_full || (!has_deadline && newest.time_ns == time_ns) {
            newest.end = end;
            newest.messages = newest.messages.saturating_add(1);
        } else {
            self.links.push(&mut unfinished.later, self.stamps.insert(new) as u32);
        }
    }

    /// Takes the oldest stamp if `is_finished` is true of the inbox position at which it ends.
    pub fn pop_if(
        &mut self,
        unfinished: &mut Unfinished,
        is_finished: impl FnOnce(u32) -> bool,
    ) -> Option<Stamp> {
        let stamp = unfinished.oldest.take_if(|stamp| is_finished(stamp.end))?;
        let next = self.links.pop(&mut unfinished.later);
        unfinished.oldest = next.map(|index| self.stamps.remove(index as usize));
        Some(stamp)
    }

    /// The inbox position at which the next turn is to stop, or `None` if it may take every
    /// message.
    pub fn batch_end(&self, unfinished: &Unfinished) -> Option<u32> {
        let oldest = unfinished.oldest?;
        let mut end = oldest.end;
        for index in self.links.iter(unfinished.later) {
            let stamp = self.stamps[index as usize];
            if stamp.time_ns > oldest.time_ns + BATCH_WINDOW_NS {
                return Some(end);
            }
            end = stamp.end;
        }
        None
    }
}
