//! The `signals` thread, which turns SIGINT, SIGTERM or SIGHUP into `STOP_SIGNAL`.

use crate::control::draining::NOTICE_TIMEOUT;
use crate::control::state::Control;
use crate::control::threads::{STOP_SIGNAL, spawn_critical};
use crate::process::stderr;
use anyhow::Result;
use nix::errno::Errno;
use nix::sys::signal::{self, SigSet};
use nix::sys::time::TimeSpec;
use nix::unistd::Pid;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// A drain that takes longer than this says so.
const NOTE_AFTER: Duration = Duration::from_millis(500);

/// Is set once the host has started.
pub(super) type Started = Arc<OnceLock<Arc<Control>>>;

/// Starts the thread. Until the host has started there is nothing to clean up, so a signal ends the
/// process at once. After that, with a `stop_timeout`, the host drains first, unless a second signal
/// comes. A managed host has none, since its parent asks for `/drain` before it sends the signal.
///
/// This blocks those signals in the caller, whose later threads inherit that. So it must come
/// before any other thread is started: a signal that went to an earlier thread would kill the
/// daemon.
pub(super) fn handle(started: Started, stop_timeout: Option<Duration>) -> Result<()> {
    let terminating: SigSet =
        [signal::SIGINT, signal::SIGTERM, signal::SIGHUP].into_iter().collect();
    (terminating | STOP_SIGNAL).thread_block()?;
    spawn_critical("signals", move || {
        terminating.wait()?;
        let Some(control) = started.get().filter(|_| !crate::reload::has_handed_over()) else {
            std::process::exit(0)
        };
        // The drain has a thread of its own, because a command to a stuck worker never returns.
        if let Some(timeout) = stop_timeout
            && start_draining(control.clone(), timeout)
            && !wait_for(terminating, NOTE_AFTER)
        {
            stderr::print("note: finishing what is in flight; a second signal stops at once");
            wait_for(terminating, timeout + NOTICE_TIMEOUT);
        }
        Ok(signal::kill(Pid::this(), STOP_SIGNAL)?)
    })?;
    Ok(())
}

/// Starts the `drain` thread, which sends `STOP_SIGNAL` when it is done. Returns whether it started.
fn start_draining(control: Arc<Control>, timeout: Duration) -> bool {
    let drain = move || {
        if !control.drain(timeout)?.has_finished {
            stderr::print("note: some requests were still in flight at the --stop-timeout");
        }
        Ok(signal::kill(Pid::this(), STOP_SIGNAL)?)
    };
    spawn_critical("drain", drain).is_ok()
}

/// Returns whether one of these blocked signals came within `timeout`.
fn wait_for(signals: SigSet, timeout: Duration) -> bool {
    let timeout = TimeSpec::from(timeout);
    loop {
        // SAFETY: both pointers are to live values, and the call needs no third.
        let result =
            unsafe { libc::sigtimedwait(signals.as_ref(), std::ptr::null_mut(), timeout.as_ref()) };
        if Errno::result(result) != Err(Errno::EINTR) {
            return result > 0;
        }
    }
}
