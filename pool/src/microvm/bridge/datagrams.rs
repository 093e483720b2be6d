//! A booted guest's UDP flows. A datagram from the guest leaves only on a flow that a client opened.

use super::channel::Messages;
use super::packets::{ClientAddresses, Wire};
use mma::abi::{self, Header, Peer};
use smoltcp::wire::Ipv4Packet;
use std::collections::HashMap;
use std::net::SocketAddrV4;

pub(super) struct Datagrams {
    port: u16,
    addresses: ClientAddresses,
    /// By connection number: where the guest sees the client.
    clients: HashMap<u32, SocketAddrV4>,
    /// The inverse of `clients`.
    conns: HashMap<SocketAddrV4, u32>,
}

impl Datagrams {
    pub(super) fn new(port: u16) -> Self {
        let addresses = ClientAddresses::new();
        Self { port, addresses, clients: HashMap::new(), conns: HashMap::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.clients.is_empty()
    }

    pub(super) fn has(&self, conn: u32) -> bool {
        self.clients.contains_key(&conn)
    }

    pub(super) fn open(&mut self, conn: u32, peer: &Peer) {
        if let Some(client) = self.addresses.choose(peer, |taken| self.conns.contains_key(&taken)) {
            self.clients.insert(conn, client);
            self.conns.insert(client, conn);
        }
    }

    pub(super) fn take_message(&mut self, header: Header, body: &[u8], wire: &mut Wire) {
        let Some(&client) = self.clients.get(&header.conn) else { return };
        if header.event == abi::EVENT_DATA {
            wire.send_udp(client, self.port, body);
        } else if header.event == abi::EVENT_CLOSE {
            self.clients.remove(&header.conn);
            self.conns.remove(&client);
        }
    }

    /// Passes the guest's datagram on if `to` is a client. Returns whether it is.
    pub(super) fn reply(&self, to: SocketAddrV4, payload: &[u8], messages: &mut Messages) -> bool {
        let Some(&conn) = self.conns.get(&to) else { return false };
        let header = Header::new(abi::EVENT_DATA, conn);
        messages.push(Header { kind: abi::DATAGRAM, direction: abi::REPLY, ..header }, payload);
        true
    }
}

/// Joins the fragments of one IP packet at a time. The link does not reorder them.
#[derive(Default)]
pub(super) struct Reassembly {
    ident: u16,
    payload: Vec<u8>,
}

impl Reassembly {
    /// Returns the whole payload if `packet` is the last fragment, or the only one.
    pub(super) fn add(&mut self, packet: &Ipv4Packet<&[u8]>) -> Option<Vec<u8>> {
        let offset = usize::from(packet.frag_offset());
        if offset == 0 {
            self.ident = packet.ident();
            self.payload.clear();
        } else if packet.ident() != self.ident || offset != self.payload.len() {
            return None;
        }
        self.payload.extend(packet.payload());
        (!packet.more_frags()).then(|| std::mem::take(&mut self.payload))
    }
}
