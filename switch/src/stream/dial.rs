//! Opens a socket to a backend, trying the addresses of its name in turn.

use super::{MAX_UNSENT, errno};
use crate::backend::Backend;
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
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
