//! SYN cookies, which keep a flood of SYNs from taking instances.
//!
//! The host answers a SYN itself and remembers nothing. That SYN-ACK is the *challenge*, and its
//! sequence number is the cookie: three bytes of a keyed hash, and one byte for the SYN's options.
//! Only a client at the SYN's address sees the cookie, so an ACK that returns it is proof of that
//! address. The host then rebuilds the SYN for the guest's own TCP.

use super::ip::Ip;
use super::layout::{ipv4, ipv6};
use super::tcp::{self, ACK, SYN};
use super::{Bytes, TCP, get16, get32};
use crate::{Arrival, FlowKey};
use serde::{Deserialize, Serialize};
use std::hash::{BuildHasher, Hasher, RandomState};
use std::sync::LazyLock;

/// A cookie is valid in the period in which it was made, and in the next.
const PERIOD_NS: u64 = 32_000_000_000;
/// The link's MTU is clamped to this range before a challenge's segment size is derived from it.
const MIN_MTU: u32 = 552;
const MAX_MTU: u32 = 9000;

/// The maximum segment sizes that a cookie can hold. A client's is rounded down to one of these.
const SEGMENT_SIZES: [u16; 8] = [216, 536, 1220, 1300, 1380, 1440, 1460, 8940];
/// The size that applies to a SYN without that option.
const DEFAULT_SEGMENT_SIZE: u16 = 536;
const MAX_SCALE: u8 = 14;
/// Stands for a SYN without the window scale option.
const NO_SCALE: u8 = 15;

/// The kinds of TCP option. Every kind but the first two is followed by the option's length.
const END_OF_OPTIONS: u8 = 0;
const NOP: u8 = 1;
const SEGMENT_SIZE: u8 = 2;
const WINDOW_SCALE: u8 = 3;
const SACK_PERMITTED: u8 = 4;

/// A built segment has room for three options, each padded to four bytes.
const OPTIONS_LEN: usize = 12;
const SEGMENT_LEN: usize = tcp::HEADER_LEN + OPTIONS_LEN;
const MAX_PACKET_LEN: usize = ipv6::HEADER_LEN + SEGMENT_LEN;

/// A SYN's options, packed into a cookie's low byte. From the top: three bits for an index in
/// `SEGMENT_SIZES`, four for the window scale, and one for whether SACK is permitted.
#[derive(Clone, Copy)]
struct Options(u8);

impl Options {
    const SIZE_SHIFT: u32 = 5;
    const SCALE_SHIFT: u32 = 1;
    const SCALE_MASK: u8 = 0xf;
    const SACK_BIT: u8 = 1;

    fn parse(mut bytes: &[u8]) -> Self {
        let mut size = DEFAULT_SEGMENT_SIZE;
        let mut scale = NO_SCALE;
        let mut sack_bit = 0;
        loop {
            match *bytes {
                [SEGMENT_SIZE, 4, high, low, ..] => size = u16::from_be_bytes([high, low]),
                [WINDOW_SCALE, 3, shift, ..] => scale = shift.min(MAX_SCALE),
                [SACK_PERMITTED, 2, ..] => sack_bit = Self::SACK_BIT,
                _ => {}
            }
            let len = match *bytes {
                [END_OF_OPTIONS, ..] => break,
                [NOP, ..] => 1,
                [_, len @ 2..=255, ..] => usize::from(len),
                _ => break,
            };
            bytes = bytes.get(len..).unwrap_or_default();
        }
        let size_index = SEGMENT_SIZES.iter().rposition(|&known| known <= size).unwrap_or(0) as u8;
        Self((size_index << Self::SIZE_SHIFT) | (scale << Self::SCALE_SHIFT) | sack_bit)
    }

    fn of_cookie(cookie: u32) -> Self {
        Self(cookie as u8)
    }

    fn segment_size(self) -> u16 {
        SEGMENT_SIZES[usize::from(self.0 >> Self::SIZE_SHIFT)]
    }

    fn scale(self) -> Option<u8> {
        let scale = (self.0 >> Self::SCALE_SHIFT) & Self::SCALE_MASK;
        (scale != NO_SCALE).then_some(scale)
    }

    fn permits_sack(self) -> bool {
        self.0 & Self::SACK_BIT != 0
    }
}

/// A SYN or a SYN-ACK that is to be built.
struct Handshake {
    header: tcp::Header,
    segment_size: u16,
    scale: Option<u8>,
    permits_sack: bool,
}

impl Handshake {
    /// Builds the packet, with the addresses of `ip`.
    fn packet(&self, ip: Ip) -> Bytes<MAX_PACKET_LEN> {
        let [high, low] = self.segment_size.to_be_bytes();
        let mut segment = Bytes::<SEGMENT_LEN>::of(&[
            &self.header.to_bytes(OPTIONS_LEN),
            &[SEGMENT_SIZE, 4, high, low],
            &self.scale.map_or([NOP; 4], |scale| [NOP, WINDOW_SCALE, 3, scale]),
            &if self.permits_sack { [NOP, NOP, SACK_PERMITTED, 2] } else { [NOP; 4] },
        ]);
        segment.put16(tcp::CHECKSUM_AT, Ip { payload: &segment, ..ip }.payload_checksum());
        Bytes::of(&[&Ip { payload: &segment, ..ip }.header(0), &segment])
    }
}

/// Returns a TCP packet's fixed header, and its options.
fn split(packet: &[u8]) -> Option<(&[u8; tcp::HEADER_LEN], &[u8])> {
    let (ip, _) = Ip::parse(packet).ok()?;
    let header = ip.payload.first_chunk()?;
    Some((header, ip.payload.get(tcp::HEADER_LEN..tcp::header_len(header))?))
}

/// What the ACK that ends a handshake says of the two segments before it.
struct Proof {
    /// The sequence number of the client's SYN.
    syn_sequence: u32,
    /// The sequence number of the SYN-ACK.
    cookie: u32,
}

impl Proof {
    fn of(ack: &[u8; tcp::HEADER_LEN]) -> Self {
        Self {
            syn_sequence: get32(ack, tcp::SEQUENCE_AT).wrapping_sub(1),
            cookie: get32(ack, tcp::ACKNOWLEDGED_AT).wrapping_sub(1),
        }
    }
}

/// All workers have one secret, since after a reload another worker may get a client's proof.
static SECRET: LazyLock<[u64; 2]> = LazyLock::new(|| {
    let random = RandomState::new();
    [random.hash_one(0), random.hash_one(1)]
});

/// Makes and checks one worker's cookies.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cookies {
    secret: [u64; 2],
    /// When the last cookie that was sent expires. From then on no ACK counts as a proof, so a
    /// cookie cannot be guessed while none is in use.
    valid_until_ns: u64,
}

impl Default for Cookies {
    fn default() -> Self {
        Self { secret: *SECRET, valid_until_ns: 0 }
    }
}

impl Cookies {
    /// Of a host's workers' cookies, returns those that accept every proof that any of them would.
    pub fn latest(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        all.into_iter().max_by_key(|cookies| cookies.valid_until_ns)
    }

    #[expect(deprecated, reason = "its successor takes no key, and may differ between builds")]
    fn make(&self, key: &FlowKey, syn_sequence: u32, options: Options, period: u64) -> u32 {
        let mut hasher = std::hash::SipHasher::new_with_keys(self.secret[0], self.secret[1]);
        hasher.write(bytemuck::bytes_of(key));
        hasher.write_u32(syn_sequence);
        hasher.write_u8(options.0);
        hasher.write_u64(period);
        ((hasher.finish() as u32) << u8::BITS) | u32::from(options.0)
    }

    /// Returns the SYN-ACK that answers a SYN with a cookie, or `None` if the SYN is malformed.
    pub fn challenge(
        &mut self,
        arrival: &Arrival,
        syn: &[u8],
        now_ns: u64,
    ) -> Option<Bytes<MAX_PACKET_LEN>> {
        let key = &arrival.key;
        let (header, options) = split(syn)?;
        let syn_sequence = get32(header, tcp::SEQUENCE_AT);
        let options = Options::parse(options);
        self.valid_until_ns = now_ns + 2 * PERIOD_NS;
        let ip_len =
            if key.client_address().is_ipv4() { ipv4::HEADER_LEN } else { ipv6::HEADER_LEN };
        let mtu = arrival.route.mtu.clamp(MIN_MTU, MAX_MTU) as usize;
        let segment_size = (mtu - ip_len - tcp::HEADER_LEN) as u16;
        let header = tcp::Header {
            source_port: key.service_port,
            destination_port: key.client_port,
            sequence: self.make(key, syn_sequence, options, now_ns / PERIOD_NS),
            acknowledged: syn_sequence.wrapping_add(1),
            flags: SYN | ACK,
            // Only the client's first segment has the sequence number that the cookie was made
            // from, so the window allows just one segment.
            window: segment_size.min(options.segment_size()),
        };
        let syn_ack = Handshake {
            header,
            segment_size,
            scale: options.scale().map(|_| 0),
            permits_sack: options.permits_sack(),
        };
        Some(syn_ack.packet(Ip::new(key.service_address(), key.client_address(), TCP, &[])))
    }

    /// Whether this packet acknowledges a valid cookie for this flow.
    pub fn is_valid(&self, key: &FlowKey, packet: &[u8], now_ns: u64) -> bool {
        let Some((header, _)) = split(packet) else { return false };
        if now_ns >= self.valid_until_ns || header[tcp::FLAGS_AT] & SYN != 0 {
            return false;
        }
        let Proof { syn_sequence, cookie } = Proof::of(header);
        let was_made_in =
            |period| self.make(key, syn_sequence, Options::of_cookie(cookie), period) == cookie;
        let period = now_ns / PERIOD_NS;
        was_made_in(period) || was_made_in(period.saturating_sub(1))
    }
}

/// Rebuilds the client's SYN from an ACK that `Cookies::is_valid` has accepted.
///
/// A SYN does not use its acknowledgement number. Here that field carries the cookie, so that the
/// guest's TCP can take the cookie as its own first sequence number. The caller sets `more` in the
/// message's header to tell the guest so.
pub fn rebuild_syn(key: &FlowKey, proof: &[u8]) -> Option<Bytes<MAX_PACKET_LEN>> {
    let (ack, _) = split(proof)?;
    let Proof { syn_sequence, cookie } = Proof::of(ack);
    let options = Options::of_cookie(cookie);
    let header = tcp::Header {
        source_port: key.client_port,
        destination_port: key.service_port,
        sequence: syn_sequence,
        acknowledged: cookie,
        flags: SYN,
        window: get16(ack, tcp::WINDOW_AT),
    };
    let syn = Handshake {
        header,
        segment_size: options.segment_size(),
        scale: options.scale(),
        permits_sack: options.permits_sack(),
    };
    Some(syn.packet(Ip::new(key.client_address(), key.service_address(), TCP, &[])))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Route;
    use crate::wire::get32 as number;

    fn packet(key: &FlowKey, numbers: [u32; 2], flags: u8, options: &[u8]) -> Vec<u8> {
        let mut segment =
            [&[0; 4][..], &numbers[0].to_be_bytes(), &numbers[1].to_be_bytes()].concat();
        segment.extend(
            [(5 + options.len() as u8 / 4) << 4, flags, 1, 0, 0, 0, 0, 0].iter().chain(options),
        );
        [
            &Ip::new(key.client_address(), key.service_address(), TCP, &segment).header(0),
            &segment[..],
        ]
        .concat()
    }

    #[test]
    fn only_the_answer_to_a_fresh_challenge_is_a_proof() {
        let (mut rng, mut cookies) = (fastrand::Rng::with_seed(1), Cookies::default());
        for round in 0..5000 {
            let key = FlowKey {
                client: [rng.u8(..); 16],
                client_port: rng.u16(..),
                ..FlowKey::default()
            };
            let arrival = Arrival::new(0, key, Route { mtu: rng.u32(..), ..Route::default() }, 0);
            let noise: Vec<u8> = (0..4 * rng.usize(..=10)).map(|_| rng.u8(..6)).collect();
            let options =
                if round % 2 == 0 { &noise[..] } else { &[2, 4, 5, 190, 4, 2, 1, 3, 3, 7, 0, 0] };
            let (sequence, now_ns) = (rng.u32(..), rng.u64(..1 << 50));
            let syn = packet(&key, [sequence, 0], SYN, options);
            let answer = cookies.challenge(&arrival, &syn, now_ns).unwrap();
            assert!(Ip::parse(&answer).unwrap().0.has_good_checksum());
            let [cookie, next] = [4, 8].map(|at| number(split(&answer).unwrap().0, at));
            let proof = packet(&key, [next, cookie.wrapping_add(1)], ACK, &[]);
            assert!(cookies.is_valid(&key, &proof, now_ns + PERIOD_NS));
            assert!(!cookies.is_valid(&key, &proof, now_ns + 2 * PERIOD_NS));
            assert!(!cookies.is_valid(
                &FlowKey { client_port: !key.client_port, ..key },
                &proof,
                now_ns
            ));
            let guess =
                packet(&key, [next, (cookie ^ 1 << rng.u32(..32)).wrapping_add(1)], ACK, &[]);
            assert!(!cookies.is_valid(&key, &guess, now_ns));

            let syn = rebuild_syn(&key, &proof).unwrap();
            let (header, options) = split(&syn).unwrap();
            assert_eq!([4, 8].map(|at| number(header, at)), [sequence, cookie]);
            assert!(round % 2 == 0 || options == [2, 4, 5, 180, 1, 3, 3, 7, 1, 1, 4, 2]);
        }
    }
}
