//! The steps of a host's start that two modules share: `serve`, which runs the daemon, and
//! `offline`, which runs a replay or a benchmark. In order, they are `Host::make_loader`,
//! `Host::open_bundles`, `Host::assemble` and, once the workers run, `start_chains`.

use super::Host;
use crate::bundle::Bundle;
use crate::bundle::settings::Secrets;
use crate::chain::{Chain, Options};
use crate::control::claims::{self, Audience, Claimant};
use crate::control::listeners::Listeners;
use crate::control::loader::Loader;
use crate::control::mode::Mode;
use crate::control::registry::ChainRegistry;
use crate::control::state::Control;
use crate::control::steering::{Change, Occasion};
use crate::control::threads::{PreparedWorkers, WorkerThreads};
use crate::datapath::worker::{SharedState, TableSizes, Worker};
use crate::peers::Peers;
use crate::process::stderr;
use crate::storage::Stores;
use crate::telemetry::access_log::AccessLogs;
use crate::telemetry::counters::Counters;
use crate::telemetry::log::Log;
use crate::telemetry::log_queue::LogQueue;
use crate::tenancy::tenant::Tenants;
use anyhow::Result;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex};
use switch::Gateway;
use switch::tap::Taps;

/// A host's side of the network, already open.
pub(super) struct Network {
    pub listeners: Listeners,
    /// One for each worker.
    pub gateways: Vec<Box<dyn Gateway>>,
    /// Where the workers copy traffic for `edgectl capture`.
    pub taps: Arc<Taps>,
}

/// A host whose workers have not started.
pub(super) struct Assembly {
    pub control: Arc<Control>,
    pub threads: WorkerThreads,
    pub workers: Vec<Worker>,
    pub log_queue: LogQueue,
    /// The chains to start with. They are loaded, but not yet in the chain registry.
    pub chains: Vec<Chain>,
}

impl Host {
    /// Moves the quotas and the operator's bundles into a loader.
    pub(super) fn make_loader(&mut self, mode: &Mode, workers: usize) -> Loader {
        let log = Arc::<Log>::default();
        let open_stores = if self.takes_over { Stores::deferred } else { Stores::new };
        Loader {
            options: Options {
                isolation: self.isolation,
                sockets: mode.is_sockets(),
                cache: self.cache.clone(),
                ledgers: self.ledgers.clone(),
                stores: self.storage.clone().map(|folder| open_stores(folder, log.clone())),
                key_spaces: Arc::default(),
                debug_folder: self.debug_folder.clone(),
                workers,
            },
            required_before: self.before.take(),
            required_after: self.after.take(),
            tenants: Mutex::new(Tenants::new(std::mem::take(&mut self.quotas))),
            log,
            unfilled: Default::default(),
        }
    }

    /// Opens the bundles, and checks that their chains fit the mode and each other.
    pub(super) fn open_bundles(&self, loader: &Loader, mode: &Mode) -> Result<Vec<Bundle>> {
        let bundles: Vec<_> =
            self.bundles.iter().map(|path| loader.open_bundle(path)).collect::<Result<_>>()?;
        let claimants: Vec<_> = (0..)
            .zip(&bundles)
            .map(|(number, bundle)| Claimant { number, manifest: &bundle.manifest })
            .collect();
        // The table of who listens where is built only for its checks. The chain registry builds it
        // again when the chains start.
        claims::build_table(mode, &[], &claimants, Audience::Operator)?;
        Ok(bundles)
    }

    /// Runs the chains' `on_init` hooks, makes the workers, and starts the `log` and `spawner`
    /// threads.
    pub(super) fn assemble(
        &self,
        loader: Loader,
        bundles: Vec<Bundle>,
        network: Network,
        cpus: &[usize],
    ) -> Result<Assembly> {
        let Network { listeners, gateways, taps } = network;
        let is_managed = self.is_managed();
        let no_secrets = Secrets::new();
        let mut chains = Vec::new();
        for (index, bundle) in bundles.into_iter().enumerate() {
            let secrets = self.secrets.get(index).unwrap_or(&no_secrets);
            chains.push(loader.load(bundle, secrets, None, index as u32, false)?);
        }
        loader.check_memory(chains.iter())?;

        let shared = Arc::new(SharedState {
            table_sizes: if is_managed {
                TableSizes::for_any()
            } else {
                TableSizes::for_only(&chains)
            },
            memory: loader.tenants().memory.clone(),
            counters: gateways.iter().map(|_| Counters::default()).collect(),
            heartbeats: gateways.iter().map(|_| AtomicU64::new(0)).collect(),
            hasher: Default::default(),
            flow_statistics: Arc::default(),
            access_logs: AccessLogs::new(self.access_logs.clone(), loader.log.clone()),
            taps,
            awaited: Default::default(),
            stop: AtomicBool::new(false),
        });
        let log_queue = LogQueue::start(loader.log.clone(), shared.flow_statistics.clone())?;
        let PreparedWorkers { threads, workers } =
            WorkerThreads::prepare(shared.clone(), gateways, cpus, &log_queue)?;
        let peers = Arc::new(Peers::new(
            loader.options.key_spaces.clone(),
            loader.log.clone(),
            workers.first().map(Worker::doorbells).unwrap_or_default(),
            shared.hasher.clone(),
        ));
        // The `Audience` is who reads the error when chains conflict. On a managed host that may be
        // a tenant, who must not learn the names of other tenants' chains.
        let registry = ChainRegistry::new(
            shared.clone(),
            peers.clone(),
            listeners,
            &threads.handles,
            log_queue.clone(),
            if is_managed { Audience::Tenant } else { Audience::Operator },
        );
        let control = Arc::new(Control {
            shared,
            loader,
            peers,
            workers: threads.handles.clone(),
            registry: Mutex::new(registry),
            is_managed,
            version_retired: Condvar::new(),
            capture: Mutex::new(None),
            unreleased: Default::default(),
        });
        Ok(Assembly { control, threads, workers, log_queue, chains })
    }
}

/// Puts the first chains in force, together with the first plugin, maps and subscribers, before any
/// traffic. The workers must be running already, because this waits for them to run commands.
pub(super) fn start_chains(
    control: &Control,
    chains: Vec<Chain>,
    changes: Vec<Change>,
) -> Result<()> {
    let mut registry = control.registry();
    let mut slots = Vec::new();
    for chain in chains {
        let chain = Arc::new(chain);
        let pools = control.loader.fill_warm_pools(&chain, &control.workers)?;
        slots.push(registry.add(chain, pools, &control.loader.tenants().all, None)?);
    }
    let is_plugin_in_kernel = registry.steer(changes, Occasion::HostStart)?;
    if is_plugin_in_kernel {
        stderr::print(
            "note: the plugin also runs in the kernel, as the VALE switch's lookup function",
        );
    }
    registry.switch(&slots)?;
    // A managed host gets its chains later, from its parent process. It reads no frames until the
    // parent asks for `/open`.
    if !control.is_managed {
        registry.open_ports()?;
    }
    Ok(())
}
