//! Opens a stream to a backend, without blocking. The backend's addresses are tried in turn, each
//! for up to its `connect_timeout_ns`.

use super::{Charge, MAX_UNSENT, Owner, State, Stream, Streams, errno};
use crate::{Backend, Ticket};
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
use std::cmp::Reverse;
use std::os::fd::AsRawFd;

/// An attempt to connect to one of a backend's addresses.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    address_index: usize,
    /// The socket's descriptor must be below this number. Higher ones are reserved for other uses.
    descriptor_limit: usize,
}

impl Attempt {
    fn next(self) -> Self {
        Self { address_index: self.address_index + 1, ..self }
    }

    /// Opens a socket, and starts to connect it to this attempt's address.
    fn open_socket(self, backend: &Backend) -> Result<Socket, Errno> {
        let address = backend.address(self.address_index).ok_or(Errno::EDESTADDRREQ)?;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
            .map_err(errno)?;
        if socket.as_raw_fd() as usize >= self.descriptor_limit {
            return Err(Errno::EMFILE);
        }
        socket.set_tcp_nodelay(true).map_err(errno)?;
        socket.set_tcp_notsent_lowat(MAX_UNSENT).map_err(errno)?;
        match socket.connect(&address.into()).map_err(errno) {
            Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    /// Starts to connect to this attempt's address, and moves on to the next address whenever one
    /// fails at once. Returns the socket with the attempt that it belongs to, or the last error.
    fn start(mut self, backend: &Backend) -> Result<(Socket, Self), Errno> {
        loop {
            match self.open_socket(backend) {
                Ok(socket) => return Ok((socket, self)),
                Err(_) if backend.address(self.address_index + 1).is_some() => self = self.next(),
                Err(error) => return Err(error),
            }
        }
    }
}

impl Streams {
    /// Starts to connect to a backend, and returns the stream's id. `ticket` names the backend, and
    /// is the right to one of its connections. Fails with `EMFILE` if the table is full, or if the
    /// socket's descriptor is not below `descriptor_limit`.
    pub fn connect(
        &mut self,
        ticket: Ticket,
        owner: Owner,
        charge: Charge,
        descriptor_limit: usize,
        now_ns: u64,
    ) -> Result<u32, Errno> {
        if !self.has_room() {
            return Err(Errno::EMFILE);
        }
        let first = Attempt { address_index: 0, descriptor_limit };
        let (socket, attempt) = first.start(&ticket.backend)?;
        let due_ns = now_ns + ticket.backend.connect_timeout_ns;
        let state = State { connecting: Some(attempt), ..State::default() };
        let id =
            self.add(Stream { socket, owner: Some(owner), ticket: Some(ticket), charge, state });
        self.deadlines.push(id, Reverse(due_ns));
        Ok(id)
    }

    /// Has `feed` give the guest a credit of 0 once this stream's connection is made.
    pub fn announce_connection(&mut self, id: u32) {
        self.all[id as usize].state.owes_announcement = true;
    }

    /// Tries the backend's next address after a failed attempt. If none is left to try, fails the
    /// stream with `error`.
    pub(super) fn retry_connect(&mut self, id: u32, error: Errno, now_ns: u64) {
        let stream = &mut self.all[id as usize];
        let (Some(ticket), Some(attempt)) = (&stream.ticket, stream.state.connecting) else {
            return;
        };
        let Ok((socket, attempt)) = attempt.next().start(&ticket.backend) else {
            stream.state.error = Some(error);
            self.mark_ready(id);
            return;
        };
        stream.socket = socket;
        stream.state.connecting = Some(attempt);
        self.deadlines.push(id, Reverse(now_ns + ticket.backend.connect_timeout_ns));
        self.watch(id);
    }
}
