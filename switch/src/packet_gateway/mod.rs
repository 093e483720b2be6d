//! The gateway of packet mode: it does the link layer and fragmentation, and instances get whole IP
//! packets.
//!
//! `endpoint` handles the packets that are addressed to a service. The host may also have an
//! *uplink*, a second link that leads to the rest of the network. `through` handles the traffic
//! between the uplink and the clients' link. Each link is reached through a `Port`, and "port" in
//! this file means that. A frame's direction is `FORWARD` from the clients' link toward the uplink,
//! and `REPLY` the other way.

mod dhcp_requests;
mod endpoint;
mod through;

pub use dhcp_requests::{DhcpRequests, Entry as DhcpRequest};

use crate::port::{Frame, Port, Positions};
use crate::route::opposite;
use crate::wire::ethernet::{self, Ethernet};
use crate::wire::ip::{self, Fragment, Ip};
use crate::wire::layout::{FRAGMENT_UNIT, ipv4};
use crate::wire::reassembly::{Reassembly, Unfinished};
use crate::wire::reset;
use crate::{Claim, Claims, Dropped, FlowKey, Gateway, Part, Reset, Route, Sent, Sink};
use mma::abi::{FORWARD, MAX_LEN, REPLY};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub struct PacketGateway {
    links: Links,
    /// Describes each descriptor in `Gateway::fds`.
    inputs: Vec<Input>,
    reassembly: Reassembly,
    /// Where the segments of a long packet are built.
    scratch: Vec<u8>,
}

/// How far a gateway has got with its frames, for the gateway that takes its place in a reload.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    positions: Positions,
    unfinished: Unfinished,
}

impl Progress {
    /// Has room for all that `PacketGateway::save` could put in it.
    pub fn reserved() -> Self {
        Self { positions: Positions::reserved(), unfinished: Unfinished::reserved() }
    }
}

/// A descriptor that frames arrive on.
#[derive(Clone, Copy)]
struct Input {
    /// The direction of those frames, which says which port the descriptor belongs to.
    direction: u8,
    /// The descriptor's index in that port's own `fds`.
    index_in_port: usize,
}

/// The ports, and the state that both receiving and sending need.
struct Links {
    clients: Box<dyn Port>,
    uplink: Option<Box<dyn Port>>,
    claims: Claims,
    dhcp: Arc<DhcpRequests>,
    /// When the last batch was received, which is near enough for a DHCP request's age.
    now_ns: u64,
    /// A packet's IP identification is a keyed hash of this count, so that it cannot be guessed.
    packets_built: Cell<u64>,
    hasher: RandomState,
}

/// What the frames of one received batch are handled with.
struct Ingress<'a> {
    links: &'a Links,
    direction: u8,
    now_ns: u64,
    sink: &'a mut dyn Sink,
}

impl PacketGateway {
    /// `claims` pairs each address, protocol and port number that a chain listens on with that
    /// chain's number.
    pub fn new(
        clients: Box<dyn Port>,
        uplink: Option<Box<dyn Port>>,
        claims: impl IntoIterator<Item = (Claim, u32)>,
    ) -> Self {
        let inputs_of = |direction, port: &dyn Port| {
            (0..port.fds().len()).map(move |index_in_port| Input { direction, index_in_port })
        };
        let mut inputs: Vec<_> = inputs_of(FORWARD, &*clients).collect();
        if let Some(uplink) = &uplink {
            inputs.extend(inputs_of(REPLY, &**uplink));
        }
        let links = Links {
            clients,
            uplink,
            claims: claims.into_iter().collect(),
            dhcp: Arc::default(),
            now_ns: 0,
            packets_built: Cell::new(0),
            hasher: RandomState::new(),
        };
        Self { links, inputs, reassembly: Reassembly::default(), scratch: vec![0; MAX_LEN] }
    }

    /// Makes the gateway use this table of DHCP requests. Gateways on the same links must share
    /// one, because a request and its answer may reach different workers.
    pub fn with_dhcp_requests(mut self, requests: Arc<DhcpRequests>) -> Self {
        self.links.dhcp = requests;
        self
    }

    /// Fills in a `Progress::reserved`. Call it only after a `flush`. The gateway can go on.
    pub fn save(&self, progress: &mut Progress) {
        self.links.ports().for_each(|port| port.save(&mut progress.positions));
        self.reassembly.save(&mut progress.unfinished);
    }

    /// Has a gateway on inherited ports go on from where its predecessor was saved. Returns false
    /// if that gateway had other ports.
    pub fn resume(&mut self, progress: &mut Progress) -> bool {
        self.links.ports().all(|port| port.resume(&mut progress.positions).is_some())
            && progress.positions.are_all_taken()
            && self.reassembly.resume(&progress.unfinished).is_some()
    }
}

impl Links {
    /// The port by which frames of this direction leave. Fails if that would be a missing uplink.
    fn output_port(&self, direction: u8) -> Result<&dyn Port, Dropped> {
        if direction == REPLY {
            Ok(&*self.clients)
        } else {
            self.uplink.as_deref().ok_or(Dropped::Unclaimed)
        }
    }

    /// The port on which frames of this direction arrive.
    fn input_port(&self, direction: u8) -> Result<&dyn Port, Dropped> {
        self.output_port(opposite(direction))
    }

    /// The clients' port, and then the uplink if there is one.
    fn ports(&self) -> impl Iterator<Item = &dyn Port> {
        std::iter::once(&*self.clients).chain(self.uplink.as_deref())
    }

    /// Sends a packet under a new IP header, in fragments if the packet is longer than `mtu`.
    fn transmit(&self, route: &Route, direction: u8, ip: Ip, mtu: usize) -> Result<(), Dropped> {
        let port = self.output_port(direction)?;
        let count = self.packets_built.get();
        self.packets_built.set(count + 1);
        let id = self.hasher.hash_one(count) as u32;
        let link_header = ethernet::header(route, direction, ethernet::kind_of(ip.source));
        let ip_header = ip.header(id as u16);
        if ip_header.len() + ip.payload.len() <= mtu {
            return port.send(&[&link_header, &ip_header, ip.payload]);
        }
        let header_len = if ip.source.is_ipv4() { ipv4::HEADER_LEN } else { ip::MAX_HEADER_LEN };
        let units_per_fragment = (mtu.saturating_sub(header_len) / FRAGMENT_UNIT).max(1);
        let mut offset = 0;
        for payload in ip.payload.chunks(units_per_fragment * FRAGMENT_UNIT) {
            let more = offset + payload.len() < ip.payload.len();
            let fragment = Ip { fragment: Some(Fragment { id, offset, more }), payload, ..ip };
            port.send(&[&link_header, &fragment.header(0), payload])?;
            offset += payload.len();
        }
        Ok(())
    }
}

impl Ingress<'_> {
    /// Handles one received frame. An error is the reason for which the frame is dropped.
    fn take(
        &mut self,
        frame: &Frame,
        reassembly: &mut Reassembly,
        scratch: &mut [u8],
    ) -> Result<(), Dropped> {
        let link = Ethernet::parse(frame.bytes, frame.tag)?;
        let own_mac = self.links.input_port(self.direction)?.link().mac;
        let is_for_us = self.direction == FORWARD
            && (ethernet::is_multicast(link.destination)
                || own_mac.is_none_or(|own| own == link.destination));
        // A frame to the port's own link address is for a service or for the host's own stack.
        let may_forward = self.links.uplink.is_some() && own_mac != Some(link.destination);
        if !is_for_us && !may_forward {
            return Err(Dropped::Unclaimed);
        }
        if frame.truncated {
            return Err(Dropped::TooLarge);
        }
        let packet = link.ip()?;
        if is_for_us && self.answer_neighbour(&link, packet.as_ref().map(|(ip, _)| ip))? {
            return Ok(());
        }
        match packet {
            Some((ip, bytes))
                if is_for_us && self.links.claims.addresses.contains(&ip.destination) =>
            {
                self.take_for_endpoint(frame, &link, (ip, bytes), reassembly)
            }
            _ if may_forward => self.take_through(frame, link, packet, reassembly, scratch),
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
        let Input { direction, index_in_port } = self.inputs[index];
        self.links.input_port(direction).ok()?.peek(index_in_port)
    }

    fn receive(&mut self, index: usize, now_ns: u64, sink: &mut dyn Sink) {
        let Input { direction, index_in_port } = self.inputs[index];
        self.links.now_ns = now_ns;
        let Ok(port) = self.links.input_port(direction) else { return };
        let mut ingress = Ingress { links: &self.links, direction, now_ns, sink };
        let lost = port.receive(index_in_port, &mut |frame| {
            if let Err(reason) = ingress.take(&frame, &mut self.reassembly, &mut self.scratch) {
                ingress.sink.count(reason, 1);
            }
        });
        sink.count(Dropped::PortFull, lost);
        // Forwarded frames and answers to neighbours leave at once.
        self.flush(&mut |reason| sink.count(reason, 1));
    }

    fn send(
        &mut self,
        key: &FlowKey,
        route: &Route,
        direction: u8,
        data: &[u8],
    ) -> Result<Sent, Dropped> {
        let (ip, bytes) = Ip::parse(data)?;
        if key.is_through() {
            self.links.send_through(key, route, direction, (ip, bytes))
        } else {
            self.links.send_reply(key, route, ip)
        }
    }

    fn flush(&mut self, failed: &mut dyn FnMut(Dropped)) {
        self.links.ports().for_each(|port| port.flush(failed));
    }

    fn reset(&mut self, reset: &Reset) {
        let any_mtu = usize::MAX;
        let _ =
            reset::with_packet(reset, |ip| self.links.transmit(&reset.route, REPLY, *ip, any_mtu));
    }

    fn as_packet_gateway(&mut self) -> Option<&mut PacketGateway> {
        Some(self)
    }
}
