//! Checksum offload and segmentation offload, done in software.
//!
//! A sender on this machine leaves both jobs to its network card. A virtual link such as a veth has
//! no card, so its frames reach the gateway with unfinished checksums, or longer than the MTU.

use super::ethernet::Ethernet;
use super::ip::{Ip, Packet};
use super::layout::{ipv4, ipv6, udp};
use super::{TCP, UDP, checksum, get16, get32, put16, put32, sum, tcp};
use crate::Dropped;

/// The offset of the checksum in this protocol's header, if that checksum can be offloaded.
pub fn checksum_at(protocol: u8) -> Option<usize> {
    match protocol {
        TCP => Some(tcp::CHECKSUM_AT),
        UDP => Some(udp::CHECKSUM_AT),
        _ => None,
    }
}

/// Finishes an offloaded checksum, as a card would. Returns `None` if the field is out of bounds.
///
/// The checksum covers the frame from `start` on. Its field is `offset` bytes after `start`, and
/// holds the pseudo-header's sum until then.
pub fn finish_checksum(frame: &mut [u8], start: usize, offset: usize) -> Option<()> {
    let checksum = checksum(sum(0, frame.get(start..)?));
    // In UDP, 0 would mean that there is no checksum. 0xffff has the same value in the sum.
    let checksum = if checksum == 0 { 0xffff } else { checksum };
    put16(frame.get_mut(start + offset..start + offset + 2)?, 0, checksum);
    Some(())
}

/// Finishes the frame's checksum if it is unfinished, and otherwise returns `None`.
///
/// This is for AF_XDP and netmap, where the kernel does not say which checksums are unfinished.
/// Such a checksum is recognised by its value, which is the pseudo-header's sum.
pub fn finish_checksum_if_due(frame: &mut [u8]) -> Option<()> {
    let link = Ethernet::parse(frame, None).ok()?;
    let (ip, packet) = link.ip().ok()??;
    if ip.fragment.is_some() {
        return None;
    }
    let offset = checksum_at(ip.protocol)?;
    if *ip.payload.get(offset..offset + 2)? != unfinished_checksum(&ip).to_be_bytes() {
        return None;
    }
    let link_header_len = frame.len() - link.payload.len();
    let end = link_header_len + packet.len();
    let start = end - ip.payload.len();
    finish_checksum(&mut frame[..end], start, offset)
}

/// What a sender leaves in an offloaded checksum's field: the pseudo-header's sum, folded.
fn unfinished_checksum(ip: &Ip) -> u16 {
    !checksum(ip.pseudo_sum())
}

/// Cuts a long TCP or UDP packet into segments with up to `size` bytes of data each. Every segment
/// is built in `scratch`, as a whole IP packet, and passed to `each`.
///
/// Fails with `TooLarge` for another protocol, or if `size` is 0.
pub fn split(
    (ip, packet): Packet,
    size: usize,
    scratch: &mut [u8],
    mut each: impl FnMut(&[u8]),
) -> Result<(), Dropped> {
    let checksum_offset = checksum_at(ip.protocol).ok_or(Dropped::TooLarge)?;
    if size == 0 {
        return Err(Dropped::TooLarge);
    }
    let ip_header_len = packet.len() - ip.payload.len();
    let transport_header_len = if ip.protocol == TCP {
        let header = ip.payload.first_chunk().ok_or(Dropped::Malformed)?;
        tcp::header_len(header).max(tcp::HEADER_LEN)
    } else {
        udp::HEADER_LEN
    };
    let (headers, data) =
        packet.split_at_checked(ip_header_len + transport_header_len).ok_or(Dropped::Malformed)?;
    for (index, chunk) in data.chunks(size).enumerate() {
        let len = headers.len() + chunk.len();
        let segment = scratch.get_mut(..len).ok_or(Dropped::TooLarge)?;
        segment[..headers.len()].copy_from_slice(headers);
        segment[headers.len()..].copy_from_slice(chunk);
        let (ip_header, payload) = segment.split_at_mut(ip_header_len);

        if ip.source.is_ipv4()
            && let Some(&fixed) = ip_header.first_chunk::<{ ipv4::HEADER_LEN }>()
        {
            put16(ip_header, ipv4::TOTAL_LEN_AT, len as u16);
            put16(ip_header, ipv4::ID_AT, get16(&fixed, ipv4::ID_AT).wrapping_add(index as u16));
            put16(ip_header, ipv4::CHECKSUM_AT, 0);
            put16(ip_header, ipv4::CHECKSUM_AT, checksum(sum(0, ip_header)));
        } else {
            put16(ip_header, ipv6::PAYLOAD_LEN_AT, (len - ipv6::HEADER_LEN) as u16);
        }

        if ip.protocol == TCP
            && let Some(header) = payload.first_chunk_mut::<{ tcp::HEADER_LEN }>()
        {
            let sequence = get32(header, tcp::SEQUENCE_AT).wrapping_add((index * size) as u32);
            put32(header, tcp::SEQUENCE_AT, sequence);
            // Only the first segment keeps CWR, and only the last keeps FIN and PSH.
            if index > 0 {
                header[tcp::FLAGS_AT] &= !tcp::CWR;
            }
            if (index + 1) * size < data.len() {
                header[tcp::FLAGS_AT] &= !(tcp::FIN | tcp::PSH);
            }
        } else {
            put16(payload, udp::LEN_AT, (len - ip_header_len) as u16);
        }

        put16(payload, checksum_offset, unfinished_checksum(&Ip { payload, ..ip }));
        finish_checksum(payload, 0, checksum_offset);
        each(segment);
    }
    Ok(())
}
