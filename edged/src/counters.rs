//! Numbers that one worker writes and the control socket reads.

use serde_json::{Map, Value};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use strum::{EnumCount, VariantArray};
use switch::Dropped;

#[derive(Clone, Copy, strum::IntoStaticStr, VariantArray, EnumCount)]
#[strum(serialize_all = "snake_case")]
pub enum Count {
    /// These two are levels; the rest only grow.
    Warm,
    Sandboxes,
    Created,
    Started,
    Exited,
    Expired,
    Crashed,
    Preemptions,
    MessagesIn,
    MessagesOut,
    BytesIn,
    BytesOut,
}

#[derive(Default)]
#[repr(align(64))]
pub struct Counters {
    counts: [AtomicU64; Count::COUNT],
    drops: [AtomicU64; Dropped::COUNT],
}

/// With one writer, this needs no locked instruction.
fn bump(counter: &AtomicU64, by: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(by as u64), Relaxed);
}

impl Counters {
    pub fn add(&self, count: Count, by: usize) {
        bump(&self.counts[count as usize], by);
    }

    pub fn set(&self, count: Count, to: usize) {
        self.counts[count as usize].store(to as u64, Relaxed);
    }

    pub fn drop(&self, reason: Dropped) {
        self.drop_many(reason, 1);
    }

    pub fn drop_many(&self, reason: Dropped, count: usize) {
        bump(&self.drops[reason as usize], count);
    }
}

fn totals<T: Copy + Into<&'static str>>(
    names: &[T],
    workers: &[Counters],
    part: fn(&Counters) -> &[AtomicU64],
) -> Map<String, Value> {
    let total = |index: usize| {
        workers.iter().map(|worker| part(worker)[index].load(Relaxed)).fold(0, u64::wrapping_add)
    };
    names
        .iter()
        .enumerate()
        .map(|(index, &name)| (name.into().to_owned(), total(index).into()))
        .collect()
}

pub fn total_counts(workers: &[Counters]) -> Map<String, Value> {
    totals(Count::VARIANTS, workers, |worker| &worker.counts)
}

pub fn total_drops(workers: &[Counters]) -> Map<String, Value> {
    totals(Dropped::VARIANTS, workers, |worker| &worker.drops)
}
