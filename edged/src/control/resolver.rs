//! Looks up the host names of a chain's backends, so that no worker has to wait for DNS.
//!
//! This is done when a chain is loaded, and then periodically by a `Refresher`, which the
//! `resolver` thread in `background` drives.

use crate::chain::Chain;
use crate::telemetry::log::{Log, Origin};
use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

/// Refreshes each backend's addresses, and logs each failure.
pub(crate) fn resolve_backends(chain: &Chain, log: &Log) {
    for backend in &chain.backends {
        for (server, error) in backend.failover.resolve() {
            let message =
                format!("backend {}: cannot resolve {}: {error}", backend.name, server.host);
            log.error(Origin::chain(&chain.manifest), &message);
        }
    }
}

/// Resolves each tenant's backends on a `lookup` thread of its own, so that a tenant's slow names
/// delay no other tenant's. A tenant has at most one such thread, which ends with its lookups.
#[derive(Default)]
pub(crate) struct Refresher {
    /// By the tenant's index.
    threads: BTreeMap<u32, JoinHandle<()>>,
}

impl Refresher {
    /// Starts a round of lookups for these chains, and does not wait for it.
    pub(crate) fn refresh(&mut self, chains: Vec<Arc<Chain>>, log: &Arc<Log>) {
        let mut by_tenant: BTreeMap<u32, Vec<Arc<Chain>>> = BTreeMap::new();
        for chain in chains.into_iter().filter(|chain| !chain.backends.is_empty()) {
            by_tenant.entry(chain.tenant.index).or_default().push(chain);
        }
        for (tenant, chains) in by_tenant {
            // The references are weak, so that a version can be freed while it awaits its turn.
            let waiting: Vec<_> = chains.iter().map(Arc::downgrade).collect();
            let log_for_thread = log.clone();
            let started = self.start_unless_busy(tenant, move || {
                for chain in waiting.iter().filter_map(Weak::upgrade) {
                    resolve_backends(&chain, &log_for_thread);
                }
            });
            if let Err(error) = started {
                let message = format!("cannot start a thread to resolve the backends: {error}");
                for chain in &chains {
                    log.error(Origin::chain(&chain.manifest), &message);
                }
            }
        }
    }

    /// Runs `look_up` on a new thread. A tenant whose last thread is still running skips the round.
    fn start_unless_busy(
        &mut self,
        tenant: u32,
        look_up: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        self.threads.retain(|_, thread| !thread.is_finished());
        if let Entry::Vacant(entry) = self.threads.entry(tenant) {
            entry.insert(thread::Builder::new().name("lookup".into()).spawn(look_up)?);
        }
        Ok(())
    }
}

#[test]
fn a_stuck_lookup_delays_only_its_own_tenant_and_holds_one_thread() {
    use std::sync::mpsc::channel;
    use std::time::Duration;
    const SLOW: u32 = 0;
    const QUICK: u32 = 1;

    let mut refresher = Refresher::default();
    let (sender, finished) = channel();
    let report = |name: &'static str| {
        let sender = sender.clone();
        move || sender.send(name).unwrap()
    };
    let await_end = |refresher: &Refresher, tenant| {
        while refresher.threads.get(&tenant).is_some_and(|thread| !thread.is_finished()) {
            thread::yield_now();
        }
    };

    let (release, released) = channel();
    let stuck = move || released.recv_timeout(Duration::from_secs(30)).unwrap();
    refresher.start_unless_busy(SLOW, stuck).unwrap();
    for _ in 0..3 {
        refresher.start_unless_busy(SLOW, report("skipped")).unwrap();
        refresher.start_unless_busy(QUICK, report("quick")).unwrap();
        await_end(&refresher, QUICK);
    }
    release.send(()).unwrap();
    await_end(&refresher, SLOW);
    refresher.start_unless_busy(SLOW, report("slow")).unwrap();

    drop(sender);
    assert_eq!(finished.iter().collect::<Vec<_>>(), ["quick", "quick", "quick", "slow"]);
}
