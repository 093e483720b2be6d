//! Which flow a packet that passes through belongs to.

use super::ip::Ip;
use super::tcp::Tcp;
use super::{ICMP, ICMP6, TCP, UDP, get, get16};
use crate::Dropped::{self, Malformed};
use crate::FlowKey;
use mma::abi::FORWARD;
use std::net::IpAddr;

pub(crate) struct Transit {
    pub key: FlowKey,
    /// It is an ICMP error about the flow.
    pub is_error: bool,
    /// TCP's.
    pub flags: u8,
}

/// Whether it keeps the link itself working, and so belongs to no client.
pub(crate) fn is_link_control(ip: &Ip) -> bool {
    match ip.destination {
        IpAddr::V4(to) => to.is_broadcast() || to.octets()[..3] == [224, 0, 0],
        IpAddr::V6(to) => {
            let is_from_link =
                matches!(ip.source, IpAddr::V6(from) if from.is_unicast_link_local());
            // A hop limit of 255 shows that neighbour discovery comes from this link.
            // A router would forward one between global addresses, so that may be only a short one.
            let is_local = to.is_unicast_link_local() || is_from_link;
            let is_discovery = (ip.protocol, ip.hop_limit, ip.fragment) == (ICMP6, 255, None)
                && match ip.payload {
                    [135 | 136, 0, ..] if ip.payload.len() <= 40 => true,
                    [133..=137, 0, ..] => is_local,
                    _ => false,
                };
            // MLD's queries and version 1 reports go to the group that they are about, of any scope.
            let is_listener_discovery = (ip.protocol, ip.hop_limit, ip.fragment)
                == (ICMP6, 1, None)
                && matches!(ip.payload, [130..=132 | 143, 0, ..])
                && is_from_link
                && (to.is_multicast() || to.is_unicast_link_local());
            is_discovery || is_listener_discovery || to.segments()[0] & 0xff0f == 0xff02
        }
    }
}

/// The key without its ports.
pub(crate) fn addresses(ip: &Ip, direction: u8, vlans: [u16; 2]) -> FlowKey {
    let (source, destination) = (FlowKey::octets(ip.source), FlowKey::octets(ip.destination));
    let (client, service) =
        if direction == FORWARD { (source, destination) } else { (destination, source) };
    let protocol = FlowKey::THROUGH | u16::from(ip.protocol);
    FlowKey { client, service, vlans, protocol, client_port: 0, service_port: 0 }
}

fn key_of(ip: &Ip, direction: u8, vlans: [u16; 2]) -> FlowKey {
    let mut key = addresses(ip, direction, vlans);
    let Some(header) = ip.payload.first_chunk::<8>() else { return key };
    let (source, destination) = (get16(header, 0), get16(header, 2));
    (key.client_port, key.service_port) = match (ip.protocol, header[0]) {
        (TCP | UDP, _) if direction == FORWARD => (source, destination),
        (TCP | UDP, _) => (destination, source),
        (ICMP, 0 | 8) | (ICMP6, 128 | 129) => (get16(header, 4), 0),
        _ => (0, 0),
    };
    key
}

/// The start of the packet that an ICMP error is about, which the error's receiver sent.
fn quoted<'a>(error: &Ip<'a>) -> Option<Ip<'a>> {
    let quote = error.payload.get(8..)?;
    let ip = match (error.source.is_ipv4(), error.protocol, error.payload[0]) {
        (true, ICMP, 3 | 11 | 12) => {
            let fixed = quote.first_chunk::<20>().filter(|fixed| get16(fixed, 6) & 0x1fff == 0)?;
            let payload = quote.get(usize::from(fixed[0] & 15).max(5) * 4..)?;
            Ip::new(get::<4, _>(fixed, 12).into(), get::<4, _>(fixed, 16).into(), fixed[9], payload)
        }
        (false, ICMP6, 1..=4) => {
            let (fixed, mut payload) = quote.split_first_chunk::<40>()?;
            let mut protocol = fixed[6];
            while matches!(protocol, 0 | 43 | 44 | 60) {
                let header = payload.first_chunk::<8>()?;
                let len = if protocol == 44 { 8 } else { 8 + usize::from(header[1]) * 8 };
                (protocol, payload) = (header[0], payload.get(len..)?);
            }
            Ip::new(
                get::<16, _>(fixed, 8).into(),
                get::<16, _>(fixed, 24).into(),
                protocol,
                payload,
            )
        }
        _ => return None,
    };
    (ip.source == error.destination && ip.destination.to_canonical() == ip.destination)
        .then_some(ip)
}

impl Transit {
    pub(crate) fn of(ip: &Ip, direction: u8, vlans: [u16; 2]) -> Result<Self, Dropped> {
        let flags = match ip.protocol {
            _ if ip.fragment.is_some() => return Err(Dropped::Fragment),
            TCP => Tcp::parse(ip.payload)?.flags,
            UDP | ICMP | ICMP6 if ip.payload.len() < 8 => return Err(Malformed),
            _ => 0,
        };
        Ok(match matches!(ip.protocol, ICMP | ICMP6).then(|| quoted(ip)).flatten() {
            Some(about) => {
                Self { key: key_of(&about, direction ^ 1, vlans), is_error: true, flags }
            }
            None => Self { key: key_of(ip, direction, vlans), is_error: false, flags },
        })
    }
}
