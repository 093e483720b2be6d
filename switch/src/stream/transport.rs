//! What carries a stream: a TCP socket, or a pipe to an instance of another chain. Both answer as a
//! non-blocking socket does.

use super::charge::queued_in_kernel;
use super::errno;
use crate::connection::reset_on_close;
use mma::pipe::{Broken, End, Read};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use socket2::Socket;
use std::net::Shutdown;
use std::os::fd::AsRawFd;

pub(super) enum Transport {
    Socket(Socket),
    Pipe(End),
    /// The socket or the pipe has gone to another daemon, with its instance.
    Gone,
}

impl Transport {
    pub(super) fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Socket(socket) => Some(socket),
            Self::Pipe(_) | Self::Gone => None,
        }
    }

    pub(super) fn pipe(&self) -> Option<&End> {
        match self {
            Self::Socket(_) | Self::Gone => None,
            Self::Pipe(end) => Some(end),
        }
    }

    pub(super) fn send(&mut self, data: &[u8]) -> Result<usize, Errno> {
        match self {
            Self::Socket(socket) => socket.send_with_flags(data, libc::MSG_NOSIGNAL).map_err(errno),
            Self::Pipe(end) => end.write(data).map_err(|Broken| Errno::EPIPE),
            Self::Gone => Err(Errno::EPIPE),
        }
    }

    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, Errno> {
        match self {
            Self::Socket(socket) => recv(socket.as_raw_fd(), buffer, MsgFlags::empty()),
            Self::Pipe(end) => match end.read(buffer) {
                Read::Data(len) => Ok(len),
                Read::Empty => Err(Errno::EAGAIN),
                Read::Ended => Ok(0),
                Read::Reset => Err(Errno::ECONNRESET),
            },
            Self::Gone => Err(Errno::ECONNRESET),
        }
    }

    /// Tells the peer that nothing more will be sent.
    pub(super) fn shut_down(&self) {
        match self {
            Self::Socket(socket) => drop(socket.shutdown(Shutdown::Write)),
            Self::Pipe(end) => end.shut_down(),
            Self::Gone => {}
        }
    }

    /// Makes the peer see a failure when the transport is dropped.
    pub(super) fn reset_on_close(&self) {
        match self {
            Self::Socket(socket) => reset_on_close(socket),
            Self::Pipe(end) => end.abort(),
            Self::Gone => {}
        }
    }

    /// How many bytes have been received and not read.
    pub(super) fn unread(&self) -> usize {
        match self {
            Self::Socket(socket) => {
                let mut unread: libc::c_int = 0;
                // Unlike a read with `MSG_PEEK`, this request leaves a pending error in place.
                // SAFETY: the request writes one int.
                unsafe { libc::ioctl(socket.as_raw_fd(), libc::FIONREAD, &mut unread) };
                unread as usize
            }
            Self::Pipe(end) => end.unread(),
            Self::Gone => 0,
        }
    }

    /// The bytes that are on their way.
    pub(super) fn queued(&self) -> usize {
        match self {
            Self::Socket(socket) => queued_in_kernel(socket),
            Self::Pipe(end) => end.unsent(),
            Self::Gone => 0,
        }
    }

    /// The memory that the transport's own buffers hold, after it has freed what it can.
    pub(super) fn measure(&mut self) -> usize {
        match self {
            Self::Socket(socket) => queued_in_kernel(socket),
            Self::Pipe(end) => end.trim(),
            Self::Gone => 0,
        }
    }
}
