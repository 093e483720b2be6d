//! The outcome of a stretch of load.

use hdrhistogram::Histogram;
use serde_json::{Value, json};
use std::time::{Duration, Instant};

pub struct Statistics {
    pub start: Instant,
    pub lost: u64,
    /// Why the first was lost.
    pub problem: Option<String>,
    /// Time in which the generator had nothing to do. Near none means that it was the limit.
    pub idle: Duration,
    latencies: Histogram<u64>,
    /// The part of each latency that is the generator's own fault.
    lags: Histogram<u64>,
    last_answer: Instant,
}

/// Of nanoseconds up to an hour, each within 1%.
fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(3_600_000_000_000, 2).expect("these bounds are valid")
}

impl Default for Statistics {
    fn default() -> Self {
        let (latencies, lags, start) = (histogram(), histogram(), Instant::now());
        let idle = Duration::ZERO;
        Self { start, lost: 0, problem: None, idle, latencies, lags, last_answer: start }
    }
}

impl Statistics {
    pub fn answered(&mut self, due: Instant, now: Instant) {
        self.latencies.saturating_record((now - due).as_nanos() as u64);
        self.last_answer = now;
    }

    pub fn sent_late(&mut self, by: Duration) {
        self.lags.saturating_record(by.as_nanos() as u64);
    }

    pub fn lose(&mut self, why: impl FnOnce() -> String) {
        self.lost += 1;
        self.problem.get_or_insert_with(why);
    }

    /// `seconds` is how long it was meant to last.
    pub fn report(&self, seconds: f64) -> Value {
        let (all, seconds) =
            (&self.latencies, seconds.max((self.last_answer - self.start).as_secs_f64()));
        let buckets = all
            .iter_recorded()
            .map(|it| json!([all.median_equivalent(it.value_iterated_to()), it.count_at_value()]));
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
