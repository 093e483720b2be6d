//! An open store, and the two jobs that its threads do for it.
//!
//! `dispatch` takes the workers' calls and answers reads. `commit` takes all the transactions that
//! are waiting, and syncs them together. Each job has a lock and a `Database` of its own, so a read
//! waits for no other key's sync. Whoever needs both locks takes `writer` first.
//!
//! In a host pool there is no `writer`, and `commit` only starts the jobs of `pooled`.

use super::claim::{Charge, Write};
use super::claims::Claims;
use super::database::{self, Database};
use super::edit::Allowance;
use super::executor::{Executor, Source};
use super::expiry::KEYS_PER_COMMIT;
use super::pooled::{self, Pooled};
use super::port::Port;
use super::records::{KeyId, Partitions};
use super::room::Room;
use super::threads::Threads;
use super::writer::Writer;
use super::{Error, Result, lock};
use crate::keys::{self, Logout, SessionSecret, SessionState};
use crate::telemetry::log::Log;
use crate::tenancy::rate::RateLimit;
use crate::tenancy::tenant::Tenant;
use nix::time::ClockId;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// The most uses that one commit records, so that transactions do not wait long behind them.
const USES_PER_COMMIT: usize = 256;

/// Logs a store's errors, at a limited rate.
pub(super) struct Reporter {
    log: Arc<Log>,
    tenant: String,
    chain: String,
    rate: RateLimit,
}

impl Reporter {
    pub(super) fn new(log: Arc<Log>, tenant: &str, chain: &str) -> Self {
        Self { log, tenant: tenant.into(), chain: chain.into(), rate: RateLimit::new(1, 20) }
    }

    pub(super) fn report(&self, message: fmt::Arguments) {
        if self.rate.allow(pool::clock::now_ns()) {
            self.log.error_by_name(&self.tenant, &self.chain, &message.to_string());
        }
    }
}

/// Why a store closes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    /// The host has no version of the chain any more.
    Removal,
    /// The daemon ends, and another may go on with the same files.
    Exit,
}

pub(crate) struct Store {
    pub sessions: Arc<SessionState>,
    pub(super) path: PathBuf,
    pub(super) tenant: Arc<Tenant>,
    pub(super) threads: Arc<Threads>,
    // The reader is in `claims`, and must be closed before the writer.
    pub(super) claims: Mutex<Claims>,
    /// `None` until the store has its files, and once it has let go of them.
    writer: Mutex<Option<Writer>>,
    pub(super) pooled: Option<Pooled>,
    pub(super) reporter: Arc<Reporter>,
    /// The engine's memory, which counts from when a version with `storage` connects.
    engine_memory: Mutex<Charge>,
    logouts_memory: Mutex<Charge>,

    pub(super) last_epoch: AtomicU64,
    /// Whether a call is waiting for another instance to end.
    pub(super) has_waiters: AtomicBool,
    pub(super) has_lost_notes: AtomicBool,
    /// How many versions have the store open without `storage`, and so record no uses.
    pub(super) versions_without_uses: AtomicUsize,
    pub(super) needs_dispatch: AtomicBool,
    pub(super) needs_commit: AtomicBool,
    /// Whether to record uses and delete expired keys after the next commit.
    pub(super) needs_upkeep: AtomicBool,
    /// How many control threads have the writer, or are waiting for it.
    writer_wanted: AtomicUsize,
}

pub(super) fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

pub(super) fn cpu_ns_since(start: Duration) -> u64 {
    cpu_time().saturating_sub(start).as_nanos() as u64
}

impl Store {
    /// The store has no files yet, so its calls wait.
    pub(super) fn new(
        path: PathBuf,
        secret: &SessionSecret,
        pooled: Option<Pooled>,
        tenant: &Arc<Tenant>,
        reporter: Reporter,
        threads: Arc<Threads>,
    ) -> Self {
        let reporter = Arc::new(reporter);
        let executor = Executor::new(reporter.clone(), tenant);
        Self {
            sessions: Arc::new(SessionState::new(secret)),
            path,
            tenant: tenant.clone(),
            threads,
            claims: Mutex::new(Claims::new(executor, tenant.clone())),
            writer: Mutex::new(None),
            pooled,
            reporter,
            engine_memory: Mutex::new(Charge::new(tenant, 0)),
            logouts_memory: Mutex::new(Charge::new(tenant, 0)),
            last_epoch: AtomicU64::new(0),
            has_waiters: AtomicBool::new(false),
            has_lost_notes: AtomicBool::new(false),
            versions_without_uses: AtomicUsize::new(0),
            needs_dispatch: AtomicBool::new(false),
            needs_commit: AtomicBool::new(false),
            needs_upkeep: AtomicBool::new(false),
            writer_wanted: AtomicUsize::new(0),
        }
    }

    pub(super) fn open_source(&self, allowance: Arc<Allowance>) -> Result<Source> {
        let room = Room::new(allowance, &self.path).map_err(anyhow::Error::from)?;
        Ok(Source { reader: Database::open_reader(&self.path)?, room })
    }

    /// Gives a single host's store its files, and lets its calls go ahead.
    pub(super) fn attach(&self, writer: Writer) -> Result<()> {
        let source = self.open_source(writer.allowance.clone())?;
        self.load_logouts(&writer.database)?;
        self.sessions.set_secret(&writer.summary.secret);
        *lock(&self.writer) = Some(writer);
        self.with_claims(|claims| {
            claims.executor.source = Some(source);
            claims.executor.gate.open_all();
            claims.retry_blocked();
        });
        Ok(())
    }

    /// Makes this host the partition's owner, and returns at once.
    pub(crate) fn own(&self, partition: u8, epoch: u64) {
        self.pooled.iter().for_each(|pooled| pooled.set_owner(self, partition, Some(epoch)));
    }

    /// Fences the partition's instances, and returns at once.
    pub(crate) fn disown(&self, partition: u8) {
        self.pooled.iter().for_each(|pooled| pooled.set_owner(self, partition, None));
    }

    /// Brings the partition's working copy up to date, before a move. This blocks.
    pub(crate) fn prefetch(&self, partition: u8) -> Result<()> {
        self.pooled.as_ref().map_or(Ok(()), |pooled| pooled.partition(self, partition).prefetch())
    }

    /// Shows the workers the logouts that are on the disk.
    pub(super) fn load_logouts(&self, database: &Database) -> Result<()> {
        database.logouts()?.into_iter().for_each(|logout| self.show_logout(logout));
        Ok(())
    }

    pub(super) fn show_logout(&self, logout: Logout) {
        self.sessions.logouts.add(logout);
        lock(&self.logouts_memory).set(self.sessions.logouts.size());
    }

    pub(super) fn add_port(&self, port: Arc<Port>) {
        lock(&self.engine_memory)
            .set(database::MEMORY + self.pooled.as_ref().map_or(0, |_| pooled::MEMORY));
        lock(&self.claims).ports.push(port);
    }

    /// This neither allocates nor blocks.
    pub(super) fn wake_dispatcher(&self) {
        if !self.needs_dispatch.swap(true, SeqCst) {
            self.threads.dispatcher.unpark();
        }
    }

    pub(super) fn wake_committer(&self) {
        if !self.needs_commit.swap(true, SeqCst) {
            self.threads.committer.unpark();
        }
    }

    /// Runs `body` on the claims, and then wakes the threads for which it has made work.
    pub(super) fn with_claims<T>(&self, body: impl FnOnce(&mut Claims) -> T) -> T {
        let mut claims = lock(&self.claims);
        let value = body(&mut claims);
        claims.executor.wake_workers();
        // A holder that ended just before `has_waiters` was set has woken nobody.
        let had_waiters = self.has_waiters.swap(claims.has_waiters(), SeqCst);
        let needs_dispatch = claims.has_changes() || (claims.has_waiters() && !had_waiters);
        let needs_commit =
            !claims.executor.writes.is_empty() || !claims.executor.blocked.is_empty();
        drop(claims);
        if needs_dispatch {
            self.wake_dispatcher();
        }
        if needs_commit {
            self.wake_committer();
        }
        value
    }

    /// Runs `body` on the writer, between two commits. For a control thread.
    pub(super) fn with_writer<T>(&self, body: impl FnOnce(&mut Writer) -> Result<T>) -> Result<T> {
        self.with_writer_slot(|slot| body(slot.as_mut().ok_or_else(Error::closed)?))
    }

    fn with_writer_slot<T>(&self, body: impl FnOnce(&mut Option<Writer>) -> T) -> T {
        self.writer_wanted.fetch_add(1, SeqCst);
        let value = body(&mut lock(&self.writer));
        self.writer_wanted.fetch_sub(1, SeqCst);
        self.wake_committer();
        value
    }

    /// The writer, unless a control thread wants it. The thread has other stores to serve.
    fn free_writer(&self) -> Option<MutexGuard<'_, Option<Writer>>> {
        if self.writer_wanted.load(SeqCst) > 0 { None } else { self.writer.try_lock().ok() }
    }

    pub(super) fn take_calls(&self, claims: &mut Claims) {
        if self.has_lost_notes.swap(false, SeqCst) {
            claims.has_lost_uses = true;
            claims.look_at_all();
        }
        claims.run(Instant::now());
    }

    pub(super) fn dispatch(&self) {
        let start = cpu_time();
        self.with_claims(|claims| {
            self.take_calls(claims);
            if claims.has_changes() {
                self.take_calls(claims); // a new instance's first call takes two passes
            }
            claims.executor.unreported_ns += cpu_ns_since(start);
        });
    }

    /// Returns the claims. Unlike `with_claims`, this does not wake the `commit` thread, which calls it.
    pub(super) fn fail_hopeless_writes(&self) -> MutexGuard<'_, Claims> {
        let mut claims = lock(&self.claims);
        claims.fail_hopeless_writes();
        claims.executor.wake_workers();
        if claims.has_changes() {
            self.wake_dispatcher();
        }
        claims
    }

    pub(super) fn commit(self: &Arc<Self>, is_tick: bool) {
        if let Some(pooled) = &self.pooled {
            return pooled.start_jobs(self, is_tick);
        }
        let Some(mut slot) = self.free_writer() else { return };
        let Some(writer) = slot.as_mut() else { return drop(self.fail_hopeless_writes()) };
        self.commit_writes(writer);
        if self.needs_upkeep.swap(false, SeqCst) {
            let start = cpu_time();
            match self.do_upkeep(writer, keys::now_s()) {
                Ok(false) => {}
                Ok(true) => {
                    self.needs_upkeep.store(true, SeqCst);
                    self.wake_committer();
                }
                Err(error) => self.reporter.report(format_args!("cannot tidy the store: {error}")),
            }
            lock(&self.claims).executor.unreported_ns += cpu_ns_since(start);
        }
    }

    /// Returns whether there were any.
    fn commit_writes(&self, writer: &mut Writer) -> bool {
        let writes = std::mem::take(&mut lock(&self.claims).executor.writes);
        if writes.is_empty() {
            return false;
        }
        let start = cpu_time();
        let results =
            writer.commit_group(&writes.iter().map(Write::transaction).collect::<Vec<_>>());
        self.with_claims(|claims| {
            claims.executor.unreported_ns += cpu_ns_since(start);
            claims.executor.unreported_commits += std::mem::take(&mut writer.commits);
            for (write, result) in writes.into_iter().zip(results) {
                claims.finish(write, result);
            }
        });
        true
    }

    /// Records some uses, and returns whether more are waiting.
    fn record_uses(&self, writer: &mut Writer, now_s: u64) -> Result<bool> {
        let mut claims = lock(&self.claims);
        let uses: Vec<(KeyId, _)> =
            claims.uses.extract_if(|_, _| true).take(USES_PER_COMMIT).collect();
        if std::mem::take(&mut claims.has_lost_uses) {
            writer.uses_lost_s = now_s;
        }
        drop(claims);
        if !uses.is_empty() {
            let result =
                writer.commit(|edit| uses.iter().try_for_each(|&(id, it)| edit.record_use(id, it)));
            result.inspect_err(|_| writer.uses_lost_s = now_s)?;
        }
        Ok(uses.len() == USES_PER_COMMIT)
    }

    pub(super) fn record_all_uses(&self, writer: &mut Writer) -> Result<()> {
        self.dispatch();
        // New uses may keep coming, so only as many are recorded as are waiting now.
        let commits = lock(&self.claims).uses.len() / USES_PER_COMMIT + 1;
        (0..commits).try_for_each(|_| self.record_uses(writer, keys::now_s()).map(drop))
    }

    /// Records some uses, deletes some expired keys, and shrinks the file. Returns whether there is
    /// more to do.
    pub(super) fn do_upkeep(&self, writer: &mut Writer, now_s: u64) -> Result<bool> {
        let has_more_uses = self.record_uses(writer, now_s)?;
        let Some(retention) = lock(&self.claims).retention() else { return Ok(has_more_uses) };
        let keys = retention.front_of_queue(&writer.database, Partitions::ALL, now_s)?;
        let has_more = has_more_uses || keys.len() >= KEYS_PER_COMMIT;
        if !keys.is_empty() {
            let candidates = self.with_claims(|claims| {
                self.take_calls(claims);
                if claims.has_lost_uses {
                    writer.uses_lost_s = now_s;
                }
                claims.begin_expiry(keys)
            });
            let result = writer.commit(|edit| retention.expire(edit, &candidates, now_s));
            self.with_claims(|claims| claims.end_expiry(Partitions::ALL));
            result?;
        }
        if !has_more {
            writer.database.shrink()?;
        }
        Ok(has_more)
    }

    /// Stores what the workers have left, marks the store as closed, and lets go of its files. Every
    /// later call fails.
    pub(super) fn finish(self: &Arc<Self>, ending: Ending) {
        let result = match &self.pooled {
            Some(pooled) => pooled.finish(self, ending),
            None => self.close_files(),
        };
        if let Err(error) = result {
            self.reporter.report(format_args!("cannot close the store: {error}"));
        }
    }

    fn close_files(&self) -> Result<()> {
        self.with_writer_slot(|slot| {
            let result = slot.as_mut().map_or(Ok(()), |writer| self.store_the_rest(writer));
            self.with_claims(|claims| {
                claims.executor.gate.shut();
                claims.executor.source = None;
            });
            *slot = None;
            result
        })
    }

    fn store_the_rest(&self, writer: &mut Writer) -> Result<()> {
        loop {
            self.dispatch();
            if !self.commit_writes(writer) && !lock(&self.claims).has_changes() {
                break;
            }
        }
        self.record_all_uses(writer)?;
        writer.is_closing = true;
        writer.commit(|_| Ok(()))?;
        writer.database.empty_log()
    }
}
