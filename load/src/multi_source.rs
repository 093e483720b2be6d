//! Many UDP clients on one socket. Each datagram names its own source address, which may be any
//! address that this machine owns.

use crate::clients::{Clients, Completion, POLL_BATCH, RECEIVE_BUFFER_SIZE};
use crate::plan::{Plan, Sources};
use crate::reply;
use anyhow::Result;
use nix::libc::{in_addr, in_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use std::collections::HashMap;
use std::io::{IoSlice, IoSliceMut};
use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;

const SOCKET_BUFFER_SIZE: usize = 64 << 20;

/// Describes a datagram that was read into the caller's buffer.
pub struct Datagram {
    /// The local IPv4 address that the datagram was sent to.
    pub destination: u32,
    pub len: usize,
}

/// A non-blocking UDP socket that sends from, and receives on, any local IPv4 address.
pub struct MultiSourceSocket {
    socket: UdpSocket,
    /// Room for the control message of a received datagram.
    control: Vec<u8>,
}

impl MultiSourceSocket {
    pub fn new(port: u16) -> Result<Self> {
        let socket = UdpSocket::bind(("0.0.0.0", port))?;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        // Only root may force a size. For anyone else, the kernel's settings limit it.
        setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER_SIZE)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER_SIZE))?;
        setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER_SIZE)
            .or_else(|_| setsockopt(&socket, sockopt::SndBuf, &SOCKET_BUFFER_SIZE))?;
        Ok(Self { socket, control: nix::cmsg_space!(in_pktinfo) })
    }

    /// Sends a datagram from the IPv4 address `source`.
    pub fn send(&self, source: u32, target: SocketAddrV4, data: &[u8]) -> Result<()> {
        let source = in_addr { s_addr: source.to_be() };
        let from = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source };
        let control = [ControlMessage::Ipv4PacketInfo(&from)];
        let to = SockaddrIn::from(target);
        sendmsg(
            self.socket.as_raw_fd(),
            &[IoSlice::new(data)],
            &control,
            MsgFlags::empty(),
            Some(&to),
        )?;
        Ok(())
    }

    /// Reads a datagram into `buffer`, if one is waiting.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Option<Datagram> {
        let fd = self.socket.as_raw_fd();
        let mut parts = [IoSliceMut::new(buffer)];
        let received =
            recvmsg::<()>(fd, &mut parts, Some(&mut self.control), MsgFlags::empty()).ok()?;
        let ControlMessageOwned::Ipv4PacketInfo(to) = received.cmsgs().ok()?.next()? else {
            return None;
        };
        Some(Datagram { destination: u32::from_be(to.ipi_addr.s_addr), len: received.bytes })
    }
}

/// UDP clients that differ only in their source address. A new client costs no system call, so new
/// clients can come far faster than new sockets could.
pub(crate) struct DatagramClients<'a> {
    plan: &'a Plan,
    target: SocketAddrV4,
    socket: MultiSourceSocket,
    sources: Sources,
    /// Each client's source address, by its id.
    addresses: Vec<u32>,
    /// The id of each client that has a request open, by its address.
    waiting: HashMap<u32, usize>,
    buffer: Vec<u8>,
}

impl<'a> DatagramClients<'a> {
    pub fn new(plan: &'a Plan, target: SocketAddrV4, sources: Sources) -> Result<Self> {
        Ok(Self {
            plan,
            target,
            socket: MultiSourceSocket::new(0)?,
            sources,
            addresses: vec![0; plan.clients],
            waiting: HashMap::with_capacity(plan.clients),
            buffer: vec![0; RECEIVE_BUFFER_SIZE],
        })
    }
}

impl Clients for DatagramClients<'_> {
    fn renew(&mut self, id: usize) -> Result<()> {
        self.waiting.remove(&self.addresses[id]);
        self.addresses[id] = self.sources.next_address().into();
        Ok(())
    }

    fn send_request(&mut self, id: usize) -> Result<()> {
        self.socket.send(self.addresses[id], self.target, &self.plan.payload)?;
        self.waiting.insert(self.addresses[id], id);
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<bool> {
        // Reading no more datagrams than are expected saves a last system call that finds nothing.
        for count in 0..self.waiting.len().clamp(1, POLL_BATCH) {
            let Some(datagram) = self.socket.receive(&mut self.buffer) else {
                return Ok(count > 0);
            };
            if let Some(id) = self.waiting.remove(&datagram.destination) {
                let outcome = reply::check(&self.buffer[..datagram.len], &self.plan.expect);
                completions.push(Completion { id, outcome });
            }
        }
        Ok(true)
    }
}
