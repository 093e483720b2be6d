//! Packet mode: the gateway does the link layer and fragments, and instances get whole IP packets.

use crate::wire::ethernet::{self, Ethernet};
use crate::wire::ip::{Fragment, Ip, Transport};
use crate::wire::reassembly::Reassembly;
use crate::wire::{ARP, ICMP, IPV4, IPV6, TCP, UDP, neighbour, tcp};
use crate::{Arrival, Batch, Claim, Dropped, FlowKey, Gateway, Reset, Route, Sink};
use hashbrown::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::BorrowedFd;

pub struct Frame<'a> {
    pub bytes: &'a [u8],
    /// The outer VLAN tag, if it was taken out of the bytes.
    pub tag: Option<[u8; 4]>,
    /// It is cut short, or is several datagrams that the sender left to the hardware to split. Such
    /// a run of TCP segments is simply a long segment.
    pub too_large: bool,
}

/// One queue of an Ethernet link.
pub trait Port: Send {
    fn fd(&self) -> BorrowedFd<'_>;
    fn mac(&self) -> [u8; 6];
    fn mtu(&self) -> usize;
    fn receive(&self, batch: &mut Batch, sink: impl FnMut(Frame));
    /// Sends the parts as one frame, by the next `flush` at the latest.
    fn send(&self, parts: [&[u8]; 3]) -> Result<(), Dropped>;
    fn flush(&self, _failed: &mut dyn FnMut(Dropped)) {}
}

pub struct PacketGateway<P> {
    port: P,
    batch: Batch,
    intake: Intake,
    /// Fragment identifiers are a keyed hash of this count, so that they cannot be guessed.
    sent: u64,
    hasher: RandomState,
}

struct Intake {
    claims: HashMap<Claim, u32>,
    addresses: HashSet<IpAddr>,
    reassembly: Reassembly,
}

impl<P: Port> PacketGateway<P> {
    /// `claims` says which chain gets what.
    pub fn new(port: P, claims: impl IntoIterator<Item = (Claim, u32)>) -> Self {
        let claims: HashMap<_, _> = claims.into_iter().collect();
        let addresses = claims.keys().map(|claim| claim.address).collect();
        let intake = Intake { claims, addresses, reassembly: Reassembly::default() };
        Self { port, batch: Batch::default(), intake, sent: 0, hasher: RandomState::new() }
    }
}

impl Intake {
    fn take(
        &mut self,
        port: &impl Port,
        frame: &Frame,
        now_ns: u64,
        sink: Sink,
    ) -> Result<(), Dropped> {
        let mac = port.mac();
        let link = Ethernet::parse(frame.bytes, frame.tag)?;
        if link.destination != mac && link.destination[0] & 1 == 0 {
            return Err(Dropped::Unclaimed);
        }
        let is_ours = |address| self.addresses.contains(&address);
        if link.kind == ARP {
            let answer =
                neighbour::answer_arp(link.payload, mac, is_ours).ok_or(Dropped::Unclaimed)?;
            return port.send([&ethernet::header(&link.route, mac, ARP), &answer, &[]]);
        }
        if !matches!(link.kind, IPV4 | IPV6) {
            return Err(Dropped::Unclaimed);
        }
        let (mut ip, mut packet) = Ip::parse(link.payload)?;
        if ip.source.is_ipv4() != (link.kind == IPV4) {
            return Err(Dropped::Malformed);
        }
        if let Some((answer, to)) = neighbour::answer_solicitation(&ip, mac, is_ours) {
            let route = Route { mac: to.unwrap_or(link.route.mac), ..link.route };
            return port.send([&ethernet::header(&route, mac, IPV6), &answer, &[]]);
        }
        if !is_ours(ip.destination) {
            return Err(Dropped::Unclaimed);
        }
        if frame.too_large {
            return Err(Dropped::TooLarge);
        }
        // A reply to such a source would reach many hosts, or none.
        if ip.source.is_multicast()
            || ip.source.is_unspecified()
            || ip.source == Ipv4Addr::BROADCAST
        {
            return Err(Dropped::Malformed);
        }
        if let Some(fragment) = ip.fragment {
            let Some(whole) = self.reassembly.add(&ip, fragment, link.vlans, now_ns)? else {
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
        let &chain = self.claims.get(&claim).ok_or(Dropped::Unclaimed)?;
        if !ip.has_good_checksum() {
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
        let route = Route { mtu: port.mtu() as u32, ..link.route };
        sink(Ok((&Arrival { chain, route, sequence, key, role }, packet)));
        Ok(())
    }
}

/// For TCP, returns the sequence number that follows.
fn check_reply(key: &FlowKey, ip: &Ip) -> Result<Option<u32>, Dropped> {
    let (ports, next) = match ip.transport() {
        Ok(Transport::Udp { source, destination }) => ((source, destination), None),
        Ok(Transport::Tcp(segment)) => ((segment.source, segment.destination), Some(segment.next)),
        Ok(Transport::EchoReply(id)) => ((0, id), None),
        _ => return Err(Dropped::Forged),
    };
    let is_own = (ip.source, ip.destination) == (key.service_address(), key.client_address())
        && (u16::from(ip.protocol), ports) == (key.protocol, (key.service_port, key.client_port))
        && ip.fragment.is_none();
    if is_own { Ok(next) } else { Err(Dropped::Forged) }
}

impl<P: Port> Gateway for PacketGateway<P> {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.port.fd()]
    }

    fn receive(&mut self, _: usize, now_ns: u64, sink: Sink) {
        self.port.receive(&mut self.batch, |frame| {
            if let Err(reason) = self.intake.take(&self.port, &frame, now_ns, sink) {
                sink(Err(reason));
            }
        });
        self.port.flush(&mut |reason| sink(Err(reason)));
    }

    fn send(&mut self, key: &FlowKey, route: &Route, data: &[u8]) -> Result<Option<u32>, Dropped> {
        let (ip, _) = Ip::parse(data)?;
        let next = check_reply(key, &ip)?;
        self.transmit(route, ip).map(|()| next)
    }

    fn flush(&mut self, failed: &mut dyn FnMut(Dropped)) {
        self.port.flush(failed);
    }

    fn reset(&mut self, reset: &Reset) {
        let _ = tcp::reset(reset, |ip| self.transmit(&reset.route, *ip));
    }
}

impl<P: Port> PacketGateway<P> {
    /// The IP header that leaves is the gateway's own, so options such as a source route never do.
    fn transmit(&mut self, route: &Route, ip: Ip) -> Result<(), Dropped> {
        self.sent += 1;
        let id = self.hasher.hash_one(self.sent) as u32;
        let link =
            ethernet::header(route, self.port.mac(), if ip.source.is_ipv4() { IPV4 } else { IPV6 });
        let header = ip.header(id as u16);
        if header.len() + ip.payload.len() <= self.port.mtu() {
            return self.port.send([&link, &header, ip.payload]);
        }
        let overhead = if ip.source.is_ipv4() { 20 } else { 48 };
        let step = (self.port.mtu().saturating_sub(overhead) & !7).max(8);
        for (n, payload) in ip.payload.chunks(step).enumerate() {
            let fragment =
                Some(Fragment { id, offset: n * step, more: (n + 1) * step < ip.payload.len() });
            self.port.send([&link, &Ip { fragment, payload, ..ip }.header(0), payload])?;
        }
        Ok(())
    }
}
