//! IPv4 and IPv6 packets, and the first bytes of what they carry.

use super::tcp::Tcp;
use super::{Bytes, ICMP, ICMP6, TCP, UDP, checksum, get, get16, sum};
use crate::Dropped::{self, Checksum, Malformed, Unclaimed};
use std::net::{IpAddr, Ipv6Addr};

const FRAGMENT_HEADER: u8 = 44;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fragment {
    pub id: u32,
    /// In bytes; a multiple of 8.
    pub offset: usize,
    pub more: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ip<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub hop_limit: u8,
    /// IPv4's type of service; or IPv6's traffic class and flow label.
    pub class: u32,
    pub fragment: Option<Fragment>,
    pub payload: &'a [u8],
}

/// What the first bytes of a payload say. For ping, the identifier is the asker's port.
#[derive(Debug, PartialEq)]
pub enum Transport {
    Udp {
        source: u16,
        destination: u16,
    },
    Tcp(Tcp),
    /// An ICMP error about a packet that went to this client, between these ports.
    Error {
        client: IpAddr,
        protocol: u8,
        source: u16,
        destination: u16,
    },
    EchoRequest(u16),
    EchoReply(u16),
}

impl<'a> Ip<'a> {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8, payload: &'a [u8]) -> Self {
        Self { source, destination, protocol, hop_limit: 64, class: 0, fragment: None, payload }
    }

    /// Also returns the packet without any padding after it.
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), Dropped> {
        match bytes.first().map(|byte| byte >> 4) {
            Some(4) => Self::parse_v4(bytes),
            Some(6) => Self::parse_v6(bytes),
            _ => Err(Malformed),
        }
    }

    fn parse_v4(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), Dropped> {
        let fixed = bytes.first_chunk::<20>().ok_or(Malformed)?;
        let packet = bytes.get(..get16(fixed, 2).into()).ok_or(Malformed)?;
        let (header, payload) =
            packet.split_at_checked(usize::from(fixed[0] & 15) * 4).ok_or(Malformed)?;
        if header.len() < fixed.len() {
            return Err(Malformed);
        }
        if checksum(sum(0, header)) != 0 {
            return Err(Checksum);
        }
        let field = get16(fixed, 6);
        let fragment = Fragment {
            id: get16(fixed, 4).into(),
            offset: usize::from(field & 0x1fff) * 8,
            more: field & 0x2000 != 0,
        };
        let ip = Self {
            source: get::<4, _>(fixed, 12).into(),
            destination: get::<4, _>(fixed, 16).into(),
            protocol: fixed[9],
            hop_limit: fixed[8],
            class: fixed[1].into(),
            fragment: (fragment.more || fragment.offset > 0).then_some(fragment),
            payload,
        };
        Ok((ip, packet))
    }

    fn parse_v6(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), Dropped> {
        let fixed = bytes.first_chunk::<40>().ok_or(Malformed)?;
        let packet = bytes.get(..40 + usize::from(get16(fixed, 4))).ok_or(Malformed)?;
        let (source, destination) = (Ipv6Addr::from(get(fixed, 8)), Ipv6Addr::from(get(fixed, 24)));
        // Such an address would pass for an IPv4 client's.
        if source.to_ipv4_mapped().or(destination.to_ipv4_mapped()).is_some() {
            return Err(Malformed);
        }
        let (mut protocol, mut payload, mut fragment) = (fixed[6], &packet[40..], None);
        // Hop-by-hop options, routing, fragment and destination options.
        while matches!(protocol, 0 | 43 | FRAGMENT_HEADER | 60) && fragment.is_none() {
            let header = payload.first_chunk::<8>().ok_or(Malformed)?;
            let mut len = 8 + usize::from(header[1]) * 8;
            if protocol == FRAGMENT_HEADER {
                let (id, field) = (u32::from_be_bytes(get(header, 4)), get16(header, 2));
                fragment = Some(Fragment { id, offset: (field & !7).into(), more: field & 1 != 0 });
                len = 8;
            }
            (protocol, payload) = (header[0], payload.get(len..).ok_or(Malformed)?);
        }
        let (source, destination) = (source.into(), destination.into());
        let (hop_limit, class) = (fixed[7], u32::from_be_bytes(get(fixed, 0)) & 0xfff_ffff);
        Ok((Self { source, destination, protocol, hop_limit, class, fragment, payload }, packet))
    }

    /// A header for this payload, without options. `id` is for an IPv4 packet that is whole.
    pub fn header(&self, id: u16) -> Bytes<48> {
        let len = self.payload.len() as u16;
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let start =
                    [0x45, self.class as u8, 0, 0, 0, 0, 0, 0, self.hop_limit, self.protocol, 0, 0];
                let mut header = Bytes::of(&[&start, &source.octets(), &destination.octets()]);
                header.put16(2, len.saturating_add(20));
                header.put16(4, self.fragment.map_or(id, |fragment| fragment.id as u16));
                header.put16(
                    6,
                    self.fragment.map_or(0, |f| (f.offset / 8) as u16 | u16::from(f.more) << 13),
                );
                header.put16(10, checksum(sum(0, &header)));
                header
            }
            (source, destination) => {
                let next = self.fragment.map_or(self.protocol, |_| FRAGMENT_HEADER);
                let [source, destination] = [source, destination].map(crate::FlowKey::octets);
                let mut header = Bytes::of(&[
                    &(6 << 28 | self.class).to_be_bytes(),
                    &[0, 0, next, self.hop_limit],
                    &source,
                    &destination,
                ]);
                if let Some(Fragment { id, offset, more }) = self.fragment {
                    header.add(&[self.protocol, 0]);
                    header.add(&(offset as u16 | u16::from(more)).to_be_bytes());
                    header.add(&id.to_be_bytes());
                }
                header.put16(4, len.saturating_add(header.len() as u16 - 40));
                header
            }
        }
    }

    pub fn pseudo_sum(&self) -> u32 {
        let add = |start, address| match address {
            IpAddr::V4(address) => sum(start, &address.octets()),
            IpAddr::V6(address) => sum(start, &address.octets()),
        };
        add(
            add(u32::from(self.protocol) + self.payload.len() as u32, self.source),
            self.destination,
        )
    }

    /// The checksum over the pseudo-header and the payload; 0 if the payload holds the right one.
    pub fn payload_checksum(&self) -> u16 {
        checksum(sum(if self.protocol == ICMP { 0 } else { self.pseudo_sum() }, self.payload))
    }

    pub fn has_good_checksum(&self) -> bool {
        let has_none = self.protocol == UDP && self.payload.get(6..8) == Some(&[0, 0]);
        if has_none { self.source.is_ipv4() } else { self.payload_checksum() == 0 }
    }

    /// Only a header as the gateway makes them can be that of a packet that it sent.
    fn quoted(&self) -> Option<Transport> {
        let quote = self.payload.get(8..)?;
        let (from, client, protocol, ports): (IpAddr, IpAddr, _, [u8; 4]) = if self.source.is_ipv4()
        {
            let quote = quote
                .first_chunk::<28>()
                .filter(|quote| quote[0] == 0x45 && get16(quote, 6) & 0x1fff == 0)?;
            (get::<4, _>(quote, 12).into(), get::<4, _>(quote, 16).into(), quote[9], get(quote, 20))
        } else {
            let quote = quote.first_chunk::<48>()?;
            (
                get::<16, _>(quote, 8).into(),
                get::<16, _>(quote, 24).into(),
                quote[6],
                get(quote, 40),
            )
        };
        let error = Transport::Error {
            client,
            protocol,
            source: get16(&ports, 0),
            destination: get16(&ports, 2),
        };
        let is_plain = client.to_canonical() == client && matches!(protocol, TCP | UDP);
        (from == self.destination && is_plain).then_some(error)
    }

    pub fn transport(&self) -> Result<Transport, Dropped> {
        let header = self.payload.first_chunk::<8>().ok_or(Malformed)?;
        match (self.source.is_ipv4(), self.protocol, header[0]) {
            (_, UDP, _) if usize::from(get16(header, 4)) != self.payload.len() => Err(Malformed),
            (_, UDP, _) => {
                Ok(Transport::Udp { source: get16(header, 0), destination: get16(header, 2) })
            }
            (_, TCP, _) => Tcp::parse(self.payload).map(Transport::Tcp),
            (true, ICMP, 3 | 11 | 12) | (false, ICMP6, 1..=4) => self.quoted().ok_or(Unclaimed),
            (true, ICMP, 8) | (false, ICMP6, 128) => Ok(Transport::EchoRequest(get16(header, 4))),
            (true, ICMP, 0) | (false, ICMP6, 129) => Ok(Transport::EchoReply(get16(header, 4))),
            _ => Err(Unclaimed),
        }
    }
}
