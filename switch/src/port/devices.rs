//! The Ethernet devices of this network namespace, as rtnetlink lists them. `hazards` checks their
//! settings, and `interface` reads their counts of missed frames.
//!
//! `/sys/class/net` would not do: it shows the namespace of whoever mounted it.

use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, Socket, Type};
use std::io;
use std::os::fd::AsRawFd;

/// The size of `nlmsghdr`, and the offsets of its fields.
const MESSAGE_HEADER_LEN: usize = 16;
const MESSAGE_LEN_AT: usize = 0;
const MESSAGE_TYPE_AT: usize = 4;
const MESSAGE_FLAGS_AT: usize = 6;

/// The size of `ifinfomsg`, and the offsets of its fields.
const LINK_HEADER_LEN: usize = 16;
const LINK_TYPE_AT: usize = 2;
const LINK_INDEX_AT: usize = 4;
const LINK_FLAGS_AT: usize = 8;

/// An attribute starts with its length and its type, of two bytes each.
const ATTRIBUTE_HEADER_LEN: usize = 4;
/// Messages and attributes are padded to a multiple of this.
const ALIGNMENT: usize = 4;

/// The types of a link's attributes.
const IFLA_IFNAME: u16 = 3;
const IFLA_LINK: u16 = 5;
const IFLA_MASTER: u16 = 10;
const IFLA_LINKINFO: u16 = 18;
const IFLA_STATS64: u16 = 23;
const IFLA_PROMISCUITY: u16 = 30;
const IFLA_LINK_NETNSID: u16 = 37;
const IFLA_GRO_MAX_SIZE: u16 = 58;
const IFLA_GRO_IPV4_MAX_SIZE: u16 = 64;
/// An attribute inside `IFLA_LINKINFO`.
const IFLA_INFO_KIND: u16 = 1;
/// Where `rtnl_link_stats64` has `rx_missed_errors`.
const MISSED_AT: usize = 15 * 8;

#[derive(Default)]
pub(super) struct Device {
    pub index: u32,
    pub name: String,
    /// The device's type, as `ip link add type` names it. It is empty for a physical card.
    pub kind: String,
    pub is_up: bool,
    pub is_promiscuous: bool,
    /// The index of the bond or bridge that the device is a member of.
    pub master: Option<u32>,
    /// The index of the device that a VLAN or the like is stacked on, if that is in this namespace.
    pub parent: Option<u32>,
    /// The longest packet that GRO may make.
    pub gro_max_size: u32,
    /// Frames that the card dropped for want of a buffer.
    pub missed: u64,
}

/// Copies `N` bytes from offset `at`, if they are there.
fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Yields each netlink attribute's type and value.
fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let len = usize::from(u16::from_ne_bytes(field(bytes, 0)?));
        let kind = u16::from_ne_bytes(field(bytes, 2)?) & libc::NLA_TYPE_MASK as u16;
        let value = bytes.get(ATTRIBUTE_HEADER_LEN..len)?;
        bytes = bytes.get(len.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some((kind, value))
    })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

impl Device {
    /// Parses the body of an `RTM_NEWLINK` message. Returns `None` for a device that is not
    /// Ethernet.
    fn parse(message: &[u8]) -> Option<Self> {
        if u16::from_ne_bytes(field(message, LINK_TYPE_AT)?) != libc::ARPHRD_ETHER {
            return None;
        }
        let mut device = Self {
            index: u32::from_ne_bytes(field(message, LINK_INDEX_AT)?),
            is_up: i32::from_ne_bytes(field(message, LINK_FLAGS_AT)?) & libc::IFF_UP != 0,
            ..Self::default()
        };
        let mut parent_is_elsewhere = false;
        for (attribute, value) in attributes(message.get(LINK_HEADER_LEN..)?) {
            let number = field(value, 0).map(u32::from_ne_bytes);
            match attribute {
                IFLA_IFNAME => device.name = text(value),
                IFLA_LINK => device.parent = number,
                IFLA_LINK_NETNSID => parent_is_elsewhere = true,
                IFLA_MASTER => device.master = number,
                IFLA_PROMISCUITY => device.is_promiscuous = number != Some(0),
                IFLA_STATS64 => {
                    device.missed = field(value, MISSED_AT).map_or(0, u64::from_ne_bytes)
                }
                IFLA_LINKINFO => {
                    let kind = attributes(value).find(|&(inner, _)| inner == IFLA_INFO_KIND);
                    device.kind = kind.map(|(_, name)| text(name)).unwrap_or_default();
                }
                IFLA_GRO_MAX_SIZE | IFLA_GRO_IPV4_MAX_SIZE => {
                    device.gro_max_size = device.gro_max_size.max(number.unwrap_or(0));
                }
                _ => {}
            }
        }
        // A veth gives its peer in place of a parent.
        if parent_is_elsewhere || device.kind == "veth" {
            device.parent = None;
        }
        Some(device)
    }

    /// Asks the kernel for all the Ethernet devices.
    pub(super) fn all() -> io::Result<Vec<Self>> {
        let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, None)?;
        let mut request = [0; MESSAGE_HEADER_LEN + LINK_HEADER_LEN];
        let len = request.len() as u32;
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
        request[MESSAGE_LEN_AT..][..4].copy_from_slice(&len.to_ne_bytes());
        request[MESSAGE_TYPE_AT..][..2].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
        request[MESSAGE_FLAGS_AT..][..2].copy_from_slice(&flags.to_ne_bytes());
        socket.send(&request)?;

        let mut devices = Vec::new();
        let mut buffer = vec![0; 64 << 10];
        loop {
            let received = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            let mut rest = &buffer[..received];
            while let (Some(len), Some(kind)) =
                (field(rest, MESSAGE_LEN_AT), field(rest, MESSAGE_TYPE_AT))
            {
                let len = u32::from_ne_bytes(len) as usize;
                let body = rest.get(MESSAGE_HEADER_LEN..len).ok_or(io::ErrorKind::InvalidData)?;
                if u16::from_ne_bytes(kind) != libc::RTM_NEWLINK {
                    // The last message holds 0, or a negated error number.
                    return match field(body, 0).map_or(0, i32::from_ne_bytes) {
                        0 => Ok(devices),
                        error => Err(io::Error::from_raw_os_error(-error)),
                    };
                }
                devices.extend(Self::parse(body));
                rest = rest.get(len.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
            }
        }
    }

    /// The devices that frames pass through just before this one: its members, or its parent.
    pub(super) fn lower<'a>(&self, all: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        all.iter()
            .filter(|other| other.master == Some(self.index) || self.parent == Some(other.index))
    }

    /// The devices at the bottom of this one's stack, which take frames off the wire.
    pub(super) fn cards<'a>(&'a self, all: &'a [Self]) -> Vec<&'a Self> {
        // A breadth-first search, which visits each device once.
        let mut stack = vec![self];
        let mut next = 0;
        while let Some(&device) = stack.get(next) {
            for lower in device.lower(all) {
                if !stack.iter().any(|known| known.index == lower.index) {
                    stack.push(lower);
                }
            }
            next += 1;
        }
        stack.retain(|device| device.lower(all).next().is_none());
        stack
    }
}
