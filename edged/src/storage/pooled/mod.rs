//! A store in a host pool. Each partition of its keys has a log in the object store, and its owner
//! serves reads from a working copy.
//!
//! A commit has three steps. It is *rehearsed* in the copy, which checks its limits and yields its
//! records, and is undone. The records go to the log. Only then are they replayed into the copy, and
//! the writes answered. So the copy never holds what the log does not.
//!
//! | Module | Job |
//! | --- | --- |
//! | this one | What the rest of `storage` calls: owners, hand-over, and waiting for partitions |
//! | `schedule`, `lanes` | Which partition needs which job, and the threads that run the jobs |
//! | `opening`, `commit`, `upkeep` | The jobs |
//! | `log`, `head` | A partition's objects |
//! | `replay` | From the log to the copy, and back |
//!
//! The locks are taken in this order: a partition's `Turn`, the copy, the claims, the schedule.

mod commit;
mod head;
mod lanes;
mod log;
mod opening;
mod replay;
mod schedule;
mod upkeep;

use super::claim::Charge;
use super::database::{Database, OpenLog};
use super::edit::Allowance;
use super::gate::{Gate, Status};
use super::objects::ObjectStore;
use super::records::{PARTITIONS, Partitions, Summary};
use super::store::{Ending, Store};
use super::threads::in_parallel;
use super::{Error, Result, lock};
use crate::keys;
use head::{Head, MAX_TAIL};
use lanes::Lanes;
use log::{Log, Stored};
use schedule::Schedule;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

/// How long a store that is closing waits for the writes that are left.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The most that a store's heads take, but for their lists of runs.
pub(super) const MEMORY: usize = PARTITIONS as usize * MAX_TAIL as usize;

/// What all of a host's stores share.
#[derive(Default)]
pub(super) struct Shared {
    /// New settings replace this, and each job takes it anew.
    pub objects: Mutex<Option<Arc<ObjectStore>>>,
    lanes: Lanes,
}

impl Shared {
    pub(super) fn objects(&self) -> Result<Arc<ObjectStore>> {
        let missing = || Error::Unavailable("this host has no setting `pool.storage`".into());
        lock(&self.objects).clone().ok_or_else(missing)
    }

    /// The sum of the totals in a store's heads, whoever owns them.
    pub(super) fn stored_totals(&self, store_folder: &str) -> Result<Summary> {
        let objects = self.objects()?;
        let mut sum = Summary::default();
        for some in Vec::from_iter(0..PARTITIONS).chunks(16) {
            let read = |&partition: &u8| {
                Log::new(objects.clone(), store_folder, partition).read_head(None)
            };
            for stored in in_parallel(some, read) {
                let position = stored?.map(|it| it.head.position).unwrap_or_default();
                (sum.count, sum.size) = (sum.count + position.count, sum.size + position.size);
            }
        }
        Ok(sum)
    }
}

pub(super) struct Pooled {
    pub store_id: String,
    /// `TENANT/CHAIN/STORE_ID/`
    folder: String,
    shared: Arc<Shared>,
    pub allowance: Arc<Allowance>,
    /// `None` until the store has its files, and once it has let go of them.
    copy: Mutex<Option<WorkingCopy>>,
    turns: Vec<Mutex<Turn>>,
    schedule: Mutex<Schedule>,
    /// When uses of any partition's keys last went unrecorded. See `expiry`.
    uses_lost_s: AtomicU64,
}

struct WorkingCopy {
    database: Database,
    /// It is closed last.
    _lock_file: File,
}

/// Whoever holds this lock may read or write the partition's log, and change its rows in the copy.
#[derive(Default)]
struct Turn {
    /// The head that this host wrote last. It is current while the partition's gate is open.
    stored: Option<Stored>,
    /// `stored` is from the daemon before, and has not been used since.
    is_handed_over: bool,
    /// The newest commit that this host has seen in a head.
    seen: Option<u64>,
    /// When uses of this partition's keys last went unrecorded.
    uses_lost_s: u64,
}

/// One partition of one store, for the jobs.
#[derive(Clone, Copy)]
pub(super) struct Partition<'a> {
    store: &'a Store,
    pooled: &'a Pooled,
    number: u8,
}

impl<'a> Partition<'a> {
    fn take_turn(self) -> MutexGuard<'a, Turn> {
        lock(&self.pooled.turns[usize::from(self.number)])
    }

    fn log(self) -> Result<Log> {
        Ok(Log::new(self.pooled.shared.objects()?, &self.pooled.folder, self.number))
    }

    fn with_copy<T>(self, body: impl FnOnce(&Database) -> Result<T>) -> Result<T> {
        body(&lock(&self.pooled.copy).as_ref().ok_or_else(Error::closed)?.database)
    }

    fn scratch_folder(self) -> &'a Path {
        self.store.path.parent().unwrap_or(&self.store.path)
    }

    /// Charges the tenant for the buffers with which a job sends or fetches this many bytes.
    fn charge_for(self, bytes: u64) -> Charge {
        Charge::new(&self.store.tenant, 2 * super::objects::MAX_OBJECT_SIZE.min(bytes as usize))
    }
}

impl Pooled {
    pub(super) fn new(
        store_id: &str,
        folder: String,
        shared: Arc<Shared>,
        allowance: Arc<Allowance>,
    ) -> Self {
        Self {
            store_id: store_id.into(),
            folder,
            shared,
            allowance,
            copy: Mutex::new(None),
            turns: (0..PARTITIONS).map(|_| Mutex::default()).collect(),
            schedule: Mutex::new(Schedule::new()),
            uses_lost_s: AtomicU64::new(0),
        }
    }

    pub(super) fn partition<'a>(&'a self, store: &'a Store, number: u8) -> Partition<'a> {
        Partition { store, pooled: self, number: number % PARTITIONS }
    }

    pub(super) fn has_object_store(&self) -> bool {
        self.shared.objects().is_ok()
    }

    /// Makes the working copy. In a reload, it takes that of the daemon before if it can.
    pub(super) fn attach(&self, store: &Store, lock_file: File, is_reload: bool) -> Result<()> {
        let taken = is_reload.then(|| Database::take_over(&store.path, &self.store_id));
        let (database, logs) = match taken {
            Some(Ok(Some(taken))) => {
                Partitions::ALL.iter().for_each(|it| lock(&self.schedule).keep_copy(it));
                taken
            }
            _ => (Database::create_copy(&store.path)?, Vec::new()),
        };
        for OpenLog { partition, uses_lost_s, tag, head } in logs {
            let Some(head) = Head::parse(&head) else { continue };
            let (seen, stored) = (Some(head.position.commit), Some(Stored { head, tag }));
            *self.partition(store, partition).take_turn() =
                Turn { stored, is_handed_over: true, seen, uses_lost_s };
        }
        let source = store.open_source(self.allowance.clone())?;
        *lock(&self.copy) = Some(WorkingCopy { database, _lock_file: lock_file });
        lock(&store.claims).executor.source = Some(source);
        store.wake_committer();
        Ok(())
    }

    /// Begins a tenure with this epoch, or with `None` ends the tenure.
    pub(super) fn set_owner(&self, store: &Store, partition: u8, epoch: Option<u64>) {
        store.with_claims(|claims| {
            let gate = &mut claims.executor.gate;
            let next_instance = store.last_epoch.load(SeqCst) + 1;
            let cost = gate[partition].totals.cost();
            let has_changed = match epoch {
                Some(epoch) => gate.own(partition, epoch, next_instance),
                None => gate.disown(partition, next_instance),
            };
            if has_changed {
                self.allowance.change(cost, 0);
                lock(&self.schedule).keep_copy(partition);
                claims.retry_blocked();
            }
        });
        store.wake_committer();
    }

    /// Waits for a bounded time until all these partitions are open.
    pub(super) fn wait_until_open(&self, store: &Store, partitions: Partitions) -> Result<()> {
        let since = Instant::now();
        let look = |gate: &mut Gate| {
            let mut are_open = true;
            for partition in partitions.iter() {
                let timeout = gate.timeout(partition, since);
                let slot = &mut gate[partition];
                match &slot.status {
                    _ if slot.tenure.is_none() => return Err(Error::NotOwned(partition)),
                    Status::Open => {}
                    Status::Refused(reason) => return Err(Error::Unavailable(reason.clone())),
                    Status::Closed => {
                        timeout.map_or(Ok(()), Err)?;
                        (slot.is_wanted, are_open) = (true, false);
                    }
                }
            }
            Ok(are_open)
        };
        while !look(&mut lock(&store.claims).executor.gate)? {
            store.wake_committer();
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Commits what the workers have left, for a bounded time, and lets go of the working copy. A
    /// job that is still waiting for the object store will find the store closed.
    pub(super) fn finish(&self, store: &Arc<Store>, ending: Ending) -> Result<()> {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        while lock(&self.copy).is_some() && Instant::now() < deadline {
            store.dispatch();
            self.start_jobs(store, false);
            let claims = lock(&store.claims);
            let has_work = claims.has_changes() || !claims.executor.writes.is_empty();
            if !has_work && !lock(&self.schedule).is_serving() {
                break;
            }
            drop(claims);
            thread::sleep(POLL_INTERVAL);
        }
        let (open, with_lost_uses) = store.with_claims(|claims| {
            let gate = &mut claims.executor.gate;
            let open = gate.select(|slot| slot.status == Status::Open);
            self.allowance.change(gate.totals().cost(), 0);
            gate.shut();
            claims.executor.source = None;
            let with_uses: Partitions = claims.uses.keys().map(|id| id.partition()).collect();
            (open, if claims.has_lost_uses { Partitions::ALL } else { with_uses })
        });
        let Some(WorkingCopy { database, _lock_file }) = lock(&self.copy).take() else {
            return Ok(());
        };
        if ending == Ending::Removal {
            drop(database);
            return Ok(Database::remove(&store.path).map_err(anyhow::Error::from)?);
        }
        let open_log = |partition: u8| {
            // A partition whose turn is taken may have a write in flight, so it must be fenced anew.
            let turn = self.turns[usize::from(partition)].try_lock().ok()?;
            let Stored { head, tag } = turn.stored.as_ref()?;
            let lost_s = turn.uses_lost_s.max(self.uses_lost_s.load(SeqCst));
            let uses_lost_s =
                if with_lost_uses.contains(partition) { keys::now_s() } else { lost_s };
            Some(OpenLog { partition, uses_lost_s, tag: tag.clone(), head: head.to_bytes() })
        };
        let result =
            database.hand_over(&self.store_id, &Vec::from_iter(open.iter().filter_map(open_log)));
        drop(database);
        result
    }
}
