//! Counts what goes wrong between hosts by its cause, and logs it at a limited rate.

use crate::telemetry::log::Log;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;
use strum::{EnumCount, VariantArray};

/// In each period, a message is logged only once, and so are at most `MAX_MESSAGES` of one cause.
const PERIOD_NS: u64 = 10_000_000_000;
const MAX_MESSAGES: usize = 8;

/// `docs/forwarding.md` explains each.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr, VariantArray, EnumCount)]
#[strum(serialize_all = "snake_case")]
pub enum Failure {
    Unreachable,
    Handshake,
    HandshakeTimeout,
    HandshakesFull,
    Version,
    Protocol,
    LinkClosed,
    LinkSilent,
    CallTimeout,
    StreamLost,
    StreamsFull,
    Memory,
    PacketDropped,
}

pub struct Failures {
    log: Arc<Log>,
    counts: [u64; Failure::COUNT],
    /// What has been logged in this period.
    logged: [HashSet<String>; Failure::COUNT],
    period_end_ns: u64,
}

impl Failures {
    pub fn new(log: Arc<Log>) -> Self {
        Self { log, counts: Default::default(), logged: Default::default(), period_end_ns: 0 }
    }

    pub fn count(&mut self, failure: Failure) {
        self.counts[failure as usize] += 1;
    }

    /// Counts a failure, and returns its message if that is to be logged.
    fn admit(&mut self, failure: Failure, message: impl Display) -> Option<String> {
        self.count(failure);
        let now_ns = pool::clock::now_ns();
        if now_ns >= self.period_end_ns {
            self.period_end_ns = now_ns + PERIOD_NS;
            self.logged.iter_mut().for_each(HashSet::clear);
        }
        let logged = &mut self.logged[failure as usize];
        let message = (logged.len() < MAX_MESSAGES).then(|| message.to_string())?;
        logged.insert(message.clone()).then_some(message)
    }

    /// Reports a failure that only the operator may read of.
    pub fn report(&mut self, failure: Failure, message: impl Display) {
        if let Some(message) = self.admit(failure, message) {
            self.log.host_error(&message);
        }
    }

    /// Reports a failure in the log of `chain`, which is a `tenant/name`.
    pub fn report_for(&mut self, chain: &str, failure: Failure, message: impl Display) {
        if self.admit(failure, format_args!("{chain}: {message}")).is_some() {
            let (tenant, name) = chain.split_once('/').unwrap_or_default();
            self.log.error_by_name(tenant, name, &message.to_string());
        }
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        let names = Failure::VARIANTS.iter().map(|&failure| <&str>::from(failure).into());
        names.zip(self.counts).collect()
    }

    pub fn restore(&mut self, counts: &BTreeMap<String, u64>) {
        for (count, &failure) in self.counts.iter_mut().zip(Failure::VARIANTS) {
            *count = counts.get(<&str>::from(failure)).copied().unwrap_or(0);
        }
    }
}
