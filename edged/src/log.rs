//! The log. A worker drops a fixed-size note into a queue; other threads make text of it.

use crate::chain::{Chain, stage_name};
use crate::manifest::Manifest;
use crate::tallies::{Tallies, Tally};
use crossbeam_queue::ArrayQueue;
use mma::abi::MAX_LOG;
use nix::errno::Errno;
use pool::Crash;
use serde::Serialize;
use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::net::IpAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, SystemTime};

/// Records that `edgectl logs` can still get.
const KEPT: usize = 10_000;
const QUEUED: usize = 2048;

pub struct Note {
    pub slot: usize,
    pub group: usize,
    pub client: Option<IpAddr>,
    pub event: Event,
}

#[expect(clippy::large_enum_variant, reason = "a worker may not allocate")]
pub enum Event {
    Line {
        stage: u32,
        len: usize,
        text: [u8; MAX_LOG],
    },
    Crash(Crash),
    /// A connection to this one of the chain's backends, or to an unknown one, was not made.
    NotConnected(Option<usize>, Errno),
}

#[derive(Clone, Serialize)]
pub struct Record {
    pub sequence: u64,
    time: String,
    level: &'static str,
    tenant: String,
    chain: String,
    stage: Option<String>,
    client: Option<IpAddr>,
    message: String,
    backtrace: Vec<String>,
    /// All of the above, as a person reads it.
    text: String,
}

/// Text from a guest or a bundle, with nothing left that a terminal would act on.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).trim_end_matches(['\r', '\n']).chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

#[derive(Default)]
pub struct Log {
    records: Mutex<VecDeque<Record>>,
    added: Condvar,
}

pub struct Entry<'a> {
    pub level: &'static str,
    pub manifest: &'a Manifest,
    pub stage: Option<&'a str>,
    pub client: Option<IpAddr>,
}

impl<'a> Entry<'a> {
    pub fn error(manifest: &'a Manifest) -> Self {
        Self { level: "error", manifest, stage: None, client: None }
    }
}

impl Log {
    fn records(&self) -> MutexGuard<'_, VecDeque<Record>> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, entry: Entry, message: &[u8], backtrace: &[String]) {
        let Entry { level, manifest, stage, client } = entry;
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let (tenant, chain, message) =
            (manifest.tenant.clone(), manifest.name.clone(), printable(message));
        let backtrace: Vec<_> = backtrace.iter().map(|line| printable(line.as_bytes())).collect();
        let mut text = format!("{time} {level} {tenant}/{chain}");
        text.extend(stage.map(|stage| format!(" stage {stage}")));
        text.extend(client.map(|client| format!(" client {client}")));
        text += &format!(": {message}");
        text.extend(backtrace.iter().map(|line| format!("\n    {line}")));

        let mut records = self.records();
        let sequence = records.back().map_or(1, |last| last.sequence + 1);
        if records.len() == KEPT {
            records.pop_front();
        }
        let stage = stage.map(str::to_owned);
        records.push_back(Record {
            sequence,
            time,
            level,
            tenant,
            chain,
            stage,
            client,
            message,
            backtrace,
            text,
        });
        self.added.notify_all();
    }

    /// The records after the one with this number, waiting up to `patience` for there to be any.
    pub fn after(&self, sequence: u64, patience: Duration) -> Vec<Record> {
        let none_yet = |records: &mut VecDeque<Record>| {
            records.back().is_none_or(|last| last.sequence <= sequence)
        };
        let (records, _) = self
            .added
            .wait_timeout_while(self.records(), patience, none_yet)
            .unwrap_or_else(PoisonError::into_inner);
        records
            .range(records.partition_point(|record| record.sequence <= sequence)..)
            .cloned()
            .collect()
    }

    /// Has a thread to itself, so that a reader who stops holds up nothing else.
    pub fn print_forever(&self, as_json: bool) {
        let mut printed = 0;
        loop {
            for record in self.after(printed, Duration::from_secs(3600)) {
                printed = record.sequence;
                let line =
                    if as_json { serde_json::json!(record).to_string() } else { record.text };
                let _ = std::io::stderr().write_all((line + "\n").as_bytes());
            }
        }
    }

    fn add_note(&self, chain: &Chain, note: &Note) {
        let entry = |level, stage| {
            let stage = Some(stage_name(&chain.manifest, note.group, stage));
            Entry { level, manifest: &chain.manifest, stage, client: note.client }
        };
        match &note.event {
            Event::Line { stage, len, text } => self.add(entry("info", *stage), &text[..*len], &[]),
            Event::NotConnected(backend, error) => {
                let cause = match *error {
                    Errno::EUSERS => "there are too many connections already",
                    Errno::EDESTADDRREQ => "its name has not been resolved",
                    other => other.desc(),
                };
                let message = backend.map_or(
                    "it asked for a backend that the chain does not declare".into(),
                    |index| {
                        format!("cannot connect to backend {}: {cause}", chain.backends[index].name)
                    },
                );
                self.add(entry("error", u32::MAX), message.as_bytes(), &[]);
            }
            Event::Crash(crash) => {
                let message = format!("crashed: it {}", crash.fault);
                self.add(
                    entry("error", crash.stage),
                    message.as_bytes(),
                    &chain.backtrace(note.group, crash),
                );
            }
        }
    }
}

struct Pending {
    queue: ArrayQueue<Note>,
    log: Arc<Log>,
    /// By slot. It is held while a note is between the two.
    chains: Mutex<HashMap<usize, Arc<Chain>>>,
}

impl Pending {
    fn write_out(&self) -> MutexGuard<'_, HashMap<usize, Arc<Chain>>> {
        let chains = self.chains.lock().unwrap_or_else(PoisonError::into_inner);
        for note in std::iter::from_fn(|| self.queue.pop()).take(QUEUED) {
            chains.get(&note.slot).inspect(|chain| self.log.add_note(chain, &note));
        }
        chains
    }
}

/// The workers' end of the log.
#[derive(Clone)]
pub struct Notes {
    pending: Arc<Pending>,
    tallies: Arc<Tallies>,
    reader: Thread,
}

impl Notes {
    pub fn start(log: Arc<Log>, tallies: Arc<Tallies>) -> std::io::Result<Self> {
        let pending =
            Arc::new(Pending { queue: ArrayQueue::new(QUEUED), log, chains: Mutex::default() });
        let (notes, counted) = (pending.clone(), tallies.clone());
        let reader = thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                counted.add_up();
                drop(notes.write_out());
                thread::park();
            }
        })?;
        Ok(Self { pending, tallies, reader: reader.thread().clone() })
    }

    /// Blocks until all that was pushed is in the log.
    pub fn write_out(&self) {
        drop(self.pending.write_out());
    }

    /// Says whose the slot is from now on. What its last owner pushed is written out first.
    pub fn assign(&self, slot: usize, chain: Option<Arc<Chain>>) {
        let mut chains = self.pending.write_out();
        chains.remove(&slot);
        chains.extend(chain.map(|chain| (slot, chain)));
    }

    /// Returns whether there was room.
    pub fn push(&self, note: Note) -> bool {
        let pushed = self.pending.queue.push(note).is_ok();
        self.reader.unpark();
        pushed
    }

    /// Likewise.
    pub fn count(&self, tally: Tally) -> bool {
        let pushed = self.tallies.queue.push(tally).is_ok();
        self.reader.unpark();
        pushed
    }
}
