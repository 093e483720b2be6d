//! Builds a TCP reset.

use super::TCP;
use super::ip::Ip;
use super::tcp::{ACK, RST};
use crate::Reset;

/// Returns the packet's IP header and segment to `send`.
pub fn with_packet<T>(reset: &Reset, send: impl FnOnce(&Ip) -> T) -> T {
    let (key, mut segment) = (&reset.key, [0; 20]);
    segment[0..2].copy_from_slice(&key.service_port.to_be_bytes());
    segment[2..4].copy_from_slice(&key.client_port.to_be_bytes());
    segment[if reset.of_syn { 8..12 } else { 4..8 }].copy_from_slice(&reset.number.to_be_bytes());
    (segment[12], segment[13]) = (5 << 4, if reset.of_syn { RST | ACK } else { RST });
    let (source, destination) = (key.service_address(), key.client_address());
    let ip = Ip::new(source, destination, TCP, &[]);
    let checksum = Ip { payload: &segment, ..ip }.payload_checksum();
    segment[16..18].copy_from_slice(&checksum.to_be_bytes());
    send(&Ip { payload: &segment, ..ip })
}
