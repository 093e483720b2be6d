//! A network interface that a `Port` is opened on: its address and MTU, and the settings that ports
//! change.

use super::devices::Device;
use super::syscalls::{interface_ioctl, set_option};
use super::{Link, LossMeter, ethtool};
use nix::net::if_::if_nametoindex;
use socket2::{Domain, Socket, Type};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) struct Interface {
    pub name: String,
    pub index: u32,
    pub link: Link,
}

impl Interface {
    pub(crate) fn find(name: &str) -> io::Result<Self> {
        let index = if_nametoindex(name)?;
        // SAFETY: each request fills in the field that is read.
        let (hardware, mtu) = unsafe {
            (
                interface_ioctl(name, libc::SIOCGIFHWADDR, &mut [])?.ifru_hwaddr,
                interface_ioctl(name, libc::SIOCGIFMTU, &mut [])?.ifru_mtu,
            )
        };
        if hardware.sa_family != libc::ARPHRD_ETHER {
            return Err(io::Error::other("it is not an Ethernet interface"));
        }
        let mac = Some(std::array::from_fn(|n| hardware.sa_data[n] as u8));
        Ok(Self { name: name.into(), index, link: Link { mac, mtu: mtu as usize } })
    }

    /// Makes the card leave VLAN tags in the frames, for a port that would not see them otherwise.
    /// A failure is ignored here, because `hazards` reports it.
    pub(crate) fn disable_tag_stripping(&self) {
        let _ = ethtool::turn_off(&self.name, &[ethtool::TAG_STRIPPING]);
    }

    /// Stops the card and the kernel from joining received packets (GRO and LRO). A failure is
    /// ignored here, because `hazards` reports it.
    pub(crate) fn disable_coalescing(&self) {
        let _ = ethtool::turn_off(&self.name, &ethtool::COALESCING);
    }

    /// Counts the frames that the card misses from now on. This is for a port that supplies the
    /// card's buffers, because only the card knows of such a port's losses.
    pub(crate) fn missed_frames(&self) -> LossMeter {
        let index = self.index;
        let read =
            move || Some(Device::all().ok()?.iter().find(|device| device.index == index)?.missed);
        let last = AtomicU64::new(read().unwrap_or(0));
        let total = AtomicU64::new(0);
        Box::new(move || {
            // Some drivers start their counts again when the card is reset.
            let new = read().map_or(0, |now| now.saturating_sub(last.swap(now, Relaxed)));
            total.fetch_add(new, Relaxed) + new
        })
    }

    /// Opens a packet socket that is not bound yet. While it is open, the interface accepts all
    /// multicast frames; or with `promiscuous`, all frames.
    pub(crate) fn membership_socket(&self, promiscuous: bool) -> io::Result<Socket> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        let kind = if promiscuous { libc::PACKET_MR_PROMISC } else { libc::PACKET_MR_ALLMULTI };
        let membership = libc::packet_mreq {
            mr_ifindex: self.index as i32,
            mr_type: kind as u16,
            mr_alen: 0,
            mr_address: [0; 8],
        };
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, membership)?;
        Ok(socket)
    }
}
