//! Tells which port a captured frame would have come in by: 0 for the clients', 1 for the uplink.

use ipnet::IpNet;
use std::collections::HashMap;
use std::net::IpAddr;
use switch::wire::ip::{Ip, Transport};
use switch::wire::{dhcp, ethernet::Ethernet, tcp};

/// An address, with a TCP or UDP port.
type End = (IpAddr, u16);

pub(super) struct Sides {
    pub clients: Vec<IpNet>,
    /// Without `clients`: the side of each address so far. A stranger is opposite the known end.
    addresses: HashMap<IpAddr, usize>,
    /// The side of the first end, where the addresses do not tell two ends apart, as on loopback.
    conversations: HashMap<(End, End), usize>,
}

/// The side of a packet between strangers. Whoever speaks first is the client, unless it is plain
/// that the packet is an answer.
fn first_guess(ip: &Ip) -> usize {
    let both = tcp::SYN | tcp::ACK;
    let accepts = matches!(ip.transport(), Ok(Transport::Tcp(it)) if it.flags & both == both);
    usize::from(accepts || dhcp::Answer::parse(ip).is_some())
}

impl Sides {
    pub(super) fn new(clients: Vec<IpNet>) -> Self {
        Self { clients, addresses: HashMap::new(), conversations: HashMap::new() }
    }

    pub(super) fn has_guessed(&self) -> bool {
        !self.addresses.is_empty()
    }

    pub(super) fn of(&mut self, frame: &[u8]) -> usize {
        let Ok(Some((ip, _))) = Ethernet::parse(frame, None).and_then(|link| link.ip()) else {
            return 0;
        };
        let [source, destination] = self.of_addresses(&ip);
        if source != destination {
            return source;
        }
        // Two ends that were both guessed to be remote stay strangers to any client's chain.
        let are_remote = source == 1 && self.clients.is_empty() && ip.source != ip.destination;
        let (from, to) = match ip.transport() {
            _ if are_remote => return 1,
            Ok(Transport::Udp { source, destination }) => (source, destination),
            Ok(Transport::Tcp(segment)) => (segment.source, segment.destination),
            Ok(Transport::EchoRequest(_)) => return 0,
            Ok(Transport::EchoReply(_)) => return 1,
            _ => return 0,
        };
        let (from, to) = ((ip.source, from), (ip.destination, to));
        let side = *self.conversations.entry((from, to)).or_insert(first_guess(&ip));
        self.conversations.entry((to, from)).or_insert(side ^ 1);
        side
    }

    /// The sides of the source and of the destination.
    fn of_addresses(&mut self, ip: &Ip) -> [usize; 2] {
        if !self.clients.is_empty() {
            let is_client = |address| self.clients.iter().any(|prefix| prefix.contains(&address));
            return [ip.source, ip.destination].map(|address| usize::from(!is_client(address)));
        }
        let opposite = self.addresses.get(&ip.destination).map(|side| side ^ 1);
        let source =
            *self.addresses.entry(ip.source).or_insert(opposite.unwrap_or_else(|| first_guess(ip)));
        // A group's address is on neither side, and says nothing of who else writes to it.
        if ip.destination.is_multicast() || ip.destination == std::net::Ipv4Addr::BROADCAST {
            return [source, source ^ 1];
        }
        [source, *self.addresses.entry(ip.destination).or_insert(source ^ 1)]
    }
}
