//! Looks up the backends' names, so that no worker has to wait for that.

use crate::chain::Chain;
use crate::telemetry::log::{Entry, Log};
use std::time::Duration;

pub(crate) const EVERY: Duration = Duration::from_secs(30);

pub(crate) fn resolve(chain: &Chain, log: &Log) {
    for backend in &chain.backends {
        if let Err(error) = backend.resolve() {
            let message =
                format!("backend {}: cannot resolve {}: {error}", backend.name, backend.host);
            log.add(Entry::error(&chain.manifest), message.as_bytes(), &[]);
        }
    }
}
