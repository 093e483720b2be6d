//! Binding sockets to addresses, and connecting them.
//!
//! A program may bind any address. It can connect to its own sockets, and to the addresses that
//! stand for the chain's backends. The host checks each backend's name again.

use super::address::Address;
use super::interfaces::is_local;
use super::{ALL_EVENTS, Peer, SOCK_DGRAM, SOCK_STREAM, Socket};
use crate::files::FileId;
use crate::kernel::Kernel;
use crate::{Errno, Result, require};
use alloc::{format, string::String, vec::Vec};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::ops::RangeInclusive;
use linux_raw_sys::general::{AT_FDCWD, O_CLOEXEC, O_NONBLOCK, POLLIN};
use linux_raw_sys::net::*;

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=60_999;
const MAX_QUEUED_CONNECTIONS: usize = 4096;

/// An address at which the program reaches one of the chain's backends.
#[derive(Clone)]
pub struct Backend {
    pub ip: IpAddr,
    /// 0 is any.
    pub port: u16,
    pub name: String,
}

fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

impl Socket {
    /// Whether the socket is bound to this address, or to a wildcard that includes it.
    fn is_at(&self, address: SocketAddr) -> bool {
        self.local.ip().is_some_and(|local| {
            let has_version = match local.ip() {
                IpAddr::V4(_) => address.is_ipv4(),
                IpAddr::V6(_) => address.is_ipv6() || !self.options.is_ipv6_only(),
            };
            local.port() == address.port()
                && (local.ip() == address.ip() || (local.ip().is_unspecified() && has_version))
        })
    }

    /// Whether this socket keeps another from being bound to `address`.
    fn conflicts(&self, other: &Self, address: SocketAddr) -> bool {
        let both_have = |option| self.options.is_on(option) && other.options.is_on(option);
        let may_share =
            both_have(SO_REUSEPORT) || (both_have(SO_REUSEADDR) && self.queue.is_none());
        let overlaps =
            self.is_at(address) || self.local.ip().is_some_and(|local| other.is_at(local));
        self.kind == other.kind && overlaps && !may_share
    }

    /// Whether connections or datagrams of this kind can come to the socket.
    fn takes(&self, kind: u32) -> bool {
        self.kind == kind && (kind == SOCK_DGRAM || self.queue.is_some())
    }
}

impl Kernel {
    fn bound_sockets(&self) -> impl Iterator<Item = (FileId, &Socket)> {
        self.network.bound.iter().map(|&file| (file, self.socket_of(file)))
    }

    /// The ports at which the program waits for clients of this kind, in ascending order.
    pub fn ports(&self, kind: u32) -> Vec<u16> {
        let listeners =
            self.bound_sockets().filter(|(_, it)| it.takes(kind) && it.remote == Address::None);
        let mut ports: Vec<u16> =
            listeners.filter_map(|(_, it)| Some(it.local.ip()?.port())).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    /// The socket that gets clients at `port`, whatever address it is bound to. One that has the
    /// client's version of IP is preferred.
    pub(super) fn socket_for_clients(
        &self,
        kind: u32,
        port: u16,
        client: IpAddr,
    ) -> Option<FileId> {
        let at_port = |socket: &Socket| socket.local.ip().filter(|local| local.port() == port);
        let candidates = self.bound_sockets().filter(|(_, socket)| socket.takes(kind));
        let candidates = candidates.filter_map(|(file, socket)| Some((file, at_port(socket)?)));
        candidates
            .min_by_key(|(_, local)| local.is_ipv4() != client.is_ipv4())
            .map(|(file, _)| file)
    }

    /// The UDP socket at `port` that is connected to `sender`. It comes before any other there.
    pub(super) fn socket_connected_to(&self, sender: &Address, port: u16) -> Option<FileId> {
        let is_at_port = |socket: &Socket| socket.local.ip().is_some_and(|it| it.port() == port);
        let mut sockets = self.bound_sockets().filter(|(_, it)| it.kind == SOCK_DGRAM);
        sockets.find(|(_, it)| it.remote == *sender && is_at_port(it)).map(|(file, _)| file)
    }

    /// The program's own socket of this kind at `address`.
    pub(super) fn local_socket(&mut self, kind: u32, address: &Address) -> Result<Option<FileId>> {
        let ino = match address {
            Address::Unix(path) if !path.starts_with(&[0]) => {
                Some(self.resolve(AT_FDCWD, path, true)?.place()?.ino)
            }
            _ => None,
        };
        let is_there = |socket: &Socket| match address {
            Address::Ip(address) if is_local(address.ip()) => socket.is_at(*address),
            _ if ino.is_some() => socket.ino == ino,
            _ => socket.local == *address,
        };
        let found = self.bound_sockets().find(|(_, socket)| socket.takes(kind) && is_there(socket));
        Ok(found.map(|(file, _)| file))
    }

    fn ephemeral_port(&mut self) -> Result<u16> {
        for _ in EPHEMERAL_PORTS {
            let next = self.network.last_port + 1;
            let port =
                if EPHEMERAL_PORTS.contains(&next) { next } else { *EPHEMERAL_PORTS.start() };
            self.network.last_port = port;
            if self.bound_sockets().all(|(_, it)| it.local.ip().is_none_or(|it| it.port() != port))
            {
                return Ok(port);
            }
        }
        Err(Errno::EADDRINUSE)
    }

    pub(super) fn bind_to(&mut self, file: FileId, mut address: Address) -> Result {
        if let Address::Netlink(_) = address {
            return Ok(0);
        }
        require(self.socket_of(file).local == Address::None, Errno::EINVAL)?;
        match &mut address {
            Address::None => return Err(Errno::EAFNOSUPPORT),
            Address::Ip(address) if address.port() == 0 => address.set_port(self.ephemeral_port()?),
            Address::Unix(name) if name.is_empty() => *name = format!("\0{file:05x}").into(),
            Address::Unix(path) if path[0] != 0 => {
                let in_use = |error| if error == Errno::EEXIST { Errno::EADDRINUSE } else { error };
                self.socket_mut(file).ino = Some(self.make_socket_file(path).map_err(in_use)?);
            }
            _ => {}
        }
        self.socket_mut(file).local = address.clone();
        let new = self.socket_of(file);
        let conflicts = |socket: &Socket| match address.ip() {
            Some(address) => socket.conflicts(new, address),
            None => new.ino.is_none() && socket.local == address,
        };
        if self.bound_sockets().any(|(_, socket)| conflicts(socket)) {
            self.socket_mut(file).local = Address::None;
            return Err(Errno::EADDRINUSE);
        }
        self.network.bound.push(file);
        Ok(0)
    }

    /// Binds an IP socket that has no address yet to any address and some port.
    pub(super) fn bind_if_unbound(&mut self, file: FileId) -> Result {
        let any: IpAddr = match self.socket_of(file) {
            Socket { local: Address::None, family: AF_INET, .. } => Ipv4Addr::UNSPECIFIED.into(),
            Socket { local: Address::None, family: AF_INET6, .. } => Ipv6Addr::UNSPECIFIED.into(),
            _ => return Ok(0),
        };
        self.bind_to(file, Address::Ip(SocketAddr::new(any, 0)))
    }

    pub fn listen(&mut self, fd: i32) -> Result {
        let file = self.find_socket(fd)?;
        require(self.socket_of(file).kind != SOCK_DGRAM, Errno::EOPNOTSUPP)?;
        self.bind_if_unbound(file)?;
        let socket = self.socket_of(file);
        require(socket.peer == Peer::None && socket.local != Address::None, Errno::EINVAL)?;
        if let Some(address) = socket.local.ip() {
            let mut others = self.bound_sockets().filter(|&(other, _)| other != file);
            require(!others.any(|(_, other)| other.conflicts(socket, address)), Errno::EADDRINUSE)?;
        }
        self.socket_mut(file).queue.get_or_insert_default();
        Ok(0)
    }

    /// Makes the listener's end of a new connection, which waits to be accepted.
    pub(super) fn queue_connection(
        &mut self,
        listener: FileId,
        local: Address,
        remote: Address,
        peer: Peer,
    ) -> FileId {
        let Socket { family, kind, ref options, .. } = *self.socket_of(listener);
        let socket =
            Socket { local, remote, peer, options: options.clone(), ..Socket::new(family, kind) };
        let file = self.add_socket(socket);
        self.socket_mut(listener).queue.get_or_insert_default().push_back(file);
        self.notify(listener, POLLIN);
        file
    }

    pub fn accept(&mut self, fd: i32, address: usize, len_address: usize, flags: u32) -> Result {
        require(flags & !(O_NONBLOCK | O_CLOEXEC) == 0, Errno::EINVAL)?;
        let listener = self.find_socket(fd)?;
        require(self.socket_of(listener).kind != SOCK_DGRAM, Errno::EOPNOTSUPP)?;
        self.check_descriptor_is_free()?;
        let Some(file) = self.socket_mut(listener).queue.as_mut().ok_or(Errno::EINVAL)?.pop_front()
        else {
            return Err(self.wait_for(listener, 0, SO_RCVTIMEO_OLD));
        };
        self.files[file].flags |= flags & O_NONBLOCK;
        let fd = self.install(file, flags)?;
        let socket = self.socket_of(file);
        if let Err(error) = socket.remote.write(&self.memory, address, len_address, socket.family) {
            return self.close(fd as i32).and(Err(error));
        }
        Ok(fd)
    }

    pub fn connect(&mut self, fd: i32, address: usize, len: usize) -> Result {
        let is_retry = self.threads.current().call.file.is_some();
        let file = self.find_socket(fd)?;
        let is_blocking = self.files[file].flags & O_NONBLOCK == 0;
        let socket = self.socket_of(file);
        let mut remote = Address::read(&self.memory, address, len, socket.family)?;
        if let Address::Ip(remote) = &mut remote
            && remote.ip().is_unspecified()
        {
            remote.set_ip(loopback_like(remote.ip()));
        }
        if socket.kind == SOCK_DGRAM {
            return self.connect_datagrams(file, remote);
        } else if socket.is_connecting && !is_blocking {
            return Err(Errno::EALREADY);
        } else if socket.peer == Peer::None && socket.queue.is_none() {
            let is_unix = socket.family == AF_UNIX;
            self.start_connecting(file, remote)?;
            if !is_blocking && !is_unix {
                self.socket_mut(file).is_in_progress = true;
                return Err(Errno::EINPROGRESS);
            }
        } else if !(is_retry || socket.is_connecting || socket.is_in_progress) {
            return Err(Errno::EISCONN);
        }

        let socket = self.socket_mut(file);
        if socket.is_connecting {
            let error = self.wait_for(file, 0, SO_SNDTIMEO_OLD);
            return Err(if error == Errno::EAGAIN { Errno::EINPROGRESS } else { error });
        }
        socket.is_in_progress = false;
        let Some(error) = socket.error.take() else { return Ok(0) };
        // The socket can be connected again.
        (socket.peer, socket.has_input_ended, socket.has_output_ended) = (Peer::None, false, false);
        Err(error)
    }

    /// Gives a socket that is about to reach `remote` the address that it does so from.
    fn choose_source(&mut self, file: FileId, remote: SocketAddr) -> Result<()> {
        let local = self.socket_of(file).local.ip();
        let port = local.map_or_else(|| self.ephemeral_port(), |local| Ok(local.port()))?;
        let ip = local.map(|local| local.ip()).filter(|ip| !ip.is_unspecified());
        let ip = ip.unwrap_or(loopback_like(remote.ip()));
        self.socket_mut(file).local = Address::Ip(SocketAddr::new(ip, port));
        Ok(())
    }

    fn connect_datagrams(&mut self, file: FileId, remote: Address) -> Result {
        if let Some(remote) = remote.ip() {
            self.bind_if_unbound(file)?;
            self.choose_source(file, remote)?;
        } else if let Address::Unix(_) = remote {
            self.local_socket(SOCK_DGRAM, &remote)?.ok_or(Errno::ECONNREFUSED)?;
        }
        self.socket_mut(file).remote = remote;
        Ok(0)
    }

    /// Gives a socket a peer. A TCP connection that is refused leaves its error in the socket.
    fn start_connecting(&mut self, file: FileId, remote: Address) -> Result<()> {
        let listener = self.local_socket(self.socket_of(file).kind, &remote)?;
        let has_room = |&listener: &FileId| {
            self.socket_of(listener)
                .queue
                .as_ref()
                .is_some_and(|it| it.len() < MAX_QUEUED_CONNECTIONS)
        };
        let listener = listener.filter(has_room);
        match (remote.ip(), listener) {
            (Some(address), _) => self.choose_source(file, address)?,
            (None, None) => return Err(Errno::ECONNREFUSED),
            (None, Some(_)) => {}
        }
        if let Some(listener) = listener {
            let source = self.socket_of(file).local.clone();
            let other = self.queue_connection(listener, remote.clone(), source, Peer::Local(file));
            self.socket_mut(file).peer = Peer::Local(other);
        } else if let Some(address) = remote.ip() {
            self.connect_outside(file, address)?;
        }
        self.socket_mut(file).remote = remote;
        self.notify(file, ALL_EVENTS);
        Ok(())
    }

    fn connect_outside(&mut self, file: FileId, address: SocketAddr) -> Result<()> {
        let is_there =
            |it: &&Backend| it.ip == address.ip() && [0, address.port()].contains(&it.port);
        let Some(name) = self.network.backends.iter().find(is_there).map(|it| it.name.clone())
        else {
            self.log_once(&format!(
                "the program tried to connect to {address}, which is not among the chain's `backends`"
            ));
            require(is_local(address.ip()), Errno::ENETUNREACH)?;
            self.socket_mut(file).reset(Errno::ECONNREFUSED);
            return Ok(());
        };
        if !self.instance.has_started {
            self.fail_startup(format_args!(
                "connected to the backend `{name}` before its snapshot, and instances cannot share a \
                 connection.\nHave it connect when a client first needs that, and not as it starts \
                 or during `warm_up`."
            ));
        }
        let conn = self.open_backend(file, &name);
        let socket = self.socket_mut(file);
        (socket.peer, socket.is_connecting) = (Peer::Chain(conn), true);
        Ok(())
    }

    /// Connects a socket of the layer's own to the program's `port`, as a client on loopback.
    pub fn connect_as_client(&mut self, port: u16) -> Option<FileId> {
        let ip = IpAddr::from(Ipv4Addr::LOCALHOST);
        let listener = self.socket_for_clients(SOCK_STREAM, port, ip)?;
        let client = Address::Ip(SocketAddr::new(ip, self.ephemeral_port().ok()?));
        let file = self.add_socket(Socket::new(AF_INET, SOCK_STREAM));
        let local = self.address_for_clients(listener, ip);
        let other = self.queue_connection(listener, local, client, Peer::Local(file));
        self.socket_mut(file).peer = Peer::Local(other);
        Some(file)
    }

    /// The local address that a listener's client has, if it came to the host's address `ip`.
    pub(super) fn address_for_clients(&self, listener: FileId, ip: IpAddr) -> Address {
        let socket = self.socket_of(listener);
        let Some(mut local) = socket.local.ip() else { return Address::None };
        if local.ip().is_unspecified() && (ip.is_ipv4() || socket.family == AF_INET6) {
            local.set_ip(ip);
        }
        Address::Ip(local)
    }
}
