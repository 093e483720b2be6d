//! The work that a sender on this machine left to hardware that a virtual link does not have.

use super::ethernet::Ethernet;
use super::ip::Ip;
use super::{TCP, UDP, checksum, get, get16, sum, tcp};
use crate::Dropped;

fn put16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// Where a protocol's header has the checksum that hardware can fill in.
pub fn checksum_at(protocol: u8) -> Option<usize> {
    [(TCP, 16), (UDP, 6)].iter().find(|(it, _)| *it == protocol).map(|&(_, at)| at)
}

/// Fills in the checksum at `offset` after `start`, which holds the pseudo-header's sum.
pub fn finish_checksum(frame: &mut [u8], start: usize, offset: usize) -> Option<()> {
    let checksum = checksum(sum(0, frame.get(start..)?));
    let checksum = if checksum == 0 { 0xffff } else { checksum };
    put16(frame.get_mut(start + offset..start + offset + 2)?, 0, checksum);
    Some(())
}

/// The same for a port that is not told: a checksum is unfinished if it equals that sum.
pub fn finish_checksum_if_due(frame: &mut [u8]) -> Option<()> {
    let link = Ethernet::parse(frame, None).ok()?;
    let (ip, packet) = link.ip().ok()?.filter(|(ip, _)| ip.fragment.is_none())?;
    let offset = checksum_at(ip.protocol)?;
    if *ip.payload.get(offset..offset + 2)? != (!checksum(ip.pseudo_sum())).to_be_bytes() {
        return None;
    }
    let end = frame.len() - link.payload.len() + packet.len();
    let start = end - ip.payload.len();
    finish_checksum(&mut frame[..end], start, offset)
}

/// Cuts a long TCP or UDP packet into ones that carry `size` bytes each.
pub fn split(
    (ip, packet): (Ip, &[u8]),
    size: usize,
    scratch: &mut [u8],
    mut each: impl FnMut(&[u8]),
) -> Result<(), Dropped> {
    let offset = checksum_at(ip.protocol).filter(|_| size > 0).ok_or(Dropped::TooLarge)?;
    let start = packet.len() - ip.payload.len();
    let inner = match ip.payload.first_chunk::<20>() {
        Some(header) if ip.protocol == TCP => (usize::from(header[12] >> 4) * 4).max(20),
        _ if ip.protocol == TCP => return Err(Dropped::Malformed),
        _ => 8,
    };
    let (headers, data) = packet.split_at_checked(start + inner).ok_or(Dropped::Malformed)?;
    for (n, part) in data.chunks(size).enumerate() {
        let len = headers.len() + part.len();
        let piece = scratch.get_mut(..len).ok_or(Dropped::TooLarge)?;
        piece[..headers.len()].copy_from_slice(headers);
        piece[headers.len()..].copy_from_slice(part);
        let (outer, payload) = piece.split_at_mut(start);
        if let (true, Some(&fixed)) = (ip.source.is_ipv4(), outer.first_chunk::<20>()) {
            put16(outer, 2, len as u16);
            put16(outer, 4, get16(&fixed, 4).wrapping_add(n as u16));
            put16(outer, 10, 0);
            put16(outer, 10, checksum(sum(0, outer)));
        } else {
            put16(outer, 4, (len - 40) as u16);
        }
        if let (TCP, Some(header)) = (ip.protocol, payload.first_chunk_mut::<20>()) {
            let sequence = u32::from_be_bytes(get(header, 4)).wrapping_add((n * size) as u32);
            header[4..8].copy_from_slice(&sequence.to_be_bytes());
            let only_last = if (n + 1) * size < data.len() { tcp::FIN | tcp::PSH } else { 0 };
            header[13] &= !(only_last | if n > 0 { tcp::CWR } else { 0 });
        } else {
            put16(payload, 4, (len - start) as u16);
        }
        put16(payload, offset, !checksum(Ip { payload, ..ip }.pseudo_sum()));
        finish_checksum(payload, 0, offset);
        each(piece);
    }
    Ok(())
}
