//! The slow part of a deploy: opening a bundle, running each group's init (its `on_init` hooks) and
//! filling its warm pools.
//!
//! None of it needs the chain registry's lock, so several control threads may load at once. The
//! caller then gives the chain and its warm pools to `ChainRegistry::add`.

use crate::bundle::manifest::Manifest;
use crate::bundle::settings::Secrets;
use crate::bundle::{Bundle, Position};
use crate::chain::{Chain, Options};
use crate::control::resolver::resolve_backends;
use crate::control::threads::WorkerHandle;
use crate::datapath::shard::Shard;
use crate::datapath::worker::CommandQueue;
use crate::services::tls::TicketSecret;
use crate::telemetry::log::{Level, Log, Origin};
use crate::tenancy::budget::Pressure;
use crate::tenancy::tenant::Tenants;
use anyhow::{Context, Result, bail, ensure};
use pool::{Owner, WarmPool, sandbox};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

/// Caps a bundle's size in the check for memory. So a huge file reaches `Bundle::open`, which
/// refuses it unread as too large, and is not reported as a shortage of memory.
const MAX_COUNTED_FILE_SIZE: u64 = 1 << 30;
const FILL_POLL_INTERVAL: Duration = Duration::from_micros(500);

pub(crate) struct Loader {
    pub options: Options,
    /// The operator's bundles, whose groups go before every chain's, and after a middlebox's.
    pub required_before: Option<PathBuf>,
    pub required_after: Option<PathBuf>,
    pub tenants: Mutex<Tenants>,
    pub log: Arc<Log>,
    pub unfilled: UnfilledPools,
}

/// The warm pools that have gone into service before they were full.
#[derive(Default)]
pub(crate) struct UnfilledPools(Mutex<Vec<Weak<PoolOwner>>>);

impl UnfilledPools {
    fn owners(&self) -> MutexGuard<'_, Vec<Weak<PoolOwner>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether any is still filling. One whose spawner is failing counts as done.
    pub(crate) fn is_any_filling(&self) -> bool {
        let is_filling = |owner: Arc<PoolOwner>| {
            owner.made.load(SeqCst) < owner.target && !owner.is_failing.load(SeqCst)
        };
        let mut owners = self.owners();
        owners.retain(|owner| owner.upgrade().is_some_and(is_filling));
        !owners.is_empty()
    }
}

impl Loader {
    pub(crate) fn tenants(&self) -> MutexGuard<'_, Tenants> {
        self.tenants.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens a tenant's bundle, and adds the operator's groups to it.
    pub(crate) fn open_bundle(&self, path: &Path) -> Result<Bundle> {
        let size = path.metadata().map_or(0, |file| file.len().min(MAX_COUNTED_FILE_SIZE) as usize);
        // A buffer that grows by doubling can take twice the file's size.
        pool::reserve::check_address_space(2 * size).context("this host is short of memory")?;
        let mut bundle = Bundle::open(path)?;
        if let Some(path) = &self.required_before {
            bundle.add_required(Bundle::open(path)?, Position::Before)?;
        }
        if let Some(path) = &self.required_after {
            bundle.add_required(Bundle::open(path)?, Position::After)?;
        }
        Ok(bundle)
    }

    /// Registers the chain's tenant, runs the chain's inits, and resolves its backends. `number`
    /// identifies the chain across its versions. A trial checks the chain's store, and leaves it as
    /// it is.
    pub(crate) fn load(
        &self,
        bundle: Bundle,
        secrets: &Secrets,
        ticket_secret: Option<TicketSecret>,
        number: u32,
        is_trial: bool,
    ) -> Result<Chain> {
        if let Some(isolation) = bundle.manifest.isolation.or(self.options.isolation) {
            isolation.check_machine().with_context(|| format!("chain {}", bundle.manifest.name))?;
        }
        let tenant = self.tenants().register(&bundle.manifest)?;
        let log_line = |manifest: &Manifest, stage: &str, text: &[u8]| {
            let origin = Origin { manifest, stage: Some(stage), client: None };
            self.log.add(Level::Info, origin, text, &[]);
        };
        let mut options = self.options.clone();
        if let Some(stores) = options.stores.take_if(|_| is_trial)
            && bundle.manifest.is_keyed()
        {
            let Manifest { tenant, name, .. } = &bundle.manifest;
            stores.totals(tenant, name).with_context(|| format!("chain {name}"))?;
        }
        let chain =
            Chain::load(bundle, &options, secrets, ticket_secret, number, tenant, log_line)?;
        resolve_backends(&chain, &self.log);
        Ok(chain)
    }

    /// Fails if these chains' warm pools would leave too little of the host's memory for clients.
    pub(crate) fn check_memory<'a>(&self, chains: impl Iterator<Item = &'a Chain>) -> Result<()> {
        let needed: usize = chains.map(Chain::warm_pools_size).sum();
        let limit = self.tenants().memory.limit;
        ensure!(
            needed <= limit - limit / 4,
            "the warm pools would take {} MiB, over three quarters of the {} MiB of memory that this host may use.\nLower `pool.warm`, or make init fill less memory.",
            needed >> 20,
            limit >> 20
        );
        Ok(())
    }

    /// Makes the chain's warm pool for each worker, and blocks until the spawners have filled them
    /// all.
    pub(crate) fn fill_warm_pools(
        &self,
        chain: &Arc<Chain>,
        workers: &[WorkerHandle],
    ) -> Result<Vec<WarmPool>> {
        self.make_warm_pools(chain, workers, usize::MAX)
    }

    /// Likewise, but blocks only until each pool has its first spare, which shows that it can be
    /// filled.
    pub(crate) fn start_warm_pools(
        &self,
        chain: &Arc<Chain>,
        workers: &[WorkerHandle],
    ) -> Result<Vec<WarmPool>> {
        self.make_warm_pools(chain, workers, 1)
    }

    fn make_warm_pools(
        &self,
        chain: &Arc<Chain>,
        workers: &[WorkerHandle],
        awaited_spares: usize,
    ) -> Result<Vec<WarmPool>> {
        let tables_size = Shard::tables_size(chain) * workers.len();
        pool::reserve::check_address_space(tables_size).with_context(|| {
            let name = &chain.manifest.name;
            let mib = tables_size >> 20;
            format!("chain {name}: cannot reserve {mib} MiB of addresses for its `max_clients`")
        })?;
        // All are started before any is waited for, so that the spawners work in parallel.
        let filling: Vec<_> = workers
            .iter()
            .enumerate()
            .map(|(index, worker)| self.start_filling(chain, index, worker))
            .collect();
        let unfilled = filling.iter().filter(|pool| pool.owner.target > awaited_spares);
        self.unfilled.owners().extend(unfilled.map(|pool| Arc::downgrade(&pool.owner)));
        filling.into_iter().map(|pool| pool.wait(awaited_spares)).collect()
    }

    fn start_filling(
        &self,
        chain: &Arc<Chain>,
        index: usize,
        worker: &WorkerHandle,
    ) -> FillingPool {
        // A worker's place is its position among the workers that serve this chain, which decides
        // its share of the chain's limits.
        let place = chain.place(index);
        let target = chain.share_of(chain.warm_target(), place);
        let owner = Arc::new(PoolOwner {
            target,
            made: AtomicUsize::new(0),
            chain: chain.clone(),
            log: self.log.clone(),
            commands: worker.commands.clone(),
            has_been_filled: AtomicBool::new(false),
            first_fill_error: OnceLock::new(),
            is_failing: AtomicBool::new(false),
        });
        // Add 1 for two reasons. A worker's share may be 0, but the warm pool's queues cannot have
        // a size of 0. And a shared instance's replacement may start before the old one has ended.
        let capacity = chain.max_in_sandboxes(place) + 1;
        let mut pool = worker.spawner.pool(chain.templates.clone(), capacity, owner.clone());
        pool.grow(target);
        FillingPool { pool, owner }
    }
}

/// A warm pool whose spawner is making its first sandboxes.
struct FillingPool {
    pool: WarmPool,
    owner: Arc<PoolOwner>,
}

impl FillingPool {
    /// Blocks until the pool has this many spares, or is full.
    fn wait(mut self, spares: usize) -> Result<WarmPool> {
        while self.pool.ready() < self.owner.target.min(spares) {
            if let Some(error) = self.owner.first_fill_error.get() {
                let name = &self.owner.chain.manifest.name;
                bail!(
                    "chain {name}: {error}\nLower `pool.warm`, or raise this user's limits (`ulimit -n -u`)."
                );
            }
            std::thread::sleep(FILL_POLL_INTERVAL);
            self.pool.collect();
        }
        self.owner.has_been_filled.store(true, SeqCst);
        Ok(self.pool)
    }
}

/// The callbacks that a spawner makes, on its own threads, about one warm pool.
struct PoolOwner {
    /// How many spare instances the pool is to have, and how many the spawner has made so far.
    target: usize,
    made: AtomicUsize,
    chain: Arc<Chain>,
    log: Arc<Log>,
    /// The queue of the worker that has the warm pool.
    commands: Arc<CommandQueue>,
    /// Until the load has stopped waiting, an error fails the deploy. After that, it is only logged.
    has_been_filled: AtomicBool,
    first_fill_error: OnceLock<String>,
    /// Whether the spawner's last attempt to make sandboxes failed. Only the first of a run of
    /// failures is logged.
    is_failing: AtomicBool,
}

impl Owner for PoolOwner {
    fn report(&self, result: Result<(), sandbox::Error>) {
        self.made.fetch_add(usize::from(result.is_ok()), SeqCst);
        let was_failing = self.is_failing.swap(result.is_err(), SeqCst);
        if !self.has_been_filled.load(SeqCst) {
            if let Err(error) = result {
                let _ = self.first_fill_error.set(error.to_string());
            }
            return;
        }
        if let Err(error) = result
            && !was_failing
        {
            let message = format!("new clients have to wait: {error}");
            self.log.error(Origin::chain(&self.chain.manifest), &message);
        }
        self.commands.wake_worker();
    }

    /// A chain's snapshots are freed if it has no clients while memory is tight. When a sandbox is
    /// next needed, the spawner takes them again by running the inits.
    fn may_release_snapshots(&self) -> bool {
        self.chain.instance_count.load(SeqCst) == 0
            && self.chain.tenant.pressure() >= Pressure::Tight
    }
}
