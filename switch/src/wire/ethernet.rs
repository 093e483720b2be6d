//! Ethernet headers, with up to two VLAN tags.

use super::{Bytes, OUTER_VLAN, VLAN, get, get16};
use crate::{Dropped, Route};

pub struct Ethernet<'a> {
    pub destination: [u8; 6],
    /// Back to the sender.
    pub route: Route,
    pub vlans: [u16; 2],
    pub kind: u16,
    pub payload: &'a [u8],
}

impl<'a> Ethernet<'a> {
    /// `stripped` is the outer tag, if the port took it out of the frame.
    pub fn parse(frame: &'a [u8], stripped: Option<[u8; 4]>) -> Result<Self, Dropped> {
        let (addresses, mut rest) = frame.split_first_chunk::<12>().ok_or(Dropped::Malformed)?;
        let route = Route { mac: get(addresses, 6), ..Route::default() };
        let mut parsed =
            Self { destination: get(addresses, 0), route, vlans: [0; 2], kind: 0, payload: &[] };
        if let Some(tag) = stripped {
            parsed.add_tag(&tag)?;
        }
        loop {
            let (kind, payload) = rest.split_first_chunk::<2>().ok_or(Dropped::Malformed)?;
            (parsed.kind, parsed.payload) = (get16(kind, 0), payload);
            if !matches!(parsed.kind, VLAN | OUTER_VLAN) {
                let from_a_group = route.mac[0] & 1 != 0;
                return if from_a_group { Err(Dropped::Malformed) } else { Ok(parsed) };
            }
            let (tag, after) = rest.split_first_chunk().ok_or(Dropped::Malformed)?;
            parsed.add_tag(tag)?;
            rest = after;
        }
    }

    fn add_tag(&mut self, tag: &[u8; 4]) -> Result<(), Dropped> {
        let at = usize::from(self.route.tags_len);
        *self.vlans.get_mut(at / 4).ok_or(Dropped::Malformed)? = get16(tag, 2) & 0xfff;
        self.route.tags[at..at + 4].copy_from_slice(tag);
        self.route.tags_len += 4;
        Ok(())
    }
}

pub fn header(route: &Route, from: [u8; 6], kind: u16) -> Bytes<22> {
    Bytes::of(&[&route.mac, &from, &route.tags[..route.tags_len.into()], &kind.to_be_bytes()])
}
