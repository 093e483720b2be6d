//! Opens a stream to a backend, without blocking. The backend's addresses are tried in the order
//! that `failover` chooses, each for up to the backend's `connect_timeout_ns`. What the guest writes
//! meanwhile waits in the send buffer, so only the address that answers gets it.

use super::{Charge, MAX_UNSENT, Owner, State, Stream, Streams, Transport, errno};
use crate::failover::{self, Slots};
use crate::{Backend, Ticket};
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
use std::cmp::Reverse;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

/// An attempt that the guest gives up counts as failed if it has had no answer for this long.
/// Otherwise clients with less patience than `connect_timeout_ns` would never cause a failover.
const UNANSWERED_NS: u64 = 1_000_000_000;

/// An attempt to connect to one of a backend's addresses.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub slot: u8,
    /// The slots of this attempt and of the stream's earlier ones.
    pub tried: Slots,
    pub started_ns: u64,
    /// The socket's descriptor must be below this number. Higher ones are reserved for other uses.
    pub descriptor_limit: usize,
}

/// Opens a socket, and starts to connect it.
fn open_socket(address: SocketAddr, descriptor_limit: usize) -> Result<Socket, Errno> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
        .map_err(errno)?;
    if socket.as_raw_fd() as usize >= descriptor_limit {
        return Err(Errno::EMFILE);
    }
    socket.set_tcp_nodelay(true).map_err(errno)?;
    socket.set_tcp_notsent_lowat(MAX_UNSENT).map_err(errno)?;
    match socket.connect(&address.into()).map_err(errno) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket),
        Err(error) => Err(error),
    }
}

/// Starts to connect to an address that is not in `tried`, and moves on to the next whenever one
/// fails at once. If none is left, it returns the last error, or `None` if it tried none.
fn start(
    backend: &Backend,
    mut tried: Slots,
    descriptor_limit: usize,
    now_ns: u64,
) -> Result<(Socket, Attempt), Option<Errno>> {
    let mut last_error = None;
    while let Some(choice) = backend.failover.choose(tried, backend.connect_timeout_ns, now_ns) {
        let slot = choice.slot;
        tried |= 1 << slot;
        match open_socket(choice.address, descriptor_limit) {
            Ok(socket) => {
                return Ok((socket, Attempt { slot, tried, started_ns: now_ns, descriptor_limit }));
            }
            // The host's own shortages say nothing of the address.
            Err(error @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM)) => {
                return Err(Some(error));
            }
            Err(error) => {
                backend.failover.note_failure(slot, error, now_ns);
                last_error = Some(error);
            }
        }
    }
    Err(last_error)
}

impl Stream {
    /// The attempt that is under way, and its backend.
    fn attempt(&self) -> Option<(Attempt, &Backend)> {
        let attempt = self.state.connecting.filter(|_| self.state.error.is_none())?;
        Some((attempt, &self.ticket.as_ref()?.backend))
    }

    /// Ends the attempt that is under way, which has succeeded.
    pub(super) fn finish_connecting(&mut self) {
        if let Some((attempt, backend)) = self.attempt() {
            backend.failover.note_success(attempt.slot);
            self.state.server = failover::server_of(attempt.slot);
            self.state.connecting = None;
        }
    }

    /// Notes that the stream is being aborted, perhaps during an attempt.
    pub(super) fn abandon_attempt(&self, now_ns: u64) {
        if let Some((attempt, backend)) = self.attempt()
            && now_ns >= attempt.started_ns + UNANSWERED_NS
        {
            backend.failover.note_failure(attempt.slot, Errno::ETIMEDOUT, now_ns);
        }
    }

    pub(super) fn is_attempt_overdue(&self, now_ns: u64) -> bool {
        self.attempt().is_some_and(|(attempt, backend)| {
            now_ns >= attempt.started_ns + backend.connect_timeout_ns
        })
    }
}

impl Streams {
    /// Starts to connect to a backend, and returns the stream's id. `ticket` names the backend, and
    /// is the right to one of its connections. Fails with `EMFILE` if the table is full, or if the
    /// socket's descriptor is not below `descriptor_limit`; and with `EDESTADDRREQ` if the backend
    /// has no address.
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
        let backend = &ticket.backend;
        let (socket, attempt) = start(backend, 0, descriptor_limit, now_ns)
            .map_err(|error| error.unwrap_or(Errno::EDESTADDRREQ))?;
        let due_ns = now_ns + backend.connect_timeout_ns;
        let state =
            State { connecting: Some(attempt), must_start_tls: backend.is_tls, ..State::default() };
        let transport = Transport::Socket(socket);
        let id =
            self.add(Stream { transport, owner: Some(owner), ticket: Some(ticket), charge, state });
        self.deadlines.push(id, Reverse(due_ns));
        Ok(id)
    }

    /// Has `feed` give the guest a credit of 0 once this stream's connection is made.
    pub fn announce_connection(&mut self, id: u32) {
        self.all[id as usize].state.owes_announcement = true;
        self.mark_ready(id);
    }

    /// Tries another of the backend's addresses, after an attempt has failed with `error`. If none
    /// is left to try, fails the stream with the last attempt's error.
    pub(super) fn retry_connect(&mut self, id: u32, error: Errno, now_ns: u64) {
        let stream = &mut self.all[id as usize];
        let Some((failed, backend)) = stream.attempt() else { return };
        backend.failover.note_failure(failed.slot, error, now_ns);
        let due_ns = now_ns + backend.connect_timeout_ns;
        match start(backend, failed.tried, failed.descriptor_limit, now_ns) {
            Ok((socket, attempt)) => {
                stream.transport = Transport::Socket(socket);
                stream.state.connecting = Some(attempt);
                self.deadlines.push(id, Reverse(due_ns));
                self.watch(id);
            }
            Err(later_error) => {
                stream.state.error = later_error.or(Some(error));
                self.mark_ready(id);
            }
        }
    }
}
