//! Decides which streams need attention.
//!
//! Epoll events, timers and a guest's messages put a stream in the ready queue. In each round the
//! worker takes streams from that queue, and calls `Streams::feed` for each.

use super::{Half, Owner, Stream, Streams, errno};
use nix::errno::Errno;
use nix::sys::epoll::{EpollEvent, EpollFlags};

/// The most timers that one round acts on, so that thousands that are due at once hold up no
/// client.
const MAX_TIMERS_PER_ROUND: usize = 64;
/// A stream's epoll token is its id with this bit set, and no higher bit. The worker's other
/// descriptors share the epoll instance.
const TOKEN_BIT: u32 = 31;
const TOKEN_FLAG: u64 = 1 << TOKEN_BIT;

impl Stream {
    /// The stream's registration with epoll. Room to write is of interest only to a stream that has
    /// had to buffer, and to a stream that is connecting, where room shows that the connection is
    /// made.
    pub(super) fn epoll_event(&self, id: u32) -> EpollEvent {
        let mut flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET;
        flags.set(EpollFlags::EPOLLOUT, self.state.has_buffered || self.state.connecting.is_some());
        EpollEvent::new(flags, TOKEN_FLAG | u64::from(id))
    }
}

impl Streams {
    /// Returns the id of the stream that an epoll token stands for, or `None` for any other token.
    pub fn id_of_token(token: u64) -> Option<u32> {
        (token >> TOKEN_BIT == 1).then_some((token & !TOKEN_FLAG) as u32)
    }

    /// Adds the stream's socket to epoll, or fails the stream if that is not possible.
    pub(super) fn watch(&mut self, id: u32) {
        let stream = &mut self.all[id as usize];
        let socket = stream.transport.socket();
        stream.state.error = socket.and_then(|it| self.epoll.add(it, stream.epoll_event(id)).err());
        self.mark_ready(id);
    }

    /// Handles an epoll event for a stream.
    ///
    /// The event may have outlived its stream, so `id` may be unused or belong to a newer stream.
    pub fn notice(&mut self, id: u32, flags: EpollFlags, now_ns: u64) {
        let Some(stream) = self.all.get_mut(id as usize) else { return };
        if stream.state.connecting.is_some()
            && let Some(socket) = stream.transport.socket()
        {
            let is_connected = socket.peer_addr().is_ok();
            if let Ok(Some(error)) = socket.take_error() {
                return self.retry_connect(id, errno(error), now_ns);
            }
            if !is_connected {
                return;
            }
            stream.finish_connecting();
            // The deadline was the connection attempt's. But a stream without an owner is lingering
            // (see `linger`), and its deadline is that of its next check, which must stay.
            if stream.owner.is_some() {
                self.deadlines.remove(&id);
            }
        }
        let hung_up =
            flags.intersects(EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR);
        stream.state.hung_up |= hung_up;
        stream.state.readable |= hung_up || flags.contains(EpollFlags::EPOLLIN);
        // While the reading half is open, the next read reports the error.
        if flags.contains(EpollFlags::EPOLLERR) && stream.state.reading != Half::Open {
            stream.state.error = Some(Errno::ECONNRESET);
        }
        self.flush(id);
        self.mark_ready(id);
    }

    /// Puts the stream in the ready queue, unless it is there already.
    pub fn mark_ready(&mut self, id: u32) {
        let Stream { state, transport, .. } = &mut self.all[id as usize];
        if !state.is_ready {
            state.is_ready = true;
            let queue =
                if transport.pipe().is_some() { &mut self.ready_pipes } else { &mut self.ready };
            queue.push_back(id);
        }
    }

    /// The number of streams in the ready queue.
    pub fn ready_count(&self) -> usize {
        self.ready.len() + self.ready_pipes.len()
    }

    /// How many of those are pipes. They come first.
    pub fn ready_pipe_count(&self) -> usize {
        self.ready_pipes.len()
    }

    /// Takes the first stream from the ready queue, and returns its id and owner for `feed`.
    ///
    /// The owner is the stream's flow. A lingering stream has outlived its flow, so it is served
    /// here and the result is `None`. Thus `None` does not mean that the queue is empty.
    pub fn pop_ready(&mut self, scratch: &mut [u8]) -> Option<(u32, Owner)> {
        let id = self.ready_pipes.pop_front().or_else(|| self.ready.pop_front())?;
        let stream = &mut self.all[id as usize];
        stream.state.is_ready = false;
        match stream.owner {
            Some(owner) => Some((id, owner)),
            None => {
                self.linger(id, scratch);
                None
            }
        }
    }

    /// When `expire` next has something to do.
    pub fn next_deadline_ns(&self) -> Option<u64> {
        let earliest = [self.deadlines.peek(), self.measurements.peek()];
        earliest.into_iter().flatten().map(|(_, due)| due.0).min()
    }

    /// Acts on the timers that are due, up to `MAX_TIMERS_PER_ROUND` of them.
    pub fn expire(&mut self, now_ns: u64) {
        self.now_ns = now_ns;
        for _ in 0..MAX_TIMERS_PER_ROUND {
            if let Some((id, _)) = self.deadlines.pop_if(|_, due| due.0 <= now_ns) {
                if self.all[id as usize].is_attempt_overdue(now_ns) {
                    self.retry_connect(id, Errno::ETIMEDOUT, now_ns);
                }
                if self.all[id as usize].owner.is_none() {
                    self.check_lingering(id);
                }
            } else if let Some((id, _)) = self.measurements.pop_if(|_, due| due.0 <= now_ns) {
                self.measure(id);
            } else {
                break;
            }
        }
    }
}
