//! Traffic that passes between the clients' link and the uplink, which leads to the rest of the
//! network. Each packet is offered to the middlebox chains, and forwarded as it is if none takes
//! it.

use super::{Ingress, Links};
use crate::flow_key::Vlans;
use crate::port::Frame;
use crate::wire::ethernet::{self, Ethernet};
use crate::wire::ip::{Fragment, Ip, Packet};
use crate::wire::reassembly::Reassembly;
use crate::wire::transit::{self, Transit};
use crate::wire::{dhcp, offload};
use crate::{Arrival, Dropped, FlowKey, Route, Sent};
use mma::abi::{FORWARD, REPLY};

/// The MTU that every IPv6 path has. No router further on may split a fragment again.
const IPV6_MIN_MTU: usize = 1280;
/// A bit that no VLAN id uses. In a key for reassembly, this bit holds the direction.
const DIRECTION_BIT: u32 = 15;

impl Ingress<'_> {
    /// Handles a frame that is on its way to the other link. `packet` is `None` if it is not IP.
    pub(super) fn take_through(
        &mut self,
        frame: &Frame,
        mut link: Ethernet,
        packet: Option<Packet>,
        reassembly: &mut Reassembly,
        scratch: &mut [u8],
    ) -> Result<(), Dropped> {
        // `Ethernet::parse` assumed that the direction is `FORWARD`.
        if self.direction == REPLY {
            link.route.macs.reverse();
        }
        link.route.seen_directions = 1 << self.direction;
        link.route.mtu = self.links.clients.link().mtu as u32;

        let Some((ip, bytes)) = packet else { return self.bypass_chains(&link, None) };
        if transit::is_link_control(&ip) || self.is_awaited_dhcp_answer(frame, &link, &ip) {
            return self.bypass_chains(&link, Some(&ip));
        }
        if let Some(segmentation) = frame.segmentation {
            // The packet is split before any chain sees it, since only this frame gives the segment
            // size that fits the path. If the segments are inside a tunnel, the protocols differ,
            // and a size of 0 makes `split` refuse the packet.
            let size = if segmentation.protocol == ip.protocol { segmentation.size } else { 0 };
            return offload::split((ip, bytes), size, scratch, |segment| {
                if let Err(reason) = self.take_segment(&link, segment) {
                    self.sink.count(reason, 1);
                }
            });
        }
        if let Some(fragment) = ip.fragment {
            return self.take_fragment(&mut link, &ip, fragment, reassembly);
        }
        if self.offer(&link, (ip, bytes))? {
            return Ok(());
        }
        self.links.record_dhcp_request(&link.route, link.vlans, self.direction, &ip);
        self.forward(&link, link.payload)
    }

    /// Forwards a frame that no chain may take, unless the plugin drops it.
    fn bypass_chains(&mut self, link: &Ethernet, ip: Option<&Ip>) -> Result<(), Dropped> {
        let header = ethernet::header(&link.route, self.direction, link.kind);
        if !self.sink.lets_pass([&header, link.payload], self.direction) {
            return Ok(());
        }
        if let Some(ip) = ip {
            self.links.record_dhcp_request(&link.route, link.vlans, self.direction, ip);
        }
        self.forward(link, link.payload)
    }

    /// Handles one segment of a long packet.
    fn take_segment(&mut self, link: &Ethernet, segment: &[u8]) -> Result<(), Dropped> {
        if self.offer(link, Ip::parse(segment)?)? {
            return Ok(());
        }
        self.forward(link, segment)
    }

    /// Reassembles a packet that a chain might want. Any other fragment is forwarded as it is.
    fn take_fragment(
        &mut self,
        link: &mut Ethernet,
        ip: &Ip,
        fragment: Fragment,
        reassembly: &mut Reassembly,
    ) -> Result<(), Dropped> {
        if !self.sink.may_want(&transit::key_without_ports(ip, self.direction, link.vlans)) {
            return self.forward(link, link.payload);
        }
        // Fragments from the two links must never make one packet.
        let [outer, inner] = link.vlans;
        let vlans_and_direction = [outer, inner | (u16::from(self.direction) << DIRECTION_BIT)];
        let Some(whole) = reassembly.add(ip, fragment, vlans_and_direction, self.now_ns)? else {
            return Ok(());
        };
        let whole = Ip::parse(whole)?;
        link.route.reassembled = 1;
        if self.offer(link, whole)? {
            return Ok(());
        }
        self.links.send_packet(&link.route, self.direction, whole)
    }

    fn is_awaited_dhcp_answer(&self, frame: &Frame, link: &Ethernet, ip: &Ip) -> bool {
        self.direction == REPLY
            && dhcp::Answer::parse(ip).is_some_and(|answer| {
                frame.segmentation.is_none() && self.links.dhcp.admit(&answer, link, self.now_ns)
            })
    }

    /// Offers a whole packet to the sink. Returns true if the sink has delivered or dropped the
    /// packet, and false if the packet is to be forwarded.
    fn offer(&mut self, link: &Ethernet, (ip, bytes): Packet) -> Result<bool, Dropped> {
        let Transit { key, is_error, .. } = Transit::of(&ip, self.direction, link.vlans)?;
        let role = if is_error { Arrival::REPORTS_ERROR } else { Arrival::OPENS };
        let mut arrival = Arrival::new(Arrival::UNCLAIMED, key, link.route, role);
        arrival.direction = self.direction;
        if self.sink.take(&mut arrival, bytes) {
            return Ok(true);
        }
        // An ICMP error gets the key of the packet that it quotes. A client could quote another's
        // address to get past its own chain, so such an error is offered under its sender's key
        // too.
        let sender = transit::key_without_ports(&ip, self.direction, link.vlans);
        if !is_error || self.direction != FORWARD || sender.client == key.client {
            return Ok(false);
        }
        Ok(self.sink.take(&mut Arrival::new(Arrival::UNCLAIMED, sender, link.route, role), bytes))
    }

    /// Sends `payload` on to the other link, under the received frame's Ethernet header.
    fn forward(&self, link: &Ethernet, payload: &[u8]) -> Result<(), Dropped> {
        let header = ethernet::header(&link.route, self.direction, link.kind);
        self.links.output_port(self.direction)?.send(&[&header, payload])
    }
}

impl Links {
    /// Sends a middlebox's packet. The middlebox may have changed the packet, but not into one of
    /// another flow or into the link's control traffic: that fails with `Forged`.
    pub(super) fn send_through(
        &self,
        key: &FlowKey,
        route: &Route,
        direction: u8,
        (ip, bytes): Packet,
    ) -> Result<Sent, Dropped> {
        let transit = Transit::of(&ip, direction, key.vlans).map_err(|_| Dropped::Forged)?;
        if transit.key != *key || transit::is_link_control(&ip) {
            return Err(Dropped::Forged);
        }
        self.record_dhcp_request(route, key.vlans, direction, &ip);
        self.send_packet(route, direction, (ip, bytes))?;
        Ok(Sent { next_sequence: None, tcp_flags: transit.tcp_flags })
    }

    /// Records the packet if it is a client's DHCP request. Call this only as the packet leaves: a
    /// request that a chain drops must not admit any answer.
    fn record_dhcp_request(&self, route: &Route, vlans: Vlans, direction: u8, ip: &Ip) {
        if direction == FORWARD
            && let Some(request) = dhcp::Request::parse(ip)
        {
            let client_mac = route.macs[usize::from(FORWARD)].source;
            self.dhcp.record(&request, client_mac, vlans, self.now_ns);
        }
    }

    /// Sends a whole packet with its own IP header. The packet is fragmented only if it is too
    /// long, and some packet of its flow has come in fragments.
    fn send_packet(
        &self,
        route: &Route,
        direction: u8,
        (ip, bytes): Packet,
    ) -> Result<(), Dropped> {
        let port = self.output_port(direction)?;
        if route.reassembled != 0 {
            let mtu = if ip.source.is_ipv6() { IPV6_MIN_MTU } else { port.link().mtu };
            if bytes.len() > mtu {
                return self.transmit(route, direction, ip, mtu);
            }
        }
        port.send(&[&ethernet::header(route, direction, ethernet::kind_of(ip.source)), bytes])
    }
}
