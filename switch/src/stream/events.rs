//! Decides which streams need attention: epoll events, the ready queue and timers.

use super::{Half, Owner, Stream, Streams, errno};
use nix::errno::Errno;
use nix::sys::epoll::{EpollEvent, EpollFlags};

/// So many timeouts are acted on in a round, so that thousands at once hold up no client.
const EXPIRED_IN_ROUND: usize = 64;

/// Marks a stream's number in epoll.
const TOKEN: u64 = 1 << 31;

impl Stream {
    pub(super) fn event(&self, id: u32) -> EpollEvent {
        let mut flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET;
        flags.set(EpollFlags::EPOLLOUT, self.state.has_buffered || self.ticket.is_some());
        EpollEvent::new(flags, TOKEN | u64::from(id))
    }
}

impl Streams {
    pub fn of_token(token: u64) -> Option<u32> {
        (token >> 31 == 1).then_some((token ^ TOKEN) as u32)
    }

    pub(super) fn watch(&mut self, id: u32) {
        let stream = &mut self.all[id as usize];
        stream.state.error = self.epoll.add(&stream.socket, stream.event(id)).err();
        self.mark_ready(id);
    }

    /// An event may have outlived its stream, and then belongs to none or to the next.
    pub fn notice(&mut self, id: u32, flags: EpollFlags, now_ns: u64) {
        let Some(stream) = self.all.get_mut(id as usize) else { return };
        if stream.state.connecting.is_some() {
            match (stream.socket.peer_addr(), stream.socket.take_error()) {
                (_, Ok(Some(error))) => return self.connect_failed(id, errno(error), now_ns),
                (Err(_), _) => return,
                _ => stream.state.connecting = None,
            }
            if stream.owner.is_some() {
                self.deadlines.remove(&id);
            }
        }
        let hung_up =
            flags.intersects(EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR);
        stream.state.hung_up |= hung_up;
        stream.state.readable |= hung_up || flags.contains(EpollFlags::EPOLLIN);
        if flags.contains(EpollFlags::EPOLLERR) && stream.state.reading != Half::Open {
            stream.state.error = Some(Errno::ECONNRESET);
        }
        self.flush(id);
        self.mark_ready(id);
    }

    /// Has `next_stirred` give it.
    pub fn mark_ready(&mut self, id: u32) {
        if !std::mem::replace(&mut self.all[id as usize].state.is_ready, true) {
            self.ready.push_back(id);
        }
    }

    pub fn stirred(&self) -> usize {
        self.ready.len()
    }

    /// The next stream to feed; or None if the next was one that lingers, and has been seen to.
    pub fn next_stirred(&mut self, scratch: &mut [u8]) -> Option<(u32, Owner)> {
        let id = self.ready.pop_front()?;
        let stream = &mut self.all[id as usize];
        stream.state.is_ready = false;
        let owner = stream.owner;
        if owner.is_none() {
            self.linger(id, scratch);
        }
        Some((id, owner?))
    }

    pub fn next_deadline_ns(&self) -> Option<u64> {
        let firsts = [self.deadlines.peek(), self.measurements.peek()];
        firsts.into_iter().flatten().map(|(_, due)| due.0).min()
    }

    /// Acts on some of the timers that are due.
    pub fn expire(&mut self, now_ns: u64) {
        self.now_ns = now_ns;
        for _ in 0..EXPIRED_IN_ROUND {
            if let Some((id, _)) = self.deadlines.pop_if(|_, due| due.0 <= now_ns) {
                match self.all[id as usize].owner {
                    Some(_) => self.connect_failed(id, Errno::ETIMEDOUT, now_ns),
                    None => self.check_lingering(id),
                }
            } else if let Some((id, _)) = self.measurements.pop_if(|_, due| due.0 <= now_ns) {
                self.measure(id);
            } else {
                break;
            }
        }
    }
}
