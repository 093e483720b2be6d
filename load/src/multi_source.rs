//! One UDP socket that is many clients: any of the addresses that this machine owns.

use crate::plan::Sources;
use crate::{Clients, Next, Plan, reply};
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

const BUFFER: usize = 64 << 20;

pub struct MultiSourceSocket {
    socket: UdpSocket,
    control: Vec<u8>,
}

impl MultiSourceSocket {
    pub fn new(port: u16) -> Result<Self> {
        let socket = UdpSocket::bind(("0.0.0.0", port))?;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        // Without root, the kernel's settings cut these down.
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BUFFER))?;
        setsockopt(&socket, sockopt::SndBufForce, &BUFFER)
            .or_else(|_| setsockopt(&socket, sockopt::SndBuf, &BUFFER))?;
        Ok(Self { socket, control: nix::cmsg_space!(in_pktinfo) })
    }

    pub fn send(&self, source: u32, target: SocketAddrV4, data: &[u8]) -> Result<()> {
        let source = in_addr { s_addr: source.to_be() };
        let from = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source };
        let (from, to) = ([ControlMessage::Ipv4PacketInfo(&from)], SockaddrIn::from(target));
        sendmsg(
            self.socket.as_raw_fd(),
            &[IoSlice::new(data)],
            &from,
            MsgFlags::empty(),
            Some(&to),
        )?;
        Ok(())
    }

    /// The address that a datagram came to and its length, if one is waiting.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Option<(u32, usize)> {
        let (fd, mut parts) = (self.socket.as_raw_fd(), [IoSliceMut::new(buffer)]);
        let received =
            recvmsg::<()>(fd, &mut parts, Some(&mut self.control), MsgFlags::empty()).ok()?;
        let ControlMessageOwned::Ipv4PacketInfo(to) = received.cmsgs().ok()?.next()? else {
            return None;
        };
        Some((u32::from_be(to.ipi_addr.s_addr), received.bytes))
    }
}

/// A new one of these costs no system call, so they can come far faster than sockets could.
pub(crate) struct Datagrams<'a> {
    plan: &'a Plan,
    target: SocketAddrV4,
    socket: MultiSourceSocket,
    sources: Sources,
    addresses: Vec<u32>,
    /// By address.
    waiting: HashMap<u32, usize>,
    buffer: Vec<u8>,
}

impl<'a> Datagrams<'a> {
    pub fn new(plan: &'a Plan, target: SocketAddrV4, sources: Sources) -> Result<Self> {
        let (addresses, waiting) = (vec![0; plan.clients], HashMap::with_capacity(plan.clients));
        let (socket, buffer) = (MultiSourceSocket::new(0)?, vec![0; 1 << 16]);
        Ok(Self { plan, target, socket, sources, addresses, waiting, buffer })
    }
}

impl Clients for Datagrams<'_> {
    fn renew(&mut self, id: usize) -> Result<()> {
        self.waiting
            .remove(&std::mem::replace(&mut self.addresses[id], self.sources.take().into()));
        Ok(())
    }

    fn ask(&mut self, id: usize) -> Result<()> {
        self.socket.send(self.addresses[id], self.target, &self.plan.payload)?;
        self.waiting.insert(self.addresses[id], id);
        Ok(())
    }

    fn poll(&mut self, ended: &mut Vec<(usize, Result<Next>)>) -> Result<bool> {
        const BATCH: usize = 16;
        for count in 0..BATCH.min(self.waiting.len().max(1)) {
            let Some((address, len)) = self.socket.receive(&mut self.buffer) else {
                return Ok(count > 0);
            };
            let outcome = |id| (id, reply::check(&self.buffer[..len], &self.plan.expect));
            ended.extend(self.waiting.remove(&address).map(outcome));
        }
        Ok(true)
    }
}
