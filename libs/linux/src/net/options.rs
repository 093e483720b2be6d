//! Socket options. Nearly all are only remembered, since they tune a network that is not here.

use super::{Peer, SOCK_STREAM, Socket};
use crate::kernel::Kernel;
use crate::threads::time::{MICROSECONDS, from_time};
use crate::{Errno, Result, require};
use alloc::vec::Vec;
use linux_raw_sys::net::*;

pub const IPPROTO_TCP: u32 = 6;
pub const IPPROTO_UDP: u32 = 17;
pub const IPPROTO_IP: u32 = 0;
pub const IPPROTO_IPV6: u32 = 41;
const SOL_NETLINK: u32 = 270;
/// Linux has no more options than this at any level, but for UDP's offloads and netfilter's.
const MAX_NAME: u32 = 79;
const MAX_OPTIONS: usize = 64;

/// An option's level and name.
type Key = (u32, u32);
/// As long as the longest value that is kept, a `struct timeval`.
type Value = [u8; 16];

#[derive(Clone, Default)]
pub struct Options(Vec<(Key, Value)>);

impl Options {
    fn get(&self, key: Key) -> Value {
        let found = self.0.iter().find(|(other, _)| *other == key);
        found.map_or_else(|| bytemuck::cast([default_of(key), 0, 0, 0]), |(_, value)| *value)
    }

    fn set(&mut self, key: Key, value: Value) {
        self.0.retain(|(other, _)| *other != key);
        self.0.push((key, value));
    }

    fn numbers(&self, key: Key) -> [i32; 4] {
        bytemuck::cast(self.get(key))
    }

    pub(super) fn number(&self, key: Key) -> i32 {
        self.numbers(key)[0]
    }

    /// `option` is the one for sending or the one for receiving.
    pub fn timeout_ns(&self, option: u32) -> Option<u64> {
        from_time(bytemuck::cast(self.get((SOL_SOCKET, option))), MICROSECONDS)
            .ok()
            .filter(|&ns| ns > 0)
    }

    pub(super) fn is_ipv6_only(&self) -> bool {
        self.number((IPPROTO_IPV6, IPV6_V6ONLY)) != 0
    }

    pub(super) fn is_on(&self, option: u32) -> bool {
        self.number((SOL_SOCKET, option)) != 0
    }

    /// Whether `SO_LINGER` is on, with no time.
    pub(super) fn resets_on_close(&self) -> bool {
        matches!(self.numbers((SOL_SOCKET, SO_LINGER)), [is_on, 0, ..] if is_on != 0)
    }

    pub(super) fn set_to_reset(&mut self) {
        self.set((SOL_SOCKET, SO_LINGER), bytemuck::cast([1, 0, 0, 0]));
    }
}

/// An option's value until the program sets it.
fn default_of(key: Key) -> u32 {
    match key {
        (SOL_SOCKET, SO_RCVLOWAT | SO_SNDLOWAT) => 1,
        (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => 104 << 10,
        (IPPROTO_IP, IP_TTL) | (IPPROTO_IPV6, IPV6_UNICAST_HOPS) => 64,
        (IPPROTO_TCP, TCP_MAXSEG) => 1460,
        (IPPROTO_TCP, TCP_KEEPIDLE) => 7200,
        (IPPROTO_TCP, TCP_KEEPINTVL) => 75,
        (IPPROTO_TCP, TCP_KEEPCNT) => 9,
        _ => 0,
    }
}

impl Socket {
    /// Refuses an option that is for another kind of socket, or whose promise would not be kept:
    /// kernel TLS, sending without a copy, and UDP's segmentation.
    fn check_option(&self, key: Key) -> Result<()> {
        require(key.0 == SOL_SOCKET || self.family != AF_UNIX, Errno::EOPNOTSUPP)?;
        let is_known = match key {
            (IPPROTO_TCP, TCP_ULP) => return Err(Errno::ENOENT),
            (SOL_SOCKET, SO_ZEROCOPY) => return Err(Errno::EOPNOTSUPP),
            (SOL_SOCKET | IPPROTO_IP, _) => true,
            (IPPROTO_IPV6, _) => self.family == AF_INET6,
            (IPPROTO_TCP, _) => self.kind == SOCK_STREAM,
            (SOL_NETLINK, _) => self.family == AF_NETLINK,
            _ => false,
        };
        require(is_known && key.1 <= MAX_NAME, Errno::ENOPROTOOPT)
    }

    /// A `struct tcp_info`, which has only the connection's state.
    fn tcp_info(&self) -> [u8; 232] {
        const ESTABLISHED: u8 = 1;
        const SYN_SENT: u8 = 2;
        const FIN_WAIT2: u8 = 5;
        const CLOSE: u8 = 7;
        const CLOSE_WAIT: u8 = 8;
        const LISTEN: u8 = 10;
        let mut info = [0; 232];
        info[0] = match (self.has_input_ended, self.has_output_ended) {
            _ if self.queue.is_some() => LISTEN,
            _ if self.is_connecting => SYN_SENT,
            _ if self.peer == Peer::None => CLOSE,
            (false, false) => ESTABLISHED,
            (false, true) => FIN_WAIT2,
            (true, false) => CLOSE_WAIT,
            (true, true) => CLOSE,
        };
        info
    }
}

/// The size of an option's value.
fn size_of_value(key: Key) -> usize {
    match key {
        (SOL_SOCKET, SO_RCVTIMEO_OLD | SO_SNDTIMEO_OLD) => 16,
        (SOL_SOCKET, SO_PEERCRED) => 12,
        (SOL_SOCKET, SO_LINGER) => 8,
        _ => 4,
    }
}

impl Kernel {
    pub fn setsockopt(&mut self, fd: i32, key: Key, address: usize, len: u32) -> Result {
        let file = self.find_socket(fd)?;
        let bytes = self.memory.bytes(address, len as usize)?;
        require(key.0 != SOL_SOCKET || bytes.len() >= size_of_value(key), Errno::EINVAL)?;
        let (mut value, len) = ([0; 16], bytes.len().min(size_of_value(key)));
        value[..len].copy_from_slice(&bytes[..len]);
        let socket = self.socket_mut(file);
        socket.check_option(key)?;
        require(socket.options.0.len() < MAX_OPTIONS, Errno::ENOBUFS)?;
        socket.options.set(key, value);
        Ok(0)
    }

    pub fn getsockopt(&mut self, fd: i32, key: Key, address: usize, len_address: usize) -> Result {
        let file = self.find_socket(fd)?;
        let room =
            usize::try_from(self.memory.read::<i32>(len_address)?).map_err(|_| Errno::EINVAL)?;
        let credentials = [self.process.pid, self.process.uid, self.process.gid, 0];
        let socket = self.socket_mut(file);
        socket.check_option(key)?;
        if key == (IPPROTO_TCP, TCP_INFO) {
            let info = socket.tcp_info();
            let len = self.memory.write_some(address, room, &info)?;
            return self.memory.write(len_address, len as u32);
        }
        let number = |number: u32| bytemuck::cast([number, 0, 0, 0]);
        let value = match key {
            (SOL_SOCKET, SO_ERROR) => {
                number(socket.error.take().map_or(0, |it| it.into_raw() as u32))
            }
            (SOL_SOCKET, SO_TYPE) => number(socket.kind),
            (SOL_SOCKET, SO_DOMAIN) => number(socket.family),
            (SOL_SOCKET, SO_PROTOCOL) if socket.family == AF_UNIX => number(0),
            (SOL_SOCKET, SO_PROTOCOL) if socket.kind == SOCK_STREAM => number(IPPROTO_TCP),
            (SOL_SOCKET, SO_PROTOCOL) => number(IPPROTO_UDP),
            (SOL_SOCKET, SO_ACCEPTCONN) => number(socket.queue.is_some().into()),
            // Linux doubles the size that it is asked for, up to a limit.
            (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => number(
                2 * (socket.options.number(key) as u32).clamp(2304, socket.capacity() as u32),
            ),
            (SOL_SOCKET, SO_PEERCRED) => bytemuck::cast(credentials),
            _ => socket.options.get(key),
        };
        let len = self.memory.write_some(address, room, &value[..size_of_value(key)])?;
        self.memory.write(len_address, len as u32)
    }
}
