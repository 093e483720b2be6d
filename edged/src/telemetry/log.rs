//! The host's log: a bounded buffer of the latest entries, as text that is safe to show on a
//! terminal.
//!
//! `edgectl logs` reads the buffer through the control socket, and the `printer` thread copies it
//! to standard error. Adding an entry allocates and takes a lock, so workers go through
//! `log_queue`.

use crate::bundle::manifest::Manifest;
use crate::process::hold::Hold;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::io::Write;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

/// How many entries the buffer keeps.
const CAPACITY: usize = 10_000;

#[derive(Clone, Copy, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Level {
    Info,
    Error,
}

/// What an entry is about.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub manifest: &'a Manifest,
    pub stage: Option<&'a str>,
    pub client: Option<IpAddr>,
}

/// An `Origin` that has its chain's names in place of a manifest.
struct Source<'a> {
    tenant: &'a str,
    chain: &'a str,
    stage: Option<&'a str>,
    client: Option<IpAddr>,
}

impl<'a> Origin<'a> {
    /// The chain as a whole.
    pub(crate) fn chain(manifest: &'a Manifest) -> Self {
        Self { manifest, stage: None, client: None }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// Counts up from 1.
    sequence: u64,
    time: String,
    level: Level,
    tenant: String,
    chain: String,
    stage: Option<String>,
    client: Option<IpAddr>,
    message: String,
    backtrace: Vec<String>,
    /// The fields from `time` on, formatted for a person to read.
    text: String,
}

/// How the `printer` thread writes an entry.
#[derive(Clone, Copy)]
pub(crate) enum Format {
    Text,
    Json,
}

/// Makes text from a guest or a bundle safe to show, by escaping every character that a terminal
/// would act on. Line breaks at the end are dropped.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).trim_end_matches(['\r', '\n']).chars() {
        // Unicode's line and paragraph separators, and its controls for bidirectional text.
        let changes_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || changes_layout {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

/// A log as a daemon hands it to its successor.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedLog {
    entries: VecDeque<Entry>,
    last_sequence: u64,
    lost: u64,
}

impl SavedLog {
    pub(crate) fn empty_after(last_sequence: u64) -> Self {
        Self { entries: VecDeque::new(), last_sequence, lost: 0 }
    }
}

#[derive(Default)]
pub(crate) struct Log {
    /// Oldest first.
    entries: Mutex<VecDeque<Entry>>,
    /// Wakes the printer.
    entry_added: Condvar,
    /// The sequence number of the last entry that the printer has taken.
    last_taken: AtomicU64,
    lost: AtomicU64,
    /// Changed only while `entries` is locked.
    last_sequence: AtomicU64,
    /// Placed while an older daemon's entries have yet to come, since they will renumber these.
    pub incomplete: Hold,
}

impl Log {
    fn entries(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds an entry, and drops the oldest if the buffer is full.
    pub(crate) fn add(&self, level: Level, origin: Origin, message: &[u8], backtrace: &[String]) {
        let Origin { manifest, stage, client } = origin;
        let source = Source { tenant: &manifest.tenant, chain: &manifest.name, stage, client };
        self.add_from(level, source, message, backtrace);
    }

    /// Adds an error that is about all versions of a chain.
    pub(crate) fn error_by_name(&self, tenant: &str, chain: &str, message: &str) {
        let source = Source { tenant, chain, stage: None, client: None };
        self.add_from(Level::Error, source, message.as_bytes(), &[]);
    }

    /// Adds an error that is about no chain. Its tenant and chain are empty.
    pub(crate) fn host_error(&self, message: &str) {
        self.error_by_name("", "", message);
    }

    fn add_from(&self, level: Level, source: Source, message: &[u8], backtrace: &[String]) {
        let Source { tenant, chain, stage, client } = source;
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let message = printable(message);
        let backtrace: Vec<_> = backtrace.iter().map(|line| printable(line.as_bytes())).collect();

        let subject = if tenant.is_empty() { "host".into() } else { format!("{tenant}/{chain}") };
        let mut text = format!("{time} {level} {subject}");
        if let Some(stage) = stage {
            text += &format!(" stage {stage}");
        }
        if let Some(client) = client {
            text += &format!(" client {client}");
        }
        text += &format!(": {message}");
        for line in &backtrace {
            text += &format!("\n    {line}");
        }

        let mut entries = self.entries();
        let sequence = self.last_sequence.fetch_add(1, SeqCst) + 1;
        if entries.len() == CAPACITY
            && let Some(oldest) = entries.pop_front()
            && oldest.sequence > self.last_taken.load(SeqCst)
        {
            self.lost.fetch_add(1, SeqCst);
        }
        entries.push_back(Entry {
            sequence,
            time,
            level,
            tenant: tenant.to_owned(),
            chain: chain.to_owned(),
            stage: stage.map(str::to_owned),
            client,
            message,
            backtrace,
            text,
        });
        self.entry_added.notify_all();
    }

    /// Adds an error that has no backtrace.
    pub(crate) fn error(&self, origin: Origin, message: &str) {
        self.add(Level::Error, origin, message.as_bytes(), &[]);
    }

    /// The entries whose sequence numbers are higher than `sequence`.
    pub(crate) fn after(&self, sequence: u64) -> Vec<Entry> {
        if !self.incomplete.await_lifted() {
            return Vec::new();
        }
        let entries = self.entries();
        let start = entries.partition_point(|entry| entry.sequence <= sequence);
        entries.range(start..).cloned().collect()
    }

    pub(crate) fn last_sequence(&self) -> u64 {
        self.last_sequence.load(SeqCst)
    }

    pub(crate) fn save(&self) -> SavedLog {
        let entries = self.entries();
        let last_sequence = self.last_sequence();
        let unprinted =
            entries.iter().filter(|entry| entry.sequence > self.last_taken.load(SeqCst));
        let lost = self.lost() + unprinted.count() as u64;
        SavedLog { entries: entries.clone(), last_sequence, lost }
    }

    /// Puts an older daemon's entries before this log's own. The printer leaves them out.
    pub(crate) fn inherit(&self, saved: SavedLog) {
        let mut entries = self.entries();
        let mut own = std::mem::replace(&mut *entries, saved.entries);
        own.iter_mut().for_each(|entry| entry.sequence += saved.last_sequence);
        entries.append(&mut own);
        let excess = entries.len().saturating_sub(CAPACITY);
        entries.drain(..excess);
        self.last_sequence.fetch_add(saved.last_sequence, SeqCst);
        self.last_taken.fetch_add(saved.last_sequence, SeqCst);
        self.lost.fetch_add(saved.lost, SeqCst);
        self.incomplete.lift();
    }

    /// How many entries never reached standard error, because the printer fell behind or a write
    /// failed.
    pub(crate) fn lost(&self) -> u64 {
        self.lost.load(SeqCst)
    }

    /// Gives the printer a moment to take the entries so far, before the host ends.
    pub(crate) fn await_printer(&self) {
        const MAX_PAUSES: usize = 200;
        let last = self.entries().back().map_or(0, |last| last.sequence);
        for _ in (0..MAX_PAUSES).take_while(|_| self.last_taken.load(SeqCst) < last) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    /// Waits for an entry that the printer has not taken yet.
    fn take_next(&self) -> Entry {
        let mut entries = self.entries();
        loop {
            let last_taken = self.last_taken.load(SeqCst);
            let index = entries.partition_point(|entry| entry.sequence <= last_taken);
            if let Some(next) = entries.get(index) {
                self.last_taken.store(next.sequence, SeqCst);
                return next.clone();
            }
            entries = self.entry_added.wait(entries).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Copies entries to standard error. This is all that the `printer` thread does, so a reader of
    /// standard error who stops reading holds up nothing else.
    pub(crate) fn print_forever(&self, format: Format) {
        loop {
            let entry = self.take_next();
            let line = match format {
                Format::Text => entry.text,
                Format::Json => serde_json::json!(entry).to_string(),
            };
            if std::io::stderr().write_all((line + "\n").as_bytes()).is_err() {
                self.lost.fetch_add(1, SeqCst);
            }
        }
    }
}
