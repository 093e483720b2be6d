//! The log, the flow statistics and the access logs.
//!
//! The records are large and no client needs them, so they pass after the commit: the old daemon
//! writes them to a file in memory as its last act, and the new one puts them before its own. Until
//! then, requests to read them wait, and the new daemon's access lines stay in their queues.

use super::bulk;
use super::counts::AccessLines;
use crate::control::state::Control;
use crate::telemetry::flow_statistics::SavedFlow;
use crate::telemetry::log::SavedLog;
use anyhow::Result;
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The file that this daemon is to write for its successor.
static OUTGOING: Mutex<Option<File>> = Mutex::new(None);
static INCOMING: Mutex<Option<Incoming>> = Mutex::new(None);

struct Incoming {
    file: File,
    last_sequence: u64,
}

fn lock<T>(slot: &Mutex<T>) -> MutexGuard<'_, T> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says where the records will be.
#[derive(Serialize, Deserialize)]
pub(super) struct Promise {
    file: usize,
    /// The number of the log's last entry so far. Should the old daemon die before it writes the
    /// records, the numbers still go on from here.
    last_sequence: u64,
}

#[derive(Serialize, Deserialize)]
struct Records {
    log: SavedLog,
    flows: Vec<SavedFlow>,
    access_lines: Vec<AccessLines>,
}

impl Promise {
    pub(super) fn make(control: &Control, files: &mut Descriptors) -> Result<Self> {
        let file = bulk::new_file()?;
        let last_sequence = control.loader.log.last_sequence();
        let promise = Self { file: files.add(&file)?, last_sequence };
        *lock(&OUTGOING) = Some(file);
        Ok(promise)
    }

    pub(super) fn accept(self, files: &mut Descriptors) -> Result<()> {
        let file = files.take(self.file)?.into();
        *lock(&INCOMING) = Some(Incoming { file, last_sequence: self.last_sequence });
        Ok(())
    }
}

/// Has the new daemon wait for `acquire`.
pub(super) fn hold(control: &Control) {
    control.loader.log.incomplete.place();
    control.shared.flow_statistics.incomplete.place();
    control.shared.access_logs.disk.place();
}

pub(super) fn release(control: &Control) -> Result<()> {
    let Some(file) = lock(&OUTGOING).take() else { return Ok(()) };
    control.shared.access_logs.finish();
    control.registry().flush_log();
    control.loader.log.await_printer();
    let records = Records {
        log: control.loader.log.save(),
        flows: control.shared.flow_statistics.save(),
        access_lines: AccessLines::collect(&control.registry()),
    };
    Ok(file.write_all_at(&serde_json::to_vec(&records)?, 0)?)
}

/// The records are lost if the old daemon did not live to write them. That is no reason to fail.
pub(super) fn acquire(control: &Control) {
    let Some(Incoming { file, last_sequence }) = lock(&INCOMING).take() else { return };
    let bytes = bulk::read_all(&file).unwrap_or_default();
    let Records { log, mut flows, access_lines } =
        serde_json::from_slice(&bytes).unwrap_or(Records {
            log: SavedLog::empty_after(last_sequence),
            flows: Vec::new(),
            access_lines: Vec::new(),
        });
    let registry = control.registry();
    access_lines.into_iter().for_each(|lines| lines.restore(&registry));
    flows.retain(|flow| registry.chains.contains_key(&flow.chain));
    drop(registry);
    control.shared.access_logs.disk.lift();
    control.loader.log.inherit(log);
    control.shared.flow_statistics.inherit(flows);
}
