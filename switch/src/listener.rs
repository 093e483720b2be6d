//! A chain's listening sockets, in socket mode. A control thread binds the `ListeningSockets` of a
//! claim, and hands each worker's `SocketGateway` its share of them as a `Listener`.

use crate::Claim;
use crate::port::SOCKET_BUFFER;
use crate::stream::MAX_UNSENT;
use crate::wire::TCP;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

/// How many more times a port that is in use is tried, and the pause before each try.
const BIND_RETRIES: usize = 50;

const BIND_PAUSE: Duration = Duration::from_millis(5);

/// The UDP sockets or listening TCP sockets of one claim on one worker. A claim is an address,
/// protocol and port that a chain listens on.
pub struct Listener {
    /// The sockets that this worker reads: usually one, but any number after a reload.
    pub(crate) sockets: Vec<Arc<Socket>>,
    /// The socket by which this worker's datagrams leave.
    pub(crate) sender: Arc<Socket>,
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
fn bind_with_retries(claim: Claim, port_use: PortUse) -> io::Result<Socket> {
    let address = SocketAddr::new(claim.address, claim.port);
    let bind = if claim.protocol == TCP { bind_tcp } else { bind_udp };
    for _ in 0..BIND_RETRIES {
        match bind(address, port_use) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => thread::sleep(BIND_PAUSE),
            result => return result,
        }
    }
    bind(address, port_use)
}

/// All the sockets on one claim, among which the kernel spreads the traffic. Making them may block,
/// so a worker must not.
pub struct ListeningSockets {
    claim: Claim,
    /// Never empty. There is one for each worker, unless a reload changed the number of workers.
    sockets: Vec<Arc<Socket>>,
}

impl ListeningSockets {
    /// Binds `count` sockets on a port that must be free.
    pub fn bind(claim: Claim, count: usize) -> io::Result<Self> {
        // An exclusive bind checks that the port is free. Shared sockets would silently join the
        // `SO_REUSEPORT` group of another daemon that the same user runs.
        drop(bind_with_retries(claim, PortUse::Exclusive)?);
        Self::bind_as(claim, count, if count > 1 { PortUse::Shared } else { PortUse::Exclusive })
    }

    /// Binds `count` sockets on a port that `others` have already, at addresses that overlap the
    /// claim's. The kernel gives each client to the most specific address.
    pub fn bind_beside(claim: Claim, count: usize, others: &[&Self]) -> io::Result<Self> {
        for other in others {
            other.share_port()?;
        }
        Self::bind_as(claim, count, PortUse::Shared)
    }

    fn bind_as(claim: Claim, count: usize, port_use: PortUse) -> io::Result<Self> {
        let sockets = (0..count).map(|_| bind_with_retries(claim, port_use).map(Arc::new));
        Ok(Self { claim, sockets: sockets.collect::<io::Result<_>>()? })
    }

    /// Takes the sockets that another daemon bound for this claim.
    pub fn inherit(claim: Claim, files: Vec<OwnedFd>) -> io::Result<Self> {
        if files.is_empty() {
            return Err(io::Error::other("a claim was handed over without a socket"));
        }
        Ok(Self { claim, sockets: files.into_iter().map(|file| Arc::new(file.into())).collect() })
    }

    fn share_port(&self) -> io::Result<()> {
        self.sockets.iter().try_for_each(|socket| socket.set_reuse_port(true))
    }

    /// Binds more sockets, until there are `count`. Returns whether any was missing.
    pub fn grow(&mut self, count: usize) -> io::Result<bool> {
        let missing = count.saturating_sub(self.sockets.len());
        if missing > 0 {
            let more = Self::bind_beside(self.claim, missing, &[self])?;
            self.sockets.extend(more.sockets);
        }
        Ok(missing > 0)
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(|socket| socket.as_fd())
    }

    /// Whether a connection or a datagram is queued.
    pub fn has_waiting_client(&self) -> bool {
        let mut polled: Vec<_> = self.fds().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut polled, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
    }

    /// One worker's share. Each socket has exactly one reader, which keeps a flow's datagrams in
    /// order.
    pub fn listener(&self, chain: u32, worker: usize, workers: usize) -> Listener {
        Listener {
            sockets: self.sockets.iter().skip(worker).step_by(workers).cloned().collect(),
            sender: self.sockets[worker % self.sockets.len()].clone(),
            address: SocketAddr::new(self.claim.address, self.claim.port),
            protocol: self.claim.protocol,
            chain,
        }
    }

    /// Stops listening at once, even if a sandbox that is being made has a copy of a descriptor.
    pub fn close(self) {
        for socket in self.sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Listener {
    /// The sockets for the worker to poll.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(|socket| socket.as_fd())
    }
}
