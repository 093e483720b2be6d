//! The state of one open ledger (a chain's durable counters of spent and revoked tokens), which the
//! workers and the writer thread share.

use super::handover::{self, Inherited};
use super::table::Table;
use crate::tenancy::tenant::Tenant;
use anyhow::{Result, bail};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// With `LOCK_RETRY`, this gives another host one second to release a ledger's lock.
const LOCK_TRIES: usize = 50;
const LOCK_RETRY: Duration = Duration::from_millis(20);
/// How many folders above the tenant's are synced, since opening a ledger may have created folders.
const SYNCED_ANCESTORS: usize = 3;

pub(super) struct State {
    pub path: PathBuf,
    /// The chain's `tenant/name`.
    pub name: String,
    pub tenant: Arc<Tenant>,
    /// A worker only ever tries this lock, and never waits for it.
    pub table: Mutex<Table>,
    /// A copy of `Table::changes` that can be read without the lock.
    pub changes_made: AtomicU64,
    /// How many of those changes are on the disk.
    pub changes_stored: AtomicU64,
    /// How many of them were in the table that was last copied for a successor.
    pub changes_handed_over: AtomicU64,
    /// When to write again after a failed write. 0 unless the last write failed.
    pub retry_at_ns: AtomicU64,
    /// The errno of the first of a run of failed writes, until a worker takes it for the log.
    /// Otherwise 0.
    pub unreported_errno: AtomicI32,
    /// The writer's processor time that has not yet been charged to the tenant.
    pub uncharged_ns: AtomicU64,
    /// Keeps other hosts from using the file.
    pub lock: File,
}

impl State {
    /// Locks and reads the ledger at `path`, unless an older daemon has handed it over. `folder` is
    /// its parent, which is created if need be.
    pub(super) fn open(
        folder: &Path,
        path: &Path,
        tenant: &Arc<Tenant>,
        chain: &str,
    ) -> Result<Self> {
        let name = format!("{}/{chain}", tenant.name);
        let (lock, table) = match handover::take_inherited(&name) {
            Some(Inherited { lock, table }) => (lock, table),
            None => (create_and_lock(folder, path)?, Table::read(path)?),
        };
        Ok(Self {
            path: path.to_owned(),
            tenant: tenant.clone(),
            name,
            changes_made: AtomicU64::new(table.changes),
            table: Mutex::new(table),
            changes_handed_over: AtomicU64::new(0),
            changes_stored: AtomicU64::new(0),
            retry_at_ns: AtomicU64::new(0),
            unreported_errno: AtomicI32::new(0),
            uncharged_ns: AtomicU64::new(0),
            lock,
        })
    }

    /// Not for a worker.
    pub(super) fn lock_table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn has_unstored_changes(&self) -> bool {
        self.changes_made.load(SeqCst) > self.changes_stored.load(SeqCst)
    }
}

fn create_and_lock(folder: &Path, path: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    for ancestor in folder.ancestors().skip(1).take(SYNCED_ANCESTORS) {
        File::open(ancestor)?.sync_all()?;
    }
    let file = File::create(path.with_extension("lock"))?;
    for _ in 0..LOCK_TRIES {
        if file.try_lock().is_ok() {
            return Ok(file);
        }
        thread::sleep(LOCK_RETRY);
    }
    bail!("another host is using it")
}
