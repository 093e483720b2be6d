//! Socket options. Nearly all are only remembered, since they tune a network that is not here.

use super::SOCK_STREAM;
use crate::kernel::Kernel;
use crate::threads::time::{MICROSECONDS, from_time};
use crate::{Errno, Result, require};
use alloc::vec::Vec;
use linux_raw_sys::net::*;

pub const IPPROTO_TCP: u32 = 6;
pub const IPPROTO_UDP: u32 = 17;
const IPPROTO_IPV6: u32 = 41;
const MAX_OPTIONS: usize = 64;

/// An option's level and name.
type Key = (u32, u32);
/// As long as the longest value that is kept, a `struct timeval`.
type Value = [u8; 16];

#[derive(Clone, Default)]
pub struct Options(Vec<(Key, Value)>);

impl Options {
    fn get(&self, key: Key) -> Value {
        self.0.iter().find(|(other, _)| *other == key).map_or([0; 16], |(_, value)| *value)
    }

    fn set(&mut self, key: Key, value: Value) {
        self.0.retain(|(other, _)| *other != key);
        self.0.push((key, value));
    }

    fn numbers(&self, key: Key) -> [i32; 4] {
        bytemuck::cast(self.get(key))
    }

    /// `option` is the one for sending or the one for receiving.
    pub fn timeout_ns(&self, option: u32) -> Option<u64> {
        from_time(bytemuck::cast(self.get((SOL_SOCKET, option))), MICROSECONDS)
            .ok()
            .filter(|&ns| ns > 0)
    }

    pub(super) fn is_ipv6_only(&self) -> bool {
        self.numbers((IPPROTO_IPV6, IPV6_V6ONLY))[0] != 0
    }

    pub(super) fn is_on(&self, option: u32) -> bool {
        self.numbers((SOL_SOCKET, option))[0] != 0
    }

    /// Whether `SO_LINGER` is on, with no time.
    pub(super) fn resets_on_close(&self) -> bool {
        matches!(self.numbers((SOL_SOCKET, SO_LINGER)), [is_on, 0, ..] if is_on != 0)
    }

    pub(super) fn set_to_reset(&mut self) {
        self.set((SOL_SOCKET, SO_LINGER), bytemuck::cast([1, 0, 0, 0]));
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
        require(key.0 == SOL_SOCKET || socket.family != AF_UNIX, Errno::EOPNOTSUPP)?;
        // Kernel TLS is asked for by this option, and would send the plain text here.
        require(key != (IPPROTO_TCP, TCP_ULP), Errno::ENOENT)?;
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
            (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => number(socket.capacity() as u32),
            (SOL_SOCKET, SO_PEERCRED) => bytemuck::cast(credentials),
            (IPPROTO_TCP, TCP_INFO) => return Err(Errno::ENOPROTOOPT),
            _ => socket.options.get(key),
        };
        let len = self.memory.write_some(address, room, &value[..size_of_value(key)])?;
        self.memory.write(len_address, len as u32)
    }
}
