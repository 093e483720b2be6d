//! The channel between the daemon and a bridge: a pair of sockets that keep the boundaries of
//! messages. A message is one of `abi.h`'s, or a `Notice`. Nothing here blocks, and `send` and
//! `receive` do not allocate.

use mma::abi::{self, HEADER_SIZE, Header};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::sys::uio::writev;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{BorrowedFd, OwnedFd};

pub(crate) const MAX_MESSAGE: usize = HEADER_SIZE + abi::MAX_LEN;
/// A channel that refuses a message holds messages of at least this `cost`.
pub(super) const NEARLY_FULL: usize = 32 << 10;
/// The `event` of a notice, which `abi.h` does not use.
const NOTICE: u8 = 0;

/// What a bridge tells the daemon itself.
#[derive(Clone, Copy, Debug, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum Notice {
    /// The guest listens on its port.
    Ready,
    /// The channel may have been full, and has room again.
    Drained,
    /// The guest has used too much of the processor, and is paused for good.
    CpuLimit,
    /// The guest has refused a client's connection.
    NotListening,
}

impl Notice {
    pub(crate) fn of(header: Header) -> Option<Self> {
        Self::from_repr(header.kind).filter(|_| header.event == NOTICE)
    }
}

/// The bridge's messages that wait for room in the channel.
#[derive(Default)]
pub(super) struct Messages {
    pub queue: VecDeque<(Header, Vec<u8>)>,
}

impl Messages {
    pub(super) fn push(&mut self, header: Header, body: &[u8]) {
        self.queue.push_back((header, body.to_vec()));
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        self.push(Header { kind: notice as u8, ..Header::new(NOTICE, 0) }, &[]);
    }

    pub(super) fn log(&mut self, text: &str) {
        self.push(Header::new(abi::EVENT_LOG, 0), text.as_bytes());
    }
}

/// About how much of a socket's buffer a message with this body takes.
pub(super) fn cost(body: &[u8]) -> usize {
    body.len() + 1024
}

pub(crate) fn pair() -> nix::Result<(OwnedFd, OwnedFd)> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)
}

pub(crate) fn send(socket: BorrowedFd, header: Header, body: &[u8]) -> nix::Result<()> {
    writev(socket, &[bytemuck::bytes_of(&header), body].map(IoSlice::new)).map(drop)
}

/// Fails with `EAGAIN` if no message is waiting, and with `EPIPE` if the other end has closed.
pub(crate) fn receive<'a>(
    socket: BorrowedFd,
    buffer: &'a mut [u8],
) -> nix::Result<(Header, &'a [u8])> {
    let len = nix::unistd::read(socket, buffer)?;
    let (header, body) = buffer[..len].split_first_chunk::<HEADER_SIZE>().ok_or(Errno::EPIPE)?;
    Ok((bytemuck::pod_read_unaligned(header), body))
}
