//! A client's connection between `accept` and the instance that takes it.

use socket2::Socket;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

/// Dropping it turns the client away with a reset.
pub struct Connection(Socket);

impl Connection {
    pub fn new(socket: Socket) -> Self {
        Self(socket)
    }

    pub(crate) fn into_socket(self) -> Socket {
        // SAFETY: the connection is never dropped, so the copy is the socket's one owner.
        unsafe { std::ptr::read(&ManuallyDrop::new(self).0) }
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

/// What comes with an `Arrival`: a packet or a datagram, or else a new connection.
pub struct Payload<'a> {
    pub data: &'a [u8],
    pub connection: Option<Connection>,
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    fn from(data: &'a [u8]) -> Self {
        Self { data, connection: None }
    }
}

/// Closes a socket so that its other end is told of a failure.
pub(crate) fn reset_on_close(socket: &Socket) {
    let _ = socket.set_linger(Some(Duration::ZERO));
}
