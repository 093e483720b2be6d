//! From a bundle to a chain with warm pools. It is slow, so several threads may be at it at once.

use crate::bundle::Bundle;
use crate::bundle::manifest::Secrets;
use crate::chain::{Chain, Options};
use crate::control::threads::WorkerHandle;
use crate::datapath::service::Service;
use crate::datapath::worker::CommandQueue;
use crate::telemetry::log::{Entry, Log};
use crate::tenancy::budget::Pressure;
use crate::tenancy::tenant::Tenants;
use anyhow::{Context, Result, bail, ensure};
use pool::{Owner, WarmPool, sandbox};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

pub(crate) struct Loader {
    pub options: Options,
    /// The operator's bundles, which go before and after every chain.
    pub around: [Option<PathBuf>; 2],
    pub tenants: Mutex<Tenants>,
    pub log: Arc<Log>,
}

struct PoolOwner {
    chain: Arc<Chain>,
    log: Arc<Log>,
    commands: Arc<CommandQueue>,
    /// Until it is, the first failure is kept for whoever waits.
    is_filled: AtomicBool,
    failure: OnceLock<String>,
    is_failing: AtomicBool,
}

impl Owner for PoolOwner {
    fn report(&self, result: Result<(), sandbox::Error>) {
        let was_failing = self.is_failing.swap(result.is_err(), SeqCst);
        if !self.is_filled.load(SeqCst) {
            let _ = result.map_err(|error| self.failure.set(error.to_string()));
            return;
        }
        if let (Err(error), false) = (result, was_failing) {
            let message = format!("new clients have to wait: {error}");
            self.log.add(Entry::error(&self.chain.manifest), message.as_bytes(), &[]);
        }
        self.commands.wake_worker();
    }

    fn may_release_snapshots(&self) -> bool {
        self.chain.live.load(SeqCst) == 0 && self.chain.tenant.pressure() >= Pressure::Tight
    }
}

impl Loader {
    pub(crate) fn tenants(&self) -> MutexGuard<'_, Tenants> {
        self.tenants.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn open(&self, path: &Path) -> Result<Bundle> {
        let size = path.metadata().map_or(0, |it| it.len().min(1 << 30) as usize);
        // A buffer that grows by doubling can take twice the file's size.
        pool::reserve::check_address_space(2 * size).context("this host is short of memory")?;
        let mut bundle = Bundle::open(path)?;
        for (required, at_start) in self.around.iter().zip([true, false]) {
            required.iter().try_for_each(|path| bundle.require(Bundle::open(path)?, at_start))?;
        }
        Ok(bundle)
    }

    /// Runs the chain's init.
    pub(crate) fn load(&self, bundle: Bundle, secrets: &Secrets, number: u32) -> Result<Chain> {
        if let Some(isolation) = bundle.manifest.isolation.or(self.options.isolation) {
            isolation.check_machine().with_context(|| format!("chain {}", bundle.manifest.name))?;
        }
        let tenant = self.tenants().enrol(&bundle.manifest)?;
        let chain = Chain::load(
            bundle,
            &self.options,
            secrets,
            number,
            tenant,
            |manifest, stage, text| {
                self.log.add(
                    Entry { level: "info", manifest, stage: Some(stage), client: None },
                    text,
                    &[],
                );
            },
        )?;
        crate::control::resolver::resolve(&chain, &self.log);
        Ok(chain)
    }

    pub(crate) fn check_memory<'a>(&self, chains: impl Iterator<Item = &'a Chain>) -> Result<()> {
        let needed: usize = chains.map(|chain| chain.spare_size * chain.warm()).sum();
        let limit = self.tenants().memory.limit;
        ensure!(
            needed <= limit - limit / 4,
            "the warm pools would take {} MiB, over three quarters of the {} MiB of memory that this host may use.\nLower `pool.warm`, or make init fill less memory.",
            needed >> 20,
            limit >> 20
        );
        Ok(())
    }

    /// A pool for each worker, once they are all full.
    pub(crate) fn warm(
        &self,
        chain: &Arc<Chain>,
        handles: &[WorkerHandle],
    ) -> Result<Vec<WarmPool>> {
        let tables_size = Service::tables_size(chain) * handles.len();
        pool::reserve::check_address_space(tables_size).with_context(|| {
            let (name, mib) = (&chain.manifest.name, tables_size >> 20);
            format!("chain {name}: cannot reserve {mib} MiB of addresses for its `max_clients`")
        })?;
        let order = |(worker, handle): (usize, &WorkerHandle)| {
            let (is_filled, failure, is_failing) = Default::default();
            let (log, commands) = (self.log.clone(), handle.commands.clone());
            let owner = Arc::new(PoolOwner {
                chain: chain.clone(),
                log,
                commands,
                is_filled,
                failure,
                is_failing,
            });
            let place = chain.place(worker);
            let (warm, most) = (chain.part_of(chain.warm(), place), chain.max_in_sandboxes(place));
            let mut pool = handle.spawner.pool(chain.templates.clone(), most + 1, owner.clone());
            pool.grow(warm);
            (pool, warm, owner)
        };
        let ordered: Vec<_> = handles.iter().enumerate().map(order).collect();
        let wait = |(mut pool, warm, owner): (WarmPool, usize, Arc<PoolOwner>)| {
            while pool.ready() < warm {
                if let Some(error) = owner.failure.get() {
                    let name = &chain.manifest.name;
                    bail!(
                        "chain {name}: {error}\nLower `pool.warm`, or raise this user's limits (`ulimit -n -u`)."
                    );
                }
                std::thread::sleep(Duration::from_micros(500));
                pool.collect();
            }
            owner.is_filled.store(true, SeqCst);
            Ok(pool)
        };
        ordered.into_iter().map(wait).collect()
    }
}
