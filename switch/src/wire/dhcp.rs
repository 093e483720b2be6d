//! As much of DHCP (RFC 2131) and DHCPv6 (RFC 8415) as it takes to pair an answer with its request.
//! The packet gateway's `dhcp_requests` does that pairing, and says why it is needed.

use super::ip::Ip;
use super::layout::{DESTINATION_PORT_AT, SOURCE_PORT_AT, udp};
use super::{UDP, get, get_ipv4, get16};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr};

/// UDP ports. A relay agent uses the server's.
const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;
const CLIENT6_PORT: u16 = 546;
const SERVER6_PORT: u16 = 547;

/// The length of a DHCP message's fixed part, and the offsets of its fields, by the RFC's names.
const FIXED_LEN: usize = 236;
const XID: usize = 4;
const CIADDR: usize = 12;
const YIADDR: usize = 16;
const GIADDR: usize = 24;
const CHADDR: usize = 28;

/// A DHCP message's first byte.
const BOOTREQUEST: u8 = 1;
const BOOTREPLY: u8 = 2;

/// DHCPv6 message types.
const ADVERTISE: u8 = 2;
const REPLY: u8 = 7;
const RELAY_FORWARD: u8 = 12;
const RELAY_REPLY: u8 = 13;

/// An address and a UDP port.
#[derive(Clone, Copy, Hash, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub port: u16,
}

/// The fields that a server copies from a request into its answer.
#[derive(Clone, Copy, Hash, PartialEq, Serialize, Deserialize)]
pub enum Transaction {
    V4 { id: [u8; 4], hardware_address: [u8; 6] },
    V6 { id: [u8; 3] },
    Relayed6 { link_and_peer_addresses: [u8; 32] },
}

/// A message from a client or a relay agent to a server.
pub struct Request {
    pub transaction: Transaction,
    /// Where the server will send its answer. The address is 0.0.0.0 for a client that has none
    /// yet.
    pub answer_to: Endpoint,
    /// The request's destination, which may be a broadcast or multicast address.
    pub sent_to: IpAddr,
    /// Whether an answer from `sent_to` would be on the request's own flow.
    pub is_round_trip: bool,
}

/// A message from a server to a client or a relay agent.
pub struct Answer {
    pub transaction: Transaction,
    pub source: IpAddr,
    pub destination: Endpoint,
    /// The address that a DHCP server is giving out.
    pub offered: Option<IpAddr>,
}

struct Datagram<'a> {
    source_port: u16,
    destination_port: u16,
    data: &'a [u8],
}

impl<'a> Datagram<'a> {
    /// Returns `None` unless the packet is a whole UDP datagram.
    #[inline]
    fn of(ip: &Ip<'a>) -> Option<Self> {
        if ip.protocol != UDP || ip.fragment.is_some() {
            return None;
        }
        let (header, data) = ip.payload.split_first_chunk::<{ udp::HEADER_LEN }>()?;
        Some(Self {
            source_port: get16(header, SOURCE_PORT_AT),
            destination_port: get16(header, DESTINATION_PORT_AT),
            data,
        })
    }
}

/// Reads an address field of a DHCP message. 0.0.0.0 means that the field is not set.
fn address(message: &[u8; FIXED_LEN], at: usize) -> Option<IpAddr> {
    let address = get_ipv4(message, at);
    (!address.is_unspecified()).then_some(address)
}

impl Transaction {
    fn of_v4(message: &[u8; FIXED_LEN]) -> Self {
        Self::V4 { id: get(message, XID), hardware_address: get(message, CHADDR) }
    }

    /// The id follows the message's type.
    fn of_v6(message: &[u8]) -> Option<Self> {
        Some(Self::V6 { id: get(message.first_chunk::<4>()?, 1) })
    }

    /// The two addresses follow the message's type and its hop count.
    fn of_relayed(message: &[u8]) -> Option<Self> {
        Some(Self::Relayed6 { link_and_peer_addresses: get(message.first_chunk::<34>()?, 2) })
    }
}

impl Request {
    #[inline]
    pub fn parse(ip: &Ip) -> Option<Self> {
        let Datagram { source_port, destination_port, data } = Datagram::of(ip)?;
        let sender_at = |port| Endpoint { address: ip.source, port };
        let (transaction, answer_to) = match (destination_port, ip.source, *data.first()?) {
            (SERVER_PORT, IpAddr::V4(_), BOOTREQUEST) => {
                let message = data.first_chunk()?;
                let client = address(message, CIADDR).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
                let answer_to = match address(message, GIADDR) {
                    Some(relay) => Endpoint { address: relay, port: SERVER_PORT },
                    None => Endpoint { address: client, port: CLIENT_PORT },
                };
                (Transaction::of_v4(message), answer_to)
            }
            (SERVER6_PORT, IpAddr::V6(_), ADVERTISE | REPLY | RELAY_REPLY) => return None,
            (SERVER6_PORT, IpAddr::V6(_), RELAY_FORWARD) => {
                (Transaction::of_relayed(data)?, sender_at(SERVER6_PORT))
            }
            (SERVER6_PORT, IpAddr::V6(_), _) => {
                (Transaction::of_v6(data)?, sender_at(CLIENT6_PORT))
            }
            _ => return None,
        };
        let is_round_trip = answer_to == sender_at(source_port);
        Some(Self { transaction, answer_to, sent_to: ip.destination, is_round_trip })
    }
}

impl Answer {
    #[inline]
    pub fn parse(ip: &Ip) -> Option<Self> {
        let Datagram { source_port, destination_port, data } = Datagram::of(ip)?;
        let (transaction, offered) = match (destination_port, ip.source, *data.first()?) {
            (CLIENT_PORT | SERVER_PORT, IpAddr::V4(_), BOOTREPLY) if source_port == SERVER_PORT => {
                let message = data.first_chunk()?;
                (Transaction::of_v4(message), address(message, YIADDR))
            }
            (CLIENT6_PORT, IpAddr::V6(_), ADVERTISE | REPLY) => (Transaction::of_v6(data)?, None),
            (SERVER6_PORT, IpAddr::V6(_), RELAY_REPLY) => (Transaction::of_relayed(data)?, None),
            _ => return None,
        };
        let destination = Endpoint { address: ip.destination, port: destination_port };
        Some(Self { transaction, source: ip.source, destination, offered })
    }
}
