//! A socket's last moments, after its instance has let go of it.
//!
//! Closing with input unread would reset the connection, and could lose what was written. So the
//! socket lingers: it sends the rest, and discards what comes, until the peer closes too.

use super::buffers::UNMEASURED_LIMIT;
use super::charge::queued_in_kernel;
use super::{Half, Streams};
use crate::connection::reset_on_close;
use nix::errno::Errno;
use std::cmp::Reverse;

/// How long a socket may linger without its peer taking anything.
const MAX_LINGER_NS: u64 = 30_000_000_000;
/// A peer that has got everything, and has been quiet for this long, is not waited for.
const QUIET_NS: u64 = 5_000_000_000;
const CHECK_EVERY_NS: u64 = 1_000_000_000;

impl Streams {
    /// Its flow is over. Unless that is `broken`, what was written still goes out.
    pub fn release(&mut self, id: u32, broken: bool, now_ns: u64) {
        let stream = &mut self.all[id as usize];
        (stream.owner, stream.state.progress_ns) = (None, now_ns);
        if broken {
            stream.state.error = Some(Errno::ECONNABORTED);
        } else if stream.state.writing == Half::Open {
            stream.state.writing = Half::Ending;
            self.flush(id);
        }
        self.deadlines.push(id, Reverse(now_ns + CHECK_EVERY_NS));
        self.mark_ready(id);
    }

    /// Discards input, and closes the socket once both ways have ended.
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
            reset_on_close(&stream.socket);
        } else if state.reading == Half::Open || state.writing != Half::Ended {
            if stream.may_read() {
                self.mark_ready(id);
            }
            return;
        } else if state.buffers.may_hold_much()
            && queued_in_kernel(&stream.socket) >= UNMEASURED_LIMIT
        {
            // Once closed, the kernel would go on holding that, and charge nobody.
            return;
        }
        self.free_send_buffer(id);
        self.deadlines.remove(&id);
        self.measurements.remove(&id);
        self.all.remove(id as usize);
    }

    /// Stops waiting for a peer that is quiet or too slow.
    pub(super) fn check_lingering(&mut self, id: u32) {
        let (stream, now_ns) = (&mut self.all[id as usize], self.now_ns);
        let state = &mut stream.state;
        let queued = queued_in_kernel(&stream.socket);
        let unsent = queued + state.buffered.len();
        if unsent < std::mem::replace(&mut state.unsent, unsent) {
            state.progress_ns = now_ns;
        }
        let is_overdue = now_ns >= state.progress_ns + MAX_LINGER_NS;
        let is_quiet = queued == 0 && now_ns >= state.quiet_since_ns + QUIET_NS;
        if state.writing == Half::Ended && queued < UNMEASURED_LIMIT && (is_overdue || is_quiet) {
            state.reading = Half::Ended;
        } else if is_overdue {
            state.error = Some(Errno::ETIMEDOUT);
        }
        self.deadlines.push(id, Reverse(now_ns + CHECK_EVERY_NS));
        self.mark_ready(id);
    }

    /// How many bytes lingering sockets have discarded since the last call.
    pub fn take_discarded(&mut self) -> usize {
        std::mem::take(&mut self.discarded)
    }
}
