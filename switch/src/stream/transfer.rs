//! Moves a stream's bytes between its socket and its guest. A stream is one of the host's TCP
//! sockets, and its *peer* is the client or backend at the other end.
//!
//! Each direction has credit-based flow control: the sender may start a message only while its
//! uncredited messages cost less than `abi::WINDOW`. So the last message may overshoot the window.
//! The host credits a guest only once the socket has taken everything. Thus at most a window and
//! one message ever wait for the socket, and that is the size of the send buffer.

use super::{Half, SEND_BUFFER_SIZE, Stream, Streams, send_buffer_start};
use mma::Producer;
use mma::abi::{self, Header};
use nix::errno::Errno;

/// The host sends credit once the guest has used this much of its window.
const CREDIT_THRESHOLD: usize = abi::WINDOW / 2;

/// The state of a stream after `Streams::feed`.
#[derive(Debug, PartialEq)]
pub enum Fed {
    Open {
        /// How many bytes of the stream went into the inbox.
        moved: usize,
        /// Something did not fit. Mark the stream ready again once the inbox has room.
        inbox_is_full: bool,
    },
    /// Both directions have been half-closed, and everything that was received is in the inbox.
    Finished,
    Failed {
        error: Errno,
        /// The connection to the backend was never made.
        connecting: bool,
    },
}

/// How much of a window a message with `len` bytes of data uses. Its header counts too, so that
/// tiny messages cannot fill a ring.
fn message_cost(len: usize) -> usize {
    len + abi::SLOT
}

/// Whether a stream's first bytes are those of a TLS handshake record: its type, and its major
/// version. This catches a program that takes a `tls://` backend for a plain one.
fn may_start_tls(data: &[u8]) -> bool {
    data.iter().zip([22, 3]).all(|(&byte, expected)| byte == expected)
}

impl Stream {
    /// Writes to the socket, and returns how many bytes it took. The stream's first error is kept.
    fn send(&mut self, data: &[u8]) -> usize {
        match self.transport.send(data) {
            Ok(len) => return len,
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            Err(error) => {
                self.state.error = self.state.error.or(Some(error));
                self.state.readable = true; // epoll may not have reported the peer's last bytes yet
            }
        }
        0
    }

    /// Reads from the socket, and returns how many bytes came. After 0, `state` tells whether the
    /// socket is drained, has ended or has failed.
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> usize {
        let state = &mut self.state;
        match self.transport.receive(buffer) {
            // A write has taken the socket's error, so this is not a half-close.
            Ok(0) if state.error.is_some() => state.readable = false,
            Ok(0) => state.reading = Half::Ending,
            Ok(len) => {
                // A short read has drained the socket, but after a hang-up one more read is needed:
                // the one that returns 0 or the error. Epoll will not report the hang-up again.
                state.readable = len == buffer.len() || state.hung_up;
                return len;
            }
            Err(Errno::EAGAIN) => state.readable = false,
            Err(Errno::EINTR) => {}
            Err(error) => (state.error, state.readable) = (Some(error), false),
        }
        0
    }

    /// Whether a backend has reset the connection. It may have answered first, as an HTTP server
    /// does when it refuses an upload, so the guest still gets what the socket has received.
    fn is_reset_by_backend(&self) -> bool {
        self.ticket.is_some() && matches!(self.state.error, Some(Errno::ECONNRESET | Errno::EPIPE))
    }

    /// Whether `Streams::feed` has something to say, apart from what the transport has received.
    pub(super) fn has_news_for_guest(&self) -> bool {
        let state = &self.state;
        state.owes_announcement
            || state.uncredited_from_guest >= CREDIT_THRESHOLD
            || state.reading != Half::Open
            || state.error.is_some()
    }

    /// Whether a read could give anything.
    pub(super) fn may_read(&self) -> bool {
        let state = &self.state;
        state.readable && state.reading == Half::Open && state.connecting.is_none()
    }
}

impl Streams {
    /// Acts on a guest's message for this stream: credit, the end of its data, or data. A guest
    /// that starts a message of data when its window is already used up loses the connection. So
    /// does one that sends plain text to a backend that expects TLS, with `EPROTOTYPE`.
    ///
    /// `event` must be `EVENT_CREDIT` with a body of four bytes, `EVENT_END` or `EVENT_DATA`:
    /// anything else would be written to the socket as data. Two earlier layers keep other messages
    /// away. `mma`'s `destination` refuses unknown events and credit of another length, and the
    /// daemon handles the remaining events, such as a close, itself.
    ///
    /// `body` must be the host's own copy, which the guest cannot change.
    pub fn take(&mut self, id: u32, event: u8, body: &[u8]) {
        self.send_batch_of(id);
        let state = &mut self.all[id as usize].state;
        if event == abi::EVENT_CREDIT
            && let Ok(credit) = body.try_into()
        {
            let credit = u32::from_le_bytes(credit) as usize;
            state.uncredited_to_guest = state.uncredited_to_guest.saturating_sub(credit);
        } else if state.writing != Half::Open || state.error.is_some() {
            return;
        } else if event == abi::EVENT_END {
            state.writing = Half::Ending;
            self.flush(id);
        } else if state.uncredited_from_guest >= abi::WINDOW {
            state.error = Some(Errno::EPROTO);
        } else if state.must_start_tls && !may_start_tls(body) {
            state.error = Some(Errno::EPROTOTYPE);
        } else {
            state.must_start_tls &= body.is_empty();
            self.write(id, body);
        }
        self.mark_ready(id);
    }

    /// Sends a guest's data, and appends what the socket does not take to the send buffer.
    fn write(&mut self, id: u32, mut data: &[u8]) {
        self.count_traffic(id, data.len());
        let stream = &mut self.all[id as usize];
        stream.state.uncredited_from_guest += message_cost(data.len());
        if stream.state.buffered.is_empty() {
            stream.state.buffered = 0..0;
            if stream.state.connecting.is_none() {
                let sent = stream.send(data);
                data = &data[sent..];
            }
        }
        // `end` is within `SEND_BUFFER_SIZE`: `take` holds the guest to a window and one message,
        // and `feed` credits nothing until the send buffer is empty.
        let start = stream.state.buffered.end;
        let end = start + data.len();
        // Either the socket took everything, or the tenant cannot afford the buffer's pages. In the
        // second case `grow_send_buffer` has failed the stream, so the data is not needed.
        if data.is_empty() || !self.grow_send_buffer(id, end) {
            return;
        }
        let send_buffer = &mut self.send_buffers[send_buffer_start(id)..][..SEND_BUFFER_SIZE];
        send_buffer[start..end].copy_from_slice(data);
        let stream = &mut self.all[id as usize];
        stream.state.buffered.end = end;
        // The first time that data has to wait, ask epoll to report room to write as well.
        if !stream.state.has_buffered
            && let Some(socket) = stream.transport.socket()
        {
            stream.state.has_buffered = true;
            let _ = self.epoll.modify(socket, &mut stream.epoll_event(id));
        }
    }

    /// Sends as much of the send buffer as the socket takes. Once the buffer is empty and the guest
    /// has ended its data, shuts down the socket's writing half.
    pub(super) fn flush(&mut self, id: u32) {
        let stream = &mut self.all[id as usize];
        if stream.state.connecting.is_some() {
            return;
        }
        if !stream.state.buffered.is_empty() {
            let send_buffer = &self.send_buffers[send_buffer_start(id)..];
            let sent = stream.send(&send_buffer[stream.state.buffered.clone()]);
            stream.state.buffered.start += sent;
        }
        if stream.state.buffered.is_empty() && stream.state.writing == Half::Ending {
            stream.state.writing = Half::Ended;
            stream.state.quiet_since_ns = self.now_ns;
            stream.transport.shut_down();
        }
    }

    /// Puts in the guest's inbox what the stream has for it: credit, received data as far as the
    /// window allows, and the end of that data.
    ///
    /// `header` gives the connection's number (`conn`) and the direction of those messages.
    pub fn feed(
        &mut self,
        id: u32,
        inbox: &mut Producer,
        header: Header,
        scratch: &mut [u8],
    ) -> Fed {
        let stream = &mut self.all[id as usize];
        let mut inbox_is_full = false;
        if stream.state.owes_announcement && stream.state.connecting.is_none() {
            let no_credit = 0_u32.to_le_bytes();
            let header = Header { event: abi::EVENT_CREDIT, kind: stream.state.server, ..header };
            inbox_is_full = inbox.push(header, &[&no_credit]).is_err();
            stream.state.owes_announcement = inbox_is_full;
        }
        if stream.state.buffered.is_empty()
            && stream.state.uncredited_from_guest >= CREDIT_THRESHOLD
        {
            let credit = (stream.state.uncredited_from_guest as u32).to_le_bytes();
            match inbox.push(Header { event: abi::EVENT_CREDIT, ..header }, &[&credit]) {
                Ok(()) => stream.state.uncredited_from_guest = 0,
                Err(_) => inbox_is_full = true,
            }
        }

        let mut moved = 0;
        while stream.may_read()
            && stream.state.uncredited_to_guest < abi::WINDOW
            && (stream.state.error.is_none() || stream.is_reset_by_backend())
        {
            let room = inbox.room().min(abi::WINDOW);
            if room == 0 {
                self.count_traffic(id, moved);
                return Fed::Open { moved, inbox_is_full: true };
            }
            let len = stream.read(&mut scratch[..room]);
            if len > 0 {
                let _ = inbox.push(Header { event: abi::EVENT_DATA, ..header }, &[&scratch[..len]]);
                stream.state.uncredited_to_guest += message_cost(len);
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
        // Unlike `Finished` below, a failure is reported at once. Any bytes that were moved are in
        // the inbox all the same, and only the caller's count of them is lost.
        if let Some(error) = state.error {
            return Fed::Failed { error, connecting: state.connecting.is_some() };
        }
        if state.reading == Half::Ended {
            if moved > 0 {
                // Only `Open` can report moved bytes, so `Finished` has to wait for another call.
                self.mark_ready(id);
            } else if state.writing == Half::Ended {
                return Fed::Finished;
            }
        }
        Fed::Open { moved, inbox_is_full }
    }
}
