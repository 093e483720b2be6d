//! The system calls that make sockets and pipes, and that send and receive on sockets.

use super::address::Address;
use super::interfaces::{LOOPBACK_INDEX, NETLINK_PORT};
use super::options::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP};
use super::{ALL_EVENTS, PIPE, Peer, SOCK_DGRAM, SOCK_SEQPACKET, SOCK_STREAM, Socket};
use crate::files::FileId;
use crate::kernel::Kernel;
use crate::memory::Memory;
use crate::{Errno, Result, require};
use alloc::vec::Vec;
use core::mem::offset_of;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK, O_RDONLY, O_RDWR, O_WRONLY, UIO_MAXIOV};
use linux_raw_sys::net::*;
use linux_raw_sys::netlink::NETLINK_ROUTE;

const SOCK_RAW: u32 = 3;
const DESCRIPTOR_FLAGS: u32 = O_NONBLOCK | O_CLOEXEC;

fn new_socket(family: u32, kind: u32, protocol: u32) -> Result<Socket> {
    let kind = kind & !DESCRIPTOR_FLAGS;
    match (family, kind, protocol) {
        (AF_UNIX, SOCK_STREAM | SOCK_DGRAM | SOCK_SEQPACKET, 0)
        | (AF_INET | AF_INET6, SOCK_STREAM, 0 | IPPROTO_TCP)
        | (AF_INET | AF_INET6, SOCK_DGRAM, 0 | IPPROTO_UDP) => Ok(Socket::new(family, kind)),
        (AF_NETLINK, SOCK_RAW | SOCK_DGRAM, NETLINK_ROUTE) => {
            Ok(Socket { local: Address::Netlink(NETLINK_PORT), ..Socket::new(family, SOCK_DGRAM) })
        }
        (AF_UNIX | AF_INET | AF_INET6 | AF_NETLINK, ..) => Err(Errno::EPROTONOSUPPORT),
        _ => Err(Errno::EAFNOSUPPORT),
    }
}

impl Socket {
    /// The control message for each datagram, if the program has asked where those were sent to. A
    /// socket that is bound to any address gets them all at the loopback's.
    fn control_message(&self) -> Vec<u8> {
        let ip = self.local.ip().map(|local| local.ip()).filter(|ip| !ip.is_unspecified());
        let index = LOOPBACK_INDEX.to_le_bytes();
        let is_on = |key| self.kind == SOCK_DGRAM && self.options.number(key) != 0;
        let (level, kind, data) = if is_on((IPPROTO_IPV6, IPV6_RECVPKTINFO)) {
            let ip = if let Some(IpAddr::V6(ip)) = ip { ip } else { Ipv6Addr::LOCALHOST };
            (IPPROTO_IPV6, IPV6_PKTINFO, [&ip.octets()[..], &index].concat())
        } else if is_on((IPPROTO_IP, IP_PKTINFO)) {
            let ip = if let Some(IpAddr::V4(ip)) = ip { ip } else { Ipv4Addr::LOCALHOST };
            (IPPROTO_IP, IP_PKTINFO, [index, ip.octets(), ip.octets()].concat())
        } else {
            return Vec::new();
        };
        let header = [(size_of::<cmsghdr>() + data.len()) as u32, 0, level, kind];
        let mut message = [bytemuck::bytes_of(&header), &data].concat();
        message.resize(message.len().next_multiple_of(size_of::<usize>()), 0);
        message
    }
}

impl Kernel {
    pub fn socket(&mut self, family: u32, kind: u32, protocol: u32) -> Result {
        let file = self.add_socket(new_socket(family, kind, protocol)?);
        self.files[file].flags |= kind & O_NONBLOCK;
        self.install(file, kind)
    }

    /// Connects two new sockets, which have these `O_` flags, and writes their descriptors.
    fn open_pair(&mut self, sockets: [Socket; 2], flags: [u32; 2], address: usize) -> Result {
        self.memory.write(address, [-1_i32; 2])?;
        let files = sockets.map(|socket| self.add_socket(socket));
        for index in 0..2 {
            self.socket_mut(files[index]).peer = Peer::Local(files[1 - index]);
            self.files[files[index]].flags = flags[index] & !O_CLOEXEC;
        }
        match files.map(|file| self.install(file, flags[0])) {
            [Ok(first), Ok(second)] => self.memory.write(address, [first as i32, second as i32]),
            [first, _] => self.close(first? as i32).and(Err(Errno::EMFILE)),
        }
    }

    pub fn socketpair(&mut self, family: u32, kind: u32, protocol: u32, address: usize) -> Result {
        let sockets = [new_socket(family, kind, protocol)?, new_socket(family, kind, protocol)?];
        require(family == AF_UNIX, Errno::EOPNOTSUPP)?;
        self.open_pair(sockets, [O_RDWR | kind & DESCRIPTOR_FLAGS; 2], address)
    }

    pub fn pipe(&mut self, address: usize, flags: u32) -> Result {
        require(flags & !DESCRIPTOR_FLAGS == 0, Errno::EINVAL)?;
        let ends = [(); 2].map(|()| Socket::new(PIPE, SOCK_STREAM));
        self.open_pair(ends, [O_RDONLY | flags, O_WRONLY | flags], address)
    }

    pub fn bind(&mut self, fd: i32, address: usize, len: usize) -> Result {
        let file = self.find_socket(fd)?;
        self.bind_to(file, Address::read(&self.memory, address, len, self.socket_of(file).family)?)
    }

    pub fn getsockname(&mut self, fd: i32, address: usize, len_address: usize) -> Result {
        let file = self.find_socket(fd)?;
        let socket = self.socket_of(file);
        socket.local.write(&self.memory, address, len_address, socket.family)
    }

    pub fn getpeername(&mut self, fd: i32, address: usize, len_address: usize) -> Result {
        let file = self.find_socket(fd)?;
        let socket = self.socket_of(file);
        let has_peer = match socket.peer {
            Peer::None => socket.remote != Address::None && socket.kind == SOCK_DGRAM,
            Peer::Gone => socket.family == AF_UNIX || !socket.has_output_ended,
            Peer::Local(_) | Peer::Chain(_) => !socket.is_connecting,
        };
        require(has_peer, Errno::ENOTCONN)?;
        socket.remote.write(&self.memory, address, len_address, socket.family)
    }

    pub fn shutdown(&mut self, fd: i32, how: u32) -> Result {
        let file = self.find_socket(fd)?;
        require(how <= SHUT_RDWR, Errno::EINVAL)?;
        let (ends_input, ends_output) = (how != SHUT_WR, how != SHUT_RD);
        let socket = self.socket_mut(file);
        let (peer, is_unix, had_ended) =
            (socket.peer, socket.family == AF_UNIX, socket.has_output_ended);
        if let Some(queue) = socket.queue.take_if(|_| ends_input) {
            queue.into_iter().for_each(|waiting| self.release(waiting));
        } else if socket.queue.is_none() {
            let is_connected = match peer {
                Peer::None => socket.remote != Address::None,
                Peer::Gone => !had_ended,
                Peer::Local(_) | Peer::Chain(_) => true,
            };
            require(is_connected || is_unix, Errno::ENOTCONN)?;
            socket.has_input_ended |= ends_input;
            socket.has_output_ended |= ends_output;
        }
        match peer {
            Peer::Local(other) => {
                let socket = self.socket_mut(other);
                socket.has_input_ended |= ends_output && socket.kind != SOCK_DGRAM;
                socket.has_output_ended |= ends_input && is_unix;
                self.notify(other, ALL_EVENTS);
            }
            Peer::Chain(conn) if ends_output => self.end_connection(conn),
            _ => {}
        }
        self.notify(file, ALL_EVENTS);
        Ok(0)
    }

    /// Sends to the `struct sockaddr` of `len` bytes at `address`, unless that is null.
    fn send(
        &mut self,
        file: FileId,
        buffers: &[&[u8]],
        (address, len): (usize, usize),
        flags: u32,
    ) -> Result {
        let socket = self.socket_of(file);
        if socket.kind != SOCK_DGRAM || address == 0 || len == 0 {
            return self.write_all(file, buffers, flags, None);
        }
        let to = Address::read(&self.memory, address, len, socket.family)?;
        self.send_datagram(file, buffers.concat(), to, flags)
    }

    pub fn sendto(&mut self, [fd, data, len, flags, address, address_len]: [usize; 6]) -> Result {
        let file = self.find_socket(fd as i32)?;
        self.send(file, &[self.memory.bytes(data, len)?], (address, address_len), flags as u32)
    }

    /// Control messages are ignored, but for descriptors, which there is no other process to get.
    pub fn sendmsg(&mut self, fd: i32, address: usize, flags: u32) -> Result {
        let file = self.find_socket(fd)?;
        let header: msghdr = self.memory.read(address)?;
        if header.msg_controllen > 0 && self.socket_of(file).family == AF_UNIX {
            self.log_once("passing descriptors over a Unix socket is not supported");
            return Err(Errno::EOPNOTSUPP);
        }
        let buffers =
            self.memory.buffers(header.msg_iov.addr(), header.msg_iovlen, Memory::bytes)?;
        self.send(file, &buffers, (header.msg_name.addr(), header.msg_namelen as usize), flags)
    }

    /// Receives, and writes the sender's address. Returns the call's result and its `MSG_` flags.
    fn receive_from(
        &mut self,
        fd: i32,
        buffers: &mut [&mut [u8]],
        (address, len_address): (usize, usize),
        flags: u32,
    ) -> Result<(usize, u32)> {
        let file = self.find_socket(fd)?;
        let received = self.receive_into(file, buffers, flags)?;
        if received.sender != Address::None {
            received.sender.write(
                &self.memory,
                address,
                len_address,
                self.socket_of(file).family,
            )?;
        } else if address != 0 {
            self.memory.write(len_address, 0_u32)?;
        }
        let len = if flags & MSG_TRUNC != 0 { received.whole_len } else { received.len };
        Ok((len, if received.len < received.whole_len { MSG_TRUNC } else { 0 }))
    }

    pub fn recvfrom(&mut self, [fd, data, len, flags, address, len_address]: [usize; 6]) -> Result {
        let buffers = &mut [self.memory.bytes_mut(data, len)?];
        Ok(self.receive_from(fd as i32, buffers, (address, len_address), flags as u32)?.0)
    }

    pub fn recvmsg(&mut self, fd: i32, address: usize, flags: u32) -> Result {
        let header: msghdr = self.memory.read(address)?;
        let mut buffers =
            self.memory.buffers(header.msg_iov.addr(), header.msg_iovlen, Memory::bytes_mut)?;
        let sender = (header.msg_name.addr(), address + offset_of!(msghdr, msg_namelen));
        let (len, mut flags) = self.receive_from(fd, &mut buffers, sender, flags)?;
        let file = self.find_socket(fd)?;
        let control = self.socket_of(file).control_message();
        let control_len = if control.len() <= header.msg_controllen {
            self.memory.write_some(header.msg_control.addr(), control.len(), &control)?
        } else {
            flags |= MSG_CTRUNC;
            0
        };
        self.memory.write(address + offset_of!(msghdr, msg_controllen), control_len)?;
        self.memory.write(address + offset_of!(msghdr, msg_flags), flags).map(|_| len)
    }

    /// Makes `call`, which is `sendmsg` or `recvmsg`, for each `struct mmsghdr`. Only the first may
    /// wait.
    pub fn for_each_message(
        &mut self,
        [fd, address, count, flags, ..]: [usize; 6],
        call: fn(&mut Self, i32, usize, u32) -> Result,
    ) -> Result {
        let count = (count as u32).min(UIO_MAXIOV) as usize;
        for index in 0..count {
            let header = address.wrapping_add(index * size_of::<mmsghdr>());
            let flags = flags as u32 | if index > 0 { MSG_DONTWAIT } else { 0 };
            match call(self, fd as i32, header, flags) {
                Ok(len) => self.memory.write(header + offset_of!(mmsghdr, msg_len), len as u32)?,
                Err(error) => return require(index > 0, error).map(|()| index),
            };
        }
        Ok(count)
    }
}
