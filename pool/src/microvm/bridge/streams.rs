//! A booted guest's TCP connections, from clients and to backends. Each is a smoltcp socket on the
//! guest's side, and a stream with credit-based flow control (see `abi.h`) on the daemon's.

use super::channel::{Messages, Notice};
use super::packets::{ClientAddresses, GUEST, Wire};
use mma::abi::{self, Header, Peer};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{RecvError, Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::HardwareAddress;
use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::time::Duration;

/// Bounds the bridge's memory, and the time that smoltcp takes for a packet.
pub(super) const MAX_CONNECTIONS: usize = abi::CLIENT_CONNS;
/// The size of a socket's buffers: the largest window that needs no scaling.
const BUFFER_SIZE: usize = u16::MAX as usize;

struct Connection {
    conn: u32,
    socket: SocketHandle,
    /// The address of the client or the backend, as the guest sees it.
    address: SocketAddrV4,
    /// For a connection to a backend, the guest's own port.
    guest_port: u16,
    /// Bytes from the daemon that the socket has yet to take.
    to_guest: VecDeque<u8>,
    /// Bytes from the guest that wait for the daemon's credit.
    to_daemon: VecDeque<u8>,
    /// The cost of the daemon's messages for which it is owed credit.
    to_credit: usize,
    /// The cost of messages to the daemon that it has not credited.
    unsettled: usize,
    is_established: bool,
    daemon: Half,
    guest: Half,
    /// The daemon has forgotten the connection, which stays only to finish with the guest.
    is_closed: bool,
}

/// The state of what one side sends.
#[derive(Clone, Copy, PartialEq)]
enum Half {
    Open,
    /// The side has half-closed, and the other has yet to be told.
    Ending,
    Ended,
    /// The side has reset the connection.
    Reset,
}

/// The header of a message about `conn` to the daemon.
fn header(event: u8, conn: u32) -> Header {
    let header = Header::new(event, conn);
    let direction = if header.is_backend() { abi::FORWARD } else { abi::REPLY };
    let kind = if event == abi::EVENT_DATA { abi::STREAM } else { 0 };
    Header { kind, direction, ..header }
}

fn ask_for_abort(conn: u32, messages: &mut Messages) {
    messages.push(Header { more: 1, ..header(abi::EVENT_CLOSE, conn) }, &[]);
}

impl Connection {
    fn is_backend(&self) -> bool {
        Header::new(0, self.conn).is_backend()
    }

    /// A neighbour that breaks the rules of flow control loses the connection.
    fn take_message(&mut self, header: Header, body: &[u8], messages: &mut Messages) {
        match header.event {
            abi::EVENT_DATA if self.to_credit >= abi::WINDOW => self.abort(messages),
            abi::EVENT_DATA if self.daemon == Half::Open => {
                self.to_credit += body.len() + abi::SLOT;
                self.to_guest.extend(body);
            }
            abi::EVENT_CREDIT => {
                let credit = body.try_into().map_or(0, u32::from_le_bytes);
                self.unsettled = self.unsettled.saturating_sub(credit as usize);
            }
            abi::EVENT_CLOSE if header.more != 0 => self.daemon = Half::Reset,
            abi::EVENT_END | abi::EVENT_CLOSE if self.daemon == Half::Open => {
                self.daemon = Half::Ending;
            }
            _ => {}
        }
        self.is_closed |= header.event == abi::EVENT_CLOSE;
    }

    fn abort(&mut self, messages: &mut Messages) {
        if !std::mem::replace(&mut self.is_closed, true) {
            ask_for_abort(self.conn, messages);
        }
        self.daemon = Half::Reset;
    }

    /// Gives the socket what the daemon has sent, and credits the daemon once all of it is there.
    fn feed_guest(&mut self, socket: &mut Socket, messages: &mut Messages) {
        if self.daemon == Half::Reset {
            return socket.abort();
        }
        while let Ok(len @ 1..) = socket.send_slice(self.to_guest.as_slices().0) {
            self.to_guest.drain(..len);
        }
        if !self.to_guest.is_empty() {
            return;
        }
        if self.daemon == Half::Ending && self.is_established {
            socket.close();
            self.daemon = Half::Ended;
        }
        if self.to_credit >= abi::WINDOW / 2 && !self.is_closed {
            let credit = std::mem::take(&mut self.to_credit) as u32;
            messages.push(header(abi::EVENT_CREDIT, self.conn), &credit.to_le_bytes());
        }
    }

    /// Takes what the guest has sent, unless earlier bytes still wait. A socket that has closed is
    /// always emptied, because smoltcp would soon discard its bytes.
    fn drain_guest(&mut self, socket: &mut Socket) {
        let has_room = self.to_daemon.is_empty() || !socket.is_open();
        while has_room && self.guest == Half::Open {
            let take = |bytes: &mut [u8]| {
                self.to_daemon.extend(&*bytes);
                (bytes.len(), bytes.len())
            };
            match socket.recv(take) {
                Ok(1..) => {}
                Err(RecvError::Finished) => self.guest = Half::Ending,
                Err(RecvError::InvalidState) if !socket.is_open() => self.guest = Half::Reset,
                _ => break,
            }
        }
    }

    /// Sends the daemon what its window allows. Returns whether that was any data.
    fn feed_daemon(&mut self, socket: &mut Socket, messages: &mut Messages) -> bool {
        let mut has_sent = false;
        self.drain_guest(socket);
        while !self.to_daemon.is_empty() && self.unsettled < abi::WINDOW && !self.is_closed {
            let len = self.to_daemon.len().min(abi::WINDOW);
            let data = &self.to_daemon.make_contiguous()[..len];
            messages.push(header(abi::EVENT_DATA, self.conn), data);
            self.to_daemon.drain(..len);
            self.unsettled += len + abi::SLOT;
            has_sent = true;
            self.drain_guest(socket);
        }
        if self.is_closed {
            // As on any closed socket, more data is answered with a reset.
            if !self.to_daemon.is_empty() && self.to_guest.is_empty() && socket.send_queue() == 0 {
                self.daemon = Half::Reset;
            }
        } else if self.to_daemon.is_empty() {
            if self.guest == Half::Ending {
                messages.push(header(abi::EVENT_END, self.conn), &[]);
                self.guest = Half::Ended;
            }
            // After its own half-close, the guest resets a connection on which more data comes.
            let refuses_data = !socket.is_open() && !self.to_guest.is_empty();
            if self.guest == Half::Reset || refuses_data {
                self.abort(messages);
            }
        }
        has_sent
    }
}

pub(super) struct Streams {
    interface: Interface,
    sockets: SocketSet<'static>,
    /// Oldest first.
    connections: Vec<Connection>,
    port: u16,
    addresses: ClientAddresses,
    backends_opened: usize,
}

fn instant(now: Duration) -> Instant {
    Instant::from_micros(now.as_micros() as i64)
}

fn new_socket() -> Socket<'static> {
    let buffer = || SocketBuffer::new(vec![0; BUFFER_SIZE]);
    let mut socket = Socket::new(buffer(), buffer());
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    socket
}

impl Streams {
    pub(super) fn new(port: u16, seed: u64, wire: &mut Wire) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = seed;
        let mut interface = Interface::new(config, wire, Instant::ZERO);
        // The bridge speaks for every client and every backend.
        interface.set_any_ip(true);
        let _ = interface.routes_mut().add_default_ipv4_route(GUEST);
        Self {
            interface,
            sockets: SocketSet::new(Vec::new()),
            connections: Vec::new(),
            port,
            addresses: ClientAddresses::new(),
            backends_opened: 0,
        }
    }

    /// Whether the daemon has no connection open.
    pub(super) fn is_empty(&self) -> bool {
        self.connections.iter().all(|connection| connection.is_closed)
    }

    /// Makes sure that one more connection fits, if need be by forgetting one that is closed.
    fn make_room(&mut self) -> bool {
        if self.connections.len() >= MAX_CONNECTIONS
            && let Some(index) = self.connections.iter().position(|old| old.is_closed)
        {
            self.sockets.remove(self.connections.remove(index).socket);
        }
        self.connections.len() < MAX_CONNECTIONS
    }

    fn add(&mut self, conn: u32, socket: Socket<'static>, address: SocketAddrV4, guest_port: u16) {
        self.connections.push(Connection {
            conn,
            socket: self.sockets.add(socket),
            address,
            guest_port,
            to_guest: VecDeque::new(),
            to_daemon: VecDeque::new(),
            to_credit: 0,
            unsettled: 0,
            is_established: false,
            daemon: Half::Open,
            guest: Half::Open,
            is_closed: false,
        });
    }

    /// Connects to the guest for a client.
    pub(super) fn open(&mut self, conn: u32, peer: &Peer, messages: &mut Messages) {
        let is_taken = |address| self.connections.iter().any(|other| other.address == address);
        let client = self.addresses.choose(peer, is_taken).filter(|_| self.make_room());
        let Some(client) = client else { return ask_for_abort(conn, messages) };
        let mut socket = new_socket();
        match socket.connect(self.interface.context(), (GUEST, self.port), client) {
            Ok(()) => self.add(conn, socket, client, self.port),
            Err(_) => ask_for_abort(conn, messages),
        }
    }

    /// Prepares for the guest's SYN from `guest_port` to `address`, which is the backend `name`.
    pub(super) fn open_backend(
        &mut self,
        name: &str,
        address: SocketAddrV4,
        guest_port: u16,
        messages: &mut Messages,
    ) {
        let is_repeated = self.connections.iter().any(|other| {
            (other.address, other.guest_port) == (address, guest_port)
                && self.sockets.get::<Socket>(other.socket).is_open()
        });
        if is_repeated || !self.make_room() {
            return;
        }
        let mut socket = new_socket();
        if socket.listen(address).is_ok() {
            socket.pause_synack(true);
            let conn = (abi::BACKEND + self.backends_opened % abi::BACKEND_CONNS) as u32;
            self.backends_opened += 1;
            self.add(conn, socket, address, guest_port);
            // `more` asks for a credit of 0 once the backend has accepted.
            messages.push(Header { more: 1, ..header(abi::EVENT_OPEN, conn) }, name.as_bytes());
        }
    }

    pub(super) fn take_message(&mut self, header: Header, body: &[u8], messages: &mut Messages) {
        let mut open = self.connections.iter_mut().filter(|connection| !connection.is_closed);
        if let Some(connection) = open.find(|connection| connection.conn == header.conn) {
            connection.take_message(header, body, messages);
            // Any news of a backend lets the guest's `connect` finish.
            self.sockets.get_mut::<Socket>(connection.socket).pause_synack(false);
        }
    }

    /// Takes an IP packet that holds a TCP segment. smoltcp resets a segment of no connection.
    pub(super) fn take_packet(&mut self, packet: &[u8], now: Duration, wire: &mut Wire) {
        wire.received = Some(packet.to_vec());
        self.interface.poll_ingress_single(instant(now), wire, &mut self.sockets);
        // Seen for each packet, since a handshake and a reset may come in one batch.
        for connection in self.connections.iter_mut().filter(|it| !it.is_established) {
            let socket = self.sockets.get_mut::<Socket>(connection.socket);
            connection.is_established = socket.may_send();
            // A socket listens for one SYN only, and not again if the guest gives that one up.
            if socket.state() == State::Listen {
                socket.abort();
            }
        }
    }

    /// Moves what can move in both directions. Returns whether the guest sent a client any data.
    pub(super) fn poll(&mut self, now: Duration, wire: &mut Wire, messages: &mut Messages) -> bool {
        let mut has_served = false;
        for connection in &mut self.connections {
            let socket = self.sockets.get_mut::<Socket>(connection.socket);
            let is_client = !connection.is_backend();
            if is_client && !connection.is_established && !socket.is_open() {
                messages.notify(Notice::NotListening);
            }
            has_served |= connection.feed_daemon(socket, messages) && is_client;
            connection.feed_guest(socket, messages);
        }
        self.interface.poll(instant(now), wire, &mut self.sockets);
        self.connections.retain(|connection| {
            let is_finished =
                connection.is_closed && !self.sockets.get::<Socket>(connection.socket).is_open();
            if is_finished {
                self.sockets.remove(connection.socket);
            }
            !is_finished
        });
        has_served
    }

    /// When `poll` must be called again.
    pub(super) fn due(&mut self, now: Duration) -> Option<Duration> {
        let delay = self.interface.poll_delay(instant(now), &self.sockets)?;
        // smoltcp counts a SYN-ACK that it holds back as due at once.
        let is_connecting = |it: &Connection| it.is_backend() && !it.is_established;
        let least = if self.connections.iter().any(is_connecting) { 10_000 } else { 0 };
        Some(now + Duration::from_micros(delay.total_micros().max(least)))
    }
}
