//! As much of TCP as steering and resets need.

use super::{get, get16};
use crate::Dropped::{self, Malformed};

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
