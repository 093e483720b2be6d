//! Carries a moved client's packets from the host at which they still arrive to the host that has its
//! instance, and the replies back. Like any network, the tunnel may drop a packet.

use super::failures::Failure;
use super::frames::{Frame, PacketFrame};
use super::switchboard::Switchboard;
use crate::datapath::context::peer_port::{Batch, Packet, Tunnelled};
use crate::keys::{HostNumber, THIS_HOST};
use switch::Arrival;

/// A packet is dropped while its link has this much to send.
const MAX_QUEUED_SIZE: usize = 1 << 20;
/// How many hosts may pass a packet on, each having moved its client.
const MAX_HOPS: u8 = 4;

impl Switchboard {
    /// Takes a batch of packets from each worker.
    pub fn send_packets(&mut self) {
        let mut scratch = std::mem::take(&mut self.scratch);
        for worker in 0..self.workers.ports.len() {
            let mut batch = Batch::default();
            let mut has_more = self.workers.ports[worker].packets.has_input();
            while has_more
                && let Some(packet) = self.workers.ports[worker].packets.pop(&mut scratch)
            {
                has_more = batch.add(&packet);
                self.send_packet(packet);
            }
        }
        self.scratch = scratch;
    }

    fn send_packet(&mut self, Packet { kind, peer, mut arrival, data }: Packet) {
        let (mut chain, mut origin) = ("", String::new());
        if kind == Tunnelled::ToInstance {
            arrival.route.hops = arrival.route.hops.saturating_add(1);
            chain = self.chain_names.get(&arrival.chain).map_or("", String::as_str);
            if arrival.route.peer != THIS_HOST {
                origin = self.membership.name_of(arrival.route.peer);
            }
        }
        let link = &mut self.links[peer];
        let queue = if link.is_up { &mut link.output } else { &mut link.packets };
        if arrival.route.hops > MAX_HOPS || queue.len() >= MAX_QUEUED_SIZE {
            return self.failures.count(Failure::PacketDropped);
        }
        Frame::Packet(PacketFrame { kind, arrival, chain, origin: &origin, data }).write(queue);
        link.is_urgent |= link.is_up;
        link.want(self.now_ns);
        self.tunnelled[0] += 1;
    }

    pub fn on_packet(&mut self, host: HostNumber, frame: PacketFrame) {
        let PacketFrame { kind, mut arrival, chain, origin, data } = frame;
        if kind == Tunnelled::ToInstance {
            let callee = self.directory.get(chain);
            arrival.chain = callee.map_or(Arrival::UNCLAIMED, |callee| callee.chain.number);
            // Replies go straight to the host whose gateway received the packet.
            let origin =
                if origin.is_empty() { Ok(host) } else { self.membership.number_of(origin) };
            let Ok(origin) = origin else { return self.failures.count(Failure::PacketDropped) };
            arrival.route.peer = origin;
        }
        // One worker takes all of a client's packets, to keep them in order.
        let ports = &mut self.workers.ports;
        let worker = self.workers.hasher.hash_one(arrival.key.client) as usize % ports.len();
        match ports[worker].packets.push(&Packet { kind, peer: host, arrival, data }) {
            Ok(()) => self.tunnelled[1] += 1,
            Err(_) => self.failures.count(Failure::PacketDropped),
        }
    }
}
