//! Finds the output that has yet to reach a peer, for a host that is stopping.

use super::transport::Transport;
use super::{Half, Stream, Streams};
use mma::abi;
use std::os::fd::AsRawFd;

impl Stream {
    /// Whether the kernel or the pipe holds data that the peer has not acknowledged or read.
    fn has_data_under_way(&self) -> bool {
        match &self.transport {
            Transport::Gone => false,
            Transport::Pipe(end) => end.unsent() > 0,
            Transport::Socket(socket) => {
                let mut unacknowledged: libc::c_int = 0;
                // SAFETY: the request writes one int.
                unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
                // A FIN counts as a byte, and a peer that has vanished would never acknowledge it.
                unacknowledged > libc::c_int::from(self.state.writing == Half::Ended)
            }
        }
    }
}

impl Streams {
    /// Whether the stream's guest may be holding output back, because the peer is slow to take it.
    pub fn is_backed_up(&self, id: u32) -> bool {
        let state = &self.all[id as usize].state;
        !state.buffered.is_empty() || state.uncredited_from_guest >= abi::WINDOW
    }

    /// Whether any stream, lingering or not, has output that its peer has yet to get. This may make
    /// a system call for each socket.
    pub fn has_undelivered_output(&self) -> bool {
        self.all.iter().any(|(_, stream)| {
            let state = &stream.state;
            state.error.is_none()
                && state.connecting.is_none()
                && (state.is_in_batch || !state.buffered.is_empty() || stream.has_data_under_way())
        })
    }
}
