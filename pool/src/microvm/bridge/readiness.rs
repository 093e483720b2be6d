//! Finds out when a booting guest listens on its port.
//!
//! For TCP, the bridge sends a SYN and resets the answer, so the program sees no connection. For
//! UDP, only a closed port answers. So the bridge sends an empty datagram to the port and then one
//! to port 0, and the port is open if only the second is refused.

use super::Network;
use super::packets::{GATEWAY, GUEST, Wire};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IPV4_HEADER_LEN, Icmpv4Message, Icmpv4Packet, IpProtocol, TcpControl, TcpPacket, TcpRepr,
    TcpSeqNumber, UDP_HEADER_LEN, UdpPacket,
};
use std::net::SocketAddrV4;
use std::time::Duration;

const PROBE_INTERVAL: Duration = Duration::from_millis(20);
/// Each round of probes comes from the next port up to this one, below those of clients.
const LAST_PROBE_PORT: u16 = 1023;
const CLOSED_PORT: u16 = 0;

pub(super) struct Readiness {
    port: u16,
    awaits_tcp: bool,
    awaits_udp: bool,
    next_round: Duration,
    probe_port: u16,
    /// The source port of the last datagram that `port` refused.
    refused_probe: Option<u16>,
}

impl Readiness {
    pub(super) fn new(network: &Network) -> Self {
        Self {
            port: network.port,
            awaits_tcp: network.has_tcp,
            awaits_udp: network.has_udp,
            next_round: Duration::ZERO,
            probe_port: 0,
            refused_probe: None,
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.awaits_tcp && !self.awaits_udp
    }

    /// Sends a round of probes if one is due, and returns when the next is.
    pub(super) fn probe(&mut self, now: Duration, wire: &mut Wire) -> Duration {
        if now >= self.next_round {
            self.next_round = now + PROBE_INTERVAL;
            self.probe_port = self.probe_port % LAST_PROBE_PORT + 1;
            if self.awaits_tcp {
                self.send_syn(wire);
            } else {
                for port in [self.port, CLOSED_PORT] {
                    wire.send_udp(SocketAddrV4::new(GATEWAY, self.probe_port), port, &[]);
                }
            }
        }
        self.next_round
    }

    fn send_syn(&self, wire: &mut Wire) {
        let syn = TcpRepr {
            src_port: self.probe_port,
            dst_port: self.port,
            control: TcpControl::Syn,
            seq_number: TcpSeqNumber(0),
            ack_number: None,
            window_len: u16::MAX,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        let mut segment = vec![0; syn.buffer_len()];
        syn.emit(
            &mut TcpPacket::new_unchecked(&mut segment),
            &GATEWAY.into(),
            &GUEST.into(),
            &ChecksumCapabilities::default(),
        );
        wire.send_ip(GATEWAY, IpProtocol::Tcp, &segment);
    }

    pub(super) fn observe_tcp(&mut self, segment: &TcpPacket<&[u8]>) {
        if segment.syn() && segment.ack() && segment.src_port() == self.port {
            self.awaits_tcp = false;
        }
    }

    pub(super) fn observe_icmp(&mut self, message: &Icmpv4Packet<&[u8]>) {
        // The message quotes the headers of the packet that was refused.
        let quoted = message.data().get(IPV4_HEADER_LEN..IPV4_HEADER_LEN + UDP_HEADER_LEN);
        let (Icmpv4Message::DstUnreachable, Some(quoted)) = (message.msg_type(), quoted) else {
            return;
        };
        let probe = UdpPacket::new_unchecked(quoted);
        if probe.dst_port() == self.port {
            self.refused_probe = Some(probe.src_port());
        } else if self.refused_probe != Some(probe.src_port()) {
            self.awaits_udp = false;
        }
    }
}
