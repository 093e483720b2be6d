//! Answers ARP requests (RFC 826) and neighbour solicitations (RFC 4861) for services' addresses.
//!
//! The gateway never has to ask: a reply goes to the hop that the flow's last packet came from.

use super::ip::Ip;
use super::layout::{icmp, icmp6, ipv6};
use super::{Bytes, ICMP6, get};
use std::net::{IpAddr, Ipv6Addr};

/// An ARP message starts with these: the types of Ethernet and IPv4, and their addresses' lengths.
const ARP_TYPES: [u8; 6] = [0, 1, 8, 0, 6, 4];
/// The operation, which follows the types.
const ARP_REQUEST: [u8; 2] = [0, 1];
const ARP_REPLY: [u8; 2] = [0, 2];
/// Then come the sender's link address and IP address, and the target's.
const ARP_SENDER_AT: usize = 8;
const ARP_TARGET_AT: usize = 18;
const ARP_TARGET_IP_AT: usize = 24;
const ARP_LEN: usize = 28;

/// A solicitation is an ICMP header and the target address. An advertisement adds one option.
const SOLICITATION_LEN: usize = 24;
const ADVERTISEMENT_LEN: usize = 32;
/// The start of that option: the type for a target's link address, and a length of 8 bytes.
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
/// An advertisement's flags.
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];

/// If the ARP message is a request for one of this host's addresses, returns the reply that gives
/// `mac`.
pub(crate) fn answer_arp(
    message: &[u8],
    mac: [u8; 6],
    is_ours: impl Fn(IpAddr) -> bool,
) -> Option<Bytes<ARP_LEN>> {
    let request = message.first_chunk::<ARP_LEN>()?;
    let target: [u8; 4] = get(request, ARP_TARGET_IP_AT);
    let is_request = get(request, 0) == ARP_TYPES && get(request, ARP_TYPES.len()) == ARP_REQUEST;
    if !is_request || !is_ours(target.into()) {
        return None;
    }
    let asker = &request[ARP_SENDER_AT..ARP_TARGET_AT];
    Some(Bytes::of(&[&ARP_TYPES, &ARP_REPLY, &mac, &target, asker]))
}

pub(crate) struct Advertisement {
    pub packet: Bytes<{ ipv6::HEADER_LEN + ADVERTISEMENT_LEN }>,
    /// The link address to send the packet to, if that is not the asker's.
    pub multicast_to: Option<[u8; 6]>,
}

/// If the packet is a solicitation for one of this host's addresses, returns the advertisement that
/// gives `mac`.
pub(crate) fn answer_solicitation(
    ip: &Ip,
    mac: [u8; 6],
    is_ours: impl Fn(IpAddr) -> bool,
) -> Option<Advertisement> {
    let request = ip.payload.first_chunk::<SOLICITATION_LEN>()?;
    let target: [u8; 16] = get(request, icmp::HEADER_LEN);
    let is_solicitation = ip.source.is_ipv6()
        && ip.protocol == ICMP6
        && ip.fragment.is_none()
        && request[..2] == [icmp6::NEIGHBOUR_SOLICITATION, 0]
        && ip.hop_limit == icmp6::DISCOVERY_HOP_LIMIT;
    if !is_solicitation || !is_ours(target.into()) || !ip.has_good_checksum() {
        return None;
    }
    // In duplicate address detection the asker has no address yet, so the answer goes to all nodes.
    let is_probe = ip.source.is_unspecified();
    let flags = if is_probe { OVERRIDE } else { OVERRIDE | SOLICITED };
    let destination = if is_probe { ALL_NODES.into() } else { ip.source };
    let icmp_header = [icmp6::NEIGHBOUR_ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0];
    let mut body =
        Bytes::<ADVERTISEMENT_LEN>::of(&[&icmp_header, &target, &TARGET_MAC_OPTION, &mac]);
    let answer = Ip { source: target.into(), destination, class: 0, payload: &body, ..*ip };
    let ip_header = answer.header(0);
    body.put16(icmp::CHECKSUM_AT, answer.payload_checksum());
    Some(Advertisement {
        packet: Bytes::of(&[&ip_header, &body]),
        multicast_to: is_probe.then_some(ALL_NODES_MAC),
    })
}
