//! The latencies and losses of a run, and their report as JSON. The benchmarks' own generators use
//! this too, so that `edgectl` reads all reports the same way.

use hdrhistogram::Histogram;
use serde_json::{Value, json};
use std::time::{Duration, Instant};

/// A histogram holds times of up to an hour, each to within 1%.
const MAX_RECORDED_NS: u64 = 3_600_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 2;

pub struct Statistics {
    pub start: Instant,
    /// How many requests got no correct reply in time.
    pub lost: u64,
    /// Why the first of those requests was lost.
    pub problem: Option<String>,
    /// The time in which the generator had nothing to do. If that is almost none, the generator
    /// limited the rate, and not the server.
    pub idle: Duration,
    /// In nanoseconds, from when each request was due until its reply.
    latencies: Histogram<u64>,
    /// In nanoseconds, how late the generator sent each request through its own fault.
    lags: Histogram<u64>,
    last_answer: Instant,
}

fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(MAX_RECORDED_NS, SIGNIFICANT_DIGITS).expect("these bounds are valid")
}

impl Default for Statistics {
    /// Starts the clock, once the histograms have been allocated.
    fn default() -> Self {
        let (latencies, lags) = (histogram(), histogram());
        let start = Instant::now();
        let idle = Duration::ZERO;
        Self { start, lost: 0, problem: None, idle, latencies, lags, last_answer: start }
    }
}

impl Statistics {
    /// Records a reply, at `now`, to a request that was due at `due`.
    pub fn answered(&mut self, due: Instant, now: Instant) {
        self.latencies.saturating_record((now - due).as_nanos() as u64);
        self.last_answer = now;
    }

    /// Records the generator's own lag in sending a request.
    pub fn sent_late(&mut self, by: Duration) {
        self.lags.saturating_record(by.as_nanos() as u64);
    }

    /// Records a lost request. `reason` is called only for the first.
    pub fn lose(&mut self, reason: impl FnOnce() -> String) {
        self.lost += 1;
        self.problem.get_or_insert_with(reason);
    }

    /// Returns the report. Its duration is `planned_seconds`, or the time until the last reply if
    /// that is longer. Its histogram has a `[latency in ns, count]` for each bucket that is in use.
    pub fn report(&self, planned_seconds: f64) -> Value {
        let seconds = planned_seconds.max((self.last_answer - self.start).as_secs_f64());
        let buckets = self.latencies.iter_recorded().map(|bucket| {
            let latency_ns = self.latencies.median_equivalent(bucket.value_iterated_to());
            json!([latency_ns, bucket.count_at_value()])
        });
        json!({
            "seconds": seconds,
            "histogram": buckets.collect::<Value>(),
            "lost": self.lost,
            "problem": self.problem,
            "idle_seconds": self.idle.as_secs_f64(),
            "lag_p99_ns": self.lags.value_at_quantile(0.99),
        })
    }
}
