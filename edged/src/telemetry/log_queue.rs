//! How a worker logs: it drops a note of fixed size into a queue, and another thread makes text of it.

use crate::chain::{Chain, stage_name};
use crate::telemetry::flow_statistics::{FlowSample, FlowStatistics};
use crate::telemetry::log::{Entry, Log};
use crossbeam_queue::ArrayQueue;
use mma::abi::MAX_LOG;
use nix::errno::Errno;
use pool::Crash;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};

const QUEUED: usize = 2048;

pub(crate) struct LogRecord {
    pub slot: usize,
    pub group: usize,
    pub client: Option<IpAddr>,
    pub event: Event,
}

#[expect(clippy::large_enum_variant, reason = "a worker may not allocate")]
pub(crate) enum Event {
    Line {
        stage: u32,
        len: usize,
        text: [u8; MAX_LOG],
    },
    Crash(Crash),
    /// A connection to this one of the chain's backends, or to an unknown one, was not made.
    NotConnected(Option<usize>, Errno),
    LedgerNotStored(Errno),
}

fn write(log: &Log, chain: &Chain, note: &LogRecord) {
    let entry = |level, stage| {
        let stage = Some(stage_name(&chain.manifest, note.group, stage));
        Entry { level, manifest: &chain.manifest, stage, client: note.client }
    };
    // The host cannot tell which stage asked for a backend or for the ledger.
    let of_chain = Entry { client: note.client, ..Entry::error(&chain.manifest) };
    match &note.event {
        Event::Line { stage, len, text } => log.add(entry("info", *stage), &text[..*len], &[]),
        Event::NotConnected(backend, error) => {
            let cause = match *error {
                Errno::EUSERS => "there are too many connections already",
                Errno::EDQUOT => "the tenant has all the `connections` of its quota",
                Errno::EMFILE | Errno::ENFILE => "the host is short of sockets (see `ulimit -n`)",
                Errno::EDESTADDRREQ => "its name has not been resolved",
                other => other.desc(),
            };
            let message = backend.map_or(
                "it asked for a backend that the chain does not declare".into(),
                |index| {
                    format!("cannot connect to backend {}: {cause}", chain.backends[index].name)
                },
            );
            log.add(of_chain, message.as_bytes(), &[]);
        }
        Event::LedgerNotStored(error) => {
            let cause = error.desc();
            let message = format!("cannot store the ledger, so `caplets` admits nothing: {cause}");
            log.add(of_chain, message.as_bytes(), &[]);
        }
        Event::Crash(crash) => {
            let message = format!("crashed: it {}", crash.fault);
            log.add(
                entry("error", crash.stage),
                message.as_bytes(),
                &chain.backtrace(note.group, crash),
            );
        }
    }
}

struct Pending {
    queue: ArrayQueue<LogRecord>,
    log: Arc<Log>,
    /// By slot. It is held while a note is between the two.
    chains: Mutex<HashMap<usize, Arc<Chain>>>,
}

impl Pending {
    fn write_out(&self) -> MutexGuard<'_, HashMap<usize, Arc<Chain>>> {
        let chains = self.chains.lock().unwrap_or_else(PoisonError::into_inner);
        for note in std::iter::from_fn(|| self.queue.pop()).take(QUEUED) {
            chains.get(&note.slot).inspect(|chain| write(&self.log, chain, &note));
        }
        chains
    }
}

/// The workers' end of the log.
#[derive(Clone)]
pub(crate) struct LogQueue {
    pending: Arc<Pending>,
    flow_statistics: Arc<FlowStatistics>,
    reader: Thread,
}

impl LogQueue {
    pub(crate) fn start(
        log: Arc<Log>,
        flow_statistics: Arc<FlowStatistics>,
    ) -> std::io::Result<Self> {
        let pending =
            Arc::new(Pending { queue: ArrayQueue::new(QUEUED), log, chains: Mutex::default() });
        let (log_queue, counted) = (pending.clone(), flow_statistics.clone());
        let reader = thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                counted.add_up();
                drop(log_queue.write_out());
                thread::park();
            }
        })?;
        Ok(Self { pending, flow_statistics, reader: reader.thread().clone() })
    }

    /// Blocks until all that was pushed is in the log.
    pub(crate) fn write_out(&self) {
        drop(self.pending.write_out());
    }

    /// Says whose the slot is from now on. What its last owner pushed is written out first.
    pub(crate) fn assign(&self, slot: usize, chain: Option<Arc<Chain>>) {
        let mut chains = self.pending.write_out();
        chains.remove(&slot);
        chains.extend(chain.map(|chain| (slot, chain)));
    }

    /// Returns whether there was room.
    pub(crate) fn push(&self, note: LogRecord) -> bool {
        let pushed = self.pending.queue.push(note).is_ok();
        self.reader.unpark();
        pushed
    }

    /// Likewise.
    pub(crate) fn count(&self, tally: FlowSample) -> bool {
        let pushed = self.flow_statistics.queue.push(tally).is_ok();
        self.reader.unpark();
        pushed
    }
}
