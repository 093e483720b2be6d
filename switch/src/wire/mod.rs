//! Frames and packets. Lengths are checked in the `parse` functions, and nothing panics after.

pub mod cookie;
pub mod dhcp;
pub mod ethernet;
pub mod ip;
pub(crate) mod neighbour;
pub mod offload;
pub mod reassembly;
pub(crate) mod reset;
pub mod tcp;
pub(crate) mod transit;

use crate::FlowKey;

pub const IPV4: u16 = 0x0800;
pub(crate) const ARP: u16 = 0x0806;
pub(crate) const VLAN: u16 = 0x8100;
pub const IPV6: u16 = 0x86dd;
pub(crate) const OUTER_VLAN: u16 = 0x88a8;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMP6: u8 = 58;

/// The Internet checksum's sum. Only the last part added may have an odd length.
pub fn sum(start: u32, bytes: &[u8]) -> u32 {
    // Wide words in the processor's own byte order give the same sum, once it is folded.
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let mut wide: u64 =
        words.iter().chain([&last]).map(|&word| u64::from(u32::from_ne_bytes(word))).sum();
    while wide >> 16 != 0 {
        wide = (wide & 0xffff) + (wide >> 16);
    }
    start + u32::from(u16::from_be(wide as u16))
}

pub fn checksum(sum: u32) -> u16 {
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

fn get16<const N: usize>(header: &[u8; N], at: usize) -> u16 {
    u16::from_be_bytes([header[at], header[at + 1]])
}

fn get<const M: usize, const N: usize>(header: &[u8; N], at: usize) -> [u8; M] {
    std::array::from_fn(|n| header[at + n])
}

/// The headers of a packet of this flow with this payload, for what never was one. They have no
/// checksum after IP's. `numbers` are TCP's sequence and acknowledgement.
pub fn describe(key: &FlowKey, direction: u8, numbers: [u32; 2], payload: &[u8]) -> Bytes<68> {
    let mut ends =
        [(key.client_address(), key.client_port), (key.service_address(), key.service_port)];
    ends.rotate_left(direction.into());
    let (protocol, [(source, from), (destination, to)]) = (key.protocol as u8, ends);
    let mut inner: Bytes<20> = Bytes::of(&[&from.to_be_bytes(), &to.to_be_bytes()]);
    match protocol {
        TCP => {
            numbers.iter().for_each(|number| inner.add(&number.to_be_bytes()));
            inner.add(&[5 << 4, tcp::ACK, 0xff, 0xff, 0, 0, 0, 0]);
        }
        UDP => inner.add(&(((payload.len() + 8) as u32) << 16).to_be_bytes()),
        _ => inner = Bytes::of(&[&[0; 8]]),
    }
    static ZEROS: [u8; 65535] = [0; 65535];
    let len = (inner.len() + payload.len()).min(ZEROS.len());
    Bytes::of(&[&ip::Ip::new(source, destination, protocol, &ZEROS[..len]).header(0), &inner])
}

/// A header being built.
pub struct Bytes<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Bytes<N> {
    fn of(parts: &[&[u8]]) -> Self {
        let mut built = Self { bytes: [0; N], len: 0 };
        parts.iter().for_each(|part| built.add(part));
        built
    }

    fn add(&mut self, part: &[u8]) {
        self.bytes[self.len..][..part.len()].copy_from_slice(part);
        self.len += part.len();
    }

    fn put16(&mut self, at: usize, value: u16) {
        self.bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
    }
}

impl<const N: usize> std::ops::Deref for Bytes<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
