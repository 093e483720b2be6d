//! The counters and latency histograms behind `edgectl status` and the metrics.
//!
//! Each `Counters` has one writer, normally a worker, so the methods that write neither allocate
//! nor block. The control socket's threads add up many of them with `sum`, `Drops` and `Totals`.

mod saved;

pub(crate) use saved::{Names, Saved};

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use strum::{EnumCount, VariantArray};
use switch::Dropped;

/// What is counted for a chain. Each name, in snake case, is a key in the status.
#[derive(Clone, Copy, strum::IntoStaticStr, VariantArray, EnumCount)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Count {
    // Gauges, which are written with `set`.
    /// Spare instances that are ready in the warm pool.
    Warm,
    /// Sandboxes, both spare and in use.
    Sandboxes,
    /// Instances that are parked.
    Parked,
    /// Bytes in use, without the chain's images.
    Memory,

    // Counters, which only grow, and are written with `add`. `FIRST_COUNTER` names the first.
    /// Sandboxes that were made.
    Created,
    /// Instances that started. The next four count the ways in which they ended.
    Started,
    Exited,
    Expired,
    Crashed,
    Evicted,
    /// Instances that have come from another host, and that have gone to one.
    MovedIn,
    MovedOut,
    /// Clients' TCP connections that were open when their instance crashed.
    CrashedConnections,
    /// Times that a parked instance was put back into sandboxes.
    Woken,
    /// TCP SYNs that were answered with a cookie.
    SynCookies,
    /// TLS handshakes that the host signed, and that it resumed from a ticket.
    TlsSignatures,
    TlsResumptions,
    /// Reads of `storage`, transactions that were stored, the syncs that they shared, and calls
    /// that failed.
    StorageReads,
    StorageWrites,
    StorageCommits,
    StorageFailures,
    /// Attempts to connect to a backend's address that failed, even if another address then worked.
    ConnectFailures,
    /// Time spent on instances' turns, and on starting, parking, waking and resetting them; and
    /// by other threads on answering their host calls.
    CpuNs,
    /// The chain's part of the time that the gateway spent on receiving and sending.
    GatewayNs,
    /// The sum of the latencies in the histogram.
    LatencySumNs,
    Preemptions,
    /// Times that an instance went to the scheduler's background class for staying busy too long.
    Overruns,
    DeadlinesMet,
    DeadlinesMissed,
    MessagesIn,
    MessagesOut,
    BytesIn,
    BytesOut,
    /// HTTP responses, by the class of their status.
    #[strum(serialize = "responses_1xx")]
    Responses1xx,
    #[strum(serialize = "responses_2xx")]
    Responses2xx,
    #[strum(serialize = "responses_3xx")]
    Responses3xx,
    #[strum(serialize = "responses_4xx")]
    Responses4xx,
    #[strum(serialize = "responses_5xx")]
    Responses5xx,
    /// Requests that ended before their response began. `Responses4xx` counts them too.
    AbandonedRequests,
    /// Lines that were written to the access log, and lines that could not be.
    AccessLines,
    AccessLinesLost,
}

impl Count {
    pub(crate) const RESPONSES: [Self; 5] = [
        Self::Responses1xx,
        Self::Responses2xx,
        Self::Responses3xx,
        Self::Responses4xx,
        Self::Responses5xx,
    ];

    /// The counter for a response with this HTTP status. A status outside 100 to 599 counts as a
    /// server's error, which is how RFC 9110 tells clients to treat it.
    pub(crate) fn of_status(status: u16) -> Self {
        match status / 100 {
            1 => Self::Responses1xx,
            2 => Self::Responses2xx,
            3 => Self::Responses3xx,
            4 => Self::Responses4xx,
            _ => Self::Responses5xx,
        }
    }
}

/// The variants before this are gauges.
const FIRST_COUNTER: Count = Count::Created;

/// The latency histogram has two buckets for each power of two, from 2^12 ns (4 µs) to 2^36 ns (69
/// s). The first and the last bucket also take the latencies outside that range.
const BUCKETS: usize = 48;
const FIRST_POWER: u32 = 12;

fn bucket_of(ns: u64) -> usize {
    let ns = ns.max(1 << FIRST_POWER);
    let power = ns.ilog2();
    // The bit after the highest says in which half of the range 2^power..2^(power + 1) the value
    // is.
    let half = (ns >> (power - 1)) & 1;
    let bucket = 2 * (power - FIRST_POWER) as usize + half as usize;
    bucket.min(BUCKETS - 1)
}

/// The bucket's exclusive upper bound, in nanoseconds.
fn end_of(bucket: usize) -> u64 {
    let power_of_two: u64 = 1 << (FIRST_POWER + bucket as u32 / 2);
    if bucket.is_multiple_of(2) { power_of_two + power_of_two / 2 } else { 2 * power_of_two }
}

/// One writer's counts. The alignment keeps two workers' counters out of the same cache line.
#[repr(align(64))]
pub(crate) struct Counters {
    counts: [AtomicU64; Count::COUNT],
    /// By the reason for the drop.
    drops: [AtomicU64; Dropped::COUNT],
    /// Messages, by the bucket of their latency.
    latencies: [AtomicU64; BUCKETS],
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            counts: [const { AtomicU64::new(0) }; Count::COUNT],
            drops: [const { AtomicU64::new(0) }; Dropped::COUNT],
            latencies: [const { AtomicU64::new(0) }; BUCKETS],
        }
    }
}

/// Adds with a load and a store. A counter has one writer, so it needs no locked instruction.
fn increase(counter: &AtomicU64, by: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(by as u64), Relaxed);
}

impl Counters {
    pub(crate) fn add(&self, count: Count, by: usize) {
        increase(&self.counts[count as usize], by);
    }

    pub(crate) fn get(&self, count: Count) -> u64 {
        self.counts[count as usize].load(Relaxed)
    }

    pub(crate) fn set(&self, count: Count, to: usize) {
        self.counts[count as usize].store(to as u64, Relaxed);
    }

    /// Records that this many messages each had this latency.
    pub(crate) fn record_latency(&self, latency_ns: u64, messages: usize) {
        self.add(Count::LatencySumNs, (latency_ns as usize).wrapping_mul(messages));
        increase(&self.latencies[bucket_of(latency_ns)], messages);
    }

    /// Counts one dropped message.
    pub(crate) fn count_drop(&self, reason: Dropped) {
        self.count_drops(reason, 1);
    }

    pub(crate) fn count_drops(&self, reason: Dropped, count: usize) {
        increase(&self.drops[reason as usize], count);
    }

    /// Adds everything in `other` except its gauges, so that totals outlast a version that has
    /// ended.
    pub(crate) fn absorb(&self, other: &Self) {
        for (own, theirs) in self.without_gauges().zip(other.without_gauges()) {
            increase(own, theirs.load(Relaxed) as usize);
        }
    }

    fn without_gauges(&self) -> impl Iterator<Item = &AtomicU64> {
        self.counts[FIRST_COUNTER as usize..].iter().chain(&self.drops).chain(&self.latencies)
    }
}

/// Adds up the value that `select` picks from each of `all`.
fn sum_by(all: &[&Counters], select: impl Fn(&Counters) -> &AtomicU64) -> u64 {
    all.iter().map(|counters| select(counters).load(Relaxed)).fold(0, u64::wrapping_add)
}

pub(crate) fn sum(all: &[&Counters], count: Count) -> u64 {
    sum_by(all, |counters| &counters.counts[count as usize])
}

/// Serializes as a map from each reason for a drop to its sum over these counters.
pub(crate) struct Drops<'a>(pub &'a [&'a Counters]);

impl Serialize for Drops<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(Dropped::VARIANTS.iter().map(|&reason| {
            (<&str>::from(reason), sum_by(self.0, |counters| &counters.drops[reason as usize]))
        }))
    }
}

/// Serializes as a map with the sums over these counters: a key for each `Count`, then `drops`,
/// then `latency`, which lists the histogram's buckets that are not empty.
pub(crate) struct Totals<'a>(pub Vec<&'a Counters>);

impl Serialize for Totals<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let all = &self.0;
        let mut map = serializer.serialize_map(None)?;
        for &count in Count::VARIANTS {
            map.serialize_entry(<&str>::from(count), &sum(all, count))?;
        }
        map.serialize_entry("drops", &Drops(all))?;
        let mut latency: Vec<Value> = Vec::new();
        for bucket in 0..BUCKETS {
            let count = sum_by(all, |counters| &counters.latencies[bucket]);
            if count > 0 {
                latency.push(json!({"under_ns": end_of(bucket), "count": count}));
            }
        }
        map.serialize_entry("latency", &latency)?;
        map.end()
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
