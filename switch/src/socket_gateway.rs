//! The gateway of socket mode: the kernel does UDP and TCP, and instances get datagrams and
//! streams.
//!
//! The gateway receives and sends datagrams, and accepts connections. `stream` carries a connection
//! from there on.

use crate::flow_key::MAPPED_IPV4_AT;
use crate::port::{BATCH_BYTES, BATCH_FRAMES};
use crate::receive_batch::{DATAGRAMS_PER_CALL, ReceiveBatch, Received};
use crate::send_batch::SendBatch;
use crate::wire::{TCP, UDP};
use crate::{
    Arrival, Claim, Connection, Dropped, FlowKey, Gateway, Listener, Part, Route, Sent, Sink,
};
use libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo, sockaddr_in, sockaddr_in6};
use socket2::{SockAddr, Socket};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};
use std::{fs::File, io};

pub const MAX_LISTENERS: usize = 1 << 16;
/// The most connections that one `receive` accepts.
const ACCEPT_BATCH: usize = 16;

pub struct SocketGateway {
    /// By the index that `Part::Listener` gave. Its capacity is reserved, so it never reallocates.
    listeners: Vec<Option<Listener>>,
    incoming: ReceiveBatch,
    outgoing: SendBatch,
    /// When the process has no descriptors left, this one is closed for a moment, so that a waiting
    /// client can be accepted and refused.
    spare_descriptor: Option<File>,
}

/// A socket to read: a listener's index in the gateway, and the socket's index in that listener.
#[derive(Clone, Copy)]
struct Source {
    listener: usize,
    socket: usize,
}

/// The two ends of a received datagram, with addresses in the form that `FlowKey` has.
struct Ends {
    client: [u8; 16],
    client_port: u16,
    /// The IPv6 scope id of the client's address.
    scope: u32,
    /// The local address that the datagram came to, if the kernel gave it.
    service: Option<[u8; 16]>,
}

impl Ends {
    fn of_ipv4(datagram: &Received) -> Self {
        let mapped = |address: in_addr| {
            Ipv4Addr::from_bits(u32::from_be(address.s_addr)).to_ipv6_mapped().octets()
        };
        // SAFETY: these are a C socket address, and a C structure of integers.
        let (sender, info) =
            unsafe { (datagram.sender::<sockaddr_in>(), datagram.control::<in_pktinfo>()) };
        Self {
            client: mapped(sender.sin_addr),
            client_port: u16::from_be(sender.sin_port),
            scope: 0,
            service: info.map(|info| mapped(info.ipi_spec_dst)),
        }
    }

    fn of_ipv6(datagram: &Received) -> Self {
        // SAFETY: these are a C socket address, and a C structure of integers.
        let (sender, info) =
            unsafe { (datagram.sender::<sockaddr_in6>(), datagram.control::<in6_pktinfo>()) };
        Self {
            client: sender.sin6_addr.s6_addr,
            client_port: u16::from_be(sender.sin6_port),
            scope: sender.sin6_scope_id,
            service: info.map(|info| info.ipi6_addr.s6_addr),
        }
    }
}

impl SocketGateway {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            listeners: Vec::with_capacity(MAX_LISTENERS),
            incoming: ReceiveBatch::default(),
            outgoing: SendBatch::default(),
            spare_descriptor: Some(File::open("/")?),
        })
    }

    /// Passes the datagrams of one system call to `sink`. Returns how many there were, and adds
    /// their length to `bytes`.
    fn read_datagrams(&mut self, source: Source, bytes: &mut usize, sink: &mut dyn Sink) -> usize {
        let index = source.listener;
        let Some(listener) = &self.listeners[index] else { return 0 };
        let mut count = 0;
        for datagram in self.incoming.receive(listener.sockets[source.socket].as_fd()) {
            count += 1;
            *bytes += datagram.data.len();
            let ends = match listener.address {
                SocketAddr::V4(_) => Ends::of_ipv4(&datagram),
                SocketAddr::V6(_) => Ends::of_ipv6(&datagram),
            };
            let key = FlowKey {
                client: ends.client,
                service: ends.service.unwrap_or(FlowKey::octets(listener.address.ip())),
                client_port: ends.client_port,
                service_port: listener.address.port(),
                vlans: [0; 2],
                protocol: UDP.into(),
            };
            let route = Route { socket: index as u16, scope: ends.scope, ..Route::default() };
            let mut arrival = Arrival::new(listener.chain, key, route, Arrival::OPENS);
            // Socket mode has no uplink to forward an unwanted datagram to.
            if !sink.take(&mut arrival, datagram.data) {
                sink.count(Dropped::Unclaimed, 1);
            }
        }
        count
    }

    /// Passes a batch of datagrams to `sink`.
    fn read_batch(&mut self, source: Source, sink: &mut dyn Sink) {
        // Read again while calls come back full. A flood that was left in the socket's buffer would
        // make the kernel drop other clients' datagrams.
        let (mut count, mut bytes) = (0, 0);
        while self.read_datagrams(source, &mut bytes, sink) == DATAGRAMS_PER_CALL {
            count += DATAGRAMS_PER_CALL;
            if count >= BATCH_FRAMES || bytes >= BATCH_BYTES / 2 {
                break;
            }
        }
    }

    /// Passes a batch of new connections to `sink`.
    fn accept(&mut self, source: Source, sink: &mut dyn Sink) {
        let Some(listener) = &self.listeners[source.listener] else { return };
        let listening = &listener.sockets[source.socket];
        for _ in 0..ACCEPT_BATCH {
            match listening.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((socket, client)) => {
                    let Some(client) = client.as_socket() else { continue };
                    let service = local_address(listener, &socket);
                    let key = FlowKey {
                        client: FlowKey::octets(client.ip()),
                        service: FlowKey::octets(service.ip()),
                        client_port: client.port(),
                        service_port: service.port(),
                        vlans: [0; 2],
                        protocol: TCP.into(),
                    };
                    let mut arrival =
                        Arrival::new(listener.chain, key, Route::default(), Arrival::ACCEPTED);
                    sink.accept(&mut arrival, Connection::new(socket));
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    self.spare_descriptor = None;
                    let refused = refuse_one_client(listening);
                    self.spare_descriptor = File::open("/").ok();
                    if refused.is_err() {
                        return;
                    }
                    sink.count(Dropped::MaxConnections, 1);
                }
                Err(_) => return,
            }
        }
    }
}

/// The listener by which a flow's datagrams leave. That is the one in its route, unless the flow
/// has outlived that listener, as when a reload changes the host's addresses.
fn listener_for<'a>(
    listeners: &'a [Option<Listener>],
    key: &FlowKey,
    route: &Route,
) -> Option<&'a Listener> {
    let has_port = |listener: &&Listener| {
        listener.protocol == UDP && listener.address.port() == key.service_port
    };
    let routed = listeners.get(route.socket as usize).and_then(Option::as_ref);
    routed.filter(has_port).or_else(|| {
        let address = Ipv6Addr::from(key.service).to_canonical();
        let service = Claim { address, protocol: UDP, port: key.service_port };
        let mut candidates = listeners.iter().flatten().filter(has_port);
        candidates.find(|found| Claim { address: found.address.ip(), ..service }.covers(&service))
    })
}

/// The address that a client connected to. Only a wildcard listener has to ask the kernel.
fn local_address(listener: &Listener, accepted: &Socket) -> SocketAddr {
    if listener.address.ip().is_unspecified()
        && let Ok(address) = accepted.local_addr()
        && let Some(address) = address.as_socket()
    {
        return address;
    }
    listener.address
}

/// Accepts a connection and resets it at once.
fn refuse_one_client(listening: &Socket) -> io::Result<()> {
    let (socket, _) = listening.accept()?;
    drop(Connection::new(socket));
    Ok(())
}

/// A control message for `sendmsg`. `T` is a C structure of integers.
#[repr(C)]
struct ControlMessage<T> {
    header: libc::cmsghdr,
    value: T,
}

impl<T> ControlMessage<T> {
    fn new(level: i32, kind: i32, value: T) -> Self {
        // SAFETY: zero is valid for this C structure.
        let mut header: libc::cmsghdr = unsafe { std::mem::zeroed() };
        header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<T>()) as _;
        header.cmsg_level = level;
        header.cmsg_type = kind;
        Self { header, value }
    }

    fn as_bytes(&self) -> &[u8] {
        // SAFETY: the length covers the header and the value, which have no gap between them.
        unsafe { std::slice::from_raw_parts((&raw const *self).cast(), self.header.cmsg_len as _) }
    }
}

fn queue_datagram(
    outgoing: &mut SendBatch,
    socket: &Socket,
    to: SocketAddr,
    control: &[u8],
    data: &[u8],
) {
    let to = SockAddr::from(to);
    // SAFETY: the pointer and the length describe the address.
    let to = unsafe { std::slice::from_raw_parts(to.as_ptr().cast(), to.len() as usize) };
    outgoing.add(socket.as_fd(), control, to, &[data]);
}

impl Gateway for SocketGateway {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn exchange(&mut self, part: &mut Part) {
        if let Part::Listener { index, listener } = part {
            if *index >= self.listeners.len() {
                self.listeners.resize_with(*index + 1, || None);
            }
            std::mem::swap(&mut self.listeners[*index], listener);
        }
    }

    fn receive(&mut self, index: usize, _: u64, sink: &mut dyn Sink) {
        let Some(listener) = &self.listeners[index] else { return };
        let is_tcp = listener.protocol == TCP;
        for socket in 0..listener.sockets.len() {
            let source = Source { listener: index, socket };
            if is_tcp {
                self.accept(source, sink);
            } else {
                self.read_batch(source, sink);
            }
        }
    }

    fn send(&mut self, key: &FlowKey, route: &Route, _: u8, data: &[u8]) -> Result<Sent, Dropped> {
        let listener = listener_for(&self.listeners, key, route).ok_or(Dropped::SendFailed)?;
        // The control message makes the reply come from the address that the client used.
        if listener.address.is_ipv6() {
            let to = SocketAddrV6::new(key.client.into(), key.client_port, 0, route.scope).into();
            let from =
                in6_pktinfo { ipi6_addr: in6_addr { s6_addr: key.service }, ipi6_ifindex: 0 };
            let control = ControlMessage::new(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, from);
            queue_datagram(&mut self.outgoing, &listener.sender, to, control.as_bytes(), data);
        } else {
            let to = SocketAddr::new(key.client_address(), key.client_port);
            let address =
                in_addr { s_addr: bytemuck::pod_read_unaligned(&key.service[MAPPED_IPV4_AT..]) };
            let from = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: address, ipi_addr: address };
            let control = ControlMessage::new(libc::IPPROTO_IP, libc::IP_PKTINFO, from);
            queue_datagram(&mut self.outgoing, &listener.sender, to, control.as_bytes(), data);
        }
        Ok(Sent::default())
    }

    fn flush(&mut self, failed: &mut dyn FnMut(Dropped)) {
        self.outgoing.flush(failed);
    }

    fn end_turn(&mut self, failed: &mut dyn FnMut(Dropped)) {
        self.flush(failed);
    }
}
