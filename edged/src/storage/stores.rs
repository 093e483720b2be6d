//! The host's folder of stores, which has `TENANT/CHAIN.db` and `TENANT/CHAIN.lock` for each. In a
//! host pool, the working copy `TENANT/CHAIN.copy` takes the database's place.

use super::database::Database;
use super::edit::Allowance;
use super::host_pool::{COPY_EXTENSION, store_folder};
use super::lock;
use super::objects::ObjectStoreSettings;
use super::pooled::{Pooled, Shared};
use super::records::Summary;
use super::store::{Ending, Reporter, Store};
use super::threads::{Threads, in_parallel};
use super::writer::Writer;
use crate::bundle::check::check_name;
use crate::bundle::manifest::Manifest;
use crate::keys;
use crate::telemetry::log::Log;
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

/// How long to wait for the lock of a host that has just been killed.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait for the last version of a removed chain to be freed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How many folders above the tenant's are synced, since making a store may have made them.
const SYNCED_ANCESTORS: usize = 3;

pub struct Stores {
    folder: PathBuf,
    log: Arc<Log>,
    state: Mutex<State>,
    pub(super) shared: Arc<Shared>,
    pub(super) object_store_settings: Mutex<Option<ObjectStoreSettings>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// During a reload, the daemon before still has the files. No store changes anything.
    Deferred,
    #[default]
    Serving,
    Finished,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// The open stores that do not have their files yet.
    deferred: Vec<Arc<Store>>,
    /// By `Stores::path`, each with the number of its `OpenStore`s.
    open: BTreeMap<PathBuf, (Arc<Store>, usize)>,
    /// By tenant, from when the first of its stores is opened.
    allowances: BTreeMap<String, Arc<Allowance>>,
    threads: Vec<Arc<Threads>>,
}

/// Keeps a store open for one version of a chain. Dropping the last one waits for the disk.
pub(crate) struct OpenStore {
    pub store: Arc<Store>,
    stores: Arc<Stores>,
    /// A version without `storage` records no uses of its keys.
    records_uses: bool,
}

impl Drop for OpenStore {
    fn drop(&mut self) {
        let store = &self.store;
        if !self.records_uses {
            store.has_lost_notes.store(true, SeqCst);
            store.versions_without_uses.fetch_sub(1, SeqCst);
        }
        let mut state = lock(&self.stores.state);
        let path = store.path.with_extension("db");
        let Some((_, users)) = state.open.get_mut(&path) else { return };
        *users -= 1;
        if *users == 0 {
            state.open.remove(&path);
            state.deferred.retain(|other| !Arc::ptr_eq(other, store));
            store.threads.stores().retain(|other| !Arc::ptr_eq(other, store));
            store.finish(Ending::Removal);
        }
    }
}

impl Stores {
    pub(crate) fn new(folder: PathBuf, log: Arc<Log>) -> Arc<Self> {
        Self::in_phase(folder, log, Phase::Serving)
    }

    /// For a daemon that is taking over: `open` only checks a store and reads its secret and its
    /// logouts, and calls wait for `acquire`.
    pub(crate) fn deferred(folder: PathBuf, log: Arc<Log>) -> Arc<Self> {
        Self::in_phase(folder, log, Phase::Deferred)
    }

    fn in_phase(folder: PathBuf, log: Arc<Log>, phase: Phase) -> Arc<Self> {
        let state = Mutex::new(State { phase, ..State::default() });
        Arc::new(Self {
            folder,
            log,
            state,
            shared: Arc::default(),
            object_store_settings: Mutex::default(),
        })
    }

    pub(super) fn is_deferred(&self) -> bool {
        lock(&self.state).phase == Phase::Deferred
    }

    /// Calls `body` with the folder, if neither this daemon nor one before it has a store open.
    pub(super) fn if_unused(&self, body: impl FnOnce(&Path)) {
        let state = lock(&self.state);
        if state.phase == Phase::Serving && state.open.is_empty() {
            body(&self.folder);
        }
    }

    fn path(&self, tenant: &str, chain: &str) -> Result<PathBuf> {
        check_name("tenant", tenant)?;
        check_name("chain", chain)?;
        Ok(self.folder.join(tenant).join(format!("{chain}.db")))
    }

    /// Opens the chain's store, which is made if it is new. Only a host pool's has a `store_id`.
    pub(crate) fn open(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        manifest: &Manifest,
        store_id: Option<&str>,
    ) -> Result<OpenStore> {
        let path = self.path(&tenant.name, &manifest.name)?;
        // After a purge, a version with the old store may still be draining.
        let is_other = |store: &Store| store.pooled.as_ref().map(|it| &*it.store_id) != store_id;
        let mut state = self.lock_once_closed(&tenant.name, &manifest.name, is_other)?;
        if store_id.is_some() && manifest.storage.is_some() && state.phase == Phase::Serving {
            self.shared
                .objects()
                .context("it has `storage`, which a host pool keeps in an object store")?;
        }
        let store = match state.open.get_mut(&path) {
            Some((store, users)) => {
                *users += 1;
                store.clone()
            }
            None => {
                let file = path.with_extension(store_id.map_or("db", |_| COPY_EXTENSION));
                let store = self.new_store(&mut state, &file, tenant, &manifest.name, store_id);
                let store = store.with_context(|| cannot_use(&file))?;
                store.threads.stores().push(store.clone());
                state.open.insert(path, (store.clone(), 1));
                store
            }
        };
        // A deploy gives a store that `acquire` could not open another chance.
        let is_deferred = |other: &Arc<Store>| Arc::ptr_eq(other, &store);
        if state.phase == Phase::Serving
            && let Some(index) = state.deferred.iter().position(is_deferred)
            && self
                .attach(&store, self.allowance(&mut state, tenant, store.is_pooled()), true)
                .is_ok()
        {
            state.deferred.remove(index);
        }
        let records_uses = manifest.storage.is_some();
        // This version may start to expire keys whose uses an older one has not recorded.
        if store.versions_without_uses.fetch_add(usize::from(!records_uses), SeqCst) > 0 {
            store.has_lost_notes.store(true, SeqCst);
        }
        Ok(OpenStore { store, stores: self.clone(), records_uses })
    }

    fn new_store(
        &self,
        state: &mut State,
        path: &Path,
        tenant: &Arc<Tenant>,
        chain: &str,
        store_id: Option<&str>,
    ) -> Result<Arc<Store>> {
        ensure!(state.phase != Phase::Finished, "the host is stopping");
        let reporter = Reporter::new(self.log.clone(), &tenant.name, chain);
        let threads = Threads::choose(&mut state.threads).context("cannot start its threads")?;
        let pooled = store_id.map(|id| -> Result<_> {
            let (folder, allowance) =
                (store_folder(&tenant.name, chain, id)?, self.allowance(state, tenant, true));
            Ok(Pooled::new(id, folder, self.shared.clone(), allowance))
        });
        let store = Store::new(
            path.to_owned(),
            &keys::random()?,
            pooled.transpose()?,
            tenant,
            reporter,
            threads,
        );
        let store = Arc::new(store);
        if state.phase == Phase::Serving {
            self.attach(&store, self.allowance(state, tenant, store.is_pooled()), false)?;
        } else {
            if !store.is_pooled() && path.try_exists()? {
                store.sessions.set_secret(&Database::inspect(path)?.secret);
                store.load_logouts(&Database::open_reader(path)?)?;
            }
            state.deferred.push(store.clone());
        }
        Ok(store)
    }

    /// The first call for a tenant must come before any of its stores has its files.
    fn allowance(&self, state: &mut State, tenant: &Tenant, is_pooled: bool) -> Arc<Allowance> {
        let allowance = state.allowances.entry(tenant.name.clone()).or_insert_with(|| {
            let limit = tenant.quota.storage.unwrap_or(u64::MAX);
            // In a host pool, each partition is charged as it opens.
            if !is_pooled {
                tenant.stored_bytes.fetch_add(cost_of_all(&self.folder.join(&tenant.name)), SeqCst);
            }
            Arc::new(Allowance { limit, used: tenant.stored_bytes.clone() })
        });
        allowance.clone()
    }

    /// Takes the store's lock, and gives the store its files, which are made if they are new.
    fn attach(&self, store: &Store, allowance: Arc<Allowance>, is_reload: bool) -> Result<()> {
        let (path, folder) = (&store.path, self.folder.join(&store.tenant.name));
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let lock_file = take_lock(path)?;
        if let Some(pooled) = &store.pooled {
            return Ok(pooled.attach(store, lock_file, is_reload)?);
        }
        if path.try_exists()? {
            Database::inspect(path)?;
        } else {
            Database::create(path, &Summary { secret: keys::random()?, ..Summary::default() })?;
            for folder in folder.ancestors().take(1 + SYNCED_ANCESTORS) {
                // The host's user need not be able to read a folder that it did not make.
                File::open(folder).map_or(Ok(()), |folder| folder.sync_all())?;
            }
        }
        let database = Database::open_writer(path)?;
        Ok(store.attach(Writer::new(database, allowance, lock_file, keys::now_s())?)?)
    }

    /// Gives the deferred stores their files, once the daemon before has called `finish`. After an
    /// error the other stores work, and another call tries the failed ones again.
    pub(crate) fn acquire(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.phase == Phase::Finished {
            return Ok(());
        }
        state.phase = Phase::Serving;
        let deferred = std::mem::take(&mut state.deferred);
        let stores: Vec<_> = deferred
            .into_iter()
            .map(|it| (self.allowance(&mut state, &it.tenant, it.is_pooled()), it))
            .collect();
        let results = in_parallel(&stores, |(allowance, store)| {
            self.attach(store, allowance.clone(), true).with_context(|| cannot_use(&store.path))
        });
        let failed = stores.into_iter().zip(&results).filter(|(_, result)| result.is_err());
        state.deferred = failed.map(|((_, store), _)| store).collect();
        results.into_iter().collect()
    }

    /// The number of keys in a chain's store and the sum of their sizes, which are 0 if it has no
    /// store. This changes nothing, and fails if the store is newer or damaged. In a host pool it
    /// counts the partitions that this host has open.
    pub(crate) fn totals(&self, tenant: &str, chain: &str) -> Result<(u64, u64)> {
        let path = self.path(tenant, chain)?;
        let state = lock(&self.state);
        let open = state.open.get(&path).map(|(store, _)| store);
        let summary = if let Some(store) = open.filter(|it| it.is_pooled()) {
            lock(&store.claims).executor.gate.totals()
        } else if open.is_some() {
            Database::open_reader(&path)?.summary()?
        } else if path.try_exists()? {
            Database::inspect(&path).with_context(|| cannot_use(&path))?
        } else {
            Summary::default()
        };
        Ok((summary.count, summary.size))
    }

    /// Waits until the last version of a removed chain has been freed, and can write no more.
    pub(crate) fn wait_until_closed(&self, tenant: &str, chain: &str) -> Result<()> {
        self.lock_once_closed(tenant, chain, |_| true).map(drop)
    }

    /// Waits until the chain has no open store for which `is_in_the_way` holds.
    fn lock_once_closed(
        &self,
        tenant: &str,
        chain: &str,
        is_in_the_way: impl Fn(&Store) -> bool,
    ) -> Result<MutexGuard<'_, State>> {
        let path = self.path(tenant, chain)?;
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        let mut state = lock(&self.state);
        while state.open.get(&path).is_some_and(|(store, _)| is_in_the_way(store)) {
            ensure!(Instant::now() < deadline, "chain {tenant}/{chain} is still using its store");
            drop(state);
            thread::sleep(RETRY_INTERVAL);
            state = lock(&self.state);
        }
        Ok(state)
    }

    /// Deletes the store of a chain that has been removed.
    pub(crate) fn purge(&self, tenant: &str, chain: &str) -> Result<()> {
        let path = self.path(tenant, chain)?;
        let state = self.lock_once_closed(tenant, chain, |_| true)?;
        if !path.try_exists()? {
            return Ok(());
        }
        let _lock_file = take_lock(&path).with_context(|| cannot_use(&path))?;
        let cost = cost_of(&path);
        Database::remove(&path)?;
        if let Some(allowance) = state.allowances.get(tenant) {
            allowance.change(cost.min(allowance.used.load(SeqCst)), 0);
        }
        fs::remove_file(path.with_extension("lock"))?;
        Ok(File::open(self.folder.join(tenant))?.sync_all()?)
    }

    /// Stores all that the workers have left, and lets go of every file and lock. The workers must
    /// have stopped.
    pub(crate) fn finish(&self) {
        let mut state = lock(&self.state);
        state.phase = Phase::Finished;
        state.deferred.clear();
        let stores: Vec<_> = state.open.values().map(|(store, _)| store).collect();
        in_parallel(&stores, |store| store.finish(Ending::Exit));
    }
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use its store, {}", path.display())
}

/// What a store that is not open takes of its tenant's quota.
fn cost_of(path: &Path) -> u64 {
    Database::inspect(path).map_or(0, |summary| summary.cost())
}

/// The same for all stores in a tenant's folder, those of removed chains too.
fn cost_of_all(folder: &Path) -> u64 {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|it| it == "db")).map(|it| cost_of(&it)).sum()
}

fn take_lock(store: &Path) -> Result<File> {
    let path = store.with_extension("lock");
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while Instant::now() < deadline {
        let file =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        // A purge may have unlinked the file before it released the lock.
        if file.try_lock().is_ok() && file.metadata()?.nlink() > 0 {
            return Ok(file);
        }
        thread::sleep(RETRY_INTERVAL);
    }
    bail!("another host is using it")
}
