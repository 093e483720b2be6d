//! Parses and builds Ethernet headers, with up to two VLAN tags.

use super::ip::{Ip, Packet};
use super::{Bytes, IPV4, IPV6, OUTER_VLAN, VLAN, get, get16};
use crate::flow_key::Vlans;
use crate::route::MacPair;
use crate::{Dropped, Route};
use std::net::IpAddr;

/// The length of the two link addresses that a frame starts with.
pub(crate) const MACS_LEN: usize = size_of::<MacPair>();
/// A VLAN tag is its own EtherType, and then 16 bits that end with the VLAN's id.
const TAG_LEN: usize = 4;
const VLAN_ID_MASK: u16 = 0xfff;
/// The length of a header with two VLAN tags.
pub(crate) const MAX_HEADER_LEN: usize = MACS_LEN + 2 * TAG_LEN + 2;

pub(crate) const BROADCAST: [u8; 6] = [0xff; 6];

/// Whether a link address is a multicast address, or the broadcast address.
pub(crate) fn is_multicast(mac: [u8; 6]) -> bool {
    mac[0] & 1 != 0
}

/// A parsed frame.
pub struct Ethernet<'a> {
    pub destination: [u8; 6],
    /// The frame's link addresses and tags, on the assumption that its direction is `FORWARD`.
    pub route: Route,
    pub vlans: Vlans,
    /// The payload's EtherType.
    pub kind: u16,
    pub payload: &'a [u8],
}

impl<'a> Ethernet<'a> {
    /// Parses a frame. `stripped_tag` is its outer VLAN tag, if the port took that out of the
    /// bytes.
    ///
    /// A frame with more than two tags, or from a multicast address, is malformed.
    pub fn parse(frame: &'a [u8], stripped_tag: Option<[u8; TAG_LEN]>) -> Result<Self, Dropped> {
        let (macs, mut rest) = frame.split_first_chunk::<MACS_LEN>().ok_or(Dropped::Malformed)?;
        let (destination, source) = (get(macs, 0), get(macs, MACS_LEN / 2));
        if is_multicast(source) {
            return Err(Dropped::Malformed);
        }
        let forward = MacPair { destination, source };
        let reply = MacPair { destination: source, source: destination };
        let route = Route { macs: [forward, reply], ..Route::default() };
        let mut parsed = Self { destination, route, vlans: [0; 2], kind: 0, payload: &[] };
        if let Some(tag) = stripped_tag {
            parsed.add_tag(&tag)?;
        }
        loop {
            let (kind, payload) = rest.split_first_chunk().ok_or(Dropped::Malformed)?;
            parsed.kind = u16::from_be_bytes(*kind);
            parsed.payload = payload;
            if !matches!(parsed.kind, VLAN | OUTER_VLAN) {
                return Ok(parsed);
            }
            let (tag, after) = rest.split_first_chunk().ok_or(Dropped::Malformed)?;
            parsed.add_tag(tag)?;
            rest = after;
        }
    }

    /// Parses the payload if the EtherType is IP's. The packet's version must be the EtherType's.
    pub fn ip(&self) -> Result<Option<Packet<'a>>, Dropped> {
        if !matches!(self.kind, IPV4 | IPV6) {
            return Ok(None);
        }
        let (ip, bytes) = Ip::parse(self.payload)?;
        if kind_of(ip.source) != self.kind {
            return Err(Dropped::Malformed);
        }
        Ok(Some((ip, bytes)))
    }

    fn add_tag(&mut self, tag: &[u8; TAG_LEN]) -> Result<(), Dropped> {
        let at = usize::from(self.route.tags_len);
        self.route.tags.get_mut(at..at + TAG_LEN).ok_or(Dropped::Malformed)?.copy_from_slice(tag);
        self.route.tags_len += TAG_LEN as u8;
        // A tag with an id of 0 only gives a priority, so the tag after it counts as the outer.
        let id = get16(tag, 2) & VLAN_ID_MASK;
        let [outer, inner] = &mut self.vlans;
        if *outer == 0 {
            *outer = id;
        } else {
            *inner = id;
        }
        Ok(())
    }
}

/// Builds the header of a frame that leaves in this direction. `kind` is its payload's EtherType.
pub fn header(route: &Route, direction: u8, kind: u16) -> Bytes<MAX_HEADER_LEN> {
    let macs = bytemuck::bytes_of(&route.macs[usize::from(direction)]);
    let tags = &route.tags[..route.tags_len.into()];
    Bytes::of(&[macs, tags, &kind.to_be_bytes()])
}

/// The EtherType for this address's IP version.
pub fn kind_of(address: IpAddr) -> u16 {
    if address.is_ipv4() { IPV4 } else { IPV6 }
}
