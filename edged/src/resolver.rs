//! Looks up the backends' names, so that no worker has to wait for that.

use crate::chain::Chain;
use crate::log::{Entry, Log};
use std::{io, net::IpAddr, sync::Arc, thread, time::Duration};

const EVERY: Duration = Duration::from_secs(30);

fn resolve_all(chains: &[Arc<Chain>], log: &Log) {
    for chain in chains {
        for backend in &chain.backends {
            if let Err(error) = backend.resolve() {
                let entry =
                    Entry { level: "error", manifest: &chain.manifest, stage: None, client: None };
                let message =
                    format!("backend {}: cannot resolve {}: {error}", backend.name, backend.host);
                log.add(entry, message.as_bytes(), &[]);
            }
        }
    }
}

/// Returns after the first round.
pub fn start(chains: Arc<[Arc<Chain>]>, log: Arc<Log>) -> io::Result<()> {
    resolve_all(&chains, &log);
    if chains
        .iter()
        .flat_map(|chain| &chain.backends)
        .any(|backend| backend.host.parse::<IpAddr>().is_err())
    {
        thread::Builder::new().name("resolver".into()).spawn(move || {
            loop {
                thread::sleep(EVERY);
                resolve_all(&chains, &log);
            }
        })?;
    }
    Ok(())
}
