//! What the load generators share.

pub mod crowd;
pub mod frames;

use serde_json::json;
use std::time::{Duration, Instant};

/// The outcome of a stretch of load.
pub struct Tally {
    pub start: Instant,
    latencies: Vec<Duration>,
    pub failed: usize,
    /// Time in which the generator had nothing to do. Near none means that it was the limit.
    pub idle: Duration,
}

impl Default for Tally {
    fn default() -> Self {
        let latencies = Vec::with_capacity(1 << 22);
        Self { start: Instant::now(), latencies, failed: 0, idle: Duration::ZERO }
    }
}

impl Tally {
    pub fn answered(&mut self, asked: Instant) {
        self.latencies.push(asked.elapsed());
    }

    /// Prints it as JSON. In the percentiles, a failure counts as endless, which is null.
    pub fn print(mut self) {
        let seconds = self.start.elapsed().as_secs_f64();
        self.latencies.sort_unstable();
        let microseconds = |fraction: f64| {
            let index = ((self.latencies.len() + self.failed) as f64 * fraction) as usize;
            self.latencies.get(index).map(|latency| latency.as_secs_f64() * 1e6)
        };
        let report = json!({
            "answered": self.latencies.len(),
            "failed": self.failed,
            "rate": self.latencies.len() as f64 / seconds,
            "median": microseconds(0.5),
            "p75": microseconds(0.75),
            "p99": microseconds(0.99),
            "idle": self.idle.as_secs_f64() / seconds,
        });
        println!("{report}");
    }
}
