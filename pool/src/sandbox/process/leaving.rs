//! Ends the sandboxes of a daemon that has been replaced.

use nix::sys::signal::{SIGKILL, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use std::fs;

/// Kills every `process` sandbox, and waits for each before the next. If thousands died at once, as
/// they do when the daemon exits, they would keep the successor's workers from their cores.
///
/// The sandboxes must never be used or dropped again.
pub fn end_sandboxes_one_by_one() {
    for thread in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        for pid in children.split_whitespace().filter_map(|pid| pid.parse().ok()) {
            let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            if command == super::spawn::NAME.to_bytes_with_nul() {
                let _ = kill(Pid::from_raw(pid), SIGKILL).and(waitpid(Pid::from_raw(pid), None));
            }
        }
    }
}
