//! Traffic that ends on this host: packets for a service's address, and the replies to them.

use super::{Ingress, Links};
use crate::port::Frame;
use crate::wire::ethernet::{self, Ethernet};
use crate::wire::ip::{Ip, Packet, Transport};
use crate::wire::reassembly::Reassembly;
use crate::wire::tcp::{self, Tcp};
use crate::wire::{ARP, ICMP, TCP, UDP, neighbour};
use crate::{Arrival, Claim, Dropped, FlowKey, Route, Sent};
use mma::abi::REPLY;
use std::net::{IpAddr, Ipv4Addr};

/// What a packet for a service says of its flow.
struct Classified {
    client: IpAddr,
    /// The protocol as a `Claim` (what a chain listens on) has it, so a ping of either IP version
    /// has `ICMP`.
    protocol: u8,
    client_port: u16,
    service_port: u16,
    /// These two are as in `Arrival`.
    role: u8,
    sequence: u32,
}

impl Classified {
    fn of(ip: &Ip) -> Result<Self, Dropped> {
        let transport = ip.transport()?;
        // Fragments were reassembled before this. The result is a fragment again only if a second
        // fragment header was nested inside the first.
        if ip.fragment.is_some() {
            return Err(Dropped::Fragment);
        }
        match transport {
            Transport::Udp { source, destination } => {
                Ok(Self::opening(ip.source, UDP, source, destination))
            }
            Transport::Tcp(segment) => Ok(Self::of_tcp(ip.source, &segment)),
            // The ports are those of the quoted packet, which went from the service to the client.
            Transport::Error { client, protocol, source, destination } => Ok(Self {
                role: Arrival::REPORTS_ERROR,
                ..Self::opening(client, protocol, destination, source)
            }),
            Transport::EchoRequest(id) => Ok(Self::opening(ip.source, ICMP, id, 0)),
            Transport::EchoReply(_) => Err(Dropped::Unclaimed),
        }
    }

    fn opening(client: IpAddr, protocol: u8, client_port: u16, service_port: u16) -> Self {
        Self { client, protocol, client_port, service_port, role: Arrival::OPENS, sequence: 0 }
    }

    fn of_tcp(client: IpAddr, segment: &Tcp) -> Self {
        let flow = Self::opening(client, TCP, segment.source, segment.destination);
        let flags = segment.flags & (tcp::SYN | tcp::ACK | tcp::RST | tcp::FIN);
        if flags == tcp::SYN {
            Self { sequence: segment.next, ..flow }
        } else if flags & (tcp::ACK | tcp::RST) == tcp::ACK {
            Self { role: Arrival::CONTINUES, sequence: segment.acknowledged, ..flow }
        } else {
            Self { role: Arrival::REPORTS_ERROR, ..flow }
        }
    }
}

impl Ingress<'_> {
    /// The route from the clients' link back to the frame's sender.
    fn route_back(&self, link: &Ethernet) -> Route {
        let own = self.links.clients.link();
        let mut route = Route { mtu: own.mtu as u32, ..link.route };
        route.macs[usize::from(REPLY)].source = own.mac.unwrap_or(link.destination);
        route
    }

    /// Answers an ARP request or a neighbour solicitation for a service's address. Returns whether
    /// the frame was one.
    pub(super) fn answer_neighbour(
        &self,
        link: &Ethernet,
        ip: Option<&Ip>,
    ) -> Result<bool, Dropped> {
        let port = &self.links.clients;
        let Some(mac) = port.link().mac else { return Ok(false) };
        let is_ours = |address| self.links.claims.addresses.contains(&address);
        let send = |answer: &[u8], multicast_to: Option<[u8; 6]>| {
            let mut route = self.route_back(link);
            if let Some(group) = multicast_to {
                route.macs[usize::from(REPLY)].destination = group;
            }
            port.send(&[&ethernet::header(&route, REPLY, link.kind), answer])
        };
        if let Some(ip) = ip
            && let Some(advertisement) = neighbour::answer_solicitation(ip, mac, is_ours)
        {
            send(&advertisement.packet, advertisement.multicast_to)?;
            return Ok(true);
        }
        if link.kind == ARP
            && let Some(reply) = neighbour::answer_arp(link.payload, mac, is_ours)
        {
            send(&reply, None)?;
            return Ok(true);
        }
        Ok(false)
    }

    /// Checks a packet for a service's address, reassembles it if need be, and passes it to the
    /// sink.
    pub(super) fn take_for_endpoint<'a>(
        &mut self,
        frame: &Frame,
        link: &Ethernet,
        (mut ip, mut bytes): Packet<'a>,
        reassembly: &'a mut Reassembly,
    ) -> Result<(), Dropped> {
        // An offload such as GRO may have joined several packets into this frame. Joined TCP
        // segments can be taken as one long segment. Joined datagrams cannot.
        if frame.segmentation.is_some_and(|segmentation| segmentation.protocol != TCP) {
            return Err(Dropped::TooLarge);
        }
        // A reply to such a source would reach many hosts, or none.
        if ip.source.is_multicast()
            || ip.source.is_unspecified()
            || ip.source == Ipv4Addr::BROADCAST
        {
            return Err(Dropped::Malformed);
        }
        let is_verified = frame.checksum_is_verified && ip.fragment.is_none();
        if let Some(fragment) = ip.fragment {
            let Some(whole) = reassembly.add(&ip, fragment, link.vlans, self.now_ns)? else {
                return Ok(());
            };
            (ip, bytes) = Ip::parse(whole)?;
        }
        let Classified { client, protocol, client_port, service_port, role, sequence } =
            Classified::of(&ip)?;
        let claim = Claim { address: ip.destination, protocol, port: service_port };
        let chain = self.links.claims.chains.get(&claim).copied().unwrap_or(Arrival::UNCLAIMED);
        if !is_verified && !ip.has_good_checksum() {
            return Err(Dropped::Checksum);
        }
        // Unlike a claim, a flow's key tells ICMP from ICMPv6.
        let flow_protocol = if protocol == ICMP { ip.protocol } else { protocol };
        let key = FlowKey {
            client: FlowKey::octets(client),
            service: FlowKey::octets(ip.destination),
            client_port,
            service_port,
            vlans: link.vlans,
            protocol: flow_protocol.into(),
        };
        let mut arrival =
            Arrival { sequence, ..Arrival::new(chain, key, self.route_back(link), role) };
        if self.sink.take(&mut arrival, bytes) { Ok(()) } else { Err(Dropped::Unclaimed) }
    }
}

impl Links {
    /// Sends a guest's packet to its client. Fails with `Forged` unless it is a reply on this flow.
    ///
    /// The gateway builds a new IP header, so a guest's options, such as a source route, never
    /// leave.
    pub(super) fn send_reply(&self, key: &FlowKey, route: &Route, ip: Ip) -> Result<Sent, Dropped> {
        let mut sent = Sent::default();
        let (service_port, client_port) = match ip.transport() {
            Ok(Transport::Udp { source, destination }) => (source, destination),
            Ok(Transport::Tcp(segment)) => {
                sent.next_sequence = Some(segment.next);
                (segment.source, segment.destination)
            }
            Ok(Transport::EchoReply(id)) => (0, id),
            _ => return Err(Dropped::Forged),
        };
        let is_on_flow = ip.source == key.service_address()
            && ip.destination == key.client_address()
            && u16::from(ip.protocol) == key.protocol
            && service_port == key.service_port
            && client_port == key.client_port
            && ip.fragment.is_none();
        if !is_on_flow {
            return Err(Dropped::Forged);
        }
        self.transmit(route, REPLY, Ip { class: 0, ..ip }, self.clients.link().mtu)?;
        Ok(sent)
    }
}
