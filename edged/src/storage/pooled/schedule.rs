//! Decides which partitions need which jobs, and starts them. The `commit` thread does this, and
//! never waits for the object store. A partition has at most one job of each kind at a time.

use super::Pooled;
use super::lanes::Kind;
use crate::keys;
use crate::storage::claims::Claims;
use crate::storage::gate::{Slot, Status};
use crate::storage::lock;
use crate::storage::records::{KeyId, PARTITIONS, Partitions};
use crate::storage::store::{Store, cpu_ns_since, cpu_time};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// Recording uses costs a request for each partition, so they wait this long, unless they are many.
const RECORD_USES_EVERY: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 30 });
const MANY_USES: usize = 20_000;
const EXPIRE_EVERY: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 2 });
/// How long the copy of a partition outlasts a tenure or a prefetch.
const KEEP_COPY_FOR: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 60 });
const RETRY_COMPACTION_AFTER: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 10 });

pub(super) struct Schedule {
    /// By `Kind`, the partitions whose job is queued or running.
    busy: [Partitions; 3],
    to_tidy: Partitions,
    to_compact: Partitions,
    /// By partition, until when its copy is kept if this host does not own it.
    keep_copy_until: Vec<Option<Instant>>,
    next_uses: Instant,
    next_expiry: Instant,
    next_compaction: Instant,
}

/// Whether the time in `next` has come, in which case it is moved on.
fn is_due(next: &mut Instant, period: Duration) -> bool {
    let now = Instant::now();
    let is_due = now >= *next;
    if is_due {
        *next = now + period;
    }
    is_due
}

impl Schedule {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            busy: Default::default(),
            to_tidy: Partitions::default(),
            to_compact: Partitions::default(),
            keep_copy_until: vec![None; PARTITIONS.into()],
            next_uses: now + RECORD_USES_EVERY,
            next_expiry: now,
            next_compaction: now,
        }
    }

    pub(super) fn is_serving(&self) -> bool {
        self.busy[Kind::Serve as usize] != Partitions::default()
    }

    pub(super) fn want_tidying(&mut self, partition: u8) {
        self.to_tidy.0 |= Partitions::only(partition).0;
    }

    pub(super) fn want_compaction(&mut self, partition: u8) {
        self.to_compact.0 |= Partitions::only(partition).0;
    }

    pub(super) fn keep_copy(&mut self, partition: u8) {
        self.keep_copy_until[usize::from(partition % PARTITIONS)] =
            Some(Instant::now() + KEEP_COPY_FOR);
    }

    pub(super) fn may_drop_copy(&self, partition: u8) -> bool {
        self.keep_copy_until[usize::from(partition)].is_none()
    }

    /// Marks those of `wanted` that have no job of this kind as having one, and returns them.
    fn begin(&mut self, kind: Kind, wanted: Partitions) -> (Kind, Partitions) {
        let busy = &mut self.busy[kind as usize];
        let new = Partitions(wanted.0 & !busy.0);
        busy.0 |= new.0;
        (kind, new)
    }

    /// The jobs that the calls and the wishes so far need.
    fn next_jobs(&mut self, claims: &Claims) -> [(Kind, Partitions); 3] {
        let (gate, executor) = (&claims.executor.gate, &claims.executor);
        let ids =
            executor.writes.iter().map(|write| write.id).chain(executor.blocked.iter().copied());
        let called: Partitions = ids.map(KeyId::partition).collect();
        let wanted = gate.select(|slot| slot.is_wanted);
        let ready =
            gate.select(|it| it.tenure.is_some() && (it.status == Status::Open || it.may_retry()));
        let serve = self.begin(Kind::Serve, Partitions((called.0 | wanted.0) & ready.0));
        let tidy = self.begin(Kind::Tidy, self.to_tidy);
        self.to_tidy.0 &= !tidy.1.0;
        let may_compact = Instant::now() >= self.next_compaction;
        let compact =
            self.begin(Kind::Compact, if may_compact { self.to_compact } else { Partitions(0) });
        self.to_compact.0 &= !compact.1.0;
        [serve, tidy, compact]
    }

    /// Notes the partitions that are to be opened ahead of their calls, that have uses to record, or
    /// whose copies are no longer needed.
    fn plan_tidying(&mut self, claims: &mut Claims) {
        let gate = &claims.executor.gate;
        let should_open = |slot: &Slot| match slot.status {
            Status::Open => false,
            // Nothing expires in a chain without `storage`, so its partitions open only when asked.
            Status::Closed => !claims.ports.is_empty() && !slot.is_vacant,
            Status::Refused(_) => true,
        };
        let closed = gate.select(|it| it.tenure.is_some() && it.may_retry() && should_open(it));
        self.to_tidy.0 |= closed.0 & !self.busy[Kind::Tidy as usize].0;
        if is_due(&mut self.next_uses, RECORD_USES_EVERY) || claims.uses.len() >= MANY_USES {
            let may_have_keys = gate.select(|it| it.tenure.is_some() && !it.is_vacant);
            claims.uses.retain(|id, _| may_have_keys.contains(id.partition()));
            self.to_tidy.0 |= claims.uses.keys().map(|id| id.partition()).collect::<Partitions>().0;
        }
        let now = Instant::now();
        for partition in gate.select(|slot| slot.tenure.is_none()).iter() {
            if self.keep_copy_until[usize::from(partition)].take_if(|until| now >= *until).is_some()
            {
                self.want_tidying(partition);
            }
        }
    }
}

impl Pooled {
    /// Fails the writes that cannot be committed, and starts the jobs that are due.
    pub(in crate::storage) fn start_jobs(&self, store: &Arc<Store>, is_tick: bool) {
        if is_tick {
            self.plan_expiry(store);
        }
        let mut claims = store.fail_hopeless_writes();
        if claims.executor.source.is_none() || !self.has_object_store() {
            return;
        }
        let mut schedule = lock(&self.schedule);
        if is_tick {
            if std::mem::take(&mut claims.has_lost_uses) {
                self.uses_lost_s.store(keys::now_s(), SeqCst);
            }
            schedule.plan_tidying(&mut claims);
        }
        let jobs = schedule.next_jobs(&claims);
        drop((schedule, claims));
        for (kind, partition) in
            jobs.into_iter().flat_map(|(kind, all)| all.iter().map(move |it| (kind, it)))
        {
            let for_job = store.clone();
            if let Err(error) = self.shared.lanes.run(kind, move || run(&for_job, kind, partition))
            {
                store.reporter.report(format_args!("cannot start a thread for storage: {error}"));
                self.end_job(kind, partition);
            }
        }
    }

    fn plan_expiry(&self, store: &Store) {
        let claims = lock(&store.claims);
        let open = claims.executor.gate.select(|slot| slot.status == Status::Open);
        let Some(retention) = claims.retention() else { return };
        drop(claims);
        // The copy may be busy with a large commit, and this thread has other stores to serve.
        let Ok(copy) = self.copy.try_lock() else { return };
        let Some(copy) = copy.as_ref() else { return };
        if open.0 != 0 && is_due(&mut lock(&self.schedule).next_expiry, EXPIRE_EVERY) {
            let keys = retention.front_of_queue(&copy.database, open, keys::now_s());
            let mut schedule = lock(&self.schedule);
            keys.iter().flatten().for_each(|key| schedule.want_tidying(KeyId::of(key).partition()));
        }
    }

    fn end_job(&self, kind: Kind, partition: u8) {
        lock(&self.schedule).busy[kind as usize].0 &= !Partitions::only(partition).0;
    }
}

fn run(store: &Store, kind: Kind, number: u8) {
    let Some(pooled) = &store.pooled else { return };
    let (partition, start) = (pooled.partition(store, number), cpu_time());
    let result = match kind {
        Kind::Serve => {
            partition.serve();
            Ok(())
        }
        Kind::Tidy => partition.tidy(),
        Kind::Compact => partition.compact().inspect_err(|_| {
            let mut schedule = lock(&pooled.schedule);
            schedule.next_compaction = Instant::now() + RETRY_COMPACTION_AFTER;
            schedule.want_compaction(number);
        }),
    };
    let mut claims = lock(&store.claims);
    claims.executor.unreported_ns += cpu_ns_since(start);
    let is_closed = claims.executor.source.is_none();
    drop(claims);
    if let Some(error) = result.err().filter(|_| !is_closed) {
        store.reporter.report(format_args!("cannot tidy partition {number}: {error}"));
    }
    pooled.end_job(kind, number);
    store.wake_committer();
}
