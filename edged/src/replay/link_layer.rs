//! Turns a captured packet into an Ethernet frame, whatever the capture's link type. The gateway
//! takes only Ethernet.

use super::notices::Notice;
use pcap_file::DataLink;
use switch::wire::{IPV4, IPV6};

/// Some systems' own link types for raw IP, which their tools write in place of the standard one.
const NONSTANDARD_RAW: [u32; 2] = [12, 14];
/// A smaller number in a Linux `any` header is no EtherType, but CAN, netlink, 802.2 or the like.
const FIRST_ETHER_TYPE: u16 = 0x600;
/// A BSD loopback header is just an address family.
const LOOPBACK_HEADER_LEN: usize = 4;

pub(super) struct Converted {
    pub frame: Vec<u8>,
    pub vantage: Vantage,
}

/// Where a capture of Linux's `any` interface saw a packet. All zero for any other link type.
#[derive(Clone, Copy, Default, Hash)]
pub(super) struct Vantage {
    /// Whether the packet was coming in, going out, broadcast and so on.
    packet_type: u8,
    /// Only version 2 of the header has this.
    interface_index: u32,
}

/// Puts an Ethernet header before the packet. Its two addresses are zero.
fn with_header(ether_type: u16, packet: &[u8], vantage: Vantage) -> Result<Converted, Notice> {
    if ether_type < FIRST_ETHER_TYPE {
        return Err(Notice::NoEtherType);
    }
    let addresses = [0; 12];
    Ok(Converted { frame: [&addresses[..], &ether_type.to_be_bytes(), packet].concat(), vantage })
}

fn from_raw_ip(packet: &[u8]) -> Result<Converted, Notice> {
    let version = packet.first().map(|first| first >> 4);
    with_header(if version == Some(6) { IPV6 } else { IPV4 }, packet, Vantage::default())
}

/// An error is the reason to skip the packet.
pub(super) fn to_ethernet(link: DataLink, bytes: &[u8]) -> Result<Converted, Notice> {
    match link {
        DataLink::ETHERNET => Ok(Converted { frame: bytes.to_vec(), vantage: Vantage::default() }),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => from_raw_ip(bytes),
        _ if NONSTANDARD_RAW.contains(&link.into()) => from_raw_ip(bytes),
        DataLink::NULL | DataLink::LOOP => {
            from_raw_ip(bytes.get(LOOPBACK_HEADER_LEN..).ok_or(Notice::HeadersCut)?)
        }
        // The two versions of the header that Linux's `any` interface gives.
        DataLink::LINUX_SLL => {
            let (header, packet) = bytes.split_first_chunk::<16>().ok_or(Notice::HeadersCut)?;
            let ether_type = u16::from_be_bytes([header[14], header[15]]);
            with_header(ether_type, packet, Vantage { packet_type: header[1], interface_index: 0 })
        }
        DataLink::LINUX_SLL2 => {
            let (header, packet) = bytes.split_first_chunk::<20>().ok_or(Notice::HeadersCut)?;
            let ether_type = u16::from_be_bytes([header[0], header[1]]);
            let interface_index = u32::from_be_bytes([header[4], header[5], header[6], header[7]]);
            with_header(ether_type, packet, Vantage { packet_type: header[10], interface_index })
        }
        other => Err(Notice::LinkType(other.into())),
    }
}
