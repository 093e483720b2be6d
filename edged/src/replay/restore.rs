//! Turns a captured packet back into the frames that were on the wire.
//!
//! A capture is taken inside the host. It shows outgoing packets before the card has cut them up and
//! filled in their checksums, incoming ones after it has joined them, and none past the snap length.

use super::files::{MAX_PACKET, Record};
use super::link_layer::{self, Converted};
use super::notes::{Note, Notes};
use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use switch::wire::ethernet::Ethernet;
use switch::wire::ip::Ip;
use switch::wire::tcp::{self, Tcp};
use switch::wire::{IPV4, IPV6, TCP, UDP, checksum, offload, sum};

const MAX_LENGTH_FIELD: usize = 65_535;
/// No Ethernet link carries a longer packet.
const JUMBO_MTU: usize = 9216;
const USUAL_MTU: usize = 1500;
/// No sender cuts smaller segments, whatever its peer announces.
const SMALLEST_SEGMENT: usize = 48;
/// A packet's copy from another interface comes within so many packets of it.
const RECENT: usize = 32;

pub(super) struct Frame {
    pub bytes: Vec<u8>,
    /// How many of the last bytes are zeros in place of what the capture lacks.
    pub missing: usize,
}

/// The sender's and the receiver's address and port.
type Direction = ((IpAddr, u16), (IpAddr, u16));

#[derive(Default)]
pub(super) struct Restorer {
    /// The addresses of the chains that read a packet's data.
    pub services: HashSet<IpAddr>,
    pub notes: Notes,
    /// The maximum segment size that each receiver announced.
    segment_sizes: HashMap<Direction, usize>,
    /// For the latest packets, a hash of the contents and one of where they were seen.
    recent: VecDeque<(u64, u64)>,
    hasher: RandomState,
}

fn get16(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

fn put16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// What offloads had left out of an IP header.
#[derive(Default)]
struct Unfinished {
    length: bool,
    checksum: bool,
}

/// A length that does not fit its field becomes the greatest that does.
fn finish_ipv4_header(packet: &mut [u8]) -> Option<Unfinished> {
    let len = packet.len().min(MAX_LENGTH_FIELD) as u16;
    let header_len = usize::from(packet.first()? & 15) * 4;
    let header = packet.get_mut(..header_len).filter(|_| header_len >= 20)?;
    let (has_no_checksum, is_right) = (get16(header, 10)? == 0, checksum(sum(0, header)) == 0);
    let left =
        Unfinished { length: get16(header, 2)? == 0, checksum: has_no_checksum && !is_right };
    if left.length {
        put16(header, 2, len);
    }
    if left.length || left.checksum {
        put16(header, 10, 0);
        put16(header, 10, checksum(sum(0, header)));
    }
    Some(left)
}

/// Also takes out the hop-by-hop header that holds the length of a packet of over 64 KiB.
fn finish_ipv6_header(frame: &mut Vec<u8>, start: usize) -> Option<Unfinished> {
    const JUMBO_OPTION: [u8; 3] = [0, 0xc2, 4];
    let packet = frame.get(start..)?.first_chunk::<48>()?;
    let has_jumbo_option = packet[6] == 0 && packet[41..44] == JUMBO_OPTION;
    if get16(packet, 4)? != 0 || !(has_jumbo_option || matches!(packet[6], TCP | UDP)) {
        return None;
    }
    if has_jumbo_option {
        frame[start + 6] = frame[start + 40];
        frame.drain(start + 40..start + 48);
    }
    let len = (frame.len() - start - 40).min(MAX_LENGTH_FIELD) as u16;
    put16(frame, start + 4, len);
    Some(Unfinished { length: true, checksum: false })
}

/// Whether the TCP or UDP checksum is one that a sender leaves for its card: zero, or the sum of the
/// pseudo-header with or without the length.
fn awaits_checksum(ip: &Ip, at: usize) -> bool {
    let sums = [ip.pseudo_sum(), Ip { payload: &[], ..*ip }.pseudo_sum()];
    get16(ip.payload, at).is_some_and(|it| it == 0 || sums.iter().any(|&sum| it == !checksum(sum)))
}

fn tcp_header<'a>(ip: &Ip<'a>) -> Option<&'a [u8]> {
    ip.payload.get(..usize::from(ip.payload.get(12)? >> 4) * 4)
}

fn announced_segment_size(ip: &Ip) -> Option<usize> {
    const END: u8 = 0;
    const PADDING: u8 = 1;
    const SEGMENT_SIZE: u8 = 2;
    let mut options = tcp_header(ip)?.get(20..)?;
    loop {
        options = match *options {
            [SEGMENT_SIZE, 4, high, low, ..] => {
                return Some(u16::from_be_bytes([high, low]).into());
            }
            [PADDING, ..] => &options[1..],
            [kind, len @ 2..=255, ..] if kind != END => options.get(len.into()..)?,
            _ => return None,
        };
    }
}

impl Restorer {
    /// Gives no frame for a packet that is skipped, and notes why.
    pub(super) fn frames(&mut self, record: &Record) -> Vec<Frame> {
        let mut found = Vec::new();
        let frames = self.restore(record, &mut found).unwrap_or_else(|reason| {
            found = vec![reason];
            Vec::new()
        });
        found.into_iter().for_each(|note| self.notes.add(note, record.number));
        frames
    }

    fn restore(&mut self, record: &Record, notes: &mut Vec<Note>) -> Result<Vec<Frame>, Note> {
        let Converted { frame: mut bytes, place } =
            link_layer::to_ethernet(record.link, &record.bytes)?;
        if bytes.len() + record.missing > MAX_PACKET {
            return Err(Note::TooLong);
        }
        bytes.resize(bytes.len() + record.missing, 0);
        let mut frame = Frame { bytes, missing: record.missing };
        // The gateway counts a frame that is broken in itself.
        let broken = |frame: Frame| match frame.missing {
            0 => Ok(vec![frame]),
            _ => Err(Note::HeadersCut),
        };

        let Ok(link) = Ethernet::parse(&frame.bytes, None) else { return broken(frame) };
        let (kind, start) = (link.kind, frame.bytes.len() - link.payload.len());
        if frame.missing > link.payload.len() {
            return Err(Note::HeadersCut);
        }
        let unfinished = match kind {
            IPV4 => finish_ipv4_header(&mut frame.bytes[start..]).unwrap_or_default(),
            IPV6 => finish_ipv6_header(&mut frame.bytes, start).unwrap_or_default(),
            _ => {
                notes.extend((frame.missing > 0).then_some(Note::DataCut));
                return Ok(vec![frame]);
            }
        };
        let (mut ip, mut packet) = match Ip::parse(&frame.bytes[start..]) {
            Ok(parsed) => parsed,
            Err(reason) => {
                notes.extend((reason == switch::Dropped::Checksum).then_some(Note::WrongChecksum));
                return broken(frame);
            }
        };
        let payload_start = start + packet.len() - ip.payload.len();
        if unfinished.length {
            (ip.payload, packet) = (&frame.bytes[payload_start..], &frame.bytes[start..]);
        }

        // The snap length may have cut only the link's padding.
        let (captured, end) =
            (frame.bytes.len().saturating_sub(frame.missing), start + packet.len());
        let lacking = end.saturating_sub(captured);
        if lacking > 0 {
            // Up to TCP's flags, or all of a UDP or ICMP header.
            if captured < payload_start + if ip.protocol == TCP { 14 } else { 8 } {
                return Err(Note::HeadersCut);
            }
            if self.services.contains(&ip.destination) {
                return Err(Note::ServiceDataCut);
            }
            notes.push(Note::DataCut);
        }
        if record.port.is_none() && self.is_repeat(&ip, (record.interface, place)) {
            notes.push(Note::Repeated);
        }

        let checksum_at = offload::checksum_at(ip.protocol)
            .filter(|&at| ip.fragment.is_none() && at + 2 <= ip.payload.len());
        let is_right = lacking == 0 && ip.has_good_checksum();
        let segment_size = self.segment_size(&ip, packet.len());
        if let Some(size) = segment_size.filter(|_| unfinished.length || !is_right) {
            notes.push(Note::Split);
            return split(&frame.bytes[..start], (ip, packet), size, lacking);
        }
        if unfinished.length && packet.len() > MAX_LENGTH_FIELD {
            return Err(Note::TooLong);
        }

        let mut was_offloaded = unfinished.length || unfinished.checksum;
        if let Some(at) = checksum_at.filter(|_| lacking == 0 && !is_right) {
            // A card that joins segments leaves the first one's checksum.
            let was_joined = ip.protocol == TCP && packet.len() > USUAL_MTU;
            was_offloaded |= was_joined || awaits_checksum(&ip, at);
            if was_offloaded {
                let pseudo_sum = !checksum(ip.pseudo_sum());
                put16(&mut frame.bytes, payload_start + at, pseudo_sum);
                offload::finish_checksum(&mut frame.bytes[..end], payload_start, at);
            } else {
                notes.push(Note::WrongChecksum);
            }
        }
        notes.extend(was_offloaded.then_some(Note::Offloaded));
        Ok(vec![frame])
    }

    /// A host that forwards a packet shows it to a capture of all its interfaces more than once.
    fn is_repeat(&mut self, ip: &Ip, place: (u32, [u8; 5])) -> bool {
        let contents = self.hasher.hash_one((ip.source, ip.destination, ip.payload));
        let place = self.hasher.hash_one(place);
        let is_repeat = self.recent.iter().any(|&seen| seen.0 == contents && seen.1 != place);
        self.recent.truncate(RECENT - 1);
        self.recent.push_front((contents, place));
        is_repeat
    }

    /// The data in each segment, if this is a TCP packet that is longer than its path can have taken.
    fn segment_size(&mut self, ip: &Ip, packet_len: usize) -> Option<usize> {
        if ip.protocol != TCP || ip.fragment.is_some() {
            return None;
        }
        let segment = Tcp::parse(ip.payload).ok()?;
        let (from, to) = ((ip.source, segment.source), (ip.destination, segment.destination));
        if segment.flags & tcp::SYN != 0 {
            self.segment_sizes.extend(announced_segment_size(ip).map(|size| ((to, from), size)));
            return None;
        }
        let tcp_len = tcp_header(ip)?.len();
        let data_len = ip.payload.len() - tcp_len;
        let headers_len = packet_len - data_len;
        let size = match self.segment_sizes.get(&(from, to)) {
            // An announced size does not allow for TCP's options.
            Some(announced) => announced.saturating_sub(tcp_len - 20),
            None if packet_len > JUMBO_MTU => USUAL_MTU.saturating_sub(headers_len),
            None => return None,
        };
        let size = size.min(MAX_LENGTH_FIELD.saturating_sub(headers_len)).max(SMALLEST_SEGMENT);
        (data_len > size).then_some(size)
    }
}

/// The capture lacks the packet's last `lacking` bytes.
fn split(
    link_header: &[u8],
    (ip, packet): (Ip, &[u8]),
    size: usize,
    lacking: usize,
) -> Result<Vec<Frame>, Note> {
    let mut data_left = ip.payload.len() - tcp_header(&ip).map_or(0, <[u8]>::len);
    let (mut frames, mut scratch) = (Vec::new(), vec![0; MAX_LENGTH_FIELD]);
    let each = |piece: &[u8]| {
        let data_len = size.min(data_left);
        data_left -= data_len;
        let missing = lacking.saturating_sub(data_left).min(data_len);
        frames.push(Frame { bytes: [link_header, piece].concat(), missing });
    };
    offload::split((ip, packet), size, &mut scratch, each).map_err(|_| Note::TooLong)?;
    Ok(frames)
}

#[cfg(test)]
mod tests {
    use super::*;
    use fastrand::Rng;
    use pcap_file::DataLink;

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
