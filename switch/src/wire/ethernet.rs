//! Ethernet headers, with up to two VLAN tags.

use super::ip::Ip;
use super::{Bytes, IPV4, IPV6, OUTER_VLAN, VLAN, get, get16};
use crate::{Dropped, Route};
use std::net::IpAddr;

pub struct Ethernet<'a> {
    pub destination: [u8; 6],
    /// As for a frame that goes `FORWARD`.
    pub route: Route,
    pub vlans: [u16; 2],
    pub kind: u16,
    pub payload: &'a [u8],
}

impl<'a> Ethernet<'a> {
    /// `stripped` is the outer tag, if the port took it out of the frame.
    pub fn parse(frame: &'a [u8], stripped: Option<[u8; 4]>) -> Result<Self, Dropped> {
        let (addresses, mut rest) = frame.split_first_chunk::<12>().ok_or(Dropped::Malformed)?;
        let mut mirrored = *addresses;
        mirrored.rotate_left(6);
        let route = Route { macs: [*addresses, mirrored], ..Route::default() };
        let mut parsed =
            Self { destination: get(addresses, 0), route, vlans: [0; 2], kind: 0, payload: &[] };
        if let Some(tag) = stripped {
            parsed.add_tag(&tag)?;
        }
        loop {
            let (kind, payload) = rest.split_first_chunk::<2>().ok_or(Dropped::Malformed)?;
            (parsed.kind, parsed.payload) = (get16(kind, 0), payload);
            if !matches!(parsed.kind, VLAN | OUTER_VLAN) {
                let from_a_group = addresses[6] & 1 != 0;
                return if from_a_group { Err(Dropped::Malformed) } else { Ok(parsed) };
            }
            let (tag, after) = rest.split_first_chunk().ok_or(Dropped::Malformed)?;
            parsed.add_tag(tag)?;
            rest = after;
        }
    }

    /// The IP packet that it carries, if any.
    pub fn ip(&self) -> Result<Option<(Ip<'a>, &'a [u8])>, Dropped> {
        if !matches!(self.kind, IPV4 | IPV6) {
            return Ok(None);
        }
        let parsed = Ip::parse(self.payload)?;
        if kind_of(parsed.0.source) == self.kind {
            Ok(Some(parsed))
        } else {
            Err(Dropped::Malformed)
        }
    }

    fn add_tag(&mut self, tag: &[u8; 4]) -> Result<(), Dropped> {
        let at = usize::from(self.route.tags_len);
        self.route.tags.get_mut(at..at + 4).ok_or(Dropped::Malformed)?.copy_from_slice(tag);
        // A tag of 0 only gives a priority.
        self.vlans[usize::from(self.vlans[0] != 0)] = get16(tag, 2) & 0xfff;
        self.route.tags_len += 4;
        Ok(())
    }
}

pub fn header(route: &Route, direction: u8, kind: u16) -> Bytes<22> {
    let tags = &route.tags[..route.tags_len.into()];
    Bytes::of(&[&route.macs[usize::from(direction)], tags, &kind.to_be_bytes()])
}

pub fn kind_of(address: IpAddr) -> u16 {
    if address.is_ipv4() { IPV4 } else { IPV6 }
}
