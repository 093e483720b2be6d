//! A client's TCP connection in socket mode, from `accept` until `Streams::adopt` takes it over.

use mma::pipe::End;
use socket2::Socket;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

/// An accepted socket. Dropping it refuses the client with a TCP reset.
pub struct Connection(Socket);

impl Connection {
    pub fn new(socket: Socket) -> Self {
        Self(socket)
    }

    /// Closes the connection without resetting it.
    pub fn close(self) {
        drop(self.into_socket());
    }

    /// Returns the socket without resetting the connection.
    pub(crate) fn into_socket(self) -> Socket {
        // SAFETY: the connection is never dropped, so the copy is the socket's one owner.
        unsafe { std::ptr::read(&ManuallyDrop::new(self).0) }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        reset_on_close(&self.0);
    }
}

/// A new stream for an instance. Dropping it refuses the client or the caller.
pub enum Incoming {
    Socket(Connection),
    /// The callee's end of the pipe of a call from another chain.
    Call(End),
}

impl Incoming {
    pub fn descriptor(&self) -> Option<RawFd> {
        match self {
            Self::Socket(socket) => Some(socket.as_raw_fd()),
            Self::Call(_) => None,
        }
    }
}

/// The contents of an `Arrival`: the bytes of a packet or a datagram, or else a new connection. A
/// call has both a connection and data.
pub struct Payload<'a> {
    pub data: &'a [u8],
    pub connection: Option<Incoming>,
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    fn from(data: &'a [u8]) -> Self {
        Self { data, connection: None }
    }
}

/// Makes the socket's close send a TCP reset, so that the peer sees a failure and not a normal end.
pub(crate) fn reset_on_close(socket: &Socket) {
    let _ = socket.set_linger(Some(Duration::ZERO));
}
