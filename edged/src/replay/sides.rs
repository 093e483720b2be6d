//! Works out which side of a middlebox a captured frame came from: the clients' link or the uplink.
//!
//! A frame comes in on the side of its source. If the clients' prefixes are known, they give each
//! address its side. Otherwise the sides are guessed as the capture goes on: whoever speaks first
//! is a client, and whoever talks to a known address is on the other side from it.
//!
//! Both of a frame's addresses may be on one side, as in a capture of loopback. Then whoever began
//! the conversation is the client, unless the addresses differ and were both guessed to be on the
//! uplink.

use ipnet::IpNet;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use switch::wire::ip::{Ip, Transport};
use switch::wire::{dhcp, ethernet::Ethernet, tcp};

/// Each side's value is the index of its link in the worker's gateway.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Clients = 0,
    Uplink = 1,
}

impl Side {
    fn opposite(self) -> Self {
        match self {
            Self::Clients => Self::Uplink,
            Self::Uplink => Self::Clients,
        }
    }
}

/// One direction of a TCP or UDP conversation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Direction {
    from: SocketAddr,
    to: SocketAddr,
}

impl Direction {
    pub(super) fn new(ip: &Ip, source_port: u16, destination_port: u16) -> Self {
        Self {
            from: SocketAddr::new(ip.source, source_port),
            to: SocketAddr::new(ip.destination, destination_port),
        }
    }

    pub(super) fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }
}

/// The sides that a packet's two addresses are on.
struct AddressSides {
    source: Side,
    destination: Side,
}

pub(super) struct Sides {
    /// The prefixes of the clients' addresses. Empty if they are not known.
    pub clients: Vec<IpNet>,
    /// The side that was guessed for each address so far. Used only while `clients` is empty.
    guessed: HashMap<IpAddr, Side>,
    /// The sender's side, for conversations whose two addresses are on one side, as on loopback.
    conversations: HashMap<Direction, Side>,
}

/// The side of a sender about which nothing is known. It is a client, unless its packet is plainly
/// an answer: a SYN-ACK, or a DHCP server's.
fn first_guess(ip: &Ip) -> Side {
    const SYN_ACK: u8 = tcp::SYN | tcp::ACK;
    let is_syn_ack =
        matches!(ip.transport(), Ok(Transport::Tcp(segment)) if segment.flags & SYN_ACK == SYN_ACK);
    if is_syn_ack || dhcp::Answer::parse(ip).is_some() { Side::Uplink } else { Side::Clients }
}

impl Sides {
    pub(super) fn new(clients: Vec<IpNet>) -> Self {
        Self { clients, guessed: HashMap::new(), conversations: HashMap::new() }
    }

    /// Whether any address's side was a guess.
    pub(super) fn has_guessed(&self) -> bool {
        !self.guessed.is_empty()
    }

    /// The side from which the frame comes. A frame that is not IP counts as a client's.
    pub(super) fn of_frame(&mut self, frame: &[u8]) -> Side {
        // `None`: no VLAN tag was taken out of the frame's bytes.
        let Ok(Some((ip, _))) = Ethernet::parse(frame, None).and_then(|link| link.ip()) else {
            return Side::Clients;
        };
        let AddressSides { source, destination } = if self.clients.is_empty() {
            self.guess_source_and_destination(&ip)
        } else {
            AddressSides {
                source: self.by_prefix(ip.source),
                destination: self.by_prefix(ip.destination),
            }
        };
        if source != destination {
            return source;
        }
        // Two addresses that were both guessed to be on the uplink stay there. An address that
        // talks to itself, as on loopback, plays both roles, so the conversation has to decide.
        if source == Side::Uplink && self.clients.is_empty() && ip.source != ip.destination {
            return Side::Uplink;
        }
        self.by_conversation(&ip)
    }

    fn by_prefix(&self, address: IpAddr) -> Side {
        let is_client = self.clients.iter().any(|prefix| prefix.contains(&address));
        if is_client { Side::Clients } else { Side::Uplink }
    }

    fn guess_source_and_destination(&mut self, ip: &Ip) -> AddressSides {
        let guess = match self.guessed.get(&ip.destination) {
            Some(destination) => destination.opposite(),
            None => first_guess(ip),
        };
        let source = *self.guessed.entry(ip.source).or_insert(guess);
        // Both sides may send to a multicast or broadcast address, so no side is recorded for it.
        // For this frame it counts as opposite the source, so that the source's side decides.
        if ip.destination.is_multicast() || ip.destination == Ipv4Addr::BROADCAST {
            return AddressSides { source, destination: source.opposite() };
        }
        let destination = *self.guessed.entry(ip.destination).or_insert(source.opposite());
        AddressSides { source, destination }
    }

    /// The sender's side when the addresses do not tell: whoever began the conversation is the
    /// client.
    fn by_conversation(&mut self, ip: &Ip) -> Side {
        let direction = match ip.transport() {
            Ok(Transport::Udp { source, destination }) => Direction::new(ip, source, destination),
            Ok(Transport::Tcp(segment)) => Direction::new(ip, segment.source, segment.destination),
            Ok(Transport::EchoReply(_)) => return Side::Uplink,
            _ => return Side::Clients,
        };
        let side = *self.conversations.entry(direction).or_insert(first_guess(ip));
        self.conversations.entry(direction.reversed()).or_insert(side.opposite());
        side
    }
}
