//! As much of DHCP (RFC 2131) and DHCPv6 (RFC 8415) as it takes to pair an answer with its request.

use super::ip::Ip;
use super::{UDP, get, get16};
use std::net::{IpAddr, Ipv4Addr};

/// UDP ports. A relay agent uses the server's.
const SERVER: u16 = 67;
const CLIENT: u16 = 68;
const CLIENT6: u16 = 546;
const SERVER6: u16 = 547;

/// The fixed part of a DHCP message, and where its fields start.
const FIXED: usize = 236;
const XID: usize = 4;
const CIADDR: usize = 12;
const YIADDR: usize = 16;
const GIADDR: usize = 24;
const CHADDR: usize = 28;
const BOOTREQUEST: u8 = 1;
const BOOTREPLY: u8 = 2;

/// DHCPv6 message types.
const ADVERTISE: u8 = 2;
const REPLY: u8 = 7;
const RELAY_FORWARD: u8 = 12;
const RELAY_REPLY: u8 = 13;

/// The fields that a server copies from a request into its answer.
#[derive(Clone, Copy, Hash, PartialEq)]
pub enum Transaction {
    V4 { id: [u8; 4], hardware_address: [u8; 6] },
    V6 { id: [u8; 3] },
    Relayed6 { link_and_peer_addresses: [u8; 32] },
}

pub struct Request {
    pub transaction: Transaction,
    /// Where the answer is due. The address is 0.0.0.0 for a client that has none yet.
    pub answer_to: (IpAddr, u16),
    pub sent_to: IpAddr,
    /// Whether an answer from `sent_to` would be on the request's own flow.
    pub is_round_trip: bool,
}

pub struct Answer {
    pub transaction: Transaction,
    pub source: IpAddr,
    pub destination: (IpAddr, u16),
    /// The address that a DHCP server is giving out.
    pub offered: Option<IpAddr>,
}

/// The ports and the data of a whole UDP datagram.
#[inline]
fn datagram<'a>(ip: &Ip<'a>) -> Option<(u16, u16, &'a [u8])> {
    if ip.protocol != UDP || ip.fragment.is_some() {
        return None;
    }
    let (header, data) = ip.payload.split_first_chunk::<8>()?;
    Some((get16(header, 0), get16(header, 2), data))
}

fn address(message: &[u8; FIXED], at: usize) -> Option<IpAddr> {
    Some(Ipv4Addr::from(get::<4, _>(message, at)).into()).filter(|it: &IpAddr| !it.is_unspecified())
}

impl Transaction {
    fn of_v4(message: &[u8; FIXED]) -> Self {
        Self::V4 { id: get(message, XID), hardware_address: get(message, CHADDR) }
    }

    fn of_v6(message: &[u8]) -> Option<Self> {
        Some(Self::V6 { id: get(message.first_chunk::<4>()?, 1) })
    }

    fn of_relayed(message: &[u8]) -> Option<Self> {
        Some(Self::Relayed6 { link_and_peer_addresses: get(message.first_chunk::<34>()?, 2) })
    }
}

impl Request {
    #[inline]
    pub fn parse(ip: &Ip) -> Option<Self> {
        let (source_port, port, data) = datagram(ip)?;
        let (transaction, answer_to) = match (port, ip.source, *data.first()?) {
            (SERVER, IpAddr::V4(_), BOOTREQUEST) => {
                let message = data.first_chunk()?;
                let answer_to = match (address(message, GIADDR), address(message, CIADDR)) {
                    (Some(relay), _) => (relay, SERVER),
                    (None, own) => (own.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), CLIENT),
                };
                (Transaction::of_v4(message), answer_to)
            }
            (SERVER6, IpAddr::V6(_), ADVERTISE | REPLY | RELAY_REPLY) => return None,
            (SERVER6, IpAddr::V6(_), RELAY_FORWARD) => {
                (Transaction::of_relayed(data)?, (ip.source, SERVER6))
            }
            (SERVER6, IpAddr::V6(_), _) => (Transaction::of_v6(data)?, (ip.source, CLIENT6)),
            _ => return None,
        };
        let is_round_trip = answer_to == (ip.source, source_port);
        Some(Self { transaction, answer_to, sent_to: ip.destination, is_round_trip })
    }
}

impl Answer {
    #[inline]
    pub fn parse(ip: &Ip) -> Option<Self> {
        let (source_port, port, data) = datagram(ip)?;
        let (transaction, offered) = match (port, ip.source, *data.first()?) {
            (CLIENT | SERVER, IpAddr::V4(_), BOOTREPLY) if source_port == SERVER => {
                let message = data.first_chunk()?;
                (Transaction::of_v4(message), address(message, YIADDR))
            }
            (CLIENT6, IpAddr::V6(_), ADVERTISE | REPLY) => (Transaction::of_v6(data)?, None),
            (SERVER6, IpAddr::V6(_), RELAY_REPLY) => (Transaction::of_relayed(data)?, None),
            _ => return None,
        };
        Some(Self { transaction, source: ip.source, destination: (ip.destination, port), offered })
    }
}
