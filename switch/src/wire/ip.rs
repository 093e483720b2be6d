//! Parses and builds IPv4 and IPv6 headers, and reads the start of the transport header.

use super::layout::{
    DESTINATION_PORT_AT, FRAGMENT_UNIT, SOURCE_PORT_AT, icmp, icmp6, ipv4, ipv6, udp,
};
use super::tcp::Tcp;
use super::{Bytes, ICMP, ICMP6, TCP, UDP, checksum, get, get_ipv4, get_ipv6, get16, get32, sum};
use crate::Dropped::{self, Checksum, Malformed, Unclaimed};
use crate::FlowKey;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The longest header that `Ip::header` builds, which is that of an IPv6 fragment.
pub(crate) const MAX_HEADER_LEN: usize = ipv6::HEADER_LEN + ipv6::FRAGMENT_HEADER_LEN;
/// The most that a length field can hold. In IPv4 the header counts toward it too.
pub(crate) const MAX_PAYLOAD_LEN: usize = u16::MAX as usize;
/// Every transport header that is read has at least this many bytes, and an ICMP error quotes them.
pub(super) const TRANSPORT_START_LEN: usize = 8;
const DEFAULT_HOP_LIMIT: u8 = 64;

/// A fragment's place in its packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fragment {
    /// The same in all of a packet's fragments.
    pub id: u32,
    /// In bytes; a multiple of 8.
    pub offset: usize,
    /// False for the packet's last fragment.
    pub more: bool,
}

/// A packet of either IP version, without its options or extension headers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ip<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The payload's protocol.
    pub protocol: u8,
    pub hop_limit: u8,
    /// IPv4's type of service; or IPv6's traffic class and flow label.
    pub class: u32,
    pub fragment: Option<Fragment>,
    pub payload: &'a [u8],
}

/// A parsed packet, and all of its bytes: headers and payload, without any link-layer padding.
pub type Packet<'a> = (Ip<'a>, &'a [u8]);

/// What a packet's transport header says. Each `source` and `destination` is a port.
#[derive(Debug, PartialEq)]
pub enum Transport {
    Udp {
        source: u16,
        destination: u16,
    },
    Tcp(Tcp),
    /// An ICMP error about a TCP or UDP packet that this host sent. The fields are that packet's,
    /// and `client` is its destination address.
    Error {
        client: IpAddr,
        protocol: u8,
        source: u16,
        destination: u16,
    },
    /// A ping and its reply, each with its identifier.
    EchoRequest(u16),
    EchoReply(u16),
}

impl<'a> Ip<'a> {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8, payload: &'a [u8]) -> Self {
        let hop_limit = DEFAULT_HOP_LIMIT;
        Self { source, destination, protocol, hop_limit, class: 0, fragment: None, payload }
    }

    /// Parses a packet of either version. It checks IPv4's header checksum, but not the payload's.
    pub fn parse(bytes: &'a [u8]) -> Result<Packet<'a>, Dropped> {
        let version = bytes.first().map(|byte| byte >> 4);
        match version {
            Some(4) => Self::parse_v4(bytes),
            Some(6) => Self::parse_v6(bytes),
            _ => Err(Malformed),
        }
    }

    fn parse_v4(bytes: &'a [u8]) -> Result<Packet<'a>, Dropped> {
        let fixed = bytes.first_chunk::<{ ipv4::HEADER_LEN }>().ok_or(Malformed)?;
        let packet = bytes.get(..get16(fixed, ipv4::TOTAL_LEN_AT).into()).ok_or(Malformed)?;
        let (header, payload) =
            packet.split_at_checked(ipv4::header_len(fixed)).ok_or(Malformed)?;
        if header.len() < ipv4::HEADER_LEN {
            return Err(Malformed);
        }
        if checksum(sum(0, header)) != 0 {
            return Err(Checksum);
        }
        let field = get16(fixed, ipv4::FRAGMENT_AT);
        let fragment = Fragment {
            id: get16(fixed, ipv4::ID_AT).into(),
            offset: usize::from(field & ipv4::OFFSET_MASK) * FRAGMENT_UNIT,
            more: field & ipv4::MORE_FRAGMENTS != 0,
        };
        let ip = Self {
            source: get_ipv4(fixed, ipv4::SOURCE_AT),
            destination: get_ipv4(fixed, ipv4::DESTINATION_AT),
            protocol: fixed[ipv4::PROTOCOL_AT],
            hop_limit: fixed[ipv4::TTL_AT],
            class: fixed[ipv4::TYPE_OF_SERVICE_AT].into(),
            fragment: (fragment.more || fragment.offset > 0).then_some(fragment),
            payload,
        };
        Ok((ip, packet))
    }

    fn parse_v6(bytes: &'a [u8]) -> Result<Packet<'a>, Dropped> {
        let fixed = bytes.first_chunk::<{ ipv6::HEADER_LEN }>().ok_or(Malformed)?;
        let payload_len = usize::from(get16(fixed, ipv6::PAYLOAD_LEN_AT));
        let packet = bytes.get(..ipv6::HEADER_LEN + payload_len).ok_or(Malformed)?;
        let source = Ipv6Addr::from(get(fixed, ipv6::SOURCE_AT));
        let destination = Ipv6Addr::from(get(fixed, ipv6::DESTINATION_AT));
        // In a `FlowKey`, an IPv4-mapped address would pass for an IPv4 client's.
        if source.to_ipv4_mapped().is_some() || destination.to_ipv4_mapped().is_some() {
            return Err(Malformed);
        }
        let mut protocol = fixed[ipv6::NEXT_HEADER_AT];
        let mut payload = &packet[ipv6::HEADER_LEN..];
        let mut fragment = None;
        // What follows a fragment header cannot be parsed until the packet is whole.
        while ipv6::is_extension(protocol) && fragment.is_none() {
            let extension = payload.first_chunk().ok_or(Malformed)?;
            if protocol == ipv6::FRAGMENT {
                let field = get16(extension, ipv6::FRAGMENT_OFFSET_AT);
                fragment = Some(Fragment {
                    id: get32(extension, ipv6::FRAGMENT_ID_AT),
                    offset: (field & ipv6::OFFSET_MASK).into(),
                    more: field & ipv6::MORE_FRAGMENTS != 0,
                });
            }
            payload = payload.get(ipv6::extension_len(protocol, extension)..).ok_or(Malformed)?;
            protocol = extension[0];
        }
        let ip = Self {
            source: source.into(),
            destination: destination.into(),
            protocol,
            hop_limit: fixed[ipv6::HOP_LIMIT_AT],
            class: get32(fixed, 0) & ipv6::CLASS_AND_LABEL_MASK,
            fragment,
            payload,
        };
        Ok((ip, packet))
    }

    /// Builds a header for this packet, without options. `id` is the identification of an IPv4
    /// packet that is not a fragment; any other packet ignores it.
    pub fn header(&self, id: u16) -> Bytes<MAX_HEADER_LEN> {
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                self.header_v4(source, destination, id)
            }
            _ => self.header_v6(),
        }
    }

    fn header_v4(&self, source: Ipv4Addr, destination: Ipv4Addr, id: u16) -> Bytes<MAX_HEADER_LEN> {
        let mut start = [0; ipv4::SOURCE_AT];
        start[0] = ipv4::PLAIN_START;
        start[ipv4::TYPE_OF_SERVICE_AT] = self.class as u8;
        start[ipv4::TTL_AT] = self.hop_limit;
        start[ipv4::PROTOCOL_AT] = self.protocol;
        let mut header = Bytes::of(&[&start, &source.octets(), &destination.octets()]);
        let total_len = (self.payload.len() as u16).saturating_add(ipv4::HEADER_LEN as u16);
        header.put16(ipv4::TOTAL_LEN_AT, total_len);
        match self.fragment {
            Some(Fragment { id, offset, more }) => {
                let flag = if more { ipv4::MORE_FRAGMENTS } else { 0 };
                header.put16(ipv4::ID_AT, id as u16);
                header.put16(ipv4::FRAGMENT_AT, (offset / FRAGMENT_UNIT) as u16 | flag);
            }
            None => header.put16(ipv4::ID_AT, id),
        }
        header.put16(ipv4::CHECKSUM_AT, checksum(sum(0, &header)));
        header
    }

    fn header_v6(&self) -> Bytes<MAX_HEADER_LEN> {
        let next_header = if self.fragment.is_some() { ipv6::FRAGMENT } else { self.protocol };
        let mut header = Bytes::of(&[
            &(ipv6::VERSION | self.class).to_be_bytes(),
            &[0, 0, next_header, self.hop_limit],
            &FlowKey::octets(self.source),
            &FlowKey::octets(self.destination),
        ]);
        if let Some(Fragment { id, offset, more }) = self.fragment {
            let flag = if more { ipv6::MORE_FRAGMENTS } else { 0 };
            header.add(&[self.protocol, 0]);
            header.add(&(offset as u16 | flag).to_be_bytes());
            header.add(&id.to_be_bytes());
        }
        let extensions_len = (header.len() - ipv6::HEADER_LEN) as u16;
        header.put16(
            ipv6::PAYLOAD_LEN_AT,
            (self.payload.len() as u16).saturating_add(extensions_len),
        );
        header
    }

    /// The sum of the pseudo-header, which the checksums of TCP, UDP and ICMPv6 cover.
    pub fn pseudo_sum(&self) -> u32 {
        let add = |start, address| match address {
            IpAddr::V4(address) => sum(start, &address.octets()),
            IpAddr::V6(address) => sum(start, &address.octets()),
        };
        let start = u32::from(self.protocol) + self.payload.len() as u32;
        add(add(start, self.source), self.destination)
    }

    /// The transport checksum of the payload as it is. That is 0 if its checksum field is right.
    pub fn payload_checksum(&self) -> u16 {
        let start = if self.protocol == ICMP { 0 } else { self.pseudo_sum() };
        checksum(sum(start, self.payload))
    }

    /// Whether the transport checksum is right. UDP may leave it out, but only over IPv4.
    pub fn has_good_checksum(&self) -> bool {
        let is_left_out = self.protocol == UDP
            && self.payload.get(udp::CHECKSUM_AT..udp::HEADER_LEN) == Some(&[0, 0]);
        if is_left_out { self.source.is_ipv4() } else { self.payload_checksum() == 0 }
    }

    /// For an ICMP error: parses the packet that it quotes, if a service can have sent that packet.
    ///
    /// The gateway sends no options or extension headers, so a quote that has any is refused.
    fn error_about_own_packet(&self) -> Option<Transport> {
        let quote = self.payload.get(icmp::HEADER_LEN..)?;
        let quoted = if self.source.is_ipv4() {
            let (header, payload) = quote.split_first_chunk::<{ ipv4::HEADER_LEN }>()?;
            let is_later_fragment = get16(header, ipv4::FRAGMENT_AT) & ipv4::OFFSET_MASK != 0;
            if header[0] != ipv4::PLAIN_START || is_later_fragment {
                return None;
            }
            Ip::of_quoted_v4(header, payload)
        } else {
            let (header, payload) = quote.split_first_chunk()?;
            Ip::of_quoted_v6(header, payload)
        };
        let ports = quoted.payload.first_chunk::<TRANSPORT_START_LEN>()?;
        if !self.may_be_error_about(&quoted) || !matches!(quoted.protocol, TCP | UDP) {
            return None;
        }
        Some(Transport::Error {
            client: quoted.destination,
            protocol: quoted.protocol,
            source: get16(ports, SOURCE_PORT_AT),
            destination: get16(ports, DESTINATION_PORT_AT),
        })
    }

    /// Reads the addresses and the protocol of a quoted header. A quote is cut short, so its length
    /// and checksum are not checked.
    pub(super) fn of_quoted_v4(header: &[u8; ipv4::HEADER_LEN], payload: &'a [u8]) -> Self {
        let source = get_ipv4(header, ipv4::SOURCE_AT);
        let destination = get_ipv4(header, ipv4::DESTINATION_AT);
        Self::new(source, destination, header[ipv4::PROTOCOL_AT], payload)
    }

    /// As `of_quoted_v4`. Extension headers are left in the payload.
    pub(super) fn of_quoted_v6(header: &[u8; ipv6::HEADER_LEN], payload: &'a [u8]) -> Self {
        let source = get_ipv6(header, ipv6::SOURCE_AT);
        let destination = get_ipv6(header, ipv6::DESTINATION_AT);
        Self::new(source, destination, header[ipv6::NEXT_HEADER_AT], payload)
    }

    /// Whether this ICMP error is addressed to the sender of the packet that it quotes, and that
    /// packet's destination is not an IPv4-mapped address, which would pass for an IPv4 one.
    pub(super) fn may_be_error_about(&self, quoted: &Ip) -> bool {
        quoted.source == self.destination && quoted.destination.to_canonical() == quoted.destination
    }

    /// Parses the transport header. Fails with `Unclaimed` for a protocol or an ICMP message that
    /// no service takes.
    pub fn transport(&self) -> Result<Transport, Dropped> {
        let header = self.payload.first_chunk::<TRANSPORT_START_LEN>().ok_or(Malformed)?;
        let icmp_type = header[0];
        let echo_id = get16(header, icmp::ECHO_ID_AT);
        match self.protocol {
            UDP if usize::from(get16(header, udp::LEN_AT)) != self.payload.len() => Err(Malformed),
            UDP => Ok(Transport::Udp {
                source: get16(header, SOURCE_PORT_AT),
                destination: get16(header, DESTINATION_PORT_AT),
            }),
            TCP => Tcp::parse(self.payload).map(Transport::Tcp),
            ICMP if self.source.is_ipv4() => match icmp_type {
                icmp::ECHO_REQUEST => Ok(Transport::EchoRequest(echo_id)),
                icmp::ECHO_REPLY => Ok(Transport::EchoReply(echo_id)),
                _ if icmp::is_error(icmp_type) => self.error_about_own_packet().ok_or(Unclaimed),
                _ => Err(Unclaimed),
            },
            ICMP6 if self.source.is_ipv6() => match icmp_type {
                icmp6::ECHO_REQUEST => Ok(Transport::EchoRequest(echo_id)),
                icmp6::ECHO_REPLY => Ok(Transport::EchoReply(echo_id)),
                _ if icmp6::is_error(icmp_type) => self.error_about_own_packet().ok_or(Unclaimed),
                _ => Err(Unclaimed),
            },
            _ => Err(Unclaimed),
        }
    }
}
