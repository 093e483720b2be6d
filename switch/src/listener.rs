//! A chain's listening socket, in socket mode.

use crate::Claim;
use crate::port::SOCKET_BUFFER;
use crate::stream::MAX_UNSENT;
use crate::wire::TCP;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{io, thread};

/// A port that is in use is tried so many more times, with this pause before each.
const BIND_RETRIES: usize = 50;

const BIND_PAUSE: Duration = Duration::from_millis(5);

pub struct Listener {
    pub(crate) socket: Socket,
    pub(crate) address: SocketAddr,
    pub(crate) protocol: u8,
    pub(crate) chain: u32,
}

fn bind_tcp(address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_port(shared)?;
    socket.set_reuse_address(true)?;
    // Each accepted socket inherits these two.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

fn bind_udp(address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    socket.set_reuse_port(shared)?;
    socket.set_recv_buffer_size(SOCKET_BUFFER)?;
    socket.set_send_buffer_size(SOCKET_BUFFER)?;
    // On a wildcard address, a reply has to come from the address that the client used.
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
        setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
    } else {
        setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

/// A process that is being started has copies of the daemon's descriptors for a moment. So a socket
/// that the daemon has just closed may still hold its port.
fn bind_with_retries(protocol: u8, address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let bind = if protocol == TCP { bind_tcp } else { bind_udp };
    for _ in 0..BIND_RETRIES {
        match bind(address, shared) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => thread::sleep(BIND_PAUSE),
            result => return result,
        }
    }
    bind(address, shared)
}

impl Listener {
    /// One for each worker, all on the same address. It may block, so a worker must not call it.
    pub fn bind(claim: Claim, chain: u32, workers: usize) -> io::Result<Vec<Self>> {
        let (address, protocol) = (SocketAddr::new(claim.address, claim.port), claim.protocol);
        let bind = |shared| bind_with_retries(protocol, address, shared);
        // Shared sockets would quietly join those of another host of the same user.
        drop(bind(false)?);
        let one = |_| Ok(Self { socket: bind(workers > 1)?, address, protocol, chain });
        (0..workers).map(one).collect()
    }

    /// Stops listening at once, even if a sandbox that is being made has a copy of the descriptor.
    pub fn close(self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
