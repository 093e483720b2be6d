//! The services that a guest reaches by a *host call*: one message to the host, which gets exactly
//! one answer. A chain's manifest grants each service to one group.
//!
//! | Service | What the host keeps | Answered |
//! | --- | --- | --- |
//! | `ledger` | The durable counters of `caplets`, in the module `ledger` | At once |
//! | `sign` | The private keys of `tls` | At once for a quick key, and otherwise by `signer` |
//! | `tickets` | The keys that seal the session tickets of `tls` | At once |
//! | `storage` | Each key's sorted map, in the module `storage` | By that module's threads |
//!
//! `abi.h` lists the calls, and `datapath::shard::host_calls` takes them from guests. A service
//! whose work could block, allocate or take long does that work on a thread of its own, to which
//! the worker passes a `call::Call`.

pub(crate) mod call;
pub(crate) mod signer;
pub(crate) mod tls;

use crate::bundle::manifest::{Group, Manifest, Service};
use crate::bundle::settings::Secrets;
use crate::ledger::Ledger;
use crate::tenancy::tenant::Tenant;
use anyhow::Result;
use std::path::Path;
use std::sync::Arc;
use tls::{TicketSecret, Tls};

/// A service, and the index of the one group that may call it.
pub(crate) struct Granted<T> {
    pub group: usize,
    pub service: T,
}

/// The services of one version of a chain.
pub(crate) struct Services {
    pub ledger: Option<Granted<Ledger>>,
    pub tls: Option<Granted<Arc<Tls>>>,
}

/// Returns the service, if there is one and `group` may call it.
pub(crate) fn granted_to<T>(granted: &Option<Granted<T>>, group: usize) -> Option<&T> {
    granted.as_ref().filter(|granted| granted.group == group).map(|granted| &granted.service)
}

impl Services {
    /// Opens the services that the manifest grants. Whatever a service keeps from the guests is
    /// taken out of their settings in `manifest`, so this must come before the groups' inits.
    /// Without the folder `ledgers`, the chain gets no ledger.
    pub(crate) fn open(
        manifest: &mut Manifest,
        secrets: &mut Secrets,
        ticket_secret: &TicketSecret,
        tenant: &Arc<Tenant>,
        ledgers: Option<&Path>,
    ) -> Result<Self> {
        let mut services = Self { ledger: None, tls: None };
        if let Some(group) = manifest.group_with(Service::Sign) {
            let tls = Tls::take_keys(manifest, group, secrets, ticket_secret)?;
            services.tls = Some(Granted { group, service: Arc::new(tls) });
        }
        if let Some((group, root)) = ledger_group(manifest).zip(ledgers) {
            let service = Ledger::open(root, tenant, &manifest.name)?;
            services.ledger = Some(Granted { group, service });
        }
        Ok(services)
    }

    pub(crate) fn needs_signer(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.service.has_slow_key())
    }
}

/// The group that may use the ledger. A bundle of the first interface version has no grants, and
/// its ledger goes to the first group whose only stage is the built-in `caplets`.
fn ledger_group(manifest: &Manifest) -> Option<usize> {
    if manifest.has_host_calls() {
        return manifest.group_with(Service::Ledger);
    }
    manifest.groups.iter().position(Group::is_caplets_alone)
}
