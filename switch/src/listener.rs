//! A chain's listening socket, in socket mode. A control thread binds one for each worker, and
//! hands it to that worker's `SocketGateway`.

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

/// How many more times a port that is in use is tried, and the pause before each try.
const BIND_RETRIES: usize = 50;

const BIND_PAUSE: Duration = Duration::from_millis(5);

/// A UDP socket or a listening TCP socket, for one claim on one worker. A claim is an address,
/// protocol and port that a chain listens on.
pub struct Listener {
    pub(crate) socket: Socket,
    pub(crate) address: SocketAddr,
    pub(crate) protocol: u8,
    /// The number of the chain that holds the claim.
    pub(crate) chain: u32,
}

/// Whether other sockets may bind the same address, with `SO_REUSEPORT`.
#[derive(Clone, Copy, PartialEq)]
enum PortUse {
    Exclusive,
    Shared,
}

fn bind_tcp(address: SocketAddr, port_use: PortUse) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_port(port_use == PortUse::Shared)?;
    socket.set_reuse_address(true)?;
    // Each accepted socket inherits these two options.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // The kernel lowers the backlog to `net.core.somaxconn`.
    socket.listen(i32::MAX)?;
    Ok(socket)
}

fn bind_udp(address: SocketAddr, port_use: PortUse) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    socket.set_reuse_port(port_use == PortUse::Shared)?;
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

/// Binds a socket, and tries again for a moment if its port is in use.
///
/// A child process has copies of the daemon's descriptors until the child calls `exec`. So a socket
/// that the daemon has just closed may still hold its port.
fn bind_with_retries(protocol: u8, address: SocketAddr, port_use: PortUse) -> io::Result<Socket> {
    let bind = if protocol == TCP { bind_tcp } else { bind_udp };
    for _ in 0..BIND_RETRIES {
        match bind(address, port_use) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => thread::sleep(BIND_PAUSE),
            result => return result,
        }
    }
    bind(address, port_use)
}

impl Listener {
    /// Binds a listener for each worker, all on the claim's address. It may block, so a worker must
    /// not call it.
    pub fn bind(claim: Claim, chain: u32, workers: usize) -> io::Result<Vec<Self>> {
        let address = SocketAddr::new(claim.address, claim.port);
        let protocol = claim.protocol;
        // An exclusive bind checks that the port is free. Shared sockets would silently join the
        // `SO_REUSEPORT` group of another daemon that the same user runs.
        drop(bind_with_retries(protocol, address, PortUse::Exclusive)?);
        let port_use = if workers > 1 { PortUse::Shared } else { PortUse::Exclusive };
        let mut listeners = Vec::new();
        for _ in 0..workers {
            let socket = bind_with_retries(protocol, address, port_use)?;
            listeners.push(Self { socket, address, protocol, chain });
        }
        Ok(listeners)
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
