//! Opens a socket to a backend, trying the addresses of its name in turn.

use super::{Charge, MAX_UNSENT, Owner, State, Stream, Streams, errno};
use crate::{Backend, Ticket};
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
use std::cmp::Reverse;
use std::os::fd::AsRawFd;

/// A connection that is being made.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    /// The number of the address that is being tried.
    pub address: usize,
    /// The socket's descriptor must be below this number.
    pub ceiling: usize,
}

impl Attempt {
    pub fn next(self) -> Self {
        Self { address: self.address + 1, ..self }
    }

    fn dial(self, backend: &Backend) -> Result<Socket, Errno> {
        let address = backend.address(self.address).ok_or(Errno::EDESTADDRREQ)?;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
            .map_err(errno)?;
        if socket.as_raw_fd() as usize >= self.ceiling {
            return Err(Errno::EMFILE);
        }
        socket.set_tcp_nodelay(true).map_err(errno)?;
        socket.set_tcp_notsent_lowat(MAX_UNSENT).map_err(errno)?;
        match socket.connect(&address.into()).map_err(errno) {
            Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    /// Dials the first address from this one on that does not fail at once.
    pub fn start(self, backend: &Backend) -> Result<(Socket, Self), Errno> {
        match self.dial(backend) {
            Err(_) if backend.address(self.address + 1).is_some() => self.next().start(backend),
            dialled => dialled.map(|socket| (socket, self)),
        }
    }
}

impl Streams {
    /// Connects to the ticket's backend, with a descriptor below `ceiling`.
    pub fn connect(
        &mut self,
        ticket: Ticket,
        owner: Owner,
        charge: Charge,
        ceiling: usize,
        now_ns: u64,
    ) -> Result<u32, Errno> {
        if !self.has_room() {
            return Err(Errno::EMFILE);
        }
        let (socket, attempt) = Attempt { address: 0, ceiling }.start(&ticket.backend)?;
        let due_ns = now_ns + ticket.backend.connect_timeout_ns;
        let state = State { connecting: Some(attempt), ..State::default() };
        let id =
            self.add(Stream { socket, owner: Some(owner), ticket: Some(ticket), charge, state });
        self.deadlines.push(id, Reverse(due_ns));
        Ok(id)
    }

    pub(super) fn connect_failed(&mut self, id: u32, error: Errno, now_ns: u64) {
        let stream = &mut self.all[id as usize];
        let (Some(ticket), Some(attempt)) = (&stream.ticket, stream.state.connecting) else {
            return;
        };
        let Ok((socket, attempt)) = attempt.next().start(&ticket.backend) else {
            stream.state.error = Some(error);
            return self.mark_ready(id);
        };
        (stream.socket, stream.state.connecting) = (socket, Some(attempt));
        self.deadlines.push(id, Reverse(now_ns + ticket.backend.connect_timeout_ns));
        self.watch(id);
    }
}
