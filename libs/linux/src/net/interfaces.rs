//! The network interfaces that the program is told of, by netlink and by `ioctl`. They are the same
//! in every instance, and say nothing of the host.
//!
//! There is an Ethernet interface beside the loopback, since `getaddrinfo` with `AI_ADDRCONFIG`
//! finds nothing on a machine without one.

use super::address::Address;
use crate::files::FileId;
use crate::kernel::Kernel;
use crate::{Errno, Result};
use alloc::vec::Vec;
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use linux_raw_sys::ioctl::*;
use linux_raw_sys::net::{AF_INET, AF_INET6};
use linux_raw_sys::netlink::*;

pub const LOOPBACK_INDEX: u32 = 1;
/// The address of each of the program's netlink sockets. The kernel's is 0.
pub const NETLINK_PORT: u32 = 1;
const NAME_SIZE: usize = 16;
const IFREQ_SIZE: usize = 40;

struct Interface {
    index: u32,
    name: &'static str,
    /// `IFF_` flags.
    flags: u32,
    /// An `ARPHRD_` value.
    hardware: u16,
    mac: [u8; 6],
    mtu: u32,
    /// Each with the length of its prefix.
    ipv4: (Ipv4Addr, u8),
    ipv6: (Ipv6Addr, u8),
}

const INTERFACES: [Interface; 2] = [
    Interface {
        index: LOOPBACK_INDEX,
        name: "lo",
        flags: 0x1_0049, // up, loopback, running, and with a carrier
        hardware: 772,
        mac: [0; 6],
        mtu: 65_536,
        ipv4: (Ipv4Addr::LOCALHOST, 8),
        ipv6: (Ipv6Addr::LOCALHOST, 128),
    },
    Interface {
        index: 2,
        name: "eth0",
        flags: 0x1_0041, // up, running, and with a carrier
        hardware: 1,
        mac: [2, 0, 0, 0, 0, 1],
        mtu: 1500,
        ipv4: (Ipv4Addr::new(198, 19, 0, 1), 16),
        ipv6: (Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1), 64),
    },
];

/// Whether the address is one of the program's own.
pub fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || INTERFACES.iter().any(|it| ip == it.ipv4.0 || ip == it.ipv6.0)
}

/// A `struct nlmsghdr`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// A message of this kind that answers `request`.
fn reply(request: Header, kind: u32, body: &[u8]) -> Vec<u8> {
    let len = (size_of::<Header>() + body.len()) as u32;
    let flags = if kind == NLMSG_ERROR { 0 } else { NLM_F_MULTI as u16 };
    let header = Header { len, kind: kind as u16, flags, port: NETLINK_PORT, ..request };
    [bytes_of(&header), body].concat()
}

fn add_attribute(body: &mut Vec<u8>, kind: u32, value: &[u8]) {
    body.extend(bytes_of(&[4 + value.len() as u16, kind as u16]));
    body.extend(value);
    body.resize(body.len().next_multiple_of(4), 0);
}

fn ipv4_sockaddr(ip: Ipv4Addr) -> Vec<u8> {
    Address::Ip(SocketAddr::new(ip.into(), 0)).encode(AF_INET)
}

impl Interface {
    fn padded_name(&self) -> [u8; NAME_SIZE] {
        let mut name = [0; NAME_SIZE];
        name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        name
    }

    /// A `struct ifinfomsg` and its attributes.
    fn link_message(&self) -> Vec<u8> {
        let fields = [u32::from(self.hardware) << 16, self.index, self.flags, 0];
        let mut body = bytes_of(&fields).to_vec();
        add_attribute(&mut body, IFLA_IFNAME as u32, &self.padded_name()[..=self.name.len()]);
        add_attribute(&mut body, IFLA_MTU as u32, bytes_of(&self.mtu));
        add_attribute(&mut body, IFLA_ADDRESS as u32, &self.mac);
        body
    }

    /// A `struct ifaddrmsg` and its attributes.
    fn address_message(&self, family: u32) -> Vec<u8> {
        const HOST_SCOPE: u8 = 254;
        let (octets, prefix) = match family {
            AF_INET => (self.ipv4.0.octets().to_vec(), self.ipv4.1),
            _ => (self.ipv6.0.octets().to_vec(), self.ipv6.1),
        };
        let scope = if self.index == LOOPBACK_INDEX { HOST_SCOPE } else { 0 };
        let fields = [family as u8, prefix, IFA_F_PERMANENT as u8, scope];
        let mut body = [fields, self.index.to_le_bytes()].concat();
        add_attribute(&mut body, IFA_ADDRESS as u32, &octets);
        if family == AF_INET {
            add_attribute(&mut body, IFA_LOCAL as u32, &octets);
            add_attribute(&mut body, IFA_LABEL as u32, &self.padded_name()[..=self.name.len()]);
        }
        body
    }
}

/// The messages that list what `request` asks for. Only links and addresses exist.
fn dump(request: Header, wanted_family: u32) -> Vec<u8> {
    let mut messages = Vec::new();
    for interface in &INTERFACES {
        if request.kind == RTM_GETLINK as u16 {
            messages.extend(reply(request, RTM_NEWLINK as u32, &interface.link_message()));
        }
        for family in [AF_INET, AF_INET6] {
            if request.kind == RTM_GETADDR as u16 && [0, family].contains(&wanted_family) {
                let body = interface.address_message(family);
                messages.extend(reply(request, RTM_NEWADDR as u32, &body));
            }
        }
    }
    messages
}

impl Kernel {
    /// Gives a netlink socket the answer to the request that it sends.
    pub(super) fn answer_netlink(&mut self, file: FileId, data: &[u8]) -> Result {
        let (header, body) = data.split_at_checked(size_of::<Header>()).ok_or(Errno::EINVAL)?;
        let request: Header = pod_read_unaligned(header);
        let answers = if u32::from(request.flags) & NLM_F_DUMP != 0 {
            let family = body.first().map_or(0, |&family| family.into());
            [dump(request, family), reply(request, NLMSG_DONE, &[0; 4])]
        } else {
            let error = (-Errno::EOPNOTSUPP.into_raw()).to_le_bytes();
            [Vec::new(), reply(request, NLMSG_ERROR, &[&error, header].concat())]
        };
        for answer in answers.iter().filter(|answer| !answer.is_empty()) {
            self.deliver_datagram(file, answer, Address::Netlink(0));
        }
        Ok(data.len())
    }

    /// `SIOCGIFCONF`. With no buffer, it gives the size that one needs.
    pub fn list_interfaces(&self, address: usize) -> Result {
        let [room, buffer]: [usize; 2] = self.memory.read(address)?;
        let mut list = Vec::new();
        for interface in &INTERFACES {
            list.extend(interface.padded_name());
            list.extend(ipv4_sockaddr(interface.ipv4.0));
            list.resize(list.len().next_multiple_of(IFREQ_SIZE), 0);
        }
        let room = room as u32 as usize / IFREQ_SIZE * IFREQ_SIZE;
        let len =
            if buffer == 0 { list.len() } else { self.memory.write_some(buffer, room, &list)? };
        self.memory.write(address, len as u32)
    }

    /// The `ioctl` requests that fill in a `struct ifreq`.
    pub fn describe_interface(&self, request: u32, address: usize) -> Result {
        let (name, value) = self.memory.bytes_mut(address, IFREQ_SIZE)?.split_at_mut(NAME_SIZE);
        let is_meant = |it: &&Interface| match request {
            SIOCGIFNAME => value.starts_with(&it.index.to_le_bytes()),
            _ => name.split(|&byte| byte == 0).next() == Some(it.name.as_bytes()),
        };
        let interface = INTERFACES.iter().find(is_meant).ok_or(Errno::ENODEV)?;
        let (ip, prefix) = interface.ipv4;
        let answer = match request {
            SIOCGIFNAME | SIOCGIFINDEX => interface.index.to_le_bytes().into(),
            SIOCGIFFLAGS => (interface.flags as u16).to_le_bytes().into(),
            SIOCGIFMTU => interface.mtu.to_le_bytes().into(),
            SIOCGIFHWADDR => [bytes_of(&interface.hardware), &interface.mac].concat(),
            SIOCGIFADDR | SIOCGIFDSTADDR => ipv4_sockaddr(ip),
            SIOCGIFBRDADDR => ipv4_sockaddr(Ipv4Addr::UNSPECIFIED),
            SIOCGIFNETMASK => ipv4_sockaddr(Ipv4Addr::from_bits(u32::MAX << (32 - prefix))),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        name.copy_from_slice(&interface.padded_name());
        value[..answer.len()].copy_from_slice(&answer);
        Ok(0)
    }
}
