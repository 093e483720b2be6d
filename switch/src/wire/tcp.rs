//! As much of TCP as steering and resets need.

use super::ip::Ip;
use super::{TCP, get, get16};
use crate::Dropped::{self, Malformed};
use crate::Reset;

pub(crate) const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub(crate) const RST: u8 = 4;
pub(crate) const PSH: u8 = 8;
pub const ACK: u8 = 16;
pub(crate) const CWR: u8 = 128;

#[derive(Debug, PartialEq)]
pub struct Tcp {
    pub source: u16,
    pub destination: u16,
    pub flags: u8,
    /// The sequence number after this segment's last.
    pub next: u32,
    pub acknowledged: u32,
}

impl Tcp {
    pub fn parse(bytes: &[u8]) -> Result<Self, Dropped> {
        let header = bytes.first_chunk::<20>().ok_or(Malformed)?;
        let (header_len, flags) = (usize::from(header[12] >> 4) * 4, header[13]);
        let len =
            bytes.len().checked_sub(header_len).filter(|_| header_len >= 20).ok_or(Malformed)?;
        let [sequence, acknowledged] = [4, 8].map(|at| u32::from_be_bytes(get(header, at)));
        let next = sequence.wrapping_add(len as u32 + (flags & (SYN | FIN)).count_ones());
        Ok(Self {
            source: get16(header, 0),
            destination: get16(header, 2),
            flags,
            next,
            acknowledged,
        })
    }
}

/// Returns the packet's IP header and segment to `send`.
pub fn reset<T>(reset: &Reset, send: impl FnOnce(&Ip) -> T) -> T {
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
