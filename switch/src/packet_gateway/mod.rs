//! Packet mode: the gateway does the link layer and fragments, and instances get whole IP packets.
//!
//! What is addressed to a service is an endpoint's. With an uplink, everything else passes through.

mod dhcp_requests;
mod endpoint;
mod through;

use crate::port::{Frame, Port};
use crate::wire::ethernet::{self, Ethernet};
use crate::wire::ip::{Fragment, Ip};
use crate::wire::reassembly::Reassembly;
use crate::wire::reset;
use crate::{Claim, Claims, Dropped, FlowKey, Gateway, Part, Reset, Route, Sent, Sink};
use dhcp_requests::DhcpRequests;
use mma::abi::{FORWARD, MAX_LEN, REPLY};
use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub struct PacketGateway {
    links: Links,
    /// For each of `fds`, the way that its frames go, and its index among its port's.
    origins: Vec<(u8, usize)>,
    reassembly: Reassembly,
    scratch: Vec<u8>,
}

struct Links {
    clients: Box<dyn Port>,
    uplink: Option<Box<dyn Port>>,
    claims: Claims,
    dhcp: Arc<DhcpRequests>,
    /// When the last batch was received, which is near enough for a DHCP request's age.
    now_ns: u64,
    /// Fragment identifiers are a keyed hash of this count, so that they cannot be guessed.
    sent: Cell<u64>,
    hasher: RandomState,
}

/// A frame on its way in, with what it takes to deal with it.
struct Ingress<'a> {
    links: &'a Links,
    direction: u8,
    now_ns: u64,
    sink: &'a mut dyn Sink,
}

impl PacketGateway {
    /// `claims` says which chain listens for what.
    pub fn new(
        clients: Box<dyn Port>,
        uplink: Option<Box<dyn Port>>,
        claims: impl IntoIterator<Item = (Claim, u32)>,
    ) -> Self {
        let claims = claims.into_iter().collect();
        let of = |direction, port: &dyn Port| (0..port.fds().len()).map(move |n| (direction, n));
        let mut origins: Vec<_> = of(FORWARD, &*clients).collect();
        origins.extend(uplink.iter().flat_map(|port| of(REPLY, &**port)));
        let (sent, hasher) = (Cell::new(0), RandomState::new());
        let links =
            Links { clients, uplink, claims, dhcp: Arc::default(), now_ns: 0, sent, hasher };
        Self { links, origins, reassembly: Reassembly::default(), scratch: vec![0; MAX_LEN] }
    }

    /// For gateways on the same links, since a DHCP request and its answer may reach different ones.
    pub fn sharing(mut self, requests: Arc<DhcpRequests>) -> Self {
        self.links.dhcp = requests;
        self
    }
}

impl Links {
    /// The port by which a frame that goes this way leaves.
    fn exit(&self, direction: u8) -> Result<&dyn Port, Dropped> {
        if direction == REPLY {
            Ok(&*self.clients)
        } else {
            self.uplink.as_deref().ok_or(Dropped::Unclaimed)
        }
    }

    fn ports(&self) -> impl Iterator<Item = &dyn Port> {
        [REPLY, FORWARD].into_iter().filter_map(|direction| self.exit(direction).ok())
    }

    /// Sends a packet under a header of the gateway's own, in fragments if it is longer than `mtu`.
    fn transmit(&self, route: &Route, direction: u8, ip: Ip, mtu: usize) -> Result<(), Dropped> {
        let port = self.exit(direction)?;
        let id = self.hasher.hash_one(self.sent.replace(self.sent.get() + 1)) as u32;
        let link = ethernet::header(route, direction, ethernet::kind_of(ip.source));
        let header = ip.header(id as u16);
        if header.len() + ip.payload.len() <= mtu {
            return port.send(&[&link, &header, ip.payload]);
        }
        let overhead = if ip.source.is_ipv4() { 20 } else { 48 };
        let step = (mtu.saturating_sub(overhead) & !7).max(8);
        for (n, payload) in ip.payload.chunks(step).enumerate() {
            let fragment =
                Some(Fragment { id, offset: n * step, more: (n + 1) * step < ip.payload.len() });
            port.send(&[&link, &Ip { fragment, payload, ..ip }.header(0), payload])?;
        }
        Ok(())
    }
}

impl Ingress<'_> {
    fn take(
        &mut self,
        frame: &Frame,
        reassembly: &mut Reassembly,
        scratch: &mut [u8],
    ) -> Result<(), Dropped> {
        let link = Ethernet::parse(frame.bytes, frame.tag)?;
        let own = self.links.exit(self.direction ^ 1)?.link().mac;
        let is_group = link.destination[0] & 1 != 0;
        let is_for_us = self.direction == FORWARD
            && (is_group || own.is_none_or(|own| own == link.destination));
        // What is addressed to the port and not to a service is the host's own.
        let may_pass = self.links.uplink.is_some() && own != Some(link.destination);
        if !is_for_us && !may_pass {
            return Err(Dropped::Unclaimed);
        }
        if frame.truncated {
            return Err(Dropped::TooLarge);
        }
        let ip = link.ip()?;
        if is_for_us && self.answer_neighbour(&link, ip.as_ref().map(|(ip, _)| ip))? {
            return Ok(());
        }
        match ip {
            Some(ip) if is_for_us && self.links.claims.addresses.contains(&ip.0.destination) => {
                self.for_endpoint(frame, &link, ip, reassembly)
            }
            _ if may_pass => self.through(frame, link, ip, reassembly, scratch),
            _ => Err(Dropped::Unclaimed),
        }
    }
}

impl Gateway for PacketGateway {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.links.ports().flat_map(Port::fds).collect()
    }

    fn exchange(&mut self, part: &mut Part) {
        if let Part::Claims(claims) = part {
            std::mem::swap(&mut self.links.claims, claims);
        }
    }

    fn peek(&self, index: usize) -> Option<bool> {
        let (direction, index) = self.origins[index];
        self.links.exit(direction ^ 1).ok()?.peek(index)
    }

    fn receive(&mut self, index: usize, now_ns: u64, sink: &mut dyn Sink) {
        let (direction, index) = self.origins[index];
        self.links.now_ns = now_ns;
        let Ok(port) = self.links.exit(direction ^ 1) else { return };
        let mut ingress = Ingress { links: &self.links, direction, now_ns, sink };
        let lost = port.receive(index, &mut |frame| {
            if let Err(reason) = ingress.take(&frame, &mut self.reassembly, &mut self.scratch) {
                ingress.sink.count(reason, 1);
            }
        });
        sink.count(Dropped::PortFull, lost);
        self.flush(&mut |reason| sink.count(reason, 1));
    }

    fn send(
        &mut self,
        key: &FlowKey,
        route: &Route,
        direction: u8,
        data: &[u8],
    ) -> Result<Sent, Dropped> {
        let packet = Ip::parse(data)?;
        match key.is_through() {
            true => self.links.send_through(key, route, direction, packet),
            false => self.links.reply(key, route, packet.0),
        }
    }

    fn flush(&mut self, failed: &mut dyn FnMut(Dropped)) {
        self.links.ports().for_each(|port| port.flush(failed));
    }

    fn reset(&mut self, reset: &Reset) {
        let _ = reset::with_packet(reset, |ip| {
            self.links.transmit(&reset.route, REPLY, *ip, usize::MAX)
        });
    }
}
