//! The log: the latest records, as text that is safe to show.

use crate::bundle::manifest::Manifest;
use serde::Serialize;
use std::collections::VecDeque;
use std::io::Write;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

/// Records that `edgectl logs` can still get.
const KEPT: usize = 10_000;

#[derive(Clone, Serialize)]
pub(crate) struct Record {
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
pub(crate) struct Log {
    records: Mutex<VecDeque<Record>>,
    added: Condvar,
    /// The number of the last record that the printer has taken.
    taken: AtomicU64,
    /// Records that never reached standard error.
    lost: AtomicU64,
}

pub(crate) struct Entry<'a> {
    pub level: &'static str,
    pub manifest: &'a Manifest,
    pub stage: Option<&'a str>,
    pub client: Option<IpAddr>,
}

impl<'a> Entry<'a> {
    pub(crate) fn error(manifest: &'a Manifest) -> Self {
        Self { level: "error", manifest, stage: None, client: None }
    }
}

impl Log {
    fn records(&self) -> MutexGuard<'_, VecDeque<Record>> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add(&self, entry: Entry, message: &[u8], backtrace: &[String]) {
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
        if records.len() == KEPT
            && records.pop_front().is_some_and(|oldest| oldest.sequence > self.taken.load(SeqCst))
        {
            self.lost.fetch_add(1, SeqCst);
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

    /// The records after the one with this number.
    pub(crate) fn after(&self, sequence: u64) -> Vec<Record> {
        let records = self.records();
        let start = records.partition_point(|record| record.sequence <= sequence);
        records.range(start..).cloned().collect()
    }

    pub(crate) fn lost(&self) -> u64 {
        self.lost.load(SeqCst)
    }

    /// Waits for a record that the printer has not taken yet.
    fn take_next(&self) -> Record {
        let mut records = self.records();
        loop {
            let taken = self.taken.load(SeqCst);
            if let Some(next) = records.get(records.partition_point(|it| it.sequence <= taken)) {
                self.taken.store(next.sequence, SeqCst);
                return next.clone();
            }
            records = self.added.wait(records).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Has a thread to itself, so that a reader who stops holds up nothing else.
    pub(crate) fn print_forever(&self, as_json: bool) {
        loop {
            let record = self.take_next();
            let line = if as_json { serde_json::json!(record).to_string() } else { record.text };
            if std::io::stderr().write_all((line + "\n").as_bytes()).is_err() {
                self.lost.fetch_add(1, SeqCst);
            }
        }
    }
}
