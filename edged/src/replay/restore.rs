//! Turns a captured packet back into the frames that were on the wire.
//!
//! A capture is taken in a machine's kernel, not on the wire. It shows outgoing packets before the
//! network card's offloads have cut them into segments and filled in their checksums, and incoming
//! ones after the card has joined them. A capture also lacks whatever lies past its *snap length*,
//! the most bytes that it keeps of one packet.

use super::files::{MAX_PACKET, Record};
use super::ip_header::{self, MAX_LENGTH_FIELD, get_u16, put_u16};
use super::link_layer::{self, Converted, Vantage};
use super::notices::{Notice, Notices};
use super::sides::Direction;
use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use switch::wire::ethernet::Ethernet;
use switch::wire::ip::Ip;
use switch::wire::tcp::{self, Tcp};
use switch::wire::{IPV4, IPV6, TCP, checksum, offload};

/// No Ethernet link carries a longer packet.
const JUMBO_MTU: usize = 9216;
const USUAL_MTU: usize = 1500;
/// No sender cuts smaller segments, whatever its peer announces.
const SMALLEST_SEGMENT: usize = 48;
/// A packet's copy from another interface comes within this many packets of the original.
const REPEAT_WINDOW: usize = 32;

const TCP_MIN_HEADER_LEN: usize = 20;
/// The byte whose high half is the TCP header's length, in 32-bit words.
const TCP_DATA_OFFSET_AT: usize = 12;
/// A truncated packet can be used only if it has its TCP header up to the flags, or else all of its
/// UDP or ICMP header.
const TCP_BYTES_NEEDED: usize = 14;
const UDP_OR_ICMP_BYTES_NEEDED: usize = 8;

pub(super) struct Frame {
    pub bytes: Vec<u8>,
    /// How many of the last bytes are zeros in place of what the capture lacks.
    pub missing: usize,
}

/// A recent packet, by which its copy from another interface is recognised.
struct Sighting {
    contents_hash: u64,
    /// A hash of where the capture saw the packet.
    place_hash: u64,
}

#[derive(Default)]
pub(super) struct Restorer {
    /// The addresses of the chains that are services. A service reads a packet's data, so a
    /// truncated packet is of no use to it.
    pub service_addresses: HashSet<IpAddr>,
    pub notices: Notices,
    /// For each direction of a TCP connection, the maximum segment size (MSS) that its receiver
    /// announced.
    announced_mss: HashMap<Direction, usize>,
    /// The latest first.
    recent: VecDeque<Sighting>,
    hasher: RandomState,
}

impl Restorer {
    /// Returns the packet's frames, or none if it is skipped. Adds a notice for each thing that was
    /// wrong.
    pub(super) fn frames(&mut self, record: &Record) -> Vec<Frame> {
        let mut notices = Vec::new();
        match self.restore(record, &mut notices) {
            Ok(frames) => {
                for notice in notices {
                    self.notices.add(notice, record.number);
                }
                frames
            }
            Err(reason) => {
                self.notices.add(reason, record.number);
                Vec::new()
            }
        }
    }

    /// An error is the reason to skip the packet.
    fn restore(
        &mut self,
        record: &Record,
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<Frame>, Notice> {
        // Make an Ethernet frame of the packet's full length.
        let Converted { frame: mut bytes, vantage } =
            link_layer::to_ethernet(record.link, &record.bytes)?;
        if bytes.len() + record.missing > MAX_PACKET {
            return Err(Notice::TooLong);
        }
        bytes.resize(bytes.len() + record.missing, 0);
        let mut frame = Frame { bytes, missing: record.missing };

        // Find its IP packet, and complete the IP header.
        let Ok(link) = Ethernet::parse(&frame.bytes, None) else { return unparsable(frame) };
        let ether_type = link.kind;
        let ip_start = frame.bytes.len() - link.payload.len();
        if frame.missing > link.payload.len() {
            return Err(Notice::HeadersCut);
        }
        let filled = match ether_type {
            IPV4 => ip_header::fill_ipv4(&mut frame.bytes[ip_start..]).unwrap_or_default(),
            IPV6 => ip_header::fill_ipv6(&mut frame.bytes, ip_start).unwrap_or_default(),
            _ => {
                if frame.missing > 0 {
                    notices.push(Notice::DataCut);
                }
                return Ok(vec![frame]);
            }
        };
        let (mut ip, mut packet) = match Ip::parse(&frame.bytes[ip_start..]) {
            Ok(parsed) => parsed,
            Err(reason) => {
                if reason == switch::Dropped::Checksum {
                    notices.push(Notice::WrongChecksum);
                }
                return unparsable(frame);
            }
        };
        let payload_start = ip_start + packet.len() - ip.payload.len();
        if filled.length {
            // The packet is the whole rest of the frame, which may be more than the length field
            // can say.
            ip.payload = &frame.bytes[payload_start..];
            packet = &frame.bytes[ip_start..];
        }
        let ip_end = ip_start + packet.len();

        // See what the snap length cut. It may have cut only the link's padding, after the IP
        // packet.
        let captured_len = frame.bytes.len().saturating_sub(frame.missing);
        let missing_from_packet = ip_end.saturating_sub(captured_len);
        let is_whole = missing_from_packet == 0;
        if !is_whole {
            let needed =
                if ip.protocol == TCP { TCP_BYTES_NEEDED } else { UDP_OR_ICMP_BYTES_NEEDED };
            if captured_len < payload_start + needed {
                return Err(Notice::HeadersCut);
            }
            if self.service_addresses.contains(&ip.destination) {
                return Err(Notice::ServiceDataCut);
            }
            notices.push(Notice::DataCut);
        }
        if record.port.is_none() && self.is_repeat(&ip, record.interface, vantage) {
            notices.push(Notice::Repeated);
        }

        // Split a run of TCP segments. A packet that is complete and correct was sent as it is.
        let has_good_checksum = is_whole && ip.has_good_checksum();
        if let Some(size) = self.segment_size(&ip, packet.len())
            && (filled.length || !has_good_checksum)
        {
            notices.push(Notice::Split);
            return split(&frame.bytes[..ip_start], ip, packet, size, missing_from_packet);
        }
        if filled.length && packet.len() > MAX_LENGTH_FIELD {
            return Err(Notice::TooLong);
        }

        // Complete the TCP or UDP checksum, if an offload explains why it is wrong.
        let mut was_offloaded = filled.length || filled.checksum;
        if is_whole
            && !has_good_checksum
            && let Some(checksum_at) = checksum_offset(&ip)
        {
            // A card that joins segments leaves the first one's checksum.
            let was_joined = ip.protocol == TCP && packet.len() > USUAL_MTU;
            was_offloaded |= was_joined || is_partial_checksum(&ip, checksum_at);
            if was_offloaded {
                let pseudo_sum = !checksum(ip.pseudo_sum());
                put_u16(&mut frame.bytes, payload_start + checksum_at, pseudo_sum);
                offload::finish_checksum(&mut frame.bytes[..ip_end], payload_start, checksum_at);
            } else {
                notices.push(Notice::WrongChecksum);
            }
        }
        if was_offloaded {
            notices.push(Notice::Offloaded);
        }
        Ok(vec![frame])
    }

    /// Records the packet, and returns whether it was recently seen in another place. A machine
    /// that forwards a packet shows it more than once to a capture of all its interfaces.
    fn is_repeat(&mut self, ip: &Ip, interface: u32, vantage: Vantage) -> bool {
        let contents_hash = self.hasher.hash_one((ip.source, ip.destination, ip.payload));
        let place_hash = self.hasher.hash_one((interface, vantage));
        let is_repeat = self
            .recent
            .iter()
            .any(|seen| seen.contents_hash == contents_hash && seen.place_hash != place_hash);
        self.recent.truncate(REPEAT_WINDOW - 1);
        self.recent.push_front(Sighting { contents_hash, place_hash });
        is_repeat
    }

    /// If this is a TCP packet with more data than one segment can have had, returns the bytes of
    /// data in each segment. From a SYN, it records the MSS that the sender announces.
    fn segment_size(&mut self, ip: &Ip, packet_len: usize) -> Option<usize> {
        if ip.protocol != TCP || ip.fragment.is_some() {
            return None;
        }
        let segment = Tcp::parse(ip.payload).ok()?;
        let direction = Direction::new(ip, segment.source, segment.destination);
        if segment.flags & tcp::SYN != 0 {
            if let Some(mss) = mss_option(ip) {
                self.announced_mss.insert(direction.reversed(), mss);
            }
            return None;
        }
        let tcp_header_len = tcp_header(ip)?.len();
        let data_len = ip.payload.len() - tcp_header_len;
        let headers_len = packet_len - data_len;
        let size = match self.announced_mss.get(&direction) {
            // TCP's options take up part of the MSS.
            Some(mss) => mss.saturating_sub(tcp_header_len - TCP_MIN_HEADER_LEN),
            None if packet_len > JUMBO_MTU => USUAL_MTU.saturating_sub(headers_len),
            None => return None,
        };
        let size = size.min(MAX_LENGTH_FIELD.saturating_sub(headers_len)).max(SMALLEST_SEGMENT);
        (data_len > size).then_some(size)
    }
}

/// Deals with a frame whose headers cannot be parsed. If it is whole, it was malformed on the wire,
/// and is passed on for the gateway to count. Otherwise the snap length is to blame, and it is
/// skipped.
fn unparsable(frame: Frame) -> Result<Vec<Frame>, Notice> {
    if frame.missing == 0 { Ok(vec![frame]) } else { Err(Notice::HeadersCut) }
}

/// Where the TCP or UDP checksum is in the IP payload. `None` for a fragment, or if there is no
/// checksum.
fn checksum_offset(ip: &Ip) -> Option<usize> {
    let at = offload::checksum_at(ip.protocol)?;
    (ip.fragment.is_none() && at + size_of::<u16>() <= ip.payload.len()).then_some(at)
}

/// Whether the TCP or UDP checksum is one that a sender leaves for its card to finish: zero, or the
/// sum of the pseudo-header with or without the length.
fn is_partial_checksum(ip: &Ip, at: usize) -> bool {
    let Some(field) = get_u16(ip.payload, at) else { return false };
    let with_length = !checksum(ip.pseudo_sum());
    let without_length = !checksum(Ip { payload: &[], ..*ip }.pseudo_sum());
    field == 0 || field == with_length || field == without_length
}

/// The TCP header, with its options.
fn tcp_header<'a>(ip: &Ip<'a>) -> Option<&'a [u8]> {
    let words = ip.payload.get(TCP_DATA_OFFSET_AT)? >> 4;
    ip.payload.get(..usize::from(words) * 4)
}

/// The value of the TCP option for the maximum segment size.
fn mss_option(ip: &Ip) -> Option<usize> {
    const END: u8 = 0;
    const NO_OPERATION: u8 = 1;
    const MSS: u8 = 2;
    const MSS_LEN: u8 = 4;
    let mut options = tcp_header(ip)?.get(TCP_MIN_HEADER_LEN..)?;
    loop {
        options = match *options {
            [MSS, MSS_LEN, high, low, ..] => return Some(u16::from_be_bytes([high, low]).into()),
            [NO_OPERATION, ..] => &options[1..],
            [kind, len @ 2..=255, ..] if kind != END => options.get(len.into()..)?,
            _ => return None,
        };
    }
}

/// Cuts a TCP packet into frames that each have `size` bytes of data. `ip` is `packet`, parsed. The
/// capture lacks the packet's last `missing` bytes, which fall to the last frames.
fn split(
    link_header: &[u8],
    ip: Ip,
    packet: &[u8],
    size: usize,
    missing: usize,
) -> Result<Vec<Frame>, Notice> {
    let mut data_left = ip.payload.len() - tcp_header(&ip).map_or(0, <[u8]>::len);
    let mut frames = Vec::new();
    let add_frame = |segment: &[u8]| {
        let data_len = size.min(data_left);
        data_left -= data_len;
        frames.push(Frame {
            bytes: [link_header, segment].concat(),
            missing: missing.saturating_sub(data_left).min(data_len),
        });
    };
    let mut scratch = vec![0; MAX_LENGTH_FIELD];
    offload::split((ip, packet), size, &mut scratch, add_frame).map_err(|_| Notice::TooLong)?;
    Ok(frames)
}

#[cfg(test)]
mod tests {
    use super::*;
    use fastrand::Rng;
    use pcap_file::DataLink;
    use switch::wire::UDP;

    /// A TCP or UDP packet with some of its header fields as offloads leave them, or damaged.
    fn any_packet(rng: &mut Rng) -> Vec<u8> {
        let ends = [["198.18.0.1", "198.19.0.9"], ["2001:db8::1", "2001:db8::9"]][rng.usize(..2)];
        let [source, destination] = ends.map(|text| text.parse().expect("an address"));
        let mut payload = vec![0; [28, 60, 2000, 12_000, 70_000][rng.usize(..5)]];
        (payload[12], payload[13]) = (0x60, [tcp::SYN, tcp::ACK][rng.usize(..2)]);
        payload[20..24].copy_from_slice(&[2, 4, rng.u8(..), rng.u8(..)]);
        let ip = Ip::new(source, destination, [TCP, UDP][rng.usize(..2)], &payload);
        let mut packet = [&ip.header(0), &payload[..]].concat();
        for at in [2, 4, 10] {
            if rng.u8(..3) == 0 {
                packet[at..at + 2].fill(0);
            }
        }
        if source.is_ipv6() && rng.u8(..4) == 0 {
            packet.splice(40..40, [packet[6], 0, 0xc2, 4, 0, 0, 0, 0]);
            packet[6] = 0;
        }
        for _ in 0..rng.usize(..3) {
            packet[rng.usize(..48)] = [0, 0xff, 44, rng.u8(..)][rng.usize(..4)];
        }
        packet
    }

    #[test]
    fn any_record_gives_frames_or_a_reason_and_split_frames_are_valid() {
        let (mut rng, mut restorer, mut seen) = (Rng::with_seed(1), Restorer::default(), [0; 3]);
        let links = [DataLink::ETHERNET, DataLink::NULL, DataLink::LINUX_SLL, DataLink::LINUX_SLL2];
        for number in 1..6000 {
            let mut bytes = any_packet(&mut rng);
            let len = bytes.len();
            bytes.truncate(if rng.bool() { len } else { rng.usize(..120) });
            let missing = [len - bytes.len(), 0, rng.usize(..99)][rng.usize(..8).saturating_sub(5)];
            let link = links.get(rng.usize(..20)).copied().unwrap_or(DataLink::RAW);
            let record =
                Record { number, wall_ns: 0, link, bytes, missing, interface: 0, port: None };
            let frames = restorer.restore(&record, &mut Vec::new());
            assert!(frames.as_ref().map_or(true, |frames| !frames.is_empty()));
            let frames = frames.unwrap_or_default();
            for Frame { bytes, missing } in frames.iter().filter(|_| frames.len() > 1) {
                let (ip, _) = Ip::parse(&bytes[14..]).expect("a valid packet");
                assert!(ip.has_good_checksum());
                assert!(bytes[bytes.len() - missing..].iter().all(|&byte| byte == 0));
            }
            seen[frames.len().min(2)] += 1;
        }
        assert!(seen.iter().all(|&count| count > 100), "{seen:?}");
    }
}
