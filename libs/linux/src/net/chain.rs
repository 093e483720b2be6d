//! The chain's connections, from clients and to backends, as the program's sockets. `abi.h` has the
//! messages and their flow control.

use super::address::Address;
use super::held::{Held, Message};
use super::options::IPPROTO_TCP;
use super::{ALL_EVENTS, Peer, SOCK_DGRAM, SOCK_STREAM};
use crate::files::FileId;
use crate::host::abi::{self, Header};
use crate::host::rings;
use crate::kernel::Kernel;
use crate::{Errno, Result, require};
use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use linux_raw_sys::general::{POLLIN, POLLOUT, POLLRDHUP};
use linux_raw_sys::net::AF_INET;

#[derive(Default)]
struct Connection {
    /// A stream's socket, until the program closes that.
    file: Option<FileId>,
    /// For UDP: the address that the program sees the client at.
    client: Option<SocketAddr>,
    /// The cost of the messages that were sent and have not been credited.
    in_flight: usize,
    /// The cost of the messages that were received and have not been credited.
    to_credit: usize,
    has_sent_end: bool,
}

#[derive(Default)]
pub struct Chain {
    /// The program's ports for the chain's TCP and UDP clients.
    pub tcp_port: u16,
    pub udp_port: u16,
    /// Whether the instance has sent a client anything.
    pub has_answered: bool,
    connections: BTreeMap<u32, Connection>,
    udp_clients: BTreeMap<SocketAddr, u32>,
    backends_opened: u32,
    /// Control messages and released ones that found the outbox full. No data goes ahead of them.
    unsent: VecDeque<Message>,
    pub held: Held,
    /// The files that found the outbox full.
    blocked: Vec<FileId>,
}

/// A message toward a connection's other end.
fn outward(event: u8, conn: u32) -> Header {
    let header = Header::new(event, conn);
    Header { direction: if header.is_backend() { abi::FORWARD } else { abi::REPLY }, ..header }
}

fn ip_of(bytes: [u8; 16], version: u8) -> IpAddr {
    match bytes {
        [a, b, c, d, ..] if version == 4 => IpAddr::from([a, b, c, d]),
        _ => IpAddr::from(bytes).to_canonical(),
    }
}

impl Chain {
    pub fn has_clients(&self) -> bool {
        self.connections.keys().next().is_some_and(|&conn| conn < abi::BACKEND as u32)
    }

    pub fn has_backends(&self) -> bool {
        self.connections.keys().next_back().is_some_and(|&conn| conn >= abi::BACKEND as u32)
    }

    /// Whether anything waits for the host to empty the outbox.
    pub fn awaits_outbox(&self) -> bool {
        !self.unsent.is_empty() || !self.blocked.is_empty()
    }

    /// Whether a connection's window has room.
    pub(super) fn can_send(&self, conn: u32) -> bool {
        self.connections.get(&conn).is_none_or(|connection| connection.in_flight < abi::WINDOW)
    }

    /// Sends a control message, now or once there is room.
    pub fn send_control(&mut self, header: Header, body: &[u8]) {
        if !self.unsent.is_empty() || !rings::put_control(header, body) {
            self.unsent.push_back((header, body.into()));
        }
    }

    /// Sends the messages that waited for the commit that has ended.
    pub fn release_held(&mut self) {
        for (header, body) in self.held.take_committed() {
            self.send_control(header, &body);
        }
    }
}

impl Kernel {
    /// Whether a message to a client or a backend has to wait for a commit.
    fn must_hold(&self) -> bool {
        self.has_unsaved_changes() || !self.chain.held.is_empty()
    }

    /// Sends a control message, once the changes to `/data` that came before it are on disk.
    pub fn send_once_saved(&mut self, header: Header, body: &[u8]) {
        if self.must_hold() {
            self.chain.held.push(header, body);
        } else {
            self.chain.send_control(header, body);
        }
    }

    /// Whether the outbox takes data now. If not, `file` is notified once it may.
    pub fn check_outbox(&mut self, file: FileId) -> bool {
        let has_room = self.chain.unsent.is_empty() && rings::has_room();
        if !has_room && !self.chain.blocked.contains(&file) {
            self.chain.blocked.push(file);
        }
        has_room
    }

    /// Carries on with what found the outbox full.
    pub fn retry_output(&mut self) {
        while self
            .chain
            .unsent
            .front()
            .is_some_and(|(header, body)| rings::put_control(*header, body))
        {
            self.chain.unsent.pop_front();
        }
        if self.chain.awaits_outbox() && self.chain.unsent.is_empty() && rings::has_room() {
            for file in core::mem::take(&mut self.chain.blocked) {
                self.notify(file, POLLOUT);
            }
        }
    }

    /// Acts on a message about a connection.
    pub fn receive_from_chain(&mut self, header: Header, body: &[u8]) {
        let conn = header.conn;
        if header.event == abi::EVENT_OPEN
            && let Some(peer) = body.get(..abi::PEER_SIZE)
            && !header.is_backend()
            && !self.chain.connections.contains_key(&conn)
        {
            return self.open_client(conn, bytemuck::pod_read_unaligned(peer));
        }
        let Some(connection) = self.chain.connections.get_mut(&conn) else { return };
        let file = connection.file;
        match (header.event, connection.client) {
            (abi::EVENT_DATA, Some(client)) => {
                let (sender, port) = (Address::Ip(client), self.chain.udp_port);
                let own = self.socket_connected_to(&sender, port);
                if let Some(file) =
                    own.or_else(|| self.socket_for_clients(SOCK_DGRAM, port, client.ip()))
                {
                    self.deliver_datagram(file, body, sender);
                }
            }
            (abi::EVENT_DATA, None) => {
                connection.to_credit += body.len() + abi::SLOT;
                if let Some(file) = file {
                    self.socket_mut(file).bytes.extend(body);
                    self.notify(file, POLLIN);
                }
                self.return_credit(conn);
            }
            (abi::EVENT_CREDIT, None) => {
                let credit = body.try_into().map_or(0, u32::from_le_bytes);
                connection.in_flight = connection.in_flight.saturating_sub(credit as usize);
                if let Some(file) = file {
                    self.socket_mut(file).is_connecting = false;
                    self.notify(file, POLLOUT);
                }
            }
            (abi::EVENT_END, None) => {
                if let Some(file) = file {
                    self.socket_mut(file).has_input_ended = true;
                    self.notify(file, POLLIN | POLLRDHUP);
                }
            }
            (abi::EVENT_CLOSE, client) => {
                self.chain.connections.remove(&conn);
                self.chain.held.forget(conn);
                client.and_then(|client| self.chain.udp_clients.remove(&client));
                if let Some(file) = file {
                    self.lose_peer(file, header.more != 0);
                }
            }
            _ => {}
        }
    }

    fn lose_peer(&mut self, file: FileId, is_reset: bool) {
        let socket = self.socket_mut(file);
        if socket.is_connecting {
            socket.reset(Errno::ECONNREFUSED);
        } else if is_reset {
            socket.reset(Errno::ECONNRESET);
        }
        (socket.peer, socket.has_input_ended) = (Peer::Gone, true);
        self.notify(file, ALL_EVENTS);
    }

    fn open_client(&mut self, conn: u32, peer: abi::Peer) {
        let is_tcp = u32::from(peer.protocol) == IPPROTO_TCP;
        let (kind, port) = if is_tcp {
            (SOCK_STREAM, self.chain.tcp_port)
        } else {
            (SOCK_DGRAM, self.chain.udp_port)
        };
        let mut ip = ip_of(peer.address, peer.ip_version);
        let Some(listener) = self.socket_for_clients(kind, port, ip) else {
            self.log_once("a client was refused, since the program no longer listens");
            return self
                .chain
                .send_control(Header { more: 1, ..outward(abi::EVENT_CLOSE, conn) }, &[]);
        };
        // A program that knows only IPv4 sees an IPv6 client at an address of the reserved 240/4.
        if ip.is_ipv6() && self.socket_of(listener).family == AF_INET {
            let words: [u32; 4] = bytemuck::cast(peer.address);
            let hash =
                words.iter().fold(0, |hash: u32, word| (hash ^ word).wrapping_mul(0x9e37_79b9));
            ip = Ipv4Addr::from_bits(0xf000_0000 | hash >> 4).into();
        }
        let client = SocketAddr::new(ip, peer.port);
        let mut connection = Connection::default();
        if is_tcp {
            let local =
                self.address_for_clients(listener, ip_of(peer.local_address, peer.ip_version));
            connection.file = Some(self.queue_connection(
                listener,
                local,
                Address::Ip(client),
                Peer::Chain(conn),
            ));
        } else {
            connection.client = Some(client);
            self.chain.udp_clients.insert(client, conn);
        }
        self.chain.connections.insert(conn, connection);
    }

    /// Asks the host for a connection to a backend, and returns its number.
    pub(super) fn open_backend(&mut self, file: FileId, name: &str) -> u32 {
        let chain = &mut self.chain;
        let conn = loop {
            chain.backends_opened = (chain.backends_opened + 1) % abi::BACKEND_CONNS as u32;
            let conn = abi::BACKEND as u32 | chain.backends_opened;
            if !chain.connections.contains_key(&conn) {
                break conn;
            }
        };
        chain.connections.insert(conn, Connection { file: Some(file), ..Connection::default() });
        // `more` asks to be told when the connection is made.
        self.send_once_saved(Header { more: 1, ..outward(abi::EVENT_OPEN, conn) }, name.as_bytes());
        conn
    }

    /// Lets the other end send more, unless a window of input waits for the program.
    pub(super) fn return_credit(&mut self, conn: u32) {
        let file = self.chain.connections.get(&conn).and_then(|connection| connection.file);
        let unread = file.map_or(0, |file| self.socket_of(file).bytes.len());
        if let Some(connection) = self.chain.connections.get_mut(&conn)
            && connection.to_credit >= abi::WINDOW / 2
            && unread < abi::WINDOW
        {
            let credit = core::mem::take(&mut connection.to_credit) as u32;
            self.chain.send_control(outward(abi::EVENT_CREDIT, conn), &credit.to_le_bytes());
        }
    }

    /// Sends what a stream takes of `data` now. Fails with `EAGAIN` if that is nothing.
    pub(super) fn send_on_connection(&mut self, file: FileId, conn: u32, data: &[u8]) -> Result {
        require(self.chain.can_send(conn) && self.check_outbox(file), Errno::EAGAIN)?;
        let must_hold = self.must_hold();
        let connection = self.chain.connections.get_mut(&conn).ok_or(Errno::EPIPE)?;
        let header = Header { kind: abi::STREAM, ..outward(abi::EVENT_DATA, conn) };
        // A message that stops just short of the window lets another follow it.
        let data = &data[..data.len().min(abi::WINDOW - 2 * abi::SLOT)];
        if must_hold {
            if !self.chain.held.extend_last(header, data) {
                self.chain.held.push(header, data);
                connection.in_flight += abi::SLOT;
            }
        } else if !rings::extend_last(header, data) {
            require(rings::put_data(header, data), Errno::EAGAIN)?;
            connection.in_flight += abi::SLOT;
        }
        connection.in_flight += data.len();
        self.chain.has_answered |= !header.is_backend();
        Ok(data.len())
    }

    /// Sends a datagram, if `to` is a client's address. Returns whether the outbox took it.
    pub(super) fn send_to_client(
        &mut self,
        file: FileId,
        to: SocketAddr,
        data: &[u8],
    ) -> Option<bool> {
        let conn = *self.chain.udp_clients.get(&to)?;
        let header = Header { kind: abi::DATAGRAM, ..outward(abi::EVENT_DATA, conn) };
        self.chain.has_answered = true;
        Some(self.check_outbox(file) && rings::put_data(header, data))
    }

    /// Half-closes a stream.
    pub(super) fn end_connection(&mut self, conn: u32) {
        let Some(connection) = self.chain.connections.get_mut(&conn) else { return };
        if !core::mem::replace(&mut connection.has_sent_end, true) {
            self.send_once_saved(outward(abi::EVENT_END, conn), &[]);
        }
    }

    /// The program has closed a stream's socket. Whatever else comes on it is dropped.
    pub(super) fn close_connection(&mut self, conn: u32, is_reset: bool) {
        let Some(connection) = self.chain.connections.get_mut(&conn) else { return };
        connection.file = None;
        if is_reset {
            self.send_once_saved(Header { more: 1, ..outward(abi::EVENT_CLOSE, conn) }, &[]);
        } else {
            // `more` lets the host close the connection. A group in between only passes an end on.
            self.send_once_saved(Header { more: 1, ..outward(abi::EVENT_END, conn) }, &[]);
            self.return_credit(conn);
        }
    }
}
