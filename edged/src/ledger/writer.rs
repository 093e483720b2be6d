//! The `ledger` thread, which writes all ledgers (chains' counters of spent and revoked tokens) to
//! the disk so that no worker has to wait for that.
//!
//! It serves tenants round robin, with one write each per pass, so a tenant gets no more of the
//! disk by having more chains.

use super::state::State;
use crate::process::hold::Hold;
use nix::time::ClockId;
use pool::clock;
use std::collections::HashSet;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

/// How long the thread sleeps when there are changes to store, but it may write none of them yet.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long a ledger is left alone after a failed write.
const FAILURE_RETRY_NS: u64 = 200_000_000;

struct Writer {
    /// Started when the first ledger is registered.
    thread: Option<Thread>,
    /// The least recently written ledger comes first.
    ledgers: Vec<Weak<State>>,
}

static WRITER: Mutex<Writer> = Mutex::new(Writer { thread: None, ledgers: Vec::new() });

/// Placed while another daemon may write the ledgers.
pub(super) static DISK: Hold = Hold::new();

fn writer() -> MutexGuard<'static, Writer> {
    WRITER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Writer {
    /// Puts the ledger last in the list, and forgets the ledgers that have been closed.
    fn move_to_back(&mut self, ledger: &Arc<State>) {
        self.ledgers
            .retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(ledger));
        self.ledgers.push(Arc::downgrade(ledger));
    }
}

/// Has the thread store this ledger for as long as it is open. Returns the thread, which the caller
/// must unpark after each change to the ledger.
pub(super) fn register(ledger: &Arc<State>) -> io::Result<Thread> {
    let mut writer = writer();
    let thread = match &writer.thread {
        Some(thread) => thread.clone(),
        None => thread::Builder::new().name("ledger".into()).spawn(store_forever)?.thread().clone(),
    };
    writer.thread = Some(thread.clone());
    writer.move_to_back(ledger);
    Ok(thread)
}

fn store_forever() {
    loop {
        let mut ledgers: Vec<_> = writer().ledgers.iter().filter_map(Weak::upgrade).collect();
        ledgers.retain(|ledger| ledger.has_unstored_changes());
        if ledgers.is_empty() {
            thread::park();
        } else if !store_one_for_each_tenant(ledgers) {
            thread::park_timeout(POLL_INTERVAL);
        }
    }
}

/// One pass: writes each tenant's first ledger that is not waiting to retry, if the tenant's quota
/// `ledger_writes` allows. Returns whether any write was tried.
fn store_one_for_each_tenant(ledgers: Vec<Arc<State>>) -> bool {
    let mut served_tenants = HashSet::new();
    for ledger in ledgers {
        let now_ns = clock::now_ns();
        if !served_tenants.contains(&ledger.tenant.index)
            && now_ns >= ledger.retry_at_ns.load(SeqCst)
            && ledger.tenant.allows_ledger_write(now_ns)
        {
            served_tenants.insert(ledger.tenant.index);
            store(&ledger);
            writer().move_to_back(&ledger);
        }
    }
    !served_tenants.is_empty()
}

fn store(ledger: &State) {
    let _writing = DISK.pass();
    let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
    let start = cpu_time();
    // A copy is written, so that the workers can go on changing the table meanwhile.
    let table = ledger.lock_table().clone();
    let changes = table.changes;
    match table.write(&ledger.path) {
        Ok(()) => {
            ledger.changes_stored.store(changes, SeqCst);
            ledger.retry_at_ns.store(0, SeqCst);
        }
        Err(error) => {
            let retry_at_ns = clock::now_ns() + FAILURE_RETRY_NS;
            let was_failing = ledger.retry_at_ns.swap(retry_at_ns, SeqCst) != 0;
            if !was_failing {
                ledger.unreported_errno.store(error.raw_os_error().unwrap_or(libc::EIO), SeqCst);
            }
        }
    }
    ledger.uncharged_ns.fetch_add(cpu_time().saturating_sub(start).as_nanos() as u64, SeqCst);
}
