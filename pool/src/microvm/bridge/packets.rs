//! The addresses on a booted guest's link, and the frames that the bridge writes by hand. smoltcp
//! writes the TCP segments of connections.

use crate::microvm::link;
use mma::abi::{self, Peer};
use smoltcp::phy::{self, Checksum, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame,
    EthernetProtocol, EthernetRepr, IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr,
    UDP_HEADER_LEN, UdpPacket, UdpRepr,
};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;

/// The guest's own address. With this one, a program that binds only `127.0.0.1` is reached too.
pub(crate) const GUEST: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// The guest's router and name server. It also stands for a client whose own address will not do.
pub(crate) const GATEWAY: Ipv4Addr = Ipv4Addr::from_bits(abi::LINK_HOST as u32);
/// The ports from which clients seem to come.
const CLIENT_PORTS: RangeInclusive<u16> = 1024..=u16::MAX;
const MTU: usize = 1500;
const MAX_UDP_PAYLOAD: usize = u16::MAX as usize - IPV4_HEADER_LEN - UDP_HEADER_LEN;

/// Hands out the addresses from which the guest sees its clients come.
///
/// The ports are taken in rotation, and are not the clients' own. Several clients can share
/// `GATEWAY`, and the guest would refuse a port that it still has in TIME-WAIT.
pub(super) struct ClientAddresses(std::iter::Cycle<RangeInclusive<u16>>);

impl ClientAddresses {
    pub(super) fn new() -> Self {
        Self(CLIENT_PORTS.cycle())
    }

    pub(super) fn choose(
        &mut self,
        peer: &Peer,
        is_taken: impl Fn(SocketAddrV4) -> bool,
    ) -> Option<SocketAddrV4> {
        let [a, b, c, d, ..] = peer.address;
        let real = Ipv4Addr::new(a, b, c, d);
        // The guest has only IPv4, and would send its answer to a loopback address to itself.
        let is_routable = peer.ip_version == 4 && (1..224).contains(&a) && !real.is_loopback();
        let address = if is_routable { real } else { GATEWAY };
        let ports = self.0.by_ref().take(CLIENT_PORTS.len());
        ports.map(|port| SocketAddrV4::new(address, port)).find(|&address| !is_taken(address))
    }
}

/// The frames that wait to be sent to the guest, and smoltcp's view of the link.
#[derive(Default)]
pub(super) struct Wire {
    pub frames: Vec<Vec<u8>>,
    /// The IP packet that smoltcp is to read next.
    pub received: Option<Vec<u8>>,
    last_ident: u16,
}

/// Adds a frame for the guest, and returns its payload of `len` zeros.
fn add_frame(frames: &mut Vec<Vec<u8>>, ethertype: EthernetProtocol, len: usize) -> &mut [u8] {
    let frame = frames.push_mut(vec![0; ETHERNET_HEADER_LEN + len]);
    let [src_addr, dst_addr] =
        [abi::LINK_HOST, abi::LINK_GUEST].map(link::mac).map(EthernetAddress);
    EthernetRepr { src_addr, dst_addr, ethertype }
        .emit(&mut EthernetFrame::new_unchecked(&mut *frame));
    &mut frame[ETHERNET_HEADER_LEN..]
}

impl Wire {
    /// Claims whatever address the guest asks for, except its own.
    pub(super) fn answer_arp(&mut self, request: &[u8]) {
        let Ok(ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr,
            ..
        }) = ArpPacket::new_checked(request).and_then(|packet| ArpRepr::parse(&packet))
        else {
            return;
        };
        if target_protocol_addr == GUEST {
            return;
        }
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: EthernetAddress(link::mac(abi::LINK_HOST)),
            source_protocol_addr: target_protocol_addr,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        };
        let payload = add_frame(&mut self.frames, EthernetProtocol::Arp, reply.buffer_len());
        reply.emit(&mut ArpPacket::new_unchecked(payload));
    }

    /// Sends the guest an IP packet, in fragments if it is longer than the link allows.
    pub(super) fn send_ip(&mut self, from: Ipv4Addr, protocol: IpProtocol, payload: &[u8]) {
        const FRAGMENT: usize = MTU - IPV4_HEADER_LEN;
        self.last_ident = self.last_ident.wrapping_add(1);
        for (offset, part) in (0..).step_by(FRAGMENT).zip(payload.chunks(FRAGMENT)) {
            let len = IPV4_HEADER_LEN + part.len();
            let mut packet =
                Ipv4Packet::new_unchecked(add_frame(&mut self.frames, EthernetProtocol::Ipv4, len));
            let header = Ipv4Repr {
                src_addr: from,
                dst_addr: GUEST,
                next_header: protocol,
                payload_len: part.len(),
                hop_limit: 64,
            };
            header.emit(&mut packet, &ChecksumCapabilities::ignored());
            packet.set_ident(self.last_ident);
            packet.set_dont_frag(false);
            packet.set_more_frags(offset + part.len() < payload.len());
            packet.set_frag_offset(offset as u16);
            packet.fill_checksum();
            packet.payload_mut().copy_from_slice(part);
        }
    }

    /// Sends a datagram to the guest's `port`. One that IPv4 cannot carry is dropped.
    pub(super) fn send_udp(&mut self, from: SocketAddrV4, port: u16, payload: &[u8]) {
        if payload.len() > MAX_UDP_PAYLOAD {
            return;
        }
        let mut datagram = vec![0; UDP_HEADER_LEN + payload.len()];
        UdpRepr { src_port: from.port(), dst_port: port }.emit(
            &mut UdpPacket::new_unchecked(&mut datagram),
            &(*from.ip()).into(),
            &GUEST.into(),
            payload.len(),
            |to| to.copy_from_slice(payload),
            &ChecksumCapabilities::default(),
        );
        self.send_ip(*from.ip(), IpProtocol::Udp, &datagram);
    }
}

pub(super) struct Received(Vec<u8>);
pub(super) struct Sender<'a>(&'a mut Vec<Vec<u8>>);

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Sender<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        write(add_frame(self.0, EthernetProtocol::Ipv4, len))
    }
}

impl phy::Device for Wire {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sender<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Received, Sender<'_>)> {
        Some((Received(self.received.take()?), Sender(&mut self.frames)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sender<'_>> {
        Some(Sender(&mut self.frames))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        // The guest may leave its checksums to the network device, and a tap fills in none.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}
