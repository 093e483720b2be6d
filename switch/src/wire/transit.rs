//! Classifies a packet that passes through this host, between the clients' link and the uplink (the
//! link to the rest of the network): which flow it belongs to, or whether it is the link's own
//! control traffic.

use super::ip::{Ip, TRANSPORT_START_LEN};
use super::layout::{DESTINATION_PORT_AT, SOURCE_PORT_AT, icmp, icmp6, ipv4, ipv6};
use super::tcp::Tcp;
use super::{ICMP, ICMP6, TCP, UDP, get16};
use crate::Dropped::{self, Malformed};
use crate::FlowKey;
use crate::flow_key::Vlans;
use crate::route::opposite;
use mma::abi::FORWARD;
use std::net::{IpAddr, Ipv6Addr};

/// 224.0.0.0/24, the IPv4 multicast groups that routers do not forward.
const LINK_LOCAL_GROUPS_V4: [u8; 3] = [224, 0, 0];
/// An IPv6 multicast address of link-local scope starts with ff?2, where ? is its flags.
const LINK_LOCAL_GROUPS_V6: u16 = 0xff02;
const WITHOUT_GROUP_FLAGS: u16 = 0xff0f;
/// The longest neighbour solicitation or advertisement that may have two global addresses.
const MAX_GLOBAL_DISCOVERY_LEN: usize = 40;

/// A packet's flow, and what the packet says of that flow.
pub(crate) struct Transit {
    pub key: FlowKey,
    /// The packet is an ICMP error about the flow, and not one of the flow's own packets.
    pub is_error: bool,
    /// 0 unless the packet is TCP.
    pub tcp_flags: u8,
}

/// Whether the packet keeps the link itself working, as broadcasts, link-local multicast and
/// neighbour discovery do. Such a packet belongs to no client, and bypasses every chain.
pub(crate) fn is_link_control(ip: &Ip) -> bool {
    match ip.destination {
        IpAddr::V4(to) => to.is_broadcast() || to.octets()[..3] == LINK_LOCAL_GROUPS_V4,
        IpAddr::V6(to) => {
            is_neighbour_discovery(ip, to)
                || is_listener_discovery(ip, to)
                || to.segments()[0] & WITHOUT_GROUP_FLAGS == LINK_LOCAL_GROUPS_V6
        }
    }
}

fn has_link_local_source(ip: &Ip) -> bool {
    matches!(ip.source, IpAddr::V6(source) if source.is_unicast_link_local())
}

fn is_neighbour_discovery(ip: &Ip, destination: Ipv6Addr) -> bool {
    if ip.protocol != ICMP6 || ip.hop_limit != icmp6::DISCOVERY_HOP_LIMIT || ip.fragment.is_some() {
        return false;
    }
    // A router would forward a message between global addresses, which could thus carry data past a
    // firewall. So only a short solicitation or advertisement may have such addresses.
    let is_short = ip.payload.len() <= MAX_GLOBAL_DISCOVERY_LEN;
    match ip.payload {
        [icmp6::NEIGHBOUR_SOLICITATION | icmp6::NEIGHBOUR_ADVERTISEMENT, 0, ..] if is_short => true,
        [icmp6::ROUTER_SOLICITATION..=icmp6::REDIRECT, 0, ..] => {
            destination.is_unicast_link_local() || has_link_local_source(ip)
        }
        _ => false,
    }
}

/// Whether the packet is multicast listener discovery (MLD). Its queries and version 1 reports go
/// to the group that they are about, which may have any scope.
fn is_listener_discovery(ip: &Ip, destination: Ipv6Addr) -> bool {
    use icmp6::{LISTENER_DONE, LISTENER_QUERY, LISTENER_REPORT, LISTENER_REPORT_V2};
    ip.protocol == ICMP6
        && ip.hop_limit == 1
        && ip.fragment.is_none()
        && matches!(
            ip.payload,
            [LISTENER_QUERY | LISTENER_REPORT | LISTENER_DONE | LISTENER_REPORT_V2, 0, ..]
        )
        && has_link_local_source(ip)
        && (destination.is_multicast() || destination.is_unicast_link_local())
}

/// The key of the packet's flow with both ports 0, which is all that a fragment reveals.
pub(crate) fn key_without_ports(ip: &Ip, direction: u8, vlans: Vlans) -> FlowKey {
    let (source, destination) = (FlowKey::octets(ip.source), FlowKey::octets(ip.destination));
    let (client, service) =
        if direction == FORWARD { (source, destination) } else { (destination, source) };
    let protocol = FlowKey::THROUGH | u16::from(ip.protocol);
    FlowKey { client, service, vlans, protocol, client_port: 0, service_port: 0 }
}

fn key_of(ip: &Ip, direction: u8, vlans: Vlans) -> FlowKey {
    let mut key = key_without_ports(ip, direction, vlans);
    let Some(header) = ip.payload.first_chunk::<TRANSPORT_START_LEN>() else { return key };
    let (source, destination) = (get16(header, SOURCE_PORT_AT), get16(header, DESTINATION_PORT_AT));
    let icmp_type = header[0];
    (key.client_port, key.service_port) = match (ip.protocol, icmp_type) {
        (TCP | UDP, _) if direction == FORWARD => (source, destination),
        (TCP | UDP, _) => (destination, source),
        (ICMP, icmp::ECHO_REQUEST | icmp::ECHO_REPLY)
        | (ICMP6, icmp6::ECHO_REQUEST | icmp6::ECHO_REPLY) => (get16(header, icmp::ECHO_ID_AT), 0),
        _ => (0, 0),
    };
    key
}

/// If the packet is an ICMP error, returns the start of the packet that it quotes. The error's
/// receiver must be that packet's sender.
fn quoted_packet<'a>(error: &Ip<'a>) -> Option<Ip<'a>> {
    let (&[icmp_type, ..], quote) = error.payload.split_first_chunk::<{ icmp::HEADER_LEN }>()?;
    let quoted = match (error.protocol, error.source) {
        (ICMP, IpAddr::V4(_)) if icmp::is_error(icmp_type) => parse_quote_v4(quote)?,
        (ICMP6, IpAddr::V6(_)) if icmp6::is_error(icmp_type) => parse_quote_v6(quote)?,
        _ => return None,
    };
    error.may_be_error_about(&quoted).then_some(quoted)
}

fn parse_quote_v4(quote: &[u8]) -> Option<Ip<'_>> {
    let header = quote.first_chunk()?;
    // Only a packet's first fragment has its ports.
    if get16(header, ipv4::FRAGMENT_AT) & ipv4::OFFSET_MASK != 0 {
        return None;
    }
    let payload = quote.get(ipv4::header_len(header).max(ipv4::HEADER_LEN)..)?;
    Some(Ip::of_quoted_v4(header, payload))
}

fn parse_quote_v6(quote: &[u8]) -> Option<Ip<'_>> {
    let (header, payload) = quote.split_first_chunk()?;
    let mut ip = Ip::of_quoted_v6(header, payload);
    while ipv6::is_extension(ip.protocol) {
        let extension = ip.payload.first_chunk()?;
        ip.payload = ip.payload.get(ipv6::extension_len(ip.protocol, extension)..)?;
        ip.protocol = extension[0];
    }
    Some(ip)
}

impl Transit {
    /// Classifies a whole packet that travels in this direction. A fragment is an error.
    pub(crate) fn of(ip: &Ip, direction: u8, vlans: Vlans) -> Result<Self, Dropped> {
        if ip.fragment.is_some() {
            return Err(Dropped::Fragment);
        }
        let tcp_flags = match ip.protocol {
            TCP => Tcp::parse(ip.payload)?.flags,
            UDP | ICMP | ICMP6 if ip.payload.len() < TRANSPORT_START_LEN => return Err(Malformed),
            _ => 0,
        };
        if matches!(ip.protocol, ICMP | ICMP6)
            && let Some(quoted) = quoted_packet(ip)
        {
            // The quoted packet travelled in the opposite direction to the error.
            let key = key_of(&quoted, opposite(direction), vlans);
            return Ok(Self { key, is_error: true, tcp_flags });
        }
        Ok(Self { key: key_of(ip, direction, vlans), is_error: false, tcp_flags })
    }
}
