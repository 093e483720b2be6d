//! How a worker logs: it pushes a record of fixed size onto a bounded queue, and the `log` thread
//! turns the record into text for the `Log`. That thread also adds up the flow statistics.
//!
//! Workers call `LogQueue::push` and `LogQueue::push_flow_sample`, which neither allocate nor
//! block. Everything else here runs on the `log` thread or on a control thread.

use crate::bundle::manifest::Manifest;
use crate::telemetry::flow_statistics::{FlowSample, FlowStatistics};
use crate::telemetry::log::{Level, Log, Origin};
use crossbeam_queue::ArrayQueue;
use mma::abi::{MAX_CALL_DEPTH, MAX_KEY, MAX_LOG};
use nix::errno::Errno;
use pool::{Crash, Fault};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use switch::failover::Change;

const QUEUE_CAPACITY: usize = 2048;

/// What a worker logs.
pub(crate) struct LogRecord {
    /// Identifies the chain's version: the index of its shard in every worker. `LogQueue::assign`
    /// gives each slot a `LogSource`.
    pub slot: usize,
    pub group: usize,
    pub client: Option<IpAddr>,
    pub event: Event,
}

pub(crate) enum Event {
    /// The stage with this index in its group logged the first `len` bytes of `text`.
    Line {
        stage: u32,
        len: usize,
        text: [u8; MAX_LOG],
    },
    /// The Linux layer says why it is about to crash its instance.
    CrashCause {
        len: usize,
        text: [u8; MAX_LOG],
    },
    Crash(Crash),
    /// Connecting to the backend with this index failed. With `None`, the stage named a backend
    /// that the chain does not declare.
    NotConnected {
        backend: Option<usize>,
        error: Errno,
    },
    /// One of the several addresses of the backend with this index has gone down or come up.
    BackendAddress {
        backend: usize,
        change: Change,
    },
    /// Writes of the chain's ledger have begun to fail.
    LedgerNotStored(Errno),
}

/// A version of a chain, as far as the `log` thread needs it to turn records into text.
pub(crate) trait LogSource: Send + Sync {
    fn manifest(&self) -> &Manifest;

    /// The function and source line of each frame of a crash in this group.
    fn backtrace(&self, group: usize, crash: &Crash) -> Vec<String>;
}

impl LogRecord {
    fn write_to(&self, log: &Log, source: &dyn LogSource) {
        let manifest = source.manifest();
        // The host cannot tell which stage asked for a backend or for the ledger, so those errors
        // name no stage.
        let chain = Origin { manifest, stage: None, client: self.client };
        let stage =
            |index| Origin { stage: Some(manifest.groups[self.group].stage_name(index)), ..chain };
        match &self.event {
            Event::Line { stage: index, len, text } => {
                log.add(Level::Info, stage(*index), &text[..*len], &[]);
            }
            Event::CrashCause { len, text } => log.add(Level::Error, stage(0), &text[..*len], &[]),
            Event::Crash(crash) => {
                // The Linux layer turns a program's own faults into signals. An illegal instruction
                // is the layer's way to crash, once it has logged the cause.
                let has_program = manifest.groups[self.group].program.is_some();
                let message = if has_program && crash.fault == Fault::Instruction {
                    "crashed: it failed, as its `edgectl:` line before this says".into()
                } else {
                    format!("crashed: it {}", crash.fault)
                };
                let backtrace = source.backtrace(self.group, crash);
                log.add(Level::Error, stage(crash.stage), message.as_bytes(), &backtrace);
            }
            Event::BackendAddress { backend, change: Change { address, error } } => {
                let Some(name) = manifest.backends.keys().nth(*backend) else { return };
                let (level, state) = match error {
                    Some(error) => (Level::Error, format!("down: {}", error.desc())),
                    None => (Level::Info, "up again".into()),
                };
                let message = format!("backend {name}: {address} is {state}");
                log.add(level, chain, message.as_bytes(), &[]);
            }
            Event::NotConnected { backend, error } => {
                match backend.and_then(|index| manifest.backends.iter().nth(index)) {
                    Some((name, backend)) => {
                        let cause = match &backend.chain {
                            Some(callee) => why_not_called(callee, *error),
                            None => why_not_connected(*error).into(),
                        };
                        log.error(chain, &format!("cannot connect to backend {name}: {cause}"));
                    }
                    None => {
                        log.error(chain, "it asked for a backend that the chain does not declare");
                    }
                }
            }
            Event::LedgerNotStored(error) => {
                let cause = error.desc();
                let message =
                    format!("cannot store the ledger, so `caplets` admits nothing: {cause}");
                log.error(chain, &message);
            }
        }
    }
}

/// Explains an error from connecting to a backend. The daemon uses some codes for its own limits.
fn why_not_connected(error: Errno) -> &'static str {
    match error {
        Errno::EUSERS => "there are too many connections already",
        Errno::EDQUOT => "the tenant has all the `connections` of its quota",
        Errno::EMFILE | Errno::ENFILE => "the host is short of sockets (see `ulimit -n`)",
        Errno::EDESTADDRREQ => "its name has not been resolved",
        Errno::EPROTOTYPE => {
            "it is declared as tls://, but was to be sent plain text. A program does its own TLS"
        }
        other => other.desc(),
    }
}

/// Explains an error from calling the chain `callee`.
fn why_not_called(callee: &str, error: Errno) -> String {
    match error {
        Errno::ENOENT => format!("chain {callee} is not deployed on this host"),
        Errno::EOPNOTSUPP => format!("chain {callee} takes no calls, since it needs packets"),
        Errno::ENOKEY => format!("chain {callee} is per-key, and the call has no key"),
        Errno::EKEYREJECTED => {
            format!("a key is 1 to {MAX_KEY} bytes of UTF-8, without control characters")
        }
        Errno::EACCES => "only a per-flow chain may use sessions".into(),
        Errno::ELOOP => format!("calls are nested over {MAX_CALL_DEPTH} deep, perhaps in a loop"),
        Errno::ENOBUFS => "the host has too many open calls".into(),
        other => why_not_connected(other).into(),
    }
}

type SourcesBySlot = HashMap<usize, Arc<dyn LogSource>>;

/// What the workers, the `log` thread and the control threads share.
struct Shared {
    queue: ArrayQueue<LogRecord>,
    log: Arc<Log>,
    /// Locked from before a record leaves the queue until it is in the log, so that the record's
    /// slot cannot pass to another chain in between.
    sources: Mutex<SourcesBySlot>,
}

impl Shared {
    /// Locks the sources, and moves the queued records to the log. It takes at most one queue's
    /// worth, so that workers that keep pushing cannot hold the caller here.
    fn lock_and_drain(&self) -> MutexGuard<'_, SourcesBySlot> {
        let sources = self.sources.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..QUEUE_CAPACITY {
            let Some(record) = self.queue.pop() else { break };
            if let Some(source) = sources.get(&record.slot) {
                record.write_to(&self.log, source.as_ref());
            }
        }
        sources
    }
}

/// A handle on the host's one queue. Each worker has a clone.
#[derive(Clone)]
pub(crate) struct LogQueue {
    shared: Arc<Shared>,
    flow_statistics: Arc<FlowStatistics>,
    log_thread: Thread,
}

impl LogQueue {
    /// Starts the `log` thread, which runs for as long as the process does.
    pub(crate) fn start(
        log: Arc<Log>,
        flow_statistics: Arc<FlowStatistics>,
    ) -> std::io::Result<Self> {
        let queue = ArrayQueue::new(QUEUE_CAPACITY);
        let shared = Arc::new(Shared { queue, log, sources: Mutex::default() });
        let drain_forever = {
            let shared = shared.clone();
            let flow_statistics = flow_statistics.clone();
            move || {
                loop {
                    flow_statistics.drain();
                    drop(shared.lock_and_drain());
                    thread::park();
                }
            }
        };
        let log_thread = thread::Builder::new().name("log".into()).spawn(drain_forever)?;
        Ok(Self { shared, flow_statistics, log_thread: log_thread.thread().clone() })
    }

    /// Blocks until every record that was pushed before this call is in the log.
    pub(crate) fn flush(&self) {
        drop(self.shared.lock_and_drain());
    }

    /// Sets the version to which a slot's records belong, or with `None` frees the slot. Records
    /// that are already queued are first logged under the slot's previous version.
    pub(crate) fn assign(&self, slot: usize, source: Option<Arc<dyn LogSource>>) {
        let mut sources = self.shared.lock_and_drain();
        match source {
            Some(source) => sources.insert(slot, source),
            None => sources.remove(&slot),
        };
    }

    /// Queues a record for the log. Returns false if the queue is full.
    pub(crate) fn push(&self, record: LogRecord) -> bool {
        let is_queued = self.shared.queue.push(record).is_ok();
        self.log_thread.unpark();
        is_queued
    }

    /// Queues a sample for the flow statistics. Returns false if their queue is full.
    pub(crate) fn push_flow_sample(&self, sample: FlowSample) -> bool {
        let is_queued = self.flow_statistics.push(sample);
        self.log_thread.unpark();
        is_queued
    }
}
