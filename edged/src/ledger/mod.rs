//! The durable counters that `caplets` keeps against replay, and for revocation.
//!
//! A worker changes them in memory and gets a ticket. A thread stores them, and only then is the
//! ticket honoured, so a request that was admitted stays spent through a power cut.

mod writer;

use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, ensure};
use mma::abi::{self, Ask};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind::NotFound, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

const FORMAT: u32 = 1;
const COUNTERS: usize = 1024;
const REVOKED: u64 = u64::MAX;
const MAX_REVOKED: usize = COUNTERS * 3 / 4;
/// The rest is for minted tokens, so that a derived one cannot leave no room to revoke it.
const MAX_REVOKED_BY_DERIVED: usize = COUNTERS / 2;

#[derive(Clone, Default, Deserialize, Serialize)]
struct Table {
    format: u32,
    /// The value of every key that has no counter: the highest that gave way to another.
    floor: u64,
    counters: Vec<(u64, u64)>,
    #[serde(skip)]
    changes: u64,
}

impl Table {
    fn raise(&mut self, ask: &Ask) -> Result<(), usize> {
        let ids = ask.ids.get(..ask.id_count as usize).ok_or(abi::TOKEN_MALFORMED)?;
        let revoked = || self.counters.iter().filter(|it| it.1 == REVOKED);
        if revoked().any(|it| ids.contains(&it.0)) {
            return Err(abi::TOKEN_REVOKED);
        }
        let own = self.counters.iter().position(|it| it.0 == ask.key);
        let before = own.map_or(self.floor, |at| self.counters[at].1);
        if ask.value != REVOKED && ask.value <= before {
            return Err(abi::TOKEN_REPLAYED);
        }
        let most = if ids.len() == 1 { MAX_REVOKED } else { MAX_REVOKED_BY_DERIVED };
        if ask.value == REVOKED && before != REVOKED && revoked().count() >= most {
            return Err(abi::TOKEN_UNAVAILABLE);
        }
        let lowest = || (0..COUNTERS).min_by_key(|&at| self.counters[at].1).unwrap_or_default();
        let at = own.unwrap_or_else(lowest);
        if own.is_none() {
            self.floor = self.floor.max(self.counters[at].1);
        }
        self.counters[at] = (ask.key, ask.value);
        self.changes += 1;
        Ok(())
    }

    fn read(path: &Path) -> Result<Self> {
        let mut table = match fs::read(path) {
            Err(error) if error.kind() == NotFound => Self { format: FORMAT, ..Self::default() },
            bytes => {
                let json: serde_json::Value = serde_json::from_slice(&bytes?)?;
                let format = &json["format"];
                ensure!(*format == FORMAT, "it has format {format}: upgrade edgectl");
                serde_json::from_value(json)?
            }
        };
        ensure!(table.counters.len() <= COUNTERS, "it has too many counters");
        table.counters.resize(COUNTERS, (0, 0));
        Ok(table)
    }

    fn write(mut self, path: &Path) -> io::Result<()> {
        self.counters.retain(|it| it.1 != 0);
        let temporary = path.with_extension("new");
        let mut file = File::create(&temporary)?;
        file.write_all(&serde_json::to_vec(&self)?)?;
        file.sync_data()?;
        fs::rename(temporary, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }
}

struct Shared {
    path: PathBuf,
    tenant: Arc<Tenant>,
    table: Mutex<Table>,
    /// How many changes the table has had, and how many of those are on the disk.
    changed: AtomicU64,
    stored: AtomicU64,
    /// After a write has failed: when to try again, and its error until a worker has logged that.
    retry_ns: AtomicU64,
    failure: AtomicI32,
    /// The writer's processor time that the tenant has not been charged.
    cost_ns: AtomicU64,
    _lock: File,
}

impl Shared {
    fn has_unstored_changes(&self) -> bool {
        self.changed.load(SeqCst) > self.stored.load(SeqCst)
    }
}

pub(crate) struct Ledger {
    shared: Arc<Shared>,
    writer: Thread,
}

/// The versions of a chain share one. So does a chain that comes back while the last write goes on.
static OPEN: Mutex<BTreeMap<PathBuf, Weak<Shared>>> = Mutex::new(BTreeMap::new());

impl Ledger {
    pub(crate) fn open(folder: &Path, tenant: &Arc<Tenant>, chain: &str) -> Result<Self> {
        let (own, mut open) =
            (folder.join(&tenant.name), OPEN.lock().unwrap_or_else(PoisonError::into_inner));
        let path = own.join(format!("{chain}.json"));
        open.retain(|_, shared| shared.strong_count() > 0);
        if let Some(shared) = open.get(&path).and_then(Weak::upgrade) {
            return Self::with_writer(shared);
        }
        let read = || {
            fs::create_dir_all(&own)?;
            own.ancestors().skip(1).take(3).try_for_each(|it| File::open(it)?.sync_all())?;
            let lock = File::create(path.with_extension("lock"))?;
            let is_ours = (0..50).any(|_| {
                lock.try_lock().inspect_err(|_| thread::sleep(Duration::from_millis(20))).is_ok()
            });
            ensure!(is_ours, "another host is using it");
            anyhow::Ok((Table::read(&path)?, lock))
        };
        let (table, _lock) = read().with_context(|| {
            format!("cannot read {}, which has its spent and revoked tokens", path.display())
        })?;
        let shared = Arc::new(Shared {
            path: path.clone(),
            tenant: tenant.clone(),
            table: table.into(),
            changed: 0.into(),
            stored: 0.into(),
            retry_ns: 0.into(),
            failure: 0.into(),
            cost_ns: 0.into(),
            _lock,
        });
        open.insert(path, Arc::downgrade(&shared));
        Self::with_writer(shared)
    }

    fn with_writer(shared: Arc<Shared>) -> Result<Self> {
        let writer = writer::register(&shared).context("cannot start the ledgers' thread")?;
        Ok(Self { shared, writer })
    }

    /// The error with which writes have begun to fail. Each is returned once.
    pub(crate) fn take_failure(&self) -> Option<Errno> {
        Some(self.shared.failure.swap(0, SeqCst)).filter(|&code| code != 0).map(Errno::from_raw)
    }

    /// The processor time that writes have taken since the last call.
    pub(crate) fn take_cost_ns(&self) -> u64 {
        self.shared.cost_ns.swap(0, SeqCst)
    }

    /// Neither waits nor allocates.
    pub(crate) fn answer(&self, ask: &mut Ask) {
        let mut verdict = abi::LEDGER_LATER;
        if ask.ticket > 0 {
            if ask.ticket <= self.shared.stored.load(SeqCst) {
                verdict = 0;
            }
        } else if let Ok(mut table) = self.shared.table.try_lock() {
            match table.raise(ask) {
                Ok(()) => ask.ticket = table.changes,
                Err(reason) => verdict = reason,
            }
            self.shared.changed.store(table.changes, SeqCst);
            drop(table);
            self.writer.unpark();
        }
        ask.verdict = verdict as u32;
    }
}

#[test]
fn no_value_is_admitted_twice_and_no_revocation_is_lost() -> Result<()> {
    let (mut rng, mut table) = (fastrand::Rng::with_seed(1), Table::read(Path::new("/absent"))?);
    let (mut highest, mut admitted) = (BTreeMap::new(), 0);
    for time in 1000..40_000 {
        let key = rng.u64(1..3 * COUNTERS as u64);
        let value = if rng.u8(..25) == 0 { REVOKED } else { time - rng.u64(..1000) };
        let (mut ask, before): (Ask, _) =
            (bytemuck::Zeroable::zeroed(), highest.get(&key).copied());
        (ask.key, ask.value, ask.ids[0], ask.id_count) = (key, value, key, 1);
        let verdict = table.raise(&ask);
        assert_eq!(verdict == Err(abi::TOKEN_REVOKED), before == Some(REVOKED));
        if verdict.is_ok() {
            assert!(before < Some(value));
            highest.insert(key, value);
            admitted += 1;
        }
    }
    assert_eq!(highest.values().filter(|&&it| it == REVOKED).count(), MAX_REVOKED);
    assert!(admitted > 10_000 && table.floor > 0);
    Ok(())
}
