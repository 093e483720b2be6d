//! Closes a stream after its flow has ended.
//!
//! Closing a socket that has unread input would reset the connection, and the peer could lose what
//! was written. So the stream lingers: it sends the rest of its output, and discards its input,
//! until the peer closes too.

use super::buffers::UNMEASURED_LIMIT;
use super::{Half, Streams};
use nix::errno::Errno;
use std::cmp::Reverse;

/// How long a socket may linger without its peer taking anything.
const MAX_LINGER_NS: u64 = 30_000_000_000;
/// The host stops waiting for a peer that has received everything and has been quiet for this long.
const QUIET_NS: u64 = 5_000_000_000;
const CHECK_EVERY_NS: u64 = 1_000_000_000;

impl Streams {
    /// Separates a stream from its flow, which has ended, and lets the stream linger. If the flow
    /// was aborted (`broken`), the peer gets a TCP reset; otherwise what the guest wrote is still
    /// sent.
    pub fn release(&mut self, id: u32, broken: bool, now_ns: u64) {
        self.send_batch_of(id);
        let stream = &mut self.all[id as usize];
        stream.owner = None;
        stream.state.progress_ns = now_ns;
        if broken {
            stream.abandon_attempt(now_ns);
            stream.state.error = Some(Errno::ECONNABORTED);
        } else if stream.state.writing == Half::Open {
            stream.state.writing = Half::Ending;
            self.flush(id);
        }
        self.deadlines.push(id, Reverse(now_ns + CHECK_EVERY_NS));
        self.mark_ready(id);
    }

    /// Discards a lingering stream's input. Closes its socket once both directions have ended, or
    /// the stream has failed.
    pub(super) fn linger(&mut self, id: u32, scratch: &mut [u8]) {
        let stream = &mut self.all[id as usize];
        if stream.may_read() && stream.state.error.is_none() {
            let len = stream.read(scratch);
            if len > 0 {
                stream.state.quiet_since_ns = self.now_ns;
                self.discarded += len;
            }
        }
        let state = &stream.state;
        if state.error.is_some() {
            stream.transport.reset_on_close();
        } else if state.reading == Half::Open || state.writing != Half::Ended {
            if stream.may_read() {
                self.mark_ready(id);
            }
            return;
        } else if state.buffers.may_hold_much() && stream.transport.queued() >= UNMEASURED_LIMIT {
            // After a close the kernel would keep the queued data, at no tenant's charge.
            return;
        }
        self.free_send_buffer(id);
        self.deadlines.remove(&id);
        self.measurements.remove(&id);
        self.all.remove(id as usize);
    }

    /// Stops waiting for a peer that is quiet or too slow. It runs every `CHECK_EVERY_NS`.
    ///
    /// If all output has been sent, or nearly all, the socket gets an orderly close. If not, the
    /// peer gets a TCP reset.
    pub(super) fn check_lingering(&mut self, id: u32) {
        let now_ns = self.now_ns;
        let stream = &mut self.all[id as usize];
        let state = &mut stream.state;
        let queued = stream.transport.queued();
        let unsent = queued + state.buffered.len();
        if unsent < state.unsent {
            state.progress_ns = now_ns;
        }
        state.unsent = unsent;
        let is_overdue = now_ns >= state.progress_ns + MAX_LINGER_NS;
        let is_quiet = queued == 0 && now_ns >= state.quiet_since_ns + QUIET_NS;
        if state.writing == Half::Ended && queued < UNMEASURED_LIMIT && (is_overdue || is_quiet) {
            // Act as if the peer had closed, so that `linger` closes the socket.
            state.reading = Half::Ended;
        } else if is_overdue {
            state.error = Some(Errno::ETIMEDOUT);
        }
        self.deadlines.push(id, Reverse(now_ns + CHECK_EVERY_NS));
        self.mark_ready(id);
    }

    /// Returns how many bytes lingering streams have discarded since the last call.
    pub fn take_discarded(&mut self) -> usize {
        std::mem::take(&mut self.discarded)
    }
}
