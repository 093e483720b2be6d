//! Writes the daemon's own notes and last words, without waiting long for a reader that has stopped.

use nix::poll::{PollFd, PollFlags, poll};
use std::os::fd::AsFd;

const PATIENCE_MS: u16 = 500;

/// Unlike `eprintln!`, this neither panics on a closed pipe nor takes the lock of standard error,
/// which the log's printer holds while it is blocked.
pub fn say(text: &str) {
    let (stderr, line) = (std::io::stderr(), format!("{text}\n"));
    // A pipe that polls as writable takes this much without blocking.
    for chunk in line.as_bytes().chunks(libc::PIPE_BUF) {
        let is_writable = poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PATIENCE_MS);
        if is_writable != Ok(1) || nix::unistd::write(&stderr, chunk).is_err() {
            return;
        }
    }
}
