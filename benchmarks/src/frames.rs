//! The frames that the switch's benchmarks send.

use std::net::Ipv4Addr;
use switch::wire::{UDP, ip::Ip};

/// A UDP frame of this length from one of up to 65,536 clients, to port 53 of a remote address.
pub fn from_client(client: usize, len: usize) -> Vec<u8> {
    let mut udp = vec![0; len - 34];
    udp[..6].copy_from_slice(&[5000, 53, len as u16 - 34].map(u16::to_be_bytes).concat());
    let source = Ipv4Addr::new(198, 19, (client >> 8) as u8, client as u8);
    let header = Ip::new(source.into(), Ipv4Addr::new(198, 18, 0, 10).into(), UDP, &udp).header(0);
    [&[2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 8, 0][..], &header, &udp].concat()
}
