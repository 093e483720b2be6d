//! A socket's last moments, after its instance has let go of it.
//!
//! Closing with input unread would reset the connection, and could lose what was written. So the
//! socket lingers: it sends the rest, and discards what comes, until the peer closes too.

use super::charge::queued_in_kernel;
use super::{Half, Streams, reset};
use nix::errno::Errno;
use std::cmp::Reverse;

const MAX_LINGER_NS: u64 = 30_000_000_000;
/// A peer that has got everything, and has been quiet for this long, is not waited for.
const QUIET_NS: u64 = 5_000_000_000;
const CHECK_EVERY_NS: u64 = 1_000_000_000;

impl Streams {
    /// Its flow is over. Unless that is `broken`, what was written still goes out.
    pub fn release(&mut self, id: u32, broken: bool, now_ns: u64) {
        let stream = &mut self.all[id as usize];
        (stream.owner, stream.state.released_ns) = (None, now_ns);
        if broken {
            stream.state.error = Some(Errno::ECONNABORTED);
        } else if stream.state.writing == Half::Open {
            stream.state.writing = Half::Ending;
            self.flush(id);
        }
        self.deadlines.push(id, Reverse(now_ns + CHECK_EVERY_NS));
        self.stir(id);
    }

    /// Discards input, and closes the socket once both ways have ended.
    pub(super) fn linger(&mut self, id: u32, scratch: &mut [u8]) {
        let stream = &mut self.all[id as usize];
        if stream.may_read() && stream.state.error.is_none() && stream.read(scratch) > 0 {
            stream.state.quiet_since_ns = self.now_ns;
        }
        let state = &stream.state;
        if state.error.is_some() {
            reset(&stream.socket);
        } else if state.reading == Half::Open || state.writing != Half::Ended {
            if stream.may_read() {
                self.stir(id);
            }
            return;
        }
        self.free_spill(id);
        self.deadlines.remove(&id);
        self.measurements.remove(&id);
        self.all.remove(id as usize);
    }

    /// Stops waiting for a peer that is quiet or too slow.
    pub(super) fn check_lingering(&mut self, id: u32) {
        let (stream, now_ns) = (&mut self.all[id as usize], self.now_ns);
        let state = &mut stream.state;
        let is_overdue = now_ns >= state.released_ns + MAX_LINGER_NS;
        let is_quiet =
            || now_ns >= state.quiet_since_ns + QUIET_NS && queued_in_kernel(&stream.socket) == 0;
        if state.writing == Half::Ended && (is_overdue || is_quiet()) {
            // A plain close lets the kernel deliver what it still has.
            state.reading = Half::Ended;
        } else if is_overdue {
            state.error = Some(Errno::ETIMEDOUT);
        } else {
            self.deadlines.push(id, Reverse(now_ns + CHECK_EVERY_NS));
            return;
        }
        self.stir(id);
    }
}
