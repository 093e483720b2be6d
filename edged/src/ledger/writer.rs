//! The one thread that stores all ledgers. Tenants take turns, one write each, so a tenant gets no
//! more of the disk by having more chains.

use super::Shared;
use nix::time::ClockId;
use pool::clock;
use std::collections::HashSet;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

/// How soon it looks again at a ledger whose tenant had no `ledger_writes` left.
const QUOTA_RETRY: Duration = Duration::from_millis(5);
const FAILURE_RETRY_NS: u64 = 200_000_000;

struct Writer {
    thread: Option<Thread>,
    /// The one that was written longest ago comes first.
    ledgers: Vec<Weak<Shared>>,
}

static WRITER: Mutex<Writer> = Mutex::new(Writer { thread: None, ledgers: Vec::new() });

fn writer() -> MutexGuard<'static, Writer> {
    WRITER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the thread to unpark after a change to the ledger.
pub(super) fn register(ledger: &Arc<Shared>) -> io::Result<Thread> {
    let mut writer = writer();
    let thread = match &writer.thread {
        Some(thread) => thread.clone(),
        None => thread::Builder::new().name("ledger".into()).spawn(keep_storing)?.thread().clone(),
    };
    writer.thread = Some(thread.clone());
    writer.ledgers.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(ledger));
    writer.ledgers.push(Arc::downgrade(ledger));
    Ok(thread)
}

fn keep_storing() {
    loop {
        let all: Vec<_> = writer().ledgers.iter().filter_map(Weak::upgrade).collect();
        let unstored: Vec<_> = all.into_iter().filter(|it| it.has_unstored_changes()).collect();
        let (is_idle, mut served) = (unstored.is_empty(), HashSet::new());
        for ledger in unstored {
            let now_ns = clock::now_ns();
            if !served.contains(&ledger.tenant.index)
                && now_ns >= ledger.retry_ns.load(SeqCst)
                && ledger.tenant.allows_ledger_write(now_ns)
            {
                served.insert(ledger.tenant.index);
                store(&ledger);
                writer().ledgers.sort_by_key(|it| it.as_ptr() == Arc::as_ptr(&ledger));
            }
        }
        if is_idle {
            thread::park();
        } else if served.is_empty() {
            thread::park_timeout(QUOTA_RETRY);
        }
    }
}

fn store(ledger: &Shared) {
    let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
    let start = cpu_time();
    let table = ledger.table.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let changes = table.changes;
    match table.write(&ledger.path) {
        Ok(()) => {
            ledger.stored.store(changes, SeqCst);
            ledger.retry_ns.store(0, SeqCst);
        }
        Err(error) => {
            let was_failing = ledger.retry_ns.swap(clock::now_ns() + FAILURE_RETRY_NS, SeqCst) != 0;
            if !was_failing {
                ledger.failure.store(error.raw_os_error().unwrap_or(libc::EIO), SeqCst);
            }
        }
    }
    ledger.cost_ns.fetch_add(cpu_time().saturating_sub(start).as_nanos() as u64, SeqCst);
}
