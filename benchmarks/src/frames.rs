//! The frames that the switch's benchmarks send: UDP over IPv4, from many clients to one server.

use std::net::Ipv4Addr;
use switch::wire::{IPV4, UDP, ip::Ip};

const ETHERNET_HEADER_LEN: usize = 14;
const UDP_START: usize = ETHERNET_HEADER_LEN + 20;
/// Where a frame's UDP data starts.
pub const DATA_START: usize = UDP_START + 8;
const SOURCE_ADDRESS_START: usize = ETHERNET_HEADER_LEN + 12;

const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// The first half of each client's address. The second half is the client's number.
const CLIENT_NETWORK: [u8; 2] = [198, 19];
const SERVER_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 10);
const CLIENT_PORT: u16 = 5000;
const SERVER_PORT: u16 = 53;

/// A frame of `len` bytes from one of up to 65,536 clients. Its data is zeros, and has no checksum.
pub fn from_client(client: usize, len: usize) -> Vec<u8> {
    let udp_len = len - UDP_START;
    let mut udp = [CLIENT_PORT, SERVER_PORT, udp_len as u16].map(u16::to_be_bytes).concat();
    udp.resize(udp_len, 0);
    let [high, low] = (client as u16).to_be_bytes();
    let source = Ipv4Addr::new(CLIENT_NETWORK[0], CLIENT_NETWORK[1], high, low);
    let ip_header = Ip::new(source.into(), SERVER_ADDRESS.into(), UDP, &udp).header(0);
    [&SERVER_MAC[..], &CLIENT_MAC, &IPV4.to_be_bytes(), &ip_header, &udp].concat()
}

/// Whether the frame has a client's source address, unlike other traffic that a link may carry.
pub fn is_from_client(frame: &[u8]) -> bool {
    frame.get(SOURCE_ADDRESS_START..).is_some_and(|source| source.starts_with(&CLIENT_NETWORK))
}
