//! A shard's way into the log and the flow statistics, with the rate limits on each.

use super::scope::Scope;
use crate::datapath::context::WorkerContext;
use crate::telemetry::flow_statistics::FlowSample;
use crate::telemetry::log_queue::{Event, LogRecord};
use crate::tenancy::rate::RateLimit;
use std::net::IpAddr;
use switch::Dropped;

/// The limit on log lines, and separately on crash reports. The tenant's quota applies as well.
const RECORDS_PER_SECOND: u64 = 100;
const RECORDS_BURST: u64 = 500;
const SAMPLES_PER_SECOND: u64 = 100_000;
const SAMPLES_BURST: u64 = 8192;

/// Whom a log record is about.
#[derive(Clone, Copy)]
pub struct Origin {
    pub group: usize,
    pub client: Option<IpAddr>,
}

/// Each method returns `Dropped::LogLimit` if a rate limit or a full queue made it drop the record.
pub struct ShardLog {
    scope: Scope,
    lines: RateLimit,
    crashes: RateLimit,
    /// One limit for each group, so that a tenant's group cannot use up the limit of a group that
    /// the operator added.
    flow_samples: Vec<RateLimit>,
}

impl ShardLog {
    pub fn new(scope: Scope) -> Self {
        let groups = 0..scope.chain.templates.len();
        Self {
            scope,
            lines: RateLimit::new(RECORDS_PER_SECOND, RECORDS_BURST),
            crashes: RateLimit::new(RECORDS_PER_SECOND, RECORDS_BURST),
            flow_samples: groups
                .map(|_| RateLimit::new(SAMPLES_PER_SECOND, SAMPLES_BURST))
                .collect(),
        }
    }

    pub fn line(
        &self,
        origin: Origin,
        event: Event,
        context: &WorkerContext,
    ) -> Result<(), Dropped> {
        let now_ns = context.now_ns;
        if !(self.lines.allow(now_ns) && self.scope.chain.tenant.allows_log_line(now_ns)) {
            return Err(Dropped::LogLimit);
        }
        self.push(origin, event, context)
    }

    /// `report` may read the guest's stack, so it is called only if the limits allow the record.
    pub fn crash(
        &self,
        origin: Origin,
        report: impl FnOnce() -> Event,
        context: &WorkerContext,
    ) -> Result<(), Dropped> {
        let now_ns = context.now_ns;
        if !(self.crashes.allow(now_ns) && self.scope.chain.tenant.allows_crash_report(now_ns)) {
            return Err(Dropped::LogLimit);
        }
        self.push(origin, report(), context)
    }

    pub fn flow_sample(&self, sample: FlowSample, context: &WorkerContext) -> Result<(), Dropped> {
        let is_allowed = self.flow_samples[sample.group].allow(context.now_ns);
        if is_allowed && context.telemetry.log_queue.push_flow_sample(sample) {
            Ok(())
        } else {
            Err(Dropped::LogLimit)
        }
    }

    fn push(&self, origin: Origin, event: Event, context: &WorkerContext) -> Result<(), Dropped> {
        let Origin { group, client } = origin;
        let record = LogRecord { slot: self.scope.slot, group, client, event };
        if context.telemetry.log_queue.push(record) { Ok(()) } else { Err(Dropped::LogLimit) }
    }
}
