//! Socket addresses, and their forms in the program's memory.

use crate::memory::Memory;
use crate::{Errno, Result, require};
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, AF_UNSPEC};

const MAX_UNIX_PATH: usize = 108;

#[derive(Clone, Default, PartialEq)]
pub enum Address {
    #[default]
    None,
    /// An IPv4-mapped IPv6 address is held as the IPv4 address.
    Ip(SocketAddr),
    /// A path, or an abstract name, which starts with a zero.
    Unix(Vec<u8>),
    Netlink(u32),
}

impl Address {
    pub fn ip(&self) -> Option<SocketAddr> {
        match self {
            Self::Ip(address) => Some(*address),
            _ => None,
        }
    }

    /// Reads a `struct sockaddr`, for a socket of this family.
    pub fn read(memory: &Memory, address: usize, len: usize, family: u32) -> Result<Self> {
        require((2..=128).contains(&(len as u32)), Errno::EINVAL)?;
        let bytes = memory.bytes(address, len as u32 as usize)?;
        let given = u32::from(u16::from_le_bytes([bytes[0], bytes[1]]));
        let with_ip = |ip: IpAddr| {
            Self::Ip(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([bytes[2], bytes[3]])))
        };
        match (given, family, bytes.len()) {
            (AF_UNSPEC, ..) => Ok(Self::None),
            (AF_INET, AF_INET, 16..) => {
                Ok(with_ip(bytemuck::pod_read_unaligned::<[u8; 4]>(&bytes[4..8]).into()))
            }
            (AF_INET6, AF_INET6, 24..) => {
                Ok(with_ip(bytemuck::pod_read_unaligned::<[u8; 16]>(&bytes[8..24]).into()))
            }
            (AF_UNIX, AF_UNIX, len) if len <= 2 + MAX_UNIX_PATH => {
                let name = &bytes[2..];
                let path = name.split(|&byte| byte == 0).next().filter(|path| !path.is_empty());
                Ok(Self::Unix(path.unwrap_or(name).into()))
            }
            (AF_NETLINK, AF_NETLINK, 12..) => Ok(Self::Netlink(0)),
            _ if given == family || family == AF_UNIX => Err(Errno::EINVAL),
            _ => Err(Errno::EAFNOSUPPORT),
        }
    }

    /// The `struct sockaddr` that a socket of this family shows.
    pub(super) fn encode(&self, family: u32) -> Vec<u8> {
        let ip = self.ip().map(|address| address.ip());
        let port = self.ip().map_or(0, |address| address.port()).to_be_bytes();
        let family_bytes = (family as u16).to_le_bytes();
        let (v4, v6) = match ip {
            Some(IpAddr::V4(ip)) => (ip, ip.to_ipv6_mapped()),
            Some(IpAddr::V6(ip)) => (Ipv4Addr::UNSPECIFIED, ip),
            None => (Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
        };
        match (family, self) {
            (AF_INET, _) => [&family_bytes[..], &port, &v4.octets(), &[0; 8]].concat(),
            (AF_INET6, _) => [&family_bytes[..], &port, &[0; 4], &v6.octets(), &[0; 4]].concat(),
            (_, Self::Unix(name)) if name.starts_with(&[0]) => [&family_bytes[..], name].concat(),
            (_, Self::Unix(path)) => [&family_bytes[..], path, &[0]].concat(),
            (_, Self::Netlink(port)) => bytemuck::bytes_of(&[family, *port, 0]).into(),
            _ => family_bytes.into(),
        }
    }

    /// Writes the address where a call was told to, unless `to` is null. `len_address` has the room
    /// that there is, and gets the length of the whole address.
    pub fn write(&self, memory: &Memory, to: usize, len_address: usize, family: u32) -> Result {
        if to == 0 {
            return Ok(0);
        }
        let room = usize::try_from(memory.read::<i32>(len_address)?).map_err(|_| Errno::EINVAL)?;
        let bytes = self.encode(family);
        memory.write_some(to, room, &bytes)?;
        memory.write(len_address, bytes.len() as u32)
    }
}
