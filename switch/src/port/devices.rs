//! The Ethernet devices of this network namespace, as rtnetlink lists them.
//!
//! `/sys/class/net` would not do: it shows the namespace of whoever mounted it.

use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, Socket, Type};
use std::io;
use std::os::fd::AsRawFd;

/// The sizes of `nlmsghdr` and `ifinfomsg`.
const MESSAGE_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
/// The numbers of the `IFLA_` attributes.
const NAME: u16 = 3;
const PARENT: u16 = 5;
const MASTER: u16 = 10;
const LINK_INFO: u16 = 18;
const STATISTICS: u16 = 23;
const PROMISCUITY: u16 = 30;
const PARENT_NAMESPACE: u16 = 37;
const GRO_MAX_SIZES: [u16; 2] = [58, 64];
/// Inside `LINK_INFO`.
const KIND: u16 = 1;
/// Where `rtnl_link_stats64` has `rx_missed_errors`.
const MISSED_AT: usize = 15 * 8;

#[derive(Default)]
pub(super) struct Device {
    pub index: u32,
    pub name: String,
    /// As `ip link add type` names it. A card has none.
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

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Each attribute's number and value.
fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let len = usize::from(u16::from_ne_bytes(field(bytes, 0)?));
        let number = u16::from_ne_bytes(field(bytes, 2)?) & libc::NLA_TYPE_MASK as u16;
        let value = bytes.get(4..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((number, value))
    })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

impl Device {
    /// Gives nothing for a device that is not Ethernet.
    fn parse(message: &[u8]) -> Option<Self> {
        if u16::from_ne_bytes(field(message, 2)?) != libc::ARPHRD_ETHER {
            return None;
        }
        let mut device = Self {
            index: u32::from_ne_bytes(field(message, 4)?),
            is_up: i32::from_ne_bytes(field(message, 8)?) & libc::IFF_UP != 0,
            ..Self::default()
        };
        let mut parent_is_elsewhere = false;
        for (attribute, value) in attributes(message.get(LINK_HEADER..)?) {
            let number = field(value, 0).map(u32::from_ne_bytes);
            match attribute {
                NAME => device.name = text(value),
                PARENT => device.parent = number,
                PARENT_NAMESPACE => parent_is_elsewhere = true,
                MASTER => device.master = number,
                PROMISCUITY => device.is_promiscuous = number != Some(0),
                STATISTICS => device.missed = field(value, MISSED_AT).map_or(0, u64::from_ne_bytes),
                LINK_INFO => {
                    let kind = attributes(value).find(|&(inner, _)| inner == KIND);
                    device.kind = kind.map(|(_, name)| text(name)).unwrap_or_default();
                }
                _ if GRO_MAX_SIZES.contains(&attribute) => {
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

    pub(super) fn all() -> io::Result<Vec<Self>> {
        let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, None)?;
        let mut request = [0; MESSAGE_HEADER + LINK_HEADER];
        let (len, flags) = (request.len() as u32, (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16);
        request[0..4].copy_from_slice(&len.to_ne_bytes());
        request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
        request[6..8].copy_from_slice(&flags.to_ne_bytes());
        socket.send(&request)?;

        let (mut devices, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
        loop {
            let received = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            let mut rest = &buffer[..received];
            while let (Some(len), Some(kind)) = (field(rest, 0), field(rest, 4)) {
                let len = u32::from_ne_bytes(len) as usize;
                let body = rest.get(MESSAGE_HEADER..len).ok_or(io::ErrorKind::InvalidData)?;
                if u16::from_ne_bytes(kind) != libc::RTM_NEWLINK {
                    // The last message holds 0, or a negated error number.
                    return match field(body, 0).map_or(0, i32::from_ne_bytes) {
                        0 => Ok(devices),
                        error => Err(io::Error::from_raw_os_error(-error)),
                    };
                }
                devices.extend(Self::parse(body));
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }

    /// The devices that frames pass through just before this one: its members, or its parent.
    pub(super) fn lower<'a>(&self, all: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        all.iter().filter(|it| it.master == Some(self.index) || self.parent == Some(it.index))
    }

    /// The devices at the bottom of this one's stack, which take frames off the wire.
    pub(super) fn cards<'a>(&'a self, all: &'a [Self]) -> Vec<&'a Self> {
        let (mut stack, mut next) = (vec![self], 0);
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
