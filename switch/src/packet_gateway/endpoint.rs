//! Traffic that ends here: packets for a service's address, and their replies.

use super::{Ingress, Links};
use crate::port::Frame;
use crate::wire::ethernet::{self, Ethernet};
use crate::wire::ip::{Ip, Transport};
use crate::wire::reassembly::Reassembly;
use crate::wire::{ARP, ICMP, TCP, UDP, neighbour, tcp};
use crate::{Arrival, Claim, Dropped, FlowKey, Route, Sent};
use mma::abi::REPLY;
use std::net::Ipv4Addr;

impl Ingress<'_> {
    /// From the port, back to the frame's sender.
    fn route_back(&self, link: &Ethernet) -> Route {
        let own = self.links.clients.link();
        let mut route = Route { mtu: own.mtu as u32, ..link.route };
        route.macs[usize::from(REPLY)][6..].copy_from_slice(&own.mac.unwrap_or(link.destination));
        route
    }

    /// Returns whether the frame asked for the link address of a service.
    pub(super) fn answer_neighbour(
        &self,
        link: &Ethernet,
        ip: Option<&Ip>,
    ) -> Result<bool, Dropped> {
        let port = &self.links.clients;
        let Some(mac) = port.link().mac else { return Ok(false) };
        let is_ours = |address| self.links.claims.addresses.contains(&address);
        let send = |answer: &[u8], to: Option<[u8; 6]>| {
            let mut route = self.route_back(link);
            to.inspect(|to| route.macs[usize::from(REPLY)][..6].copy_from_slice(to));
            port.send(&[&ethernet::header(&route, REPLY, link.kind), answer]).map(|()| true)
        };
        let sent = match ip {
            Some(ip) => neighbour::answer_solicitation(ip, mac, is_ours)
                .map(|(answer, to)| send(&answer, to)),
            None if link.kind == ARP => {
                neighbour::answer_arp(link.payload, mac, is_ours).map(|answer| send(&answer, None))
            }
            None => None,
        };
        sent.unwrap_or(Ok(false))
    }

    pub(super) fn for_endpoint<'a>(
        &mut self,
        frame: &Frame,
        link: &Ethernet,
        (mut ip, mut packet): (Ip<'a>, &'a [u8]),
        reassembly: &'a mut Reassembly,
    ) -> Result<(), Dropped> {
        // A run of TCP segments is simply a long segment.
        if frame.segments.is_some_and(|(protocol, _)| protocol != TCP) {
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
            (ip, packet) = Ip::parse(whole)?;
        }
        let (mut role, mut sequence, mut client) = (Arrival::OPENS, 0, ip.source);
        let (protocol, client_port, service_port) = match ip.transport()? {
            _ if ip.fragment.is_some() => return Err(Dropped::Fragment),
            Transport::Udp { source, destination } => (UDP, source, destination),
            Transport::Tcp(segment) => {
                (role, sequence) = match segment.flags & (tcp::SYN | tcp::ACK | tcp::RST | tcp::FIN)
                {
                    tcp::SYN => (Arrival::OPENS, segment.next),
                    flags if flags & (tcp::ACK | tcp::RST) == tcp::ACK => {
                        (Arrival::CONTINUES, segment.acknowledged)
                    }
                    _ => (Arrival::COMPLAINS, 0),
                };
                (TCP, segment.source, segment.destination)
            }
            Transport::Error { client: concerned, protocol, source, destination } => {
                (role, client) = (Arrival::COMPLAINS, concerned);
                (protocol, destination, source)
            }
            Transport::EchoRequest(id) => (ICMP, id, 0),
            Transport::EchoReply(_) => return Err(Dropped::Unclaimed),
        };
        let claim = Claim { address: ip.destination, protocol, port: service_port };
        let chain = self.links.claims.chains.get(&claim).map_or(Arrival::UNCLAIMED, |&chain| chain);
        if !is_verified && !ip.has_good_checksum() {
            return Err(Dropped::Checksum);
        }
        let (client, service) = (FlowKey::octets(client), FlowKey::octets(ip.destination));
        let key = FlowKey {
            client,
            service,
            client_port,
            service_port,
            vlans: link.vlans,
            protocol: if protocol == ICMP { ip.protocol } else { protocol }.into(),
        };
        let mut arrival =
            Arrival { sequence, ..Arrival::new(chain, key, self.route_back(link), role) };
        if self.sink.take(&mut arrival, packet) { Ok(()) } else { Err(Dropped::Unclaimed) }
    }
}

impl Links {
    /// The IP header that leaves is the gateway's own, so options such as a source route never do.
    pub(super) fn reply(&self, key: &FlowKey, route: &Route, ip: Ip) -> Result<Sent, Dropped> {
        let (ports, next) = match ip.transport() {
            Ok(Transport::Udp { source, destination }) => ((source, destination), None),
            Ok(Transport::Tcp(segment)) => {
                ((segment.source, segment.destination), Some(segment.next))
            }
            Ok(Transport::EchoReply(id)) => ((0, id), None),
            _ => return Err(Dropped::Forged),
        };
        let is_own = (ip.source, ip.destination) == (key.service_address(), key.client_address())
            && (u16::from(ip.protocol), ports)
                == (key.protocol, (key.service_port, key.client_port))
            && ip.fragment.is_none();
        if !is_own {
            return Err(Dropped::Forged);
        }
        self.transmit(route, REPLY, Ip { class: 0, ..ip }, self.clients.link().mtu)?;
        Ok(Sent { next, flags: 0 })
    }
}
