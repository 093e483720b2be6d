//! SYN cookies. The host answers a SYN itself and remembers nothing: the sequence number of its answer
//! holds the client's options, and a tag that only a client at that address gets to see.

use super::ip::Ip;
use super::tcp::{ACK, SYN};
use super::{Bytes, TCP, get, get16};
use crate::{Arrival, FlowKey};
use std::hash::{BuildHasher, RandomState};

/// A cookie is good for one to two of these.
const PERIOD_NS: u64 = 32_000_000_000;
const SEGMENT_SIZES: [u16; 8] = [216, 536, 1220, 1300, 1380, 1440, 1460, 8940];
const NO_SCALE: u8 = 15;

/// A SYN's, in a cookie's last byte: three bits for the segment size, four for the window's scale, and
/// one for selective acknowledgements.
#[derive(Clone, Copy)]
struct Options(u8);

impl Options {
    fn parse(mut bytes: &[u8]) -> Self {
        let (mut size, mut scale, mut selective) = (536, NO_SCALE, 0);
        loop {
            match *bytes {
                [2, 4, high, low, ..] => size = u16::from_be_bytes([high, low]),
                [3, 3, shift, ..] => scale = shift.min(14),
                [4, 2, ..] => selective = 1,
                _ => {}
            }
            let len = match *bytes {
                [1, ..] => 1,
                [2..=255, len @ 2..=255, ..] => usize::from(len),
                _ => break,
            };
            bytes = bytes.get(len..).unwrap_or_default();
        }
        let size = SEGMENT_SIZES.iter().rposition(|&known| known <= size).unwrap_or(0);
        Self((size as u8) << 5 | scale << 1 | selective)
    }

    fn segment_size(self) -> u16 {
        SEGMENT_SIZES[usize::from(self.0 >> 5)]
    }

    fn scale(self) -> Option<u8> {
        Some(self.0 >> 1 & 15).filter(|&scale| scale != NO_SCALE)
    }
}

/// A SYN, or its answer.
struct Opening {
    ports: [u16; 2],
    numbers: [u32; 2],
    flags: u8,
    window: u16,
    segment_size: u16,
    scale: Option<u8>,
    options: Options,
}

impl Opening {
    fn packet(&self, ip: Ip) -> Bytes<72> {
        let mut segment = Bytes::<32>::of(&[]);
        self.ports.iter().for_each(|port| segment.add(&port.to_be_bytes()));
        self.numbers.iter().for_each(|number| segment.add(&number.to_be_bytes()));
        segment.add(&[8 << 4, self.flags, 0, 0, 0, 0, 0, 0, 2, 4, 0, 0]);
        segment.put16(14, self.window);
        segment.put16(22, self.segment_size);
        segment.add(&self.scale.map_or([1; 4], |scale| [1, 3, 3, scale]));
        segment.add(&if self.options.0 & 1 != 0 { [1, 1, 4, 2] } else { [1; 4] });
        segment.put16(16, Ip { payload: &segment, ..ip }.payload_checksum());
        Bytes::of(&[&Ip { payload: &segment, ..ip }.header(0), &segment])
    }
}

/// A TCP packet's fixed header, and its options.
fn split(packet: &[u8]) -> Option<(&[u8; 20], &[u8])> {
    let segment = Ip::parse(packet).ok()?.0.payload;
    let header = segment.first_chunk::<20>()?;
    Some((header, segment.get(20..usize::from(header[12] >> 4) * 4)?))
}

fn number(header: &[u8; 20], at: usize) -> u32 {
    u32::from_be_bytes(get(header, at))
}

#[derive(Default)]
pub struct Cookies {
    secret: RandomState,
    /// After this none is out, so none can be guessed.
    good_until_ns: u64,
}

impl Cookies {
    fn make(&self, key: &FlowKey, sequence: u32, options: Options, period: u64) -> u32 {
        (self.secret.hash_one((key, sequence, options.0, period)) as u32) << 8
            | u32::from(options.0)
    }

    /// The packet that answers a SYN.
    pub fn challenge(&mut self, arrival: &Arrival, syn: &[u8], now_ns: u64) -> Option<Bytes<72>> {
        let (key, (header, options)) = (&arrival.key, split(syn)?);
        let (sequence, options) = (number(header, 4), Options::parse(options));
        self.good_until_ns = now_ns + 2 * PERIOD_NS;
        let headers = if key.client_address().is_ipv4() { 40 } else { 60 };
        let segment_size = (arrival.route.mtu.clamp(552, 9000) - headers) as u16;
        let answer = Opening {
            ports: [key.service_port, key.client_port],
            numbers: [
                self.make(key, sequence, options, now_ns / PERIOD_NS),
                sequence.wrapping_add(1),
            ],
            flags: SYN | ACK,
            // Only a client's first segment can show the cookie, so it is to send no more than one.
            window: segment_size.min(options.segment_size()),
            segment_size,
            scale: options.scale().map(|_| 0),
            options,
        };
        Some(answer.packet(Ip::new(key.service_address(), key.client_address(), TCP, &[])))
    }

    /// Whether this packet acknowledges a challenge.
    pub fn proves(&self, key: &FlowKey, packet: &[u8], now_ns: u64) -> bool {
        let Some((header, _)) = split(packet).filter(|_| now_ns < self.good_until_ns) else {
            return false;
        };
        let [sequence, cookie] = [4, 8].map(|at| number(header, at).wrapping_sub(1));
        let periods = [now_ns, now_ns.saturating_sub(PERIOD_NS)].map(|ns| ns / PERIOD_NS);
        header[13] & SYN == 0
            && periods
                .iter()
                .any(|&period| self.make(key, sequence, Options(cookie as u8), period) == cookie)
    }
}

/// The SYN that a proof goes back to. Its unused acknowledgement is the number that the answer had.
pub fn syn_of(key: &FlowKey, proof: &[u8]) -> Option<Bytes<72>> {
    let (header, _) = split(proof)?;
    let numbers = [4, 8].map(|at| number(header, at).wrapping_sub(1));
    let options = Options(numbers[1] as u8);
    let syn = Opening {
        ports: [key.client_port, key.service_port],
        numbers,
        flags: SYN,
        window: get16(header, 14),
        segment_size: options.segment_size(),
        scale: options.scale(),
        options,
    };
    Some(syn.packet(Ip::new(key.client_address(), key.service_address(), TCP, &[])))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Route;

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
            assert!(cookies.proves(&key, &proof, now_ns + PERIOD_NS));
            assert!(!cookies.proves(&key, &proof, now_ns + 2 * PERIOD_NS));
            assert!(!cookies.proves(
                &FlowKey { client_port: !key.client_port, ..key },
                &proof,
                now_ns
            ));
            let guess =
                packet(&key, [next, (cookie ^ 1 << rng.u32(..32)).wrapping_add(1)], ACK, &[]);
            assert!(!cookies.proves(&key, &guess, now_ns));

            let syn = syn_of(&key, &proof).unwrap();
            let (header, options) = split(&syn).unwrap();
            assert_eq!([4, 8].map(|at| number(header, at)), [sequence, cookie]);
            assert!(round % 2 == 0 || options == [2, 4, 5, 180, 1, 3, 3, 7, 1, 1, 4, 2]);
        }
    }
}
