//! A message, as a handler gets it.

use crate::error::check;
use crate::sys::{self, RawMessage};
use crate::{Connection, ConnectionError, dispatch};

/// The most bytes in one message.
pub const MAX_LEN: usize = 66_000;

/// The way that a message travels.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Away from the client, toward the last stage or a backend.
    Forward,
    /// Toward the client.
    Reply,
}

impl Direction {
    /// The other direction.
    pub fn opposite(self) -> Self {
        match self {
            Self::Forward => Self::Reply,
            Self::Reply => Self::Forward,
        }
    }
}

/// What a message's bytes are. That depends on the stages before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A whole IPv4 or IPv6 packet, from its IP header on.
    Packet,
    /// The payload of one datagram.
    Datagram,
    /// The next bytes of a stream, cut anywhere.
    Stream,
    /// A part of an HTTP request or response, whose layout is private.
    Request,
}

/// A message. It is gone when its handler returns, unless the handler passes it on.
#[derive(Debug)]
pub struct Message<'a> {
    data: &'a mut [u8],
    /// Its `data` and `len` are stale; `as_raw` fills them in.
    header: RawMessage,
}

impl<'a> Message<'a> {
    pub(crate) fn new(header: RawMessage, data: &'a mut [u8]) -> Self {
        Self { data, header }
    }

    pub(crate) fn as_raw(&mut self) -> RawMessage {
        RawMessage { data: self.data.as_mut_ptr(), len: self.data.len(), ..self.header }
    }

    /// Like `as_raw`, for calls that only read the bytes.
    pub(crate) fn as_const_raw(&self) -> RawMessage {
        RawMessage { data: self.data.as_ptr().cast_mut(), len: self.data.len(), ..self.header }
    }

    /// The message's bytes.
    pub fn data(&self) -> &[u8] {
        self.data
    }

    /// The message's bytes, to change before [`forward`](Self::forward).
    pub fn data_mut(&mut self) -> &mut [u8] {
        self.data
    }

    /// Removes the first `count` bytes. Panics if the message has fewer.
    #[track_caller]
    pub fn advance(&mut self, count: usize) {
        self.data = &mut std::mem::take(&mut self.data)[count..];
    }

    /// Keeps only the first `len` bytes, if the message has more.
    pub fn truncate(&mut self, len: usize) {
        let len = len.min(self.data.len());
        self.data = &mut std::mem::take(&mut self.data)[..len];
    }

    /// The connection that the message belongs to.
    pub fn connection(&self) -> Connection {
        Connection(self.header.conn)
    }

    /// What the message's bytes are.
    pub fn kind(&self) -> Kind {
        match self.header.kind {
            1 => Kind::Packet,
            2 => Kind::Datagram,
            3 => Kind::Stream,
            _ => Kind::Request,
        }
    }

    /// The way that the message travels.
    pub fn direction(&self) -> Direction {
        if self.header.direction == 0 { Direction::Forward } else { Direction::Reply }
    }

    /// Whether the message is a part of an HTTP request or response, and another part follows.
    pub fn has_more(&self) -> bool {
        self.header.more
    }

    /// Whether the message's connection has flow control at this stage.
    pub(crate) fn is_on_stream(&self) -> bool {
        matches!(self.kind(), Kind::Stream | Kind::Request)
    }

    /// Passes the message on in its direction, without a copy. To pass on other bytes in its place,
    /// use [`Connection::send`].
    pub fn forward(mut self) -> Result<(), ConnectionError> {
        // SAFETY: the next stage may change the bytes, which this call has borrowed exclusively.
        check(unsafe { sys::fwp_forward(&mut self.as_raw()) })
    }

    /// Sends a copy of `data` back the way that the message came.
    pub fn reply(&self, data: impl AsRef<[u8]>) -> Result<(), ConnectionError> {
        self.connection().send(self.direction().opposite(), data)
    }

    /// Drops the message, and counts it as refused in `edgectl status`.
    pub fn refuse(self) {
        // SAFETY: the message is valid.
        unsafe { sys::fwp_drop(&self.as_const_raw()) }
    }

    /// Pauses a stream, and has this message delivered again, first, after
    /// [`Connection::resume`]. Call [`advance`](Self::advance) first, to skip the bytes that were
    /// used.
    pub fn keep(self) -> Result<(), ConnectionError> {
        dispatch::cancel_resume(self.connection(), self.direction());
        // SAFETY: the message is valid, and the runtime may take its bytes since it ends here.
        check(unsafe { sys::fwp_keep(&self.as_const_raw()) })
    }
}
