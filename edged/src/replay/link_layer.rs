//! Gives a packet of any link type that a replay takes an Ethernet header.

use super::notes::Note;
use pcap_file::DataLink;
use switch::wire::{IPV4, IPV6};

/// Some systems' own numbers for raw IP, which their tools write in place of the standard one.
const OTHER_RAW: [u32; 2] = [12, 14];
/// A smaller number in a Linux `any` header is no EtherType, but CAN, netlink, 802.2 or the like.
const FIRST_ETHER_TYPE: u16 = 0x600;

pub(super) struct Converted {
    pub frame: Vec<u8>,
    /// From a Linux `any` header: the packet's direction, and its interface if the header has that.
    pub place: [u8; 5],
}

/// Link addresses that the capture lacks are zero.
fn with_header(ether_type: u16, packet: &[u8], place: [u8; 5]) -> Result<Converted, Note> {
    if ether_type < FIRST_ETHER_TYPE {
        return Err(Note::NoEtherType);
    }
    Ok(Converted { frame: [&[0; 12], &ether_type.to_be_bytes()[..], packet].concat(), place })
}

fn of_ip(packet: &[u8]) -> Result<Converted, Note> {
    let is_ipv6 = packet.first().is_some_and(|first| first >> 4 == 6);
    with_header(if is_ipv6 { IPV6 } else { IPV4 }, packet, [0; 5])
}

pub(super) fn to_ethernet(link: DataLink, bytes: &[u8]) -> Result<Converted, Note> {
    match link {
        DataLink::ETHERNET => Ok(Converted { frame: bytes.to_vec(), place: [0; 5] }),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => of_ip(bytes),
        _ if OTHER_RAW.contains(&link.into()) => of_ip(bytes),
        DataLink::NULL | DataLink::LOOP => of_ip(bytes.get(4..).ok_or(Note::HeadersCut)?),
        DataLink::LINUX_SLL => {
            let (header, packet) = bytes.split_first_chunk::<16>().ok_or(Note::HeadersCut)?;
            let [_, direction, .., high, low] = *header;
            with_header(u16::from_be_bytes([high, low]), packet, [direction, 0, 0, 0, 0])
        }
        DataLink::LINUX_SLL2 => {
            let (header, packet) = bytes.split_first_chunk::<20>().ok_or(Note::HeadersCut)?;
            let [high, low, _, _, a, b, c, d, _, _, direction, ..] = *header;
            with_header(u16::from_be_bytes([high, low]), packet, [direction, a, b, c, d])
        }
        other => Err(Note::LinkType(other.into())),
    }
}
