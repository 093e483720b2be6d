//! One UDP socket that is many clients: any of the addresses that this machine owns.

use anyhow::Result;
use nix::libc::{in_addr, in_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use std::io::{IoSlice, IoSliceMut};
use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;

pub struct Crowd {
    socket: UdpSocket,
    control: Vec<u8>,
}

impl Crowd {
    pub fn new() -> Result<Self> {
        let socket = UdpSocket::bind("0.0.0.0:7999")?;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20))?;
        setsockopt(&socket, sockopt::SndBufForce, &(64 << 20))?;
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
