//! Turns the daemon's messages into frames for a booted guest, and the guest's frames into
//! messages.
//!
//! No frame is ever forwarded. What the guest sends belongs to a client's connection, opens a
//! backend by its name, or is answered or dropped here.

use super::Network;
use super::channel::{Messages, Notice};
use super::datagrams::{Datagrams, Reassembly};
use super::governor::Activity;
use super::names::{DNS_PORT, Names};
use super::packets::{GUEST, Wire};
use super::readiness::Readiness;
use super::streams::Streams;
use mma::abi::{self, Header, PEER_SIZE, Peer};
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, Icmpv4Packet, IpProtocol, Ipv4Packet, TcpPacket, UdpPacket,
};
use std::net::SocketAddrV4;
use std::time::Duration;

pub(super) struct Router {
    pub messages: Messages,
    network: Network,
    wire: Wire,
    streams: Streams,
    datagrams: Datagrams,
    reassembly: Reassembly,
    names: Names,
    /// `None` once the guest listens.
    readiness: Option<Readiness>,
    /// Whether the instance has a client. Until then the guest may not connect to a backend.
    is_started: bool,
    has_progressed: bool,
}

impl Router {
    /// `seed` is for TCP's sequence numbers.
    pub(super) fn new(network: Network, seed: u64) -> Self {
        let mut wire = Wire::default();
        Self {
            messages: Messages::default(),
            streams: Streams::new(network.port, seed, &mut wire),
            datagrams: Datagrams::new(network.port),
            reassembly: Reassembly::default(),
            names: Names::new(&network.hosts),
            readiness: Some(Readiness::new(&network)),
            is_started: false,
            has_progressed: false,
            network,
            wire,
        }
    }

    /// Takes a message from the daemon. The previous group may have made it up.
    pub(super) fn take_message(&mut self, header: Header, body: &[u8]) {
        let expected = if header.is_backend() { abi::REPLY } else { abi::FORWARD };
        if header.direction != expected {
            return;
        }
        self.has_progressed |= header.event == abi::EVENT_DATA && !header.is_backend();
        match header.event {
            abi::EVENT_START => self.is_started = true,
            abi::EVENT_OPEN if !header.is_backend() && !self.datagrams.has(header.conn) => {
                let Some(peer) = body.first_chunk::<PEER_SIZE>() else { return };
                let peer: Peer = bytemuck::pod_read_unaligned(peer);
                match IpProtocol::from(peer.protocol) {
                    IpProtocol::Tcp => self.streams.open(header.conn, &peer, &mut self.messages),
                    IpProtocol::Udp => self.datagrams.open(header.conn, &peer),
                    _ => {}
                }
            }
            _ if self.datagrams.has(header.conn) => {
                self.datagrams.take_message(header, body, &mut self.wire);
            }
            _ => self.streams.take_message(header, body, &mut self.messages),
        }
    }

    /// Takes an Ethernet frame from the guest. A malformed one is dropped.
    pub(super) fn take_frame(&mut self, frame: &[u8], now: Duration) {
        let Ok(frame) = EthernetFrame::new_checked(frame) else { return };
        match frame.ethertype() {
            EthernetProtocol::Arp => self.wire.answer_arp(frame.payload()),
            EthernetProtocol::Ipv4 => drop(self.take_ip(frame.payload(), now)),
            _ => {}
        }
    }

    fn take_ip(&mut self, bytes: &[u8], now: Duration) -> smoltcp::wire::Result<()> {
        let packet = Ipv4Packet::new_checked(bytes)?;
        if packet.src_addr() != GUEST {
            return Ok(());
        }
        match packet.next_header() {
            IpProtocol::Tcp => {
                let segment = TcpPacket::new_checked(packet.payload())?;
                if let Some(readiness) = &mut self.readiness {
                    readiness.observe_tcp(&segment);
                }
                if segment.syn() && !segment.ack() {
                    let to = SocketAddrV4::new(packet.dst_addr(), segment.dst_port());
                    self.connect(segment.src_port(), to);
                }
                self.streams.take_packet(bytes, now, &mut self.wire);
            }
            IpProtocol::Udp => {
                let Some(whole) = self.reassembly.add(&packet) else { return Ok(()) };
                let datagram = UdpPacket::new_checked(&whole[..])?;
                let to = SocketAddrV4::new(packet.dst_addr(), datagram.dst_port());
                if to.port() != DNS_PORT {
                    self.has_progressed |=
                        self.datagrams.reply(to, datagram.payload(), &mut self.messages);
                } else if let Some(answer) = self.names.answer(datagram.payload()) {
                    self.wire.send_udp(to, datagram.src_port(), &answer);
                }
            }
            IpProtocol::Icmp => {
                if let Some(readiness) = &mut self.readiness {
                    readiness.observe_icmp(&Icmpv4Packet::new_checked(packet.payload())?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Acts on the guest's SYN. Unless this opens a backend, the SYN is answered with a reset.
    fn connect(&mut self, guest_port: u16, to: SocketAddrV4) {
        let backend = self.network.backends.iter().find(|backend| {
            backend.address == *to.ip() && (backend.port == 0 || backend.port == to.port())
        });
        match backend {
            Some(backend) if self.is_started => {
                self.streams.open_backend(&backend.name, to, guest_port, &mut self.messages);
            }
            Some(backend) => self.messages.log(&format!(
                "refused a connection to backend {}: a program may connect only once it has a client",
                backend.name
            )),
            None => self.messages.log(&format!(
                "refused a connection to {to}, which is not one of the chain's `backends`"
            )),
        }
    }

    /// Does all that the messages, the frames and the time allow. Returns when to call it again.
    pub(super) fn poll(&mut self, now: Duration) -> Option<Duration> {
        if self.readiness.take_if(|readiness| readiness.is_ready()).is_some() {
            self.messages.notify(Notice::Ready);
        }
        self.has_progressed |= self.streams.poll(now, &mut self.wire, &mut self.messages);
        match &mut self.readiness {
            Some(readiness) => Some(readiness.probe(now, &mut self.wire)),
            None => self.streams.due(now),
        }
    }

    /// Takes the frames that are to be sent to the guest.
    pub(super) fn take_frames(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.wire.frames)
    }

    pub(super) fn take_activity(&mut self) -> Activity {
        let has_connections = !self.streams.is_empty() || !self.datagrams.is_empty();
        Activity {
            is_needed: has_connections || self.readiness.is_some(),
            is_started: self.is_started,
            has_progressed: std::mem::take(&mut self.has_progressed),
        }
    }
}
