//! Moves a stream's bytes between its socket and its guest.

use super::{Half, SEND_BUFFER_SIZE, Stream, Streams, errno};
use mma::Producer;
use mma::abi::{self, Header};
use nix::errno::Errno;
use std::net::Shutdown;
use std::os::fd::AsRawFd;

#[derive(Debug, PartialEq)]
pub enum Fed {
    /// `moved` is how much of the stream went into the inbox.
    Open {
        moved: usize,
        inbox_is_full: bool,
    },
    /// Both ways have ended, and all that came is in the inbox.
    Finished,
    Failed {
        error: Errno,
        connecting: bool,
    },
}

impl Stream {
    fn send(&mut self, data: &[u8]) -> usize {
        match self.socket.send_with_flags(data, libc::MSG_NOSIGNAL).map_err(errno) {
            Ok(len) => return len,
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            Err(error) => self.state.error = self.state.error.or(Some(error)),
        }
        0
    }

    /// Returns how much was read; 0 if there is nothing now.
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> usize {
        let state = &mut self.state;
        match nix::sys::socket::recv(
            self.socket.as_raw_fd(),
            buffer,
            nix::sys::socket::MsgFlags::empty(),
        ) {
            Ok(0) => state.reading = Half::Ending,
            Ok(len) => {
                state.readable = len == buffer.len() || state.hung_up;
                return len;
            }
            Err(Errno::EAGAIN) => state.readable = false,
            Err(Errno::EINTR) => {}
            Err(error) => state.error = Some(error),
        }
        0
    }

    pub(super) fn may_read(&self) -> bool {
        let state = &self.state;
        state.readable && state.reading == Half::Open && state.connecting.is_none()
    }
}

impl Streams {
    /// Acts on a guest's data, end or credit. `body` must be the host's own copy.
    pub fn take(&mut self, id: u32, event: u8, body: &[u8]) {
        let state = &mut self.all[id as usize].state;
        match (event, body.try_into()) {
            (abi::EVENT_CREDIT, Ok(credit)) => {
                state.given = state.given.saturating_sub(u32::from_le_bytes(credit) as usize)
            }
            _ if state.writing != Half::Open || state.error.is_some() => return,
            (abi::EVENT_END, _) => {
                state.writing = Half::Ending;
                self.flush(id);
            }
            _ if state.taken >= abi::WINDOW => state.error = Some(Errno::EPROTO),
            _ => self.write(id, body),
        }
        self.mark_ready(id);
    }

    fn write(&mut self, id: u32, mut data: &[u8]) {
        self.count_traffic(id, data.len());
        let stream = &mut self.all[id as usize];
        stream.state.taken += data.len() + abi::SLOT;
        if stream.state.buffered.is_empty() {
            stream.state.buffered = 0..0;
            if stream.state.connecting.is_none() {
                data = &data[stream.send(data)..];
            }
        }
        // `take` holds the guest to its window, and nothing is credited until the send buffer is empty, so
        // this fits.
        let end = stream.state.buffered.end + data.len();
        if data.is_empty() || !self.grow_send_buffer(id, end) {
            return;
        }
        let stream = &mut self.all[id as usize];
        let buffered = &mut stream.state.buffered;
        self.send_buffers[id as usize * SEND_BUFFER_SIZE..][..SEND_BUFFER_SIZE][buffered.end..]
            [..data.len()]
            .copy_from_slice(data);
        buffered.end += data.len();
        if !std::mem::replace(&mut stream.state.has_buffered, true) {
            let _ = self.epoll.modify(&stream.socket, &mut stream.event(id));
        }
    }

    pub(super) fn flush(&mut self, id: u32) {
        let stream = &mut self.all[id as usize];
        if stream.state.connecting.is_some() {
            return;
        }
        if !stream.state.buffered.is_empty() {
            stream.state.buffered.start += stream.send(
                &self.send_buffers[id as usize * SEND_BUFFER_SIZE..][stream.state.buffered.clone()],
            );
        }
        if stream.state.buffered.is_empty() && stream.state.writing == Half::Ending {
            (stream.state.writing, stream.state.quiet_since_ns) = (Half::Ended, self.now_ns);
            let _ = stream.socket.shutdown(Shutdown::Write);
        }
    }

    /// Gives the guest what the stream has for it. `header` has its number and direction.
    pub fn feed(
        &mut self,
        id: u32,
        inbox: &mut Producer,
        header: Header,
        scratch: &mut [u8],
    ) -> Fed {
        let stream = &mut self.all[id as usize];
        let (mut moved, mut inbox_is_full) = (0, false);
        if stream.state.buffered.is_empty() && stream.state.taken >= abi::WINDOW / 2 {
            let credit = (stream.state.taken as u32).to_le_bytes();
            inbox_is_full =
                inbox.push(Header { event: abi::EVENT_CREDIT, ..header }, &[&credit]).is_err();
            stream.state.taken *= usize::from(inbox_is_full);
        }
        while stream.may_read() && stream.state.given < abi::WINDOW && stream.state.error.is_none()
        {
            let room = inbox.room().min(abi::WINDOW);
            if room == 0 {
                self.count_traffic(id, moved);
                return Fed::Open { moved, inbox_is_full: true };
            }
            let len = stream.read(&mut scratch[..room]);
            if len > 0 {
                let _ = inbox.push(Header { event: abi::EVENT_DATA, ..header }, &[&scratch[..len]]);
                stream.state.given += len + abi::SLOT;
                moved += len;
            }
        }
        self.count_traffic(id, moved);
        let state = &mut self.all[id as usize].state;
        if state.reading == Half::Ending {
            match inbox.push(Header { event: abi::EVENT_END, ..header }, &[]) {
                Ok(()) => state.reading = Half::Ended,
                Err(_) => inbox_is_full = true,
            }
        }
        match state.error {
            Some(error) => Fed::Failed { error, connecting: state.connecting.is_some() },
            None if (state.reading, state.writing) == (Half::Ended, Half::Ended) && moved == 0 => {
                Fed::Finished
            }
            None => {
                if moved > 0 && state.reading == Half::Ended {
                    self.mark_ready(id);
                }
                Fed::Open { moved, inbox_is_full }
            }
        }
    }
}
