//! How the open ledgers pass to a daemon's successor, in a reload.
//!
//! The successor shares each ledger's lock, and takes the table from memory together with its count
//! of changes. So it refuses all that the old daemon has admitted, and a guest's ticket names the
//! same change in both. It writes nothing until the old daemon has stopped writing for good, since
//! a late write of an older table would undo its own.

use super::state::State;
use super::table::Table;
use super::{OPEN, writer};
use anyhow::Result;
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// The ledgers that have been handed over, and that no chain has opened yet, by `State::name`.
static INHERITED: Mutex<BTreeMap<String, Inherited>> = Mutex::new(BTreeMap::new());

pub(super) struct Inherited {
    pub lock: File,
    pub table: Table,
}

fn inherited() -> MutexGuard<'static, BTreeMap<String, Inherited>> {
    INHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn take_inherited(name: &str) -> Option<Inherited> {
    inherited().remove(name)
}

fn open_states() -> Vec<Arc<State>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner).values().filter_map(Weak::upgrade).collect()
}

#[derive(Serialize, Deserialize)]
struct SavedTable {
    table: Table,
    changes: u64,
}

impl SavedTable {
    fn of(state: &State) -> Self {
        let table = state.lock_table().clone();
        Self { changes: table.changes, table: table.without_unused() }
    }

    fn into_table(self) -> Result<Table> {
        let mut table = self.table.with_unused()?;
        table.changes = self.changes;
        Ok(table)
    }
}

/// A ledger, while the old daemon still serves.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedLedger {
    name: String,
    lock: usize,
    table: SavedTable,
}

/// What has become of a `SavedLedger` by the time that the old daemon's workers are frozen.
#[derive(Serialize, Deserialize)]
pub(crate) struct LedgerUpdate {
    name: String,
    /// `None` if it has not changed.
    table: Option<SavedTable>,
    changes_stored: u64,
}

pub(crate) fn save(files: &mut Descriptors) -> Result<Vec<SavedLedger>> {
    let mut saved = Vec::new();
    for state in open_states() {
        let table = SavedTable::of(&state);
        state.changes_handed_over.store(table.changes, SeqCst);
        saved.push(SavedLedger { name: state.name.clone(), lock: files.add(&state.lock)?, table });
    }
    Ok(saved)
}

/// Must come before any chain is loaded.
pub(crate) fn inherit(saved: Vec<SavedLedger>, files: &mut Descriptors) -> Result<()> {
    writer::DISK.place();
    for SavedLedger { name, lock, table } in saved {
        let ledger = Inherited { lock: files.take(lock)?.into(), table: table.into_table()? };
        inherited().insert(name, ledger);
    }
    Ok(())
}

pub(crate) fn save_updates() -> Vec<LedgerUpdate> {
    let update_of = |state: Arc<State>| {
        let has_changed = state.changes_made.load(SeqCst) != state.changes_handed_over.load(SeqCst);
        LedgerUpdate {
            name: state.name.clone(),
            table: has_changed.then(|| SavedTable::of(&state)),
            changes_stored: state.changes_stored.load(SeqCst),
        }
    };
    open_states().into_iter().map(update_of).collect()
}

/// Must come after every chain is loaded, and before any instance runs.
pub(crate) fn update(updates: Vec<LedgerUpdate>) -> Result<()> {
    // A chain that comes later reads its ledger from the disk, which has all that was admitted.
    inherited().clear();
    let states: BTreeMap<_, _> =
        open_states().into_iter().map(|state| (state.name.clone(), state)).collect();
    for LedgerUpdate { name, table, changes_stored } in updates {
        let Some(state) = states.get(&name) else { continue };
        if let Some(saved) = table {
            state.changes_made.store(saved.changes, SeqCst);
            *state.lock_table() = saved.into_table()?;
        }
        state.changes_stored.store(changes_stored, SeqCst);
    }
    Ok(())
}

/// Waits for the write that is under way, and starts no other.
pub(crate) fn release() {
    writer::DISK.place();
}

pub(crate) fn acquire() {
    writer::DISK.lift();
}
