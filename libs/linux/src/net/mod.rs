//! Sockets and pipes. A socket's peer is another socket of the program's, or one of the chain's
//! connections. There are no packets: TCP is a pair of queues.

pub mod address;
mod calls;
pub mod chain;
mod connect;
mod held;
mod interfaces;
mod options;
mod transfer;

pub use connect::Backend;

use crate::files::{FileId, Kind};
use crate::fs::Ino;
use crate::kernel::Kernel;
use crate::{Errno, Result};
use address::Address;
use alloc::{boxed::Box, collections::VecDeque, vec::Vec};
use linux_raw_sys::general::{O_RDWR, POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP};
use linux_raw_sys::net::*;
use options::Options;

pub const SOCK_STREAM: u32 = 1;
pub const SOCK_DGRAM: u32 = 2;
const SOCK_SEQPACKET: u32 = 5;
/// What stands for the family of a pipe's end.
const PIPE: u32 = AF_UNSPEC;
const ALL_EVENTS: u32 = POLLIN | POLLOUT | POLLRDHUP | POLLHUP | POLLERR;

#[derive(Clone, Copy, Default, PartialEq)]
enum Peer {
    #[default]
    None,
    Local(FileId),
    /// A connection of the chain's, with its number.
    Chain(u32),
    /// The connection has ended at the other end.
    Gone,
}

#[derive(Default)]
pub struct Socket {
    family: u32,
    /// `SOCK_STREAM` or the like.
    kind: u32,
    local: Address,
    remote: Address,
    /// The file by which a Unix socket is found.
    ino: Option<Ino>,
    peer: Peer,
    /// The backend that is its peer has yet to accept.
    is_connecting: bool,
    /// `connect` has failed with `EINPROGRESS`, and has not been called again.
    is_in_progress: bool,
    /// For a listener: the connections that wait to be accepted.
    queue: Option<VecDeque<FileId>>,
    /// The input that has not been read.
    bytes: VecDeque<u8>,
    /// For a socket that has datagrams: the length and sender of each that is in `bytes`.
    datagrams: VecDeque<(usize, Address)>,
    has_input_ended: bool,
    has_output_ended: bool,
    /// What the next call is to fail with.
    error: Option<Errno>,
    pub options: Options,
}

impl Socket {
    fn new(family: u32, kind: u32) -> Self {
        Self { family, kind, ..Self::default() }
    }

    pub fn is_pipe(&self) -> bool {
        self.family == PIPE
    }

    pub fn has_datagrams(&self) -> bool {
        self.kind != SOCK_STREAM
    }

    /// The bytes of input at which the socket is full. These are Linux's defaults.
    pub fn capacity(&self) -> usize {
        if self.is_pipe() { 64 << 10 } else { 208 << 10 }
    }

    /// How many more bytes of input the socket takes. A datagram costs more than its length.
    fn room(&self) -> usize {
        const DATAGRAM_COST: usize = 256;
        self.capacity().saturating_sub(self.bytes.len() + self.datagrams.len() * DATAGRAM_COST)
    }

    /// The bytes that the next read can get.
    pub fn unread(&self) -> usize {
        self.datagrams.front().map_or(self.bytes.len(), |(len, _)| *len)
    }

    /// Breaks the connection, as a TCP reset does.
    fn reset(&mut self, error: Errno) {
        (self.peer, self.error, self.is_connecting) = (Peer::Gone, Some(error), false);
        (self.has_input_ended, self.has_output_ended) = (true, true);
    }
}

#[derive(Default)]
pub struct Network {
    /// The sockets that `bind` or the like has given an address.
    bound: Vec<FileId>,
    last_port: u16,
    pub backends: Vec<Backend>,
}

impl Kernel {
    /// The file must be a socket.
    fn socket_of(&self, file: FileId) -> &Socket {
        match &self.files[file].kind {
            Kind::Socket(socket) => socket,
            _ => unreachable!("the file is a socket"),
        }
    }

    fn socket_mut(&mut self, file: FileId) -> &mut Socket {
        match &mut self.files[file].kind {
            Kind::Socket(socket) => socket,
            _ => unreachable!("the file is a socket"),
        }
    }

    /// The socket of a system call.
    fn find_socket(&mut self, fd: i32) -> Result<FileId> {
        let file = self.file_for_call(fd)?;
        match &self.files[file].kind {
            Kind::Socket(socket) if !socket.is_pipe() => Ok(file),
            _ => Err(Errno::ENOTSOCK),
        }
    }

    /// The caller has the one reference to the new socket.
    fn add_socket(&mut self, socket: Socket) -> FileId {
        self.files.add(Kind::Socket(Box::new(socket)), O_RDWR)
    }

    pub fn socket_readiness(&self, file: FileId) -> u32 {
        /// A pipe is writable once an atomic write would fit.
        const MIN_ROOM: usize = linux_raw_sys::general::PIPE_BUF as usize;
        let when = |condition: bool, events: u32| if condition { events } else { 0 };
        let socket = self.socket_of(file);
        if let Some(queue) = &socket.queue {
            return when(!queue.is_empty(), POLLIN);
        }
        let has_input = !socket.bytes.is_empty() || !socket.datagrams.is_empty();
        let has_room = match socket.peer {
            Peer::Local(peer) => self.socket_of(peer).room() >= MIN_ROOM,
            Peer::Chain(conn) => !socket.is_connecting && self.chain.can_send(conn),
            Peer::None | Peer::Gone => true,
        };
        let is_gone = socket.peer == Peer::Gone;
        if socket.is_pipe() && self.files[file].is_readable() {
            return when(has_input, POLLIN) | when(is_gone, POLLHUP);
        } else if socket.is_pipe() {
            return when(has_room, POLLOUT) | when(is_gone, POLLERR);
        }
        let is_unconnected = socket.peer == Peer::None && socket.kind != SOCK_DGRAM;
        when(has_input, POLLIN)
            | when(socket.has_input_ended, POLLIN | POLLRDHUP)
            | when(has_room || socket.has_output_ended, POLLOUT)
            | when(is_unconnected || (socket.has_input_ended && socket.has_output_ended), POLLHUP)
            | when(socket.error.is_some(), POLLERR)
    }

    /// Ends what a socket has begun. Its file has been removed.
    pub fn close_socket(&mut self, file: FileId, socket: Socket) {
        self.network.bound.retain(|&bound| bound != file);
        for waiting in socket.queue.iter().flatten() {
            self.socket_mut(*waiting).options.set_to_reset();
            self.release(*waiting);
        }
        match socket.peer {
            Peer::Local(other) => {
                let is_reset = socket.options.resets_on_close() || !socket.bytes.is_empty();
                let peer = self.socket_mut(other);
                peer.peer = Peer::Gone;
                if socket.kind == SOCK_DGRAM {
                    return self.notify(other, POLLOUT);
                } else if is_reset && !socket.is_pipe() {
                    peer.reset(Errno::ECONNRESET);
                }
                // TCP finds out only by sending that the peer no longer reads.
                peer.has_output_ended |= matches!(socket.family, AF_UNIX | PIPE);
                peer.has_input_ended = true;
                self.notify(other, ALL_EVENTS);
            }
            Peer::Chain(conn) => {
                self.close_connection(
                    conn,
                    socket.options.resets_on_close() || socket.is_connecting,
                );
            }
            Peer::None | Peer::Gone => {}
        }
    }
}
