//! The bodies of the two control threads that do periodic work: `reaper` and `resolver`.

use crate::control::resolver::Refresher;
use crate::control::state::Control;
use crate::process::settings;
use std::sync::PoisonError;
use std::thread;
use std::time::Duration;

/// How often the reaper looks at the versions while any is draining or ending, and while none is.
const BUSY_REAP_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_REAP_INTERVAL: Duration = Duration::from_secs(30);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(30);

/// Frees the versions of chains that have been retired (replaced or removed), as their clients
/// leave.
pub(crate) fn reap_forever(control: &Control) {
    let mut registry = control.registry();
    loop {
        // A failure leaves the versions as they were, so the next pass tries again.
        let has_more_to_do = registry.reap().unwrap_or(true);
        let interval = if has_more_to_do {
            BUSY_REAP_INTERVAL
        } else {
            settings::return_free_memory();
            IDLE_REAP_INTERVAL
        };
        // Waiting releases the registry's lock.
        let waited = control.version_retired.wait_timeout(registry, interval);
        (registry, _) = waited.unwrap_or_else(PoisonError::into_inner);
    }
}

/// Keeps the addresses of the backends fresh, for every version that serves clients.
pub(crate) fn resolve_forever(control: &Control) {
    let mut refresher = Refresher::default();
    loop {
        thread::sleep(RESOLVE_INTERVAL);
        let chains = control.registry().live_versions();
        refresher.refresh(chains, &control.loader.log);
    }
}
