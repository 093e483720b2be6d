//! The access log: for each chain whose `http` stage asks for one, a file with a line of JSON for
//! each request.
//!
//! | Module | Job | Runs on |
//! | --- | --- | --- |
//! | `queue` | Carries one shard's records to the writer, and tells the shard when to wait | a worker |
//! | `writer` | Empties the queues in batches, with tenants taking turns | the `access-log` thread |
//! | `line` | Turns a record into a line | the `access-log` thread |
//! | `files` | Appends to a tenant's files, rotates them, and holds them to its quota | the `access-log` thread |
//! | `reader` | Reads the files back, for `edgectl logs --access` | a control thread |
//!
//! `AccessLogs` is what the control threads use.

mod files;
mod line;
mod queue;
mod reader;
mod writer;

pub(crate) use queue::{QUEUE_SIZE, Sender, Stamp};
pub(crate) use reader::Start;

use crate::bundle::check::check_name;
use crate::bundle::manifest::Manifest;
use crate::process::hold::Hold;
use crate::telemetry::counters::Counters;
use crate::telemetry::log::{Level, Log, Origin};
use crate::telemetry::log_queue::LogSource;
use anyhow::{Context, Result, ensure};
use queue::Sweeps;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use writer::{Registration, Source};

/// How long a reader waits for the lines that are still in queues.
const FLUSH_BEFORE_READ: Duration = Duration::from_secs(1);
/// How long a host that is stopping waits for them.
const FLUSH_AT_STOP: Duration = Duration::from_secs(5);
const FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The most threads that may be reading one tenant's files. On a stuck disk none of them returns.
const MAX_READERS: usize = 64;

/// A version of a chain that is about to log.
pub(crate) struct NewVersion {
    pub chain: Arc<dyn LogSource>,
    /// The version's revision, or 0 while it has none.
    pub revision: Arc<AtomicU64>,
    /// Where the writer counts the chain's lines. No other thread may write to these.
    pub counters: Arc<Counters>,
    /// The bytes that all files of the chain's tenant may take.
    pub quota: Option<u64>,
    pub workers: usize,
}

/// The `access-log` thread.
struct WriterHandle {
    thread: Thread,
    registrations: mpsc::Sender<Registration>,
}

#[derive(Default)]
struct State {
    /// Started for the first chain that logs.
    writer: Option<WriterHandle>,
    /// For each tenant that has had a chain that logs, by its name.
    sweeps: HashMap<String, Arc<Sweeps>>,
    /// How many threads are reading each tenant's files.
    readers: HashMap<String, usize>,
}

pub(crate) struct AccessLogs {
    /// Has a folder for each tenant. Without it, as in a replay, nothing is logged.
    root: Option<PathBuf>,
    log: Arc<Log>,
    /// Never locked while the disk is used.
    state: Mutex<State>,
    /// Placed while an older daemon writes the files. It must be placed before any version opens.
    pub disk: Arc<Hold>,
}

impl AccessLogs {
    pub(crate) fn new(root: Option<PathBuf>, log: Arc<Log>) -> Self {
        Self { root, log, state: Mutex::default(), disk: Arc::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The folder with the chain's log, if the chain keeps one.
    fn folder(&self, manifest: &Manifest) -> Option<PathBuf> {
        let root = self.root.as_ref().filter(|_| manifest.has_access_log())?;
        Some(root.join(&manifest.tenant))
    }

    /// The file that gets the chain's new lines, if the chain keeps a log.
    pub(crate) fn path(&self, manifest: &Manifest) -> Option<PathBuf> {
        Some(self.folder(manifest)?.join(files::current_name(&manifest.name)))
    }

    /// Returns a queue for each worker, or none if the version keeps no log. The writer forgets the
    /// version once they have all been dropped.
    pub(crate) fn open(&self, version: NewVersion) -> Result<Vec<Sender>> {
        let manifest = version.chain.manifest();
        let (Some(folder), Some(path)) = (self.folder(manifest), self.path(manifest)) else {
            return Ok(Vec::new());
        };
        let mut state = self.state();
        let sweeps = state.sweeps.entry(manifest.tenant.clone()).or_default().clone();
        let writer = match &mut state.writer {
            Some(writer) => writer,
            none => none.insert(self.start_writer()?),
        };
        let queues = (0..version.workers).map(|_| queue::new(&sweeps, &writer.thread));
        let (senders, receivers) = queues
            .collect::<Result<(Vec<_>, Vec<_>), _>>()
            .context("cannot reserve memory for the access log")?;
        let source = Source::new(&version, receivers);
        let registration =
            Registration { sweeps: sweeps.clone(), folder, quota: version.quota, source };
        let _ = writer.registrations.send(registration);
        sweeps.request(&writer.thread);
        // An older daemon's log has this entry already.
        if !self.disk.is_placed() {
            let message = format!("the access log is {}", path.display());
            self.log.add(Level::Info, Origin::chain(manifest), message.as_bytes(), &[]);
        }
        Ok(senders)
    }

    fn start_writer(&self) -> Result<WriterHandle> {
        let (registrations, receiver) = mpsc::channel();
        let (log, disk) = (self.log.clone(), self.disk.clone());
        let started = thread::Builder::new()
            .name("access-log".into())
            .spawn(move || {
                drop(disk.pass());
                writer::write_forever(&receiver, &log);
            })
            .context("cannot start the access log's thread")?;
        Ok(WriterHandle { thread: started.thread().clone(), registrations })
    }

    /// Waits until the records that are queued now have been written, for one tenant or for all.
    fn flush(&self, only_tenant: Option<&str>, timeout: Duration) {
        let mut awaited = Vec::new();
        let state = self.state();
        let Some(writer) = &state.writer else { return };
        for (tenant, sweeps) in &state.sweeps {
            if only_tenant.is_none_or(|name| name == tenant) {
                awaited.push((sweeps.clone(), sweeps.started.load(SeqCst) + 1));
                sweeps.request(&writer.thread);
            }
        }
        drop(state);
        let deadline = Instant::now() + timeout;
        for (sweeps, number) in awaited {
            while sweeps.finished.load(SeqCst) < number && Instant::now() < deadline {
                thread::sleep(FLUSH_POLL_INTERVAL);
            }
        }
    }

    /// Writes the last lines. The workers must have stopped.
    pub(crate) fn finish(&self) {
        self.flush(None, FLUSH_AT_STOP);
    }

    /// Returns a page of the log of the chain `tenant/name`, as JSON. The chain need not be loaded.
    pub(crate) fn read(&self, chain: &str, start: Start) -> Result<String> {
        let (tenant, name) = chain.split_once('/').context("the chain is not TENANT/NAME")?;
        check_name("tenant", tenant)?;
        check_name("chain", name)?;
        let root = self.root.as_ref().context("this host keeps no access logs")?;
        {
            let mut state = self.state();
            let readers = state.readers.entry(tenant.into()).or_default();
            ensure!(*readers < MAX_READERS, "{MAX_READERS} reads are waiting for the disk already");
            *readers += 1;
        }
        self.flush(Some(tenant), FLUSH_BEFORE_READ);
        let page = reader::read_page(&root.join(tenant), name, start);
        self.state().readers.entry(tenant.into()).and_modify(|readers| *readers -= 1);
        page.context("cannot read the access log")
    }
}
