//! The state of one open ledger (a chain's durable counters of spent and revoked tokens), which the
//! workers and the writer thread share.

use super::table::Table;
use crate::tenancy::tenant::Tenant;
use anyhow::{Result, bail};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

/// With `LOCK_RETRY`, this gives another host one second to release a ledger's lock.
const LOCK_TRIES: usize = 50;
const LOCK_RETRY: Duration = Duration::from_millis(20);
/// How many folders above the tenant's are synced, since opening a ledger may have created folders.
const SYNCED_ANCESTORS: usize = 3;

pub(super) struct State {
    pub path: PathBuf,
    pub tenant: Arc<Tenant>,
    /// A worker only ever tries this lock, and never waits for it.
    pub table: Mutex<Table>,
    /// A copy of `Table::changes` that can be read without the lock.
    pub changes_made: AtomicU64,
    /// How many of those changes are on the disk.
    pub changes_stored: AtomicU64,
    /// When to write again after a failed write. 0 unless the last write failed.
    pub retry_at_ns: AtomicU64,
    /// The errno of the first of a run of failed writes, until a worker takes it for the log.
    /// Otherwise 0.
    pub unreported_errno: AtomicI32,
    /// The writer's processor time that has not yet been charged to the tenant.
    pub uncharged_ns: AtomicU64,
    /// Keeps other hosts from using the file.
    _lock: File,
}

impl State {
    /// Locks and reads the ledger at `path`. `folder` is its parent, which is created if need be.
    pub(super) fn open(folder: &Path, path: &Path, tenant: &Arc<Tenant>) -> Result<Self> {
        fs::create_dir_all(folder)?;
        for ancestor in folder.ancestors().skip(1).take(SYNCED_ANCESTORS) {
            File::open(ancestor)?.sync_all()?;
        }
        let lock = take_lock(&path.with_extension("lock"))?;
        Ok(Self {
            path: path.to_owned(),
            tenant: tenant.clone(),
            table: Mutex::new(Table::read(path)?),
            changes_made: AtomicU64::new(0),
            changes_stored: AtomicU64::new(0),
            retry_at_ns: AtomicU64::new(0),
            unreported_errno: AtomicI32::new(0),
            uncharged_ns: AtomicU64::new(0),
            _lock: lock,
        })
    }

    pub(super) fn has_unstored_changes(&self) -> bool {
        self.changes_made.load(SeqCst) > self.changes_stored.load(SeqCst)
    }
}

fn take_lock(path: &Path) -> Result<File> {
    let file = File::create(path)?;
    for _ in 0..LOCK_TRIES {
        if file.try_lock().is_ok() {
            return Ok(file);
        }
        thread::sleep(LOCK_RETRY);
    }
    bail!("another host is using it")
}
