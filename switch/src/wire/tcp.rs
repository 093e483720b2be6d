//! The TCP header: as much of it as steering, resets and SYN cookies need. TCP itself is done by
//! the kernel, or by a guest's `tcp` stage.

use super::layout::{DESTINATION_PORT_AT, SOURCE_PORT_AT};
use super::{get16, get32, put16, put32};
use crate::Dropped::{self, Malformed};

pub(crate) const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub(crate) const RST: u8 = 4;
pub(crate) const PSH: u8 = 8;
pub const ACK: u8 = 16;
pub(crate) const CWR: u8 = 128;

/// The header's length without options, and the offsets of its fields.
pub(crate) const HEADER_LEN: usize = 20;
pub(super) const SEQUENCE_AT: usize = 4;
pub(super) const ACKNOWLEDGED_AT: usize = 8;
const DATA_OFFSET_AT: usize = 12;
pub(super) const FLAGS_AT: usize = 13;
pub(super) const WINDOW_AT: usize = 14;
pub(super) const CHECKSUM_AT: usize = 16;

/// The length in bytes that a header claims for itself, options included.
pub(super) fn header_len(header: &[u8; HEADER_LEN]) -> usize {
    usize::from(header[DATA_OFFSET_AT] >> 4) * 4
}

/// What a received segment's header says.
#[derive(Debug, PartialEq)]
pub struct Tcp {
    /// The two ports.
    pub source: u16,
    pub destination: u16,
    pub flags: u8,
    /// The sequence number after this segment's last.
    pub next: u32,
    pub acknowledged: u32,
    pub window: u16,
    pub has_data: bool,
}

impl Tcp {
    pub fn parse(segment: &[u8]) -> Result<Self, Dropped> {
        let header = segment.first_chunk::<HEADER_LEN>().ok_or(Malformed)?;
        let header_len = header_len(header);
        if header_len < HEADER_LEN {
            return Err(Malformed);
        }
        let data_len = segment.len().checked_sub(header_len).ok_or(Malformed)?;
        let flags = header[FLAGS_AT];
        // SYN and FIN each use a sequence number.
        let numbers_used = data_len as u32 + (flags & (SYN | FIN)).count_ones();
        Ok(Self {
            source: get16(header, SOURCE_PORT_AT),
            destination: get16(header, DESTINATION_PORT_AT),
            flags,
            next: get32(header, SEQUENCE_AT).wrapping_add(numbers_used),
            acknowledged: get32(header, ACKNOWLEDGED_AT),
            window: get16(header, WINDOW_AT),
            has_data: data_len > 0,
        })
    }
}

/// The fields of a header that the host builds.
pub(super) struct Header {
    pub source_port: u16,
    pub destination_port: u16,
    pub sequence: u32,
    pub acknowledged: u32,
    pub flags: u8,
    pub window: u16,
}

impl Header {
    /// Encodes the header, with a checksum of 0. `options_len` bytes of options are to follow it.
    pub(super) fn to_bytes(&self, options_len: usize) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        put16(&mut bytes, SOURCE_PORT_AT, self.source_port);
        put16(&mut bytes, DESTINATION_PORT_AT, self.destination_port);
        put32(&mut bytes, SEQUENCE_AT, self.sequence);
        put32(&mut bytes, ACKNOWLEDGED_AT, self.acknowledged);
        bytes[DATA_OFFSET_AT] = (((HEADER_LEN + options_len) / 4) as u8) << 4;
        bytes[FLAGS_AT] = self.flags;
        put16(&mut bytes, WINDOW_AT, self.window);
        bytes
    }
}
