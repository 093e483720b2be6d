//! Fills in the fields of a captured IP header that the sender left for its network card to fill.
//!
//! With offloads, a capture can show a zero for the packet's length or for the IPv4 header's
//! checksum. `restore` calls this before it parses a packet, since the parser would refuse both.

use switch::wire::{TCP, UDP, checksum, sum};

/// The greatest length that an IP header can state. A longer packet is given this length.
pub(super) const MAX_LENGTH_FIELD: usize = 65_535;

const IPV4_MIN_HEADER_LEN: usize = 20;
const IPV4_LENGTH_AT: usize = 2;
const IPV4_CHECKSUM_AT: usize = 10;

const IPV6_HEADER_LEN: usize = 40;
const IPV6_LENGTH_AT: usize = 4;
const IPV6_NEXT_HEADER_AT: usize = 6;
const HOP_BY_HOP: u8 = 0;
/// The length of a hop-by-hop header that holds only the jumbo payload option.
const JUMBO_HEADER_LEN: usize = 8;
/// That header's bytes after its first: no further length, the option's type, and the option's
/// length.
const JUMBO_OPTION: [u8; 3] = [0, 0xc2, 4];

/// Which fields had to be filled in.
#[derive(Default)]
pub(super) struct Filled {
    pub length: bool,
    pub checksum: bool,
}

/// Reads a big-endian number.
pub(super) fn get_u16(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

pub(super) fn put_u16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// Returns `None`, and changes nothing, if the header is malformed or cut short.
pub(super) fn fill_ipv4(packet: &mut [u8]) -> Option<Filled> {
    let len = packet.len().min(MAX_LENGTH_FIELD) as u16;
    let header_len = usize::from(packet.first()? & 0x0f) * 4;
    if header_len < IPV4_MIN_HEADER_LEN {
        return None;
    }
    let header = packet.get_mut(..header_len)?;
    // Zero can also be the right checksum.
    let is_checksum_right = checksum(sum(0, header)) == 0;
    let filled = Filled {
        length: get_u16(header, IPV4_LENGTH_AT)? == 0,
        checksum: get_u16(header, IPV4_CHECKSUM_AT)? == 0 && !is_checksum_right,
    };
    if filled.length {
        put_u16(header, IPV4_LENGTH_AT, len);
    }
    if filled.length || filled.checksum {
        put_u16(header, IPV4_CHECKSUM_AT, 0);
        put_u16(header, IPV4_CHECKSUM_AT, checksum(sum(0, header)));
    }
    Some(filled)
}

/// Fills in the length of the IPv6 packet at `start` in the frame. A packet of over 64 KiB may have
/// its length in a hop-by-hop header, which is taken out. Returns `None` if it changes nothing.
pub(super) fn fill_ipv6(frame: &mut Vec<u8>, start: usize) -> Option<Filled> {
    let payload_start = start + IPV6_HEADER_LEN;
    let header = frame.get(start..payload_start)?;
    let after_header = frame.get(payload_start..payload_start + JUMBO_HEADER_LEN)?;
    if get_u16(header, IPV6_LENGTH_AT)? != 0 {
        return None;
    }
    match header[IPV6_NEXT_HEADER_AT] {
        TCP | UDP => {}
        HOP_BY_HOP if after_header[1..].starts_with(&JUMBO_OPTION) => {
            // The hop-by-hop header's first byte names the header after it.
            frame[start + IPV6_NEXT_HEADER_AT] = frame[payload_start];
            frame.drain(payload_start..payload_start + JUMBO_HEADER_LEN);
        }
        _ => return None,
    }
    let payload_len = (frame.len() - payload_start).min(MAX_LENGTH_FIELD) as u16;
    put_u16(frame, start + IPV6_LENGTH_AT, payload_len);
    Some(Filled { length: true, checksum: false })
}
