//! Traffic between the clients' link and the uplink: to a middlebox, or straight on.

use super::{Ingress, Links};
use crate::port::Frame;
use crate::wire::dhcp;
use crate::wire::ethernet::{self, Ethernet};
use crate::wire::ip::Ip;
use crate::wire::offload;
use crate::wire::reassembly::Reassembly;
use crate::wire::transit::{self, Transit};
use crate::{Arrival, Dropped, FlowKey, Route, Sent};
use mma::abi::{FORWARD, REPLY};

/// What every IPv6 path carries. Nothing further on may cut a fragment again.
const IPV6_MTU: usize = 1280;

impl Ingress<'_> {
    pub(super) fn through(
        &mut self,
        frame: &Frame,
        mut link: Ethernet,
        packet: Option<(Ip, &[u8])>,
        reassembly: &mut Reassembly,
        scratch: &mut [u8],
    ) -> Result<(), Dropped> {
        let direction = self.direction;
        link.route.macs.rotate_left(direction.into());
        link.route.seen = 1 << direction;
        link.route.mtu = self.links.clients.link().mtu as u32;
        let is_for_chains = |(ip, _): &(Ip, &[u8])| {
            !transit::is_link_control(ip) && !self.is_awaited_dhcp_answer(frame, &link, ip)
        };
        let Some((ip, bytes)) = packet.filter(is_for_chains) else {
            let header = ethernet::header(&link.route, direction, link.kind);
            if !self.sink.lets_pass([&header, link.payload], direction) {
                return Ok(());
            }
            if let Some((ip, _)) = &packet {
                self.links.note_dhcp_request(&link.route, link.vlans, direction, ip);
            }
            return self.pass(&link, link.payload);
        };
        if let Some((protocol, size)) = frame.segments {
            // The sender's sizes are the ones that fit the path, and only this frame tells them.
            let size = if protocol == ip.protocol { size } else { 0 };
            return offload::split((ip, bytes), size, scratch, |piece| {
                let passed =
                    Ip::parse(piece).and_then(|packet| match self.offer(&link, packet)? {
                        true => Ok(()),
                        false => self.pass(&link, piece),
                    });
                passed.unwrap_or_else(|reason| self.sink.count(reason, 1));
            });
        }
        let Some(fragment) = ip.fragment else {
            if self.offer(&link, (ip, bytes))? {
                return Ok(());
            }
            self.links.note_dhcp_request(&link.route, link.vlans, direction, &ip);
            return self.pass(&link, link.payload);
        };
        if !self.sink.may_want(&transit::addresses(&ip, direction, link.vlans)) {
            return self.pass(&link, link.payload);
        }
        // Fragments from the two sides never make one packet.
        let side = [link.vlans[0], link.vlans[1] | u16::from(direction) << 15];
        let Some(whole) = reassembly.add(&ip, fragment, side, self.now_ns)? else { return Ok(()) };
        let whole = Ip::parse(whole)?;
        link.route.reassembled = 1;
        if self.offer(&link, whole)? {
            Ok(())
        } else {
            self.links.let_out(&link.route, direction, whole)
        }
    }

    fn is_awaited_dhcp_answer(&self, frame: &Frame, link: &Ethernet, ip: &Ip) -> bool {
        self.direction == REPLY
            && dhcp::Answer::parse(ip).is_some_and(|answer| {
                frame.segments.is_none() && self.links.dhcp.admit(&answer, link, self.now_ns)
            })
    }

    /// Returns whether the lookup has dealt with it.
    fn offer(&mut self, link: &Ethernet, (ip, bytes): (Ip, &[u8])) -> Result<bool, Dropped> {
        let Transit { key, is_error, .. } = Transit::of(&ip, self.direction, link.vlans)?;
        let role = if is_error { Arrival::COMPLAINS } else { Arrival::OPENS };
        let mut arrival = Arrival::new(Arrival::UNCLAIMED, key, link.route, role);
        arrival.direction = self.direction;
        if self.sink.take(&mut arrival, bytes) {
            return Ok(true);
        }
        // A client must not get past its own chain by quoting another's address.
        let sender = transit::addresses(&ip, self.direction, link.vlans);
        if !is_error || self.direction != FORWARD || sender.client == key.client {
            return Ok(false);
        }
        Ok(self.sink.take(&mut Arrival::new(Arrival::UNCLAIMED, sender, link.route, role), bytes))
    }

    fn pass(&self, link: &Ethernet, payload: &[u8]) -> Result<(), Dropped> {
        let header = ethernet::header(&link.route, self.direction, link.kind);
        self.links.exit(self.direction)?.send(&[&header, payload])
    }
}

impl Links {
    /// A middlebox may change a packet, but not into one of another flow.
    pub(super) fn send_through(
        &self,
        key: &FlowKey,
        route: &Route,
        direction: u8,
        packet: (Ip, &[u8]),
    ) -> Result<Sent, Dropped> {
        let own = Transit::of(&packet.0, direction, key.vlans).ok().filter(|it| it.key == *key);
        let flags =
            own.filter(|_| !transit::is_link_control(&packet.0)).ok_or(Dropped::Forged)?.flags;
        self.note_dhcp_request(route, key.vlans, direction, &packet.0);
        self.let_out(route, direction, packet).map(|()| Sent { next: None, flags })
    }

    /// For a packet that is about to leave: a request that a chain refuses must open nothing.
    fn note_dhcp_request(&self, route: &Route, vlans: [u16; 2], direction: u8, ip: &Ip) {
        if direction == FORWARD
            && let Some(request) = dhcp::Request::parse(ip)
        {
            let [_, _, _, _, _, _, station @ ..] = route.macs[usize::from(FORWARD)];
            self.dhcp.note(&request, station, vlans, self.now_ns);
        }
    }

    fn let_out(
        &self,
        route: &Route,
        direction: u8,
        (ip, bytes): (Ip, &[u8]),
    ) -> Result<(), Dropped> {
        let port = self.exit(direction)?;
        let may_cut = route.reassembled != 0;
        let mtu = if may_cut && ip.source.is_ipv6() { IPV6_MTU } else { port.link().mtu };
        if may_cut && bytes.len() > mtu {
            return self.transmit(route, direction, ip, mtu);
        }
        port.send(&[&ethernet::header(route, direction, ethernet::kind_of(ip.source)), bytes])
    }
}
