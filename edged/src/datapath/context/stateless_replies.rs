//! The TCP packets that the host sends without any instance: RSTs (resets), and SYN-ACKs with a SYN
//! cookie.
//!
//! They arise while the gateway is busy receiving, so they wait here until the worker flushes the
//! gateway.

use super::peer_port::PeerPort;
use mma::abi::REPLY;
use switch::wire::{Bytes, cookie::Cookies};
use switch::{Arrival, FlowKey, Gateway, Reset, Route};

/// The most of each kind in one round. The rest are left out: the client's next packet gets a
/// reply.
const MAX_PER_ROUND: usize = 1024;

struct SynAck {
    key: FlowKey,
    route: Route,
    packet: Bytes<72>,
}

pub struct StatelessReplies {
    pub cookies: Cookies,
    resets: Vec<Reset>,
    syn_acks: Vec<SynAck>,
}

impl Default for StatelessReplies {
    fn default() -> Self {
        Self {
            cookies: Cookies::default(),
            resets: Vec::with_capacity(MAX_PER_ROUND),
            syn_acks: Vec::with_capacity(MAX_PER_ROUND),
        }
    }
}

impl StatelessReplies {
    pub fn queue_reset(&mut self, reset: Reset) {
        if self.resets.len() < MAX_PER_ROUND {
            self.resets.push(reset);
        }
    }

    /// Answers a packet that was turned away with a reset, if TCP calls for one.
    pub fn reject(&mut self, arrival: &Arrival) {
        if let Some(reset) = arrival.reset() {
            self.queue_reset(reset);
        }
    }

    /// Answers a SYN with a SYN cookie.
    pub fn challenge(&mut self, arrival: &Arrival, syn: &[u8], now_ns: u64) {
        if let Some(packet) = self.cookies.challenge(arrival, syn, now_ns)
            && self.syn_acks.len() < MAX_PER_ROUND
        {
            self.syn_acks.push(SynAck { key: arrival.key, route: arrival.route, packet });
        }
    }

    /// Whether a packet acknowledges a SYN cookie that this worker has lately sent.
    pub fn has_valid_cookie(&self, key: &FlowKey, packet: &[u8], now_ns: u64) -> bool {
        self.cookies.is_valid(key, packet, now_ns)
    }

    pub fn is_empty(&self) -> bool {
        self.resets.is_empty() && self.syn_acks.is_empty()
    }

    pub fn send(&mut self, gateway: &mut dyn Gateway, mut peers: Option<&mut PeerPort>) {
        for reset in self.resets.drain(..) {
            match &mut peers {
                Some(port) if reset.route.peer != 0 => port.send_reset(&reset),
                _ => gateway.reset(&reset),
            }
        }
        for SynAck { key, route, packet } in self.syn_acks.drain(..) {
            let _ = match &mut peers {
                Some(port) if route.peer != 0 => port.send_to_client(&key, &route, REPLY, &packet),
                _ => gateway.send(&key, &route, REPLY, &packet).map(drop),
            };
        }
    }
}
