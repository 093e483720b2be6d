//! Moves bytes and datagrams through sockets and pipes.

use super::address::Address;
use super::interfaces::is_local;
use super::{ALL_EVENTS, Peer, SOCK_DGRAM, Socket};
use crate::files::FileId;
use crate::files::io::scatter;
use crate::kernel::Kernel;
use crate::{Errno, Result, require};
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use linux_raw_sys::general::{PIPE_BUF, POLLERR, POLLIN, POLLOUT};
use linux_raw_sys::net::*;

const MAX_UDP_PAYLOAD: usize = 65_507;

/// What one read has got.
#[derive(Default)]
pub struct Received {
    pub len: usize,
    /// A datagram's length, of which the buffers may have had room for less.
    pub whole_len: usize,
    pub sender: Address,
}

impl Socket {
    /// Copies the first `len` bytes of input, as far as they fit after `skip` bytes of `buffers`.
    fn copy_input(&self, len: usize, buffers: &mut [&mut [u8]], skip: usize) -> usize {
        let (first, second) = self.bytes.as_slices();
        let copied = scatter(buffers, skip, &first[..len.min(first.len())]);
        copied + scatter(buffers, skip + copied, &second[..len.saturating_sub(first.len())])
    }
}

impl Kernel {
    /// Reads what has come, without waiting. `skip` bytes of `buffers` are filled already.
    pub fn take_input(
        &mut self,
        file: FileId,
        buffers: &mut [&mut [u8]],
        skip: usize,
        flags: u32,
    ) -> Result<Received> {
        let socket = self.socket_mut(file);
        let is_empty = socket.bytes.is_empty() && socket.datagrams.is_empty();
        if is_empty || socket.has_datagrams() {
            socket.error.take_if(|error| *error != Errno::EPIPE).map_or(Ok(()), Err)?;
        }
        if is_empty {
            require(socket.peer != Peer::None || socket.kind == SOCK_DGRAM, Errno::ENOTCONN)?;
            return require(socket.has_input_ended, Errno::EAGAIN).map(|()| Received::default());
        }
        let len = socket.copy_input(socket.unread(), buffers, skip);
        let (whole_len, sender) = socket.datagrams.front().cloned().unwrap_or((len, Address::None));
        if flags & MSG_PEEK == 0 {
            socket.datagrams.pop_front();
            socket.bytes.drain(..whole_len);
            match socket.peer {
                Peer::Local(peer) => self.notify(peer, POLLOUT),
                Peer::Chain(conn) => self.return_credit(conn),
                Peer::None | Peer::Gone => {}
            }
        }
        Ok(Received { len, whole_len, sender })
    }

    /// Reads for a system call, which may wait. `flags` are `MSG_` flags.
    pub fn receive_into(
        &mut self,
        file: FileId,
        buffers: &mut [&mut [u8]],
        flags: u32,
    ) -> Result<Received> {
        require(flags & MSG_OOB == 0, Errno::EINVAL)?;
        require(flags & MSG_ERRQUEUE == 0, Errno::EAGAIN)?;
        let room: usize = buffers.iter().map(|buffer| buffer.len()).sum();
        let fills = flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL
            && !self.socket_of(file).has_datagrams();
        loop {
            let done = self.threads.current().call.progress;
            let len = match self.take_input(file, buffers, done, flags) {
                Ok(received) if !fills => return Ok(received),
                Ok(received) => received.len,
                Err(Errno::EAGAIN) => match self.wait_for(file, flags, SO_RCVTIMEO_OLD) {
                    Errno::EAGAIN if done > 0 => 0,
                    error => return Err(error),
                },
                Err(error) => require(done > 0, error).map(|()| 0)?,
            };
            if len == 0 || done + len == room {
                return Ok(Received {
                    len: done + len,
                    whole_len: done + len,
                    sender: Address::None,
                });
            }
            self.threads.current().call.progress += len;
        }
    }

    /// Fails if a socket can send no more.
    fn check_can_send(&mut self, file: FileId, flags: u32) -> Result<()> {
        require(flags & MSG_OOB == 0, Errno::EOPNOTSUPP)?;
        let socket = self.socket_mut(file);
        let is_unconnected = socket.peer == Peer::None && socket.kind != SOCK_DGRAM;
        require(!is_unconnected || socket.family != AF_UNIX, Errno::ENOTCONN)?;
        let has_ended = socket.has_output_ended || is_unconnected;
        // A Unix stream keeps its error for the next read.
        let keeps_error = socket.family == AF_UNIX && !socket.has_datagrams();
        let Some(error) =
            socket.error.take_if(|_| !keeps_error).or(has_ended.then_some(Errno::EPIPE))
        else {
            return Ok(());
        };
        if error == Errno::EPIPE && flags & MSG_NOSIGNAL == 0 && socket.kind != SOCK_DGRAM {
            self.signal_broken_pipe()?;
        }
        Err(error)
    }

    /// Sends what a stream takes of `data` now. Fails with `EAGAIN` if that is nothing.
    pub fn send_bytes(&mut self, file: FileId, data: &[u8], flags: u32) -> Result {
        self.check_can_send(file, flags)?;
        let socket = self.socket_mut(file);
        match socket.peer {
            _ if socket.is_connecting => Err(Errno::EAGAIN),
            Peer::Chain(conn) => self.send_on_connection(file, conn, data),
            Peer::Local(other) => {
                let peer = self.socket_mut(other);
                let len = data.len().min(peer.room());
                let is_atomic = peer.is_pipe() && data.len() <= PIPE_BUF as usize;
                require(len > 0 && (len == data.len() || !is_atomic), Errno::EAGAIN)?;
                peer.bytes.extend(&data[..len]);
                self.notify(other, POLLIN);
                Ok(len)
            }
            // The bytes go out, and a TCP reset comes back.
            Peer::None | Peer::Gone => {
                socket.reset(Errno::EPIPE);
                self.notify(file, ALL_EVENTS);
                Ok(data.len())
            }
        }
    }

    /// Gives a socket a datagram. Returns false if it is full.
    pub(super) fn deliver_datagram(&mut self, file: FileId, data: &[u8], sender: Address) -> bool {
        let socket = self.socket_mut(file);
        let fits = socket.room() > 0;
        let is_wanted = socket.remote.ip().is_none() || socket.remote == sender;
        if fits && is_wanted {
            socket.bytes.extend(data);
            socket.datagrams.push_back((data.len(), sender));
            self.notify(file, POLLIN);
        }
        fits
    }

    /// Sends a datagram for a system call, which may wait. With no address, it goes to the peer.
    pub fn send_datagram(
        &mut self,
        file: FileId,
        data: Vec<u8>,
        to: Address,
        flags: u32,
    ) -> Result {
        self.check_can_send(file, flags)?;
        let socket = self.socket_of(file);
        let limit = if socket.family == AF_UNIX { socket.capacity() } else { MAX_UDP_PAYLOAD };
        require(data.len() <= limit, Errno::EMSGSIZE)?;
        let (source, has_address) = (socket.local.clone(), to != Address::None);
        let to = if has_address { to } else { socket.remote.clone() };
        let is_sent = match (socket.peer, &to) {
            (_, Address::Netlink(_)) => return self.answer_netlink(file, &data),
            (_, Address::None) if socket.family == AF_NETLINK => {
                return self.answer_netlink(file, &data);
            }
            (_, Address::Ip(to)) => self.send_udp(file, &data, *to)?,
            (Peer::Local(peer), _) if !has_address => self.deliver_datagram(peer, &data, source),
            (Peer::Gone, Address::None) => return Err(Errno::ECONNREFUSED),
            (_, Address::None) if socket.family == AF_UNIX => return Err(Errno::ENOTCONN),
            (_, Address::None) => return Err(Errno::EDESTADDRREQ),
            (_, Address::Unix(_)) => {
                let target = self.local_socket(SOCK_DGRAM, &to)?.ok_or(Errno::ECONNREFUSED)?;
                // Nothing would wake a sender that waited for this socket, so the datagram is refused.
                require(self.deliver_datagram(target, &data, source), Errno::ENOBUFS)
                    .map(|()| true)?
            }
        };
        if is_sent { Ok(data.len()) } else { Err(self.wait_for(file, flags, SO_SNDTIMEO_OLD)) }
    }

    /// Returns false if the datagram has to wait for room in the outbox.
    fn send_udp(&mut self, file: FileId, data: &[u8], mut to: SocketAddr) -> Result<bool> {
        self.bind_if_unbound(file)?;
        if let Some(is_sent) = self.send_to_client(file, to, data) {
            return Ok(is_sent);
        }
        let loopback: IpAddr =
            if to.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        if to.ip().is_unspecified() {
            to.set_ip(loopback);
        }
        if let Some(target) = self.local_socket(SOCK_DGRAM, &Address::Ip(to))? {
            let source = self.address_for_clients(file, loopback);
            let target = self.socket_connected_to(&source, to.port()).unwrap_or(target);
            self.deliver_datagram(target, data, source);
            return Ok(true);
        }
        require(is_local(to.ip()), Errno::ENETUNREACH)?;
        // On Linux, an ICMP message would tell a connected socket that nothing is there.
        if self.socket_of(file).remote != Address::None {
            self.socket_mut(file).error = Some(Errno::ECONNREFUSED);
            self.notify(file, POLLERR);
        }
        Ok(true)
    }
}
