//! Streams that are calls between chains. Each end of a call's pipe is a stream on its instance's
//! worker, and the worker's doorbell does for pipes what epoll does for sockets.

use super::{Charge, Owner, State, Stream, Streams, Transport};
use crate::Ticket;
use mma::pipe::End;
use nix::sys::epoll::EpollFlags;

impl Streams {
    /// Takes over one end of a pipe, and returns the stream's id. `worker` is this worker's index.
    /// The caller's end has a `ticket`. `has_room` must be true.
    pub fn adopt_pipe(
        &mut self,
        end: End,
        worker: usize,
        owner: Owner,
        ticket: Option<Ticket>,
        charge: Charge,
    ) -> u32 {
        end.listen(worker, self.all.vacant_key() as u32);
        let is_callee = ticket.is_none();
        let (transport, state) = (Transport::Pipe(end), State::default());
        let id = self.insert(Stream { transport, owner: Some(owner), ticket, charge, state });
        if is_callee {
            self.notice_pipe(id); // the caller may have written already
        }
        id
    }

    /// The stream's end of its pipe, or `None` if the stream is a socket.
    pub fn pipe(&self, id: u32) -> Option<&End> {
        self.all[id as usize].transport.pipe()
    }

    /// Handles a ring of the doorbell, which may have outlived its stream.
    pub fn notice_pipe(&mut self, id: u32) {
        let Some(end) = self.all.get(id as usize).and_then(|it| it.transport.pipe()) else {
            return;
        };
        let mut flags = EpollFlags::EPOLLIN;
        flags.set(EpollFlags::EPOLLRDHUP, end.has_peer_ended());
        flags.set(EpollFlags::EPOLLERR, end.is_reset());
        self.notice(id, flags, self.now_ns);
    }
}
