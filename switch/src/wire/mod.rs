//! Parses and builds frames and packets. This file has the protocol numbers, the Internet checksum
//! and the helpers that the other files share.
//!
//! The input is hostile. A parser checks a length once, by taking a header as an array, and reads
//! fields only at constant offsets in that array. So nothing here panics, and nothing allocates for
//! a packet.

pub mod cookie;
pub mod dhcp;
pub mod ethernet;
pub mod ip;
pub(crate) mod layout;
pub(crate) mod neighbour;
pub mod offload;
pub mod reassembly;
pub(crate) mod reset;
pub mod tcp;
pub(crate) mod transit;

use crate::FlowKey;
use layout::{icmp, udp};
use mma::abi::FORWARD;
use std::net::{IpAddr, SocketAddr};

/// EtherTypes. `VLAN` is 802.1Q's, and `OUTER_VLAN` is 802.1ad's.
pub const IPV4: u16 = 0x0800;
pub(crate) const ARP: u16 = 0x0806;
pub(crate) const VLAN: u16 = 0x8100;
pub const IPV6: u16 = 0x86dd;
pub(crate) const OUTER_VLAN: u16 = 0x88a8;

/// IP protocol numbers.
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMP6: u8 = 58;

/// Adds `bytes` to a running sum for the Internet checksum (RFC 1071). Only the last part that is
/// added may have an odd length.
pub fn sum(start: u32, bytes: &[u8]) -> u32 {
    // Wide words in the processor's own byte order give the same sum, once it is folded.
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let mut wide: u64 =
        words.iter().chain([&last]).map(|&word| u64::from(u32::from_ne_bytes(word))).sum();
    while wide >> 16 != 0 {
        wide = (wide & 0xffff) + (wide >> 16);
    }
    start + u32::from(u16::from_be(wide as u16))
}

/// Folds a sum from `sum` into the value of a checksum field.
pub fn checksum(sum: u32) -> u16 {
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

/// Reads a big-endian field of a header.
fn get16<const N: usize>(header: &[u8; N], at: usize) -> u16 {
    u16::from_be_bytes([header[at], header[at + 1]])
}

fn get32<const N: usize>(header: &[u8; N], at: usize) -> u32 {
    u32::from_be_bytes(get(header, at))
}

/// Copies a field of `M` bytes from a header.
fn get<const M: usize, const N: usize>(header: &[u8; N], at: usize) -> [u8; M] {
    std::array::from_fn(|n| header[at + n])
}

fn get_ipv4<const N: usize>(header: &[u8; N], at: usize) -> IpAddr {
    get::<4, N>(header, at).into()
}

fn get_ipv6<const N: usize>(header: &[u8; N], at: usize) -> IpAddr {
    get::<16, N>(header, at).into()
}

/// Writes a big-endian field of a header.
fn put16(header: &mut [u8], at: usize, value: u16) {
    header[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

fn put32(header: &mut [u8], at: usize, value: u32) {
    header[at..at + 4].copy_from_slice(&value.to_be_bytes());
}

/// The numbers that `made_up_headers` puts in a TCP header.
#[derive(Clone, Copy, Default)]
pub struct TcpNumbers {
    pub sequence: u32,
    pub acknowledgement: u32,
}

/// Makes up IP and transport headers for a payload that has none, as in socket mode, so that a
/// plugin or a capture can treat it as a packet. Only the IP header has a checksum.
pub fn made_up_headers(
    key: &FlowKey,
    direction: u8,
    numbers: TcpNumbers,
    payload: &[u8],
) -> Bytes<{ ip::MAX_HEADER_LEN + tcp::HEADER_LEN }> {
    let client = SocketAddr::new(key.client_address(), key.client_port);
    let service = SocketAddr::new(key.service_address(), key.service_port);
    let (from, to) = if direction == FORWARD { (client, service) } else { (service, client) };
    let (source_port, destination_port) = (from.port(), to.port());
    let protocol = key.protocol as u8;
    let transport: Bytes<{ tcp::HEADER_LEN }> = match protocol {
        TCP => {
            let header = tcp::Header {
                source_port,
                destination_port,
                sequence: numbers.sequence,
                acknowledged: numbers.acknowledgement,
                flags: tcp::ACK,
                window: u16::MAX,
            };
            Bytes::of(&[&header.to_bytes(0)])
        }
        UDP => {
            let len = (udp::HEADER_LEN + payload.len()) as u16;
            let no_checksum = 0;
            let fields = [source_port, destination_port, len, no_checksum].map(u16::to_be_bytes);
            Bytes::of(&[fields.as_flattened()])
        }
        _ => Bytes::of(&[&[0; icmp::HEADER_LEN]]),
    };
    // `Ip::header` uses only the length of the payload, so zeros stand in for it.
    static ZEROS: [u8; ip::MAX_PAYLOAD_LEN] = [0; _];
    let len = (transport.len() + payload.len()).min(ZEROS.len());
    Bytes::of(&[&ip::Ip::new(from.ip(), to.ip(), protocol, &ZEROS[..len]).header(0), &transport])
}

/// Up to `N` bytes on the stack, in which a header or a short packet is built.
pub struct Bytes<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Bytes<N> {
    fn of(parts: &[&[u8]]) -> Self {
        let mut built = Self { bytes: [0; N], len: 0 };
        for part in parts {
            built.add(part);
        }
        built
    }

    fn add(&mut self, part: &[u8]) {
        self.bytes[self.len..][..part.len()].copy_from_slice(part);
        self.len += part.len();
    }

    fn put16(&mut self, at: usize, value: u16) {
        put16(&mut self.bytes, at, value);
    }
}

impl<const N: usize> std::ops::Deref for Bytes<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
