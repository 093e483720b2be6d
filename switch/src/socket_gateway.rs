//! Socket mode: the kernel does UDP and TCP, and instances get datagrams and streams.

use crate::port::{BATCH_BYTES, BATCH_FRAMES};
use crate::receive_batch::{PACKETS, ReceiveBatch};
use crate::send_batch::SendBatch;
use crate::wire::{TCP, UDP};
use crate::{Arrival, Connection, Dropped, FlowKey, Gateway, Listener, Part, Route, Sent, Sink};
use libc::{in_pktinfo, in6_pktinfo, sockaddr_in, sockaddr_in6};
use socket2::{SockAddr, Socket};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};
use std::{fs::File, io};

pub const MAX_LISTENERS: usize = 1 << 16;

pub struct SocketGateway {
    listeners: Vec<Option<Listener>>,
    batch: ReceiveBatch,
    outgoing: SendBatch,
    /// Given up for a moment to turn a client away when there are no more descriptors.
    spare: Option<File>,
}

impl SocketGateway {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            listeners: Vec::with_capacity(MAX_LISTENERS),
            batch: ReceiveBatch::default(),
            outgoing: SendBatch::default(),
            spare: Some(File::open("/")?),
        })
    }

    /// Returns how many datagrams one call gave, and adds their length to `bytes`.
    fn read(&mut self, index: usize, bytes: &mut usize, sink: &mut dyn Sink) -> usize {
        let (Some(listener), mut count) = (&self.listeners[index], 0) else { return 0 };
        let mapped = |address: libc::in_addr| {
            Ipv4Addr::from_bits(u32::from_be(address.s_addr)).to_ipv6_mapped().octets()
        };
        for received in self.batch.receive(listener.socket.as_fd()) {
            (count, *bytes) = (count + 1, *bytes + received.data.len());
            // SAFETY: these are the structures that the kernel gives for each family.
            let (client, port, scope, service) = unsafe {
                if listener.address.is_ipv6() {
                    let from = received.name::<sockaddr_in6>();
                    let to = received.control::<in6_pktinfo>().map(|info| info.ipi6_addr.s6_addr);
                    (from.sin6_addr.s6_addr, from.sin6_port, from.sin6_scope_id, to)
                } else {
                    let from = received.name::<sockaddr_in>();
                    let to = received.control::<in_pktinfo>().map(|info| mapped(info.ipi_spec_dst));
                    (mapped(from.sin_addr), from.sin_port, 0, to)
                }
            };
            let key = FlowKey {
                client,
                service: service.unwrap_or(FlowKey::octets(listener.address.ip())),
                client_port: u16::from_be(port),
                service_port: listener.address.port(),
                vlans: [0; 2],
                protocol: UDP.into(),
            };
            let route = Route { socket: index as u32, scope, ..Route::default() };
            let mut arrival = Arrival::new(listener.chain, key, route, Arrival::OPENS);
            // A socket has nowhere to pass anything on to.
            if !sink.take(&mut arrival, received.data) {
                sink.count(Dropped::Unclaimed, 1);
            }
        }
        count
    }

    fn accept(&mut self, index: usize, sink: &mut dyn Sink) {
        const BATCH: usize = 16;
        let Some(listener) = &self.listeners[index] else { return };
        for _ in 0..BATCH {
            let (socket, from) = match listener
                .socket
                .accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
            {
                Ok(accepted) => accepted,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    self.spare = None;
                    let refused = listener.socket.accept().map(|(it, _)| drop(Connection::new(it)));
                    self.spare = File::open("/").ok();
                    if refused.is_err() {
                        return;
                    }
                    sink.count(Dropped::MaxConnections, 1);
                    continue;
                }
                Err(_) => return,
            };
            let is_wildcard = listener.address.ip().is_unspecified();
            let to = is_wildcard.then(|| socket.local_addr().ok()?.as_socket()).flatten();
            let (Some(from), to) = (from.as_socket(), to.unwrap_or(listener.address)) else {
                continue;
            };
            let key = FlowKey {
                client: FlowKey::octets(from.ip()),
                service: FlowKey::octets(to.ip()),
                client_port: from.port(),
                service_port: to.port(),
                vlans: [0; 2],
                protocol: TCP.into(),
            };
            let mut arrival =
                Arrival::new(listener.chain, key, Route::default(), Arrival::ACCEPTED);
            sink.accept(&mut arrival, Connection::new(socket));
        }
    }
}

#[repr(C)]
struct Control<T> {
    header: libc::cmsghdr,
    value: T,
}

fn send_from<T>(
    outgoing: &mut SendBatch,
    socket: &Socket,
    to: SocketAddr,
    (level, kind, value): (i32, i32, T),
    data: &[u8],
) {
    // SAFETY: `T` is a C structure of integers, as the header is, so zero is valid.
    let mut control: Control<T> = unsafe { std::mem::zeroed() };
    control.header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<T>()) as _;
    (control.header.cmsg_level, control.header.cmsg_type, control.value) = (level, kind, value);
    // SAFETY: the length covers the header and the value, which have no gap between them.
    let control = unsafe {
        std::slice::from_raw_parts((&raw const control).cast(), control.header.cmsg_len as _)
    };
    let to = SockAddr::from(to);
    // SAFETY: the address is that long.
    let to = unsafe { std::slice::from_raw_parts(to.as_ptr().cast(), to.len() as usize) };
    outgoing.add(socket.as_fd(), control, to, &[data]);
}

impl Gateway for SocketGateway {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn exchange(&mut self, part: &mut Part) {
        if let Part::Listener(index, listener) = part {
            self.listeners.resize_with(self.listeners.len().max(*index + 1), || None);
            std::mem::swap(&mut self.listeners[*index], listener);
        }
    }

    fn receive(&mut self, index: usize, _: u64, sink: &mut dyn Sink) {
        if self.listeners[index].as_ref().is_some_and(|it| it.protocol == TCP) {
            return self.accept(index, sink);
        }
        // A flood that is left in the socket would push out the rest.
        let (mut count, mut bytes) = (0, 0);
        while self.read(index, &mut bytes, sink) == PACKETS {
            count += PACKETS;
            if count >= BATCH_FRAMES || bytes >= BATCH_BYTES / 2 {
                break;
            }
        }
    }

    fn send(&mut self, key: &FlowKey, route: &Route, _: u8, data: &[u8]) -> Result<Sent, Dropped> {
        // The flow may have outlived its listener.
        let is_its_own =
            |it: &&Listener| (it.protocol, it.address.port()) == (UDP, key.service_port);
        let listener = self.listeners[route.socket as usize]
            .as_ref()
            .filter(is_its_own)
            .ok_or(Dropped::SendFailed)?;
        if listener.address.is_ipv6() {
            let to = SocketAddrV6::new(key.client.into(), key.client_port, 0, route.scope);
            let from =
                in6_pktinfo { ipi6_addr: libc::in6_addr { s6_addr: key.service }, ipi6_ifindex: 0 };
            send_from(
                &mut self.outgoing,
                &listener.socket,
                to.into(),
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, from),
                data,
            )
        } else {
            let to = SocketAddr::new(key.client_address(), key.client_port);
            let address =
                libc::in_addr { s_addr: bytemuck::pod_read_unaligned(&key.service[12..]) };
            let from = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: address, ipi_addr: address };
            send_from(
                &mut self.outgoing,
                &listener.socket,
                to,
                (libc::IPPROTO_IP, libc::IP_PKTINFO, from),
                data,
            )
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
