//! Numbers that one worker writes and the control socket reads.

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use strum::{EnumCount, VariantArray};
use switch::Dropped;

#[derive(Clone, Copy, strum::IntoStaticStr, VariantArray, EnumCount)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Count {
    /// These four are levels; the rest only grow.
    Warm,
    Sandboxes,
    Parked,
    Memory,
    Created,
    Started,
    Exited,
    Expired,
    Crashed,
    Evicted,
    Woken,
    SynCookies,
    CpuNs,
    GatewayNs,
    LatencySumNs,
    Preemptions,
    Overruns,
    DeadlinesMet,
    DeadlinesMissed,
    MessagesIn,
    MessagesOut,
    BytesIn,
    BytesOut,
}

/// A histogram of latencies has two buckets for each power of two, from 4 µs to 69 s.
const BUCKETS: usize = 48;
const FIRST_POWER: u32 = 12;

fn bucket_of(ns: u64) -> usize {
    let ns = ns.max(1 << FIRST_POWER);
    let power = ns.ilog2();
    (2 * (power - FIRST_POWER) as usize + (ns >> (power - 1) & 1) as usize).min(BUCKETS - 1)
}

fn end_of(bucket: usize) -> u64 {
    (3 + bucket as u64 % 2) << (FIRST_POWER - 1 + bucket as u32 / 2)
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Counters {
    counts: [AtomicU64; Count::COUNT],
    /// In pairs, like the next, because `Default` stops at 32.
    drops: [[AtomicU64; 2]; Dropped::COUNT.div_ceil(2)],
    latencies: [[AtomicU64; 2]; BUCKETS / 2],
}

/// With one writer, this needs no locked instruction.
fn bump(counter: &AtomicU64, by: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(by as u64), Relaxed);
}

impl Counters {
    pub(crate) fn add(&self, count: Count, by: usize) {
        bump(&self.counts[count as usize], by);
    }

    pub(crate) fn set(&self, count: Count, to: usize) {
        self.counts[count as usize].store(to as u64, Relaxed);
    }

    pub(crate) fn time(&self, latency_ns: u64, messages: usize) {
        self.add(Count::LatencySumNs, (latency_ns as usize).wrapping_mul(messages));
        bump(&self.latencies.as_flattened()[bucket_of(latency_ns)], messages);
    }

    /// Adds all of another's but its levels.
    pub(crate) fn absorb(&self, other: &Self) {
        fn growing(it: &Counters) -> impl Iterator<Item = &AtomicU64> {
            let counts = &it.counts[Count::Created as usize..];
            counts.iter().chain(it.drops.as_flattened()).chain(it.latencies.as_flattened())
        }
        growing(self)
            .zip(growing(other))
            .for_each(|(own, it)| bump(own, it.load(Relaxed) as usize));
    }

    pub(crate) fn drop(&self, reason: Dropped) {
        self.drop_many(reason, 1);
    }

    pub(crate) fn drop_many(&self, reason: Dropped, count: usize) {
        bump(&self.drops.as_flattened()[reason as usize], count);
    }
}

fn total(all: &[&Counters], counter: impl Fn(&Counters) -> &AtomicU64) -> u64 {
    all.iter().map(|each| counter(each).load(Relaxed)).fold(0, u64::wrapping_add)
}

pub(crate) fn count(all: &[&Counters], count: Count) -> u64 {
    total(all, |it| &it.counts[count as usize])
}

pub(crate) struct Drops<'a>(pub &'a [&'a Counters]);

impl Serialize for Drops<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let entry = |&reason: &Dropped| {
            (<&str>::from(reason), total(self.0, |it| &it.drops.as_flattened()[reason as usize]))
        };
        to.collect_map(Dropped::VARIANTS.iter().map(entry))
    }
}

/// All that these count together, as part of a row of the status.
pub(crate) struct Totals<'a>(pub Vec<&'a Counters>);

impl Serialize for Totals<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let (mut row, all) = (to.serialize_map(None)?, &self.0);
        for &each in Count::VARIANTS {
            row.serialize_entry(<&str>::from(each), &count(all, each))?;
        }
        row.serialize_entry("drops", &Drops(all))?;
        let buckets =
            (0..BUCKETS).map(|at| (end_of(at), total(all, |it| &it.latencies.as_flattened()[at])));
        let used = buckets.filter(|&(_, count)| count > 0);
        let latency: Value =
            used.map(|(end, count)| json!({"under_ns": end, "count": count})).collect();
        row.serialize_entry("latency", &latency)?;
        row.end()
    }
}

#[test]
fn a_latency_is_counted_under_the_first_end_above_it() {
    let mut rng = fastrand::Rng::with_seed(1);
    for ns in
        (0..10_000).map(|_| rng.u64(..1 << 36) >> rng.u32(..36)).chain((0..BUCKETS - 1).map(end_of))
    {
        assert_eq!(Some(bucket_of(ns)), (0..BUCKETS).find(|&bucket| ns < end_of(bucket)));
    }
}
