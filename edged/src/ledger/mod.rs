//! A chain's ledger: the durable counters with which the `caplets` stage refuses replayed requests
//! and revoked tokens.
//!
//! A worker raises a counter in memory (`table`), and gives the stage a *ticket*, which is the
//! serial number of that change, from 1. The `ledger` thread (`writer`) stores the table. The stage
//! asks again with its ticket, and gets a yes only once the change is on the disk, so an admitted
//! request cannot be replayed even after a power cut.
//!
//! A control thread calls `Ledger::open`. Workers call the other methods of `Ledger`, which neither
//! allocate nor block.

pub(crate) mod handover;
mod state;
mod table;
mod writer;

use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result};
use mma::abi::{self, LedgerRequest};
use nix::errno::Errno;
use state::State;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::Thread;

/// The verdict that admits a request.
const STORED: usize = 0;

/// The open ledgers, by path. All versions of a chain share one `State`. A chain that is removed
/// and deployed again, while its last write is still going on, gets the same `State` back.
static OPEN: Mutex<BTreeMap<PathBuf, Weak<State>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Ledger {
    state: Arc<State>,
    writer: Thread,
}

impl Ledger {
    /// Opens the ledger `TENANT/CHAIN.json` under `root`.
    pub(crate) fn open(root: &Path, tenant: &Arc<Tenant>, chain: &str) -> Result<Self> {
        let folder = root.join(&tenant.name);
        let path = folder.join(format!("{chain}.json"));
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|_, state| state.strong_count() > 0);
        let state = match open.get(&path).and_then(Weak::upgrade) {
            Some(state) => state,
            None => {
                let state =
                    Arc::new(State::open(&folder, &path, tenant, chain).with_context(|| {
                        format!(
                            "cannot read {}, which has its spent and revoked tokens",
                            path.display()
                        )
                    })?);
                open.insert(path, Arc::downgrade(&state));
                state
            }
        };
        let writer = writer::register(&state).context("cannot start the ledgers' thread")?;
        Ok(Self { state, writer })
    }

    /// Takes the error with which writes have begun to fail. Each run of failures is reported once.
    pub(crate) fn take_failure(&self) -> Option<Errno> {
        match self.state.unreported_errno.swap(0, SeqCst) {
            0 => None,
            errno => Some(Errno::from_raw(errno)),
        }
    }

    /// Takes the processor time that writes have used since the last call, to charge to the tenant.
    pub(crate) fn take_cost_ns(&self) -> u64 {
        self.state.uncharged_ns.swap(0, SeqCst)
    }

    /// Fills in the verdict on a stage's request, and the ticket if the request has just changed
    /// the table. The verdict `LEDGER_LATER` tells the stage to ask again with this answer.
    pub(crate) fn answer(&self, request: &mut LedgerRequest) {
        let verdict = if request.ticket == 0 {
            self.try_raise(request)
        } else if request.ticket <= self.state.changes_stored.load(SeqCst) {
            STORED
        } else {
            abi::LEDGER_LATER
        };
        request.verdict = verdict as u32;
    }

    /// Returns the verdict on a request that has no ticket yet.
    fn try_raise(&self, request: &mut LedgerRequest) -> usize {
        let Ok(mut table) = self.state.table.try_lock() else { return abi::LEDGER_LATER };
        let verdict = match table.raise(request) {
            Ok(()) => {
                request.ticket = table.changes;
                abi::LEDGER_LATER
            }
            Err(reason) => reason,
        };
        self.state.changes_made.store(table.changes, SeqCst);
        drop(table);
        self.writer.unpark();
        verdict
    }
}
