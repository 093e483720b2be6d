//! The listener and the connections: accepts, dials, greets, and carries each link's frames.
//!
//! Two hosts keep one connection, which either may dial. The dialler sends `Hello`, and the other host
//! answers with its own. On reading a `Hello`, a host closes its other connections to that host, and
//! sends `Sync`.

use super::connection::{self, Connection, Stage};
use super::failures::Failure;
use super::frames::{self, Frame, Hello, Purpose};
use super::switchboard::Switchboard;
use super::tls::{self, Channel, HANDSHAKE_TIMEOUT, Identity};
use crate::keys::{HostNumber, THIS_HOST};
use anyhow::{Context, Result, ensure};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use slab::Slab;
use socket2::SockRef;
use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::net::TcpListener;
use std::sync::{Arc, OnceLock};

pub const WAKER_TOKEN: u64 = u64::MAX;
const LISTENER_TOKEN: u64 = u64::MAX - 1;

/// The most accepted connections whose hosts are not known yet.
const MAX_HANDSHAKES: usize = 128;
/// The kernel's queue of new connections. In a reload, every other host dials at once.
const BACKLOG: i32 = 4096;
const ACCEPT_BATCH: usize = 16;
/// The most moves that other hosts may be making to this one at once.
const MAX_MOVES: usize = 128;
/// A link that has sent nothing for the first time sends `Ping`, and one that has brought nothing for the
/// second is closed.
const PING_NS: u64 = 1_000_000_000;
const SILENCE_NS: u64 = 4_000_000_000;
/// The pause after a failed dial doubles from the first of these to the second.
const FIRST_REDIAL_NS: u64 = 10_000_000;
const LAST_REDIAL_NS: u64 = 500_000_000;
/// If two hosts dial each other within this long, the connection of the one with the lower name stays.
const CROSSED_DIALS_NS: u64 = 1_000_000_000;
/// A link is closed if its host lets this much pile up, as by sending requests and reading no answers.
const MAX_OUTPUT_SIZE: usize = 16 << 20;
const READ_SIZE: usize = 256 << 10;

/// Takes a connection for a move, with the verified name of its host.
pub type MoveHandler = Box<dyn Fn(String, Channel) + Send + Sync>;

/// Why a connection is closed.
struct Fault(Failure, String);

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidData => Self(Failure::Handshake, error.to_string()),
            ErrorKind::UnexpectedEof => Self(Failure::LinkClosed, "it was closed".into()),
            _ => Self(Failure::LinkClosed, error.to_string()),
        }
    }
}

impl Fault {
    fn violation() -> Self {
        Self(Failure::Protocol, "it broke the protocol".into())
    }
}

pub struct Sockets {
    epoll: Arc<Epoll>,
    pub identity: Identity,
    pub incarnation: u64,
    pub listener: Option<TcpListener>,
    /// The listener is out of epoll until the next tick, since the process is short of descriptors.
    is_listener_resting: bool,
    connections: Slab<Connection>,
    on_move: Arc<OnceLock<MoveHandler>>,
    /// Each thread that takes a move holds a clone.
    moves: Arc<()>,
    scratch: Vec<u8>,
}

impl Sockets {
    pub fn new(
        epoll: Arc<Epoll>,
        identity: Identity,
        incarnation: u64,
        on_move: Arc<OnceLock<MoveHandler>>,
    ) -> Self {
        Self {
            epoll,
            identity,
            incarnation,
            listener: None,
            is_listener_resting: false,
            connections: Slab::new(),
            on_move,
            moves: Arc::default(),
            scratch: vec![0; READ_SIZE],
        }
    }

    pub fn set_listener(&mut self, listener: Option<TcpListener>) -> io::Result<()> {
        if let Some(new) = &listener {
            new.set_nonblocking(true)?;
            SockRef::from(new).listen(BACKLOG)?;
            self.epoll.add(new, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER_TOKEN))?;
        }
        if let Some(old) = std::mem::replace(&mut self.listener, listener) {
            let _ = self.epoll.delete(old);
        }
        self.is_listener_resting = false;
        Ok(())
    }

    pub fn close_all(&mut self, board: &mut Switchboard) {
        let _ = self.set_listener(None);
        while let Some((key, _)) = self.connections.iter().next() {
            self.remove(key, board);
        }
    }

    pub fn on_event(&mut self, event: &EpollEvent, board: &mut Switchboard) {
        if event.data() == LISTENER_TOKEN {
            return self.accept(board);
        }
        let key = event.data() as usize;
        if self.connections.contains(key)
            && let Err(fault) = self.serve(key, event.events(), board)
        {
            self.fail(key, fault, board);
        }
    }

    fn accept(&mut self, board: &mut Switchboard) {
        for _ in 0..ACCEPT_BATCH {
            let Some(listener) = &self.listener else { return };
            let added = match listener.accept() {
                Ok((socket, address)) => {
                    self.make_room_for_handshake(board);
                    self.identity.accept().and_then(|tls| {
                        self.add(Connection::new(
                            socket,
                            tls,
                            address,
                            Stage::Accepted,
                            board.now_ns,
                        )?)
                    })
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    self.is_listener_resting = self.epoll.delete(listener).is_ok();
                    Err(error.into())
                }
            };
            if let Err(error) = added {
                let message = format_args!("cannot accept another host's connection: {error}");
                return board.failures.report(Failure::HandshakesFull, message);
            }
        }
    }

    /// Closes the oldest handshake of the address that has the most, so that one address's flood does
    /// not keep the other hosts out.
    fn make_room_for_handshake(&mut self, board: &mut Switchboard) {
        let pending = || self.connections.iter().filter(|(_, it)| it.stage == Stage::Accepted);
        if pending().count() < MAX_HANDSHAKES {
            return;
        }
        let mut counts = HashMap::<_, usize>::new();
        pending().for_each(|(_, it)| *counts.entry(it.address.ip()).or_default() += 1);
        let rank = |it: &Connection| (counts[&it.address.ip()], std::cmp::Reverse(it.heard_ns));
        if let Some((key, _)) = pending().max_by_key(|(_, it)| rank(it)) {
            let why = format!("{MAX_HANDSHAKES} handshakes are under way");
            self.fail(key, Fault(Failure::HandshakesFull, why), board);
        }
    }

    fn add(&mut self, connection: Connection) -> Result<usize> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, self.connections.vacant_key() as u64);
        self.epoll.add(&connection.socket, event)?;
        Ok(self.connections.insert(connection))
    }

    fn remove(&mut self, key: usize, board: &mut Switchboard) -> Connection {
        let connection = self.connections.remove(key);
        let _ = self.epoll.delete(&connection.socket);
        match connection.stage {
            Stage::Accepted => {}
            Stage::Dialled(host) => board.links[host].dialling = None,
            Stage::Linked(host) => {
                board.links[host].connection = None;
                board.on_link_down(host);
            }
        }
        connection
    }

    fn fail(&mut self, key: usize, Fault(failure, why): Fault, board: &mut Switchboard) {
        if !self.connections.contains(key) {
            return;
        }
        let Connection { stage, address, tls, .. } = self.remove(key, board);
        match stage {
            // A probe of the port says nothing.
            Stage::Accepted if failure == Failure::LinkClosed => {}
            Stage::Accepted => {
                let message = format_args!("refused a connection from {}: {why}", address.ip());
                board.failures.report(failure, message);
            }
            // The first such close is how a host settles crossed dials.
            Stage::Dialled(host) if failure == Failure::LinkClosed && !tls.is_handshaking() => {
                if board.links[host].failed_dials > 0 {
                    report_dial(host, failure, &why, board);
                }
                put_off_dial(host, board);
            }
            Stage::Dialled(host) => {
                report_dial(host, failure, &why, board);
                put_off_dial(host, board);
            }
            // A host closes its links in a reload. The streams that are lost have their own report.
            Stage::Linked(_) if failure == Failure::LinkClosed => board.failures.count(failure),
            Stage::Linked(host) => {
                let name = board.membership.name_of(host);
                board.failures.report(failure, format_args!("closed the link to {name}: {why}"));
                put_off_dial(host, board);
            }
        }
    }

    fn hello(&self, board: &Switchboard) -> Vec<u8> {
        let (mut bytes, host) = (Vec::new(), board.membership.name());
        let hello = Hello { purpose: Purpose::Link, incarnation: self.incarnation, host };
        Frame::Hello(hello).write(&mut bytes);
        bytes
    }

    fn dial(&mut self, host: HostNumber, board: &mut Switchboard) -> Result<usize> {
        let address = board.links[host].memory.address.context("it has no address")?;
        let mut tls = self.identity.dial(&board.membership.name_of(host))?;
        tls.writer().write_all(&self.hello(board))?; // rustls keeps this until the handshake is done
        let socket = connection::dial(address)?;
        self.add(Connection::new(socket, tls, address, Stage::Dialled(host), board.now_ns)?)
    }

    fn serve(
        &mut self,
        key: usize,
        flags: EpollFlags,
        board: &mut Switchboard,
    ) -> Result<(), Fault> {
        if flags != EpollFlags::EPOLLOUT {
            let connection = &mut self.connections[key];
            connection.read(&mut self.scratch)?;
            let mut input = std::mem::take(&mut connection.input);
            let taken = self.take_frames(key, &input, board)?;
            let Some(connection) = self.connections.get_mut(key) else { return Ok(()) };
            input.drain(..taken);
            connection.input = input;
        }
        // A link's frames leave at the end of the round, together with the answers to these.
        let connection = &self.connections[key];
        if connection.tls.wants_write() || connection.awaits_room {
            self.write(key, board)?;
        }
        Ok(())
    }

    /// Returns how many bytes were whole frames. The connection may have been removed.
    fn take_frames(
        &mut self,
        key: usize,
        input: &[u8],
        board: &mut Switchboard,
    ) -> Result<usize, Fault> {
        let mut rest = input;
        while let Some(connection) = self.connections.get_mut(key) {
            match (connection.stage, Frame::parse(&mut rest)) {
                (_, Ok(None)) => break,
                (Stage::Linked(host), Ok(Some(frame))) => {
                    connection.heard_ns = board.now_ns;
                    board.on_frame(host, frame).map_err(|_| Fault::violation())?;
                }
                (_, Ok(Some(Frame::Hello(hello)))) => self.on_hello(key, &hello, board)?,
                (_, Ok(Some(_))) => return Err(Fault::violation()),
                (_, Err(error @ frames::Error::Version(_))) => {
                    // The answer tells the other host which version to speak.
                    let mut hello = self.hello(board);
                    let _ = self.connections[key].write(&mut hello);
                    return Err(Fault(Failure::Version, error.to_string()));
                }
                (_, Err(error)) => return Err(Fault(Failure::Protocol, error.to_string())),
            }
        }
        Ok(input.len() - rest.len())
    }

    fn on_hello(
        &mut self,
        key: usize,
        hello: &Hello,
        board: &mut Switchboard,
    ) -> Result<(), Fault> {
        let connection = &self.connections[key];
        let host = tls::check_peer(&connection.tls, hello.host)
            .and_then(|()| board.membership.number_of(hello.host))
            .map_err(|error| Fault(Failure::Handshake, error.to_string()))?;
        let is_accepted = connection.stage == Stage::Accepted;
        if host == THIS_HOST || !(is_accepted || connection.stage == Stage::Dialled(host)) {
            return Err(Fault::violation());
        }
        if hello.purpose == Purpose::Move && is_accepted {
            let connection = self.remove(key, board);
            if let Err(error) = self.start_move(connection, hello.host, board.membership.name()) {
                let message = format_args!("cannot take a move from {}: {error}", hello.host);
                board.failures.report(Failure::HandshakesFull, message);
            }
            return Ok(());
        }
        if is_accepted && board.membership.name() < hello.host && self.has_own_dial(host, board) {
            self.remove(key, board);
            return Ok(());
        }

        let link = &board.links[host];
        for other in [link.connection, link.dialling].into_iter().flatten() {
            if other != key {
                self.remove(other, board);
            }
        }
        let mut output = if is_accepted { self.hello(board) } else { Vec::new() };
        board.on_greeting(host, hello.incarnation).write(&mut output);
        let link = &mut board.links[host];
        (link.connection, link.dialling, link.linked_ns) = (Some(key), None, board.now_ns);
        (link.output, link.is_urgent) = (output, true);
        let connection = &mut self.connections[key];
        (connection.stage, connection.heard_ns) = (Stage::Linked(host), board.now_ns);
        Ok(())
    }

    /// Whether this host has just greeted the other on a connection of its own.
    fn has_own_dial(&self, host: HostNumber, board: &Switchboard) -> bool {
        let link = &board.links[host];
        let is_recent = board.now_ns < link.linked_ns + CROSSED_DIALS_NS;
        link.dialling.is_some_and(|key| !self.connections[key].tls.is_handshaking())
            || link
                .connection
                .is_some_and(|key| is_recent && !self.connections[key].is_tls_server())
    }

    fn start_move(&self, connection: Connection, host: &str, own_name: &str) -> Result<()> {
        ensure!(self.on_move.get().is_some(), "this host takes no moves");
        ensure!(Arc::strong_count(&self.moves) <= MAX_MOVES, "{MAX_MOVES} are under way");
        let mut channel = Channel::new(connection.tls, connection.socket)?;
        let (on_move, place) = (self.on_move.clone(), self.moves.clone());
        let (host, own_name) = (host.to_owned(), own_name.to_owned());
        std::thread::Builder::new().name("move".into()).spawn(move || {
            if let (Ok(()), Some(on_move)) = (channel.greet(&own_name), on_move.get()) {
                on_move(host, channel);
            }
            drop(place);
        })?;
        Ok(())
    }

    fn write(&mut self, key: usize, board: &mut Switchboard) -> Result<(), Fault> {
        let connection = &mut self.connections[key];
        let is_all_sent = if let Stage::Linked(host) = connection.stage {
            let link = &mut board.links[host];
            (link.is_urgent, link.written_ns) = (false, board.now_ns);
            let is_all_sent = connection.write(&mut link.output)?;
            board.unblock(host);
            is_all_sent
        } else {
            connection.write(&mut Vec::new())?
        };
        if std::mem::replace(&mut connection.awaits_room, !is_all_sent) == is_all_sent {
            let mut flags = EpollFlags::EPOLLIN;
            flags.set(EpollFlags::EPOLLOUT, !is_all_sent);
            let mut event = EpollEvent::new(flags, key as u64);
            self.epoll.modify(&connection.socket, &mut event).map_err(io::Error::from)?;
        }
        Ok(())
    }

    /// Ends a round: sends each link's frames, and dials the hosts that are due.
    pub fn flush(&mut self, board: &mut Switchboard) {
        for host in board.links.hosts() {
            let link = &board.links[host];
            let key = match link.connection {
                Some(key) if link.output.len() > MAX_OUTPUT_SIZE => {
                    let why = "it does not read what it is sent".into();
                    self.fail(key, Fault(Failure::Protocol, why), board);
                    continue;
                }
                Some(key) if link.is_urgent && !self.connections[key].awaits_room => key,
                None if link.dial_time_ns(board.now_ns).is_some_and(|due| due <= board.now_ns) => {
                    match self.dial(host, board) {
                        Ok(key) => *board.links[host].dialling.insert(key),
                        Err(error) => {
                            report_dial(host, Failure::Unreachable, &error.to_string(), board);
                            put_off_dial(host, board);
                            continue;
                        }
                    }
                }
                _ => continue,
            };
            if let Err(fault) = self.write(key, board) {
                self.fail(key, fault, board);
            }
        }
    }

    /// The periodic work: closes the connections that are silent, and keeps the others from being so.
    pub fn tick(&mut self, board: &mut Switchboard) {
        if self.is_listener_resting
            && let Some(listener) = &self.listener
        {
            let event = EpollEvent::new(EpollFlags::EPOLLIN, LISTENER_TOKEN);
            self.is_listener_resting = self.epoll.add(listener, event).is_err();
        }
        let keys: Vec<_> = self.connections.iter().map(|(key, _)| key).collect();
        for key in keys {
            let Connection { stage, heard_ns, .. } = self.connections[key];
            let (failure, limit_ns, why) = match stage {
                Stage::Linked(_) => (Failure::LinkSilent, SILENCE_NS, "it has fallen silent"),
                _ => {
                    let limit_ns = HANDSHAKE_TIMEOUT.as_nanos() as u64;
                    (Failure::HandshakeTimeout, limit_ns, "its handshake took too long")
                }
            };
            if board.now_ns >= heard_ns + limit_ns {
                self.fail(key, Fault(failure, why.into()), board);
            } else if let Stage::Linked(host) = stage {
                let link = &mut board.links[host];
                if board.now_ns >= link.written_ns + PING_NS {
                    link.send(&Frame::Ping);
                }
                link.is_urgent |= !link.output.is_empty();
            }
        }
        for host in board.links.hosts() {
            let link = &mut board.links[host];
            if board.now_ns >= link.wanted_until_ns {
                link.packets = Vec::new();
            }
        }
    }
}

fn report_dial(host: HostNumber, failure: Failure, why: &str, board: &mut Switchboard) {
    let failure = match failure {
        Failure::LinkClosed | Failure::HandshakeTimeout => Failure::Unreachable,
        other => other,
    };
    let name = board.membership.name_of(host);
    let address = board.links[host].memory.address.map(|it| it.to_string()).unwrap_or_default();
    board.failures.report(failure, format_args!("cannot reach host {name} at {address}: {why}"));
}

fn put_off_dial(host: HostNumber, board: &mut Switchboard) {
    let link = &mut board.links[host];
    let pause_ns = (FIRST_REDIAL_NS << link.failed_dials.min(u8::BITS)).min(LAST_REDIAL_NS);
    link.failed_dials = link.failed_dials.saturating_add(1);
    link.next_dial_ns = board.now_ns + pause_ns;
}
