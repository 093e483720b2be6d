//! Writes the daemon's own notices and fatal errors to standard error, and drops them if whoever
//! reads it has stopped.

use nix::poll::{PollFd, PollFlags, poll};
use std::os::fd::AsFd;

/// How long to wait for standard error to become writable, before the rest of the text is dropped.
const TIMEOUT_MS: u16 = 500;

/// Writes a line. Unlike `eprintln!`, this neither panics on a closed pipe nor takes the lock of
/// standard error, which the log's `printer` thread holds while it is blocked.
pub fn print(text: &str) {
    let stderr = std::io::stderr();
    let line = format!("{text}\n");
    // A pipe that polls as writable takes `PIPE_BUF` bytes without blocking, unless another writer
    // fills it between the poll and the write.
    for chunk in line.as_bytes().chunks(libc::PIPE_BUF) {
        let ready = poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], TIMEOUT_MS);
        if ready != Ok(1) || nix::unistd::write(&stderr, chunk).is_err() {
            return;
        }
    }
}
