//! Puts fragments together within a fixed budget. Past it, the oldest unfinished packet is lost.

use super::ip::{Fragment, Ip};
use crate::Dropped;
use std::net::IpAddr;

const PACKETS: usize = 64;
const TIMEOUT_NS: u64 = 5_000_000_000;
const MAX_PAYLOAD: usize = 65535;
/// Room for an IP header before the payload.
const HEADROOM: usize = 40;

type Key = (IpAddr, IpAddr, u8, u32, [u16; 2]);

#[derive(Clone)]
struct Partial {
    key: Option<Key>,
    since_ns: u64,
    /// Bytes so far, the end of the furthest, and the whole length once the last has come.
    received: usize,
    furthest: usize,
    len: Option<usize>,
    /// A bit for each eight bytes.
    seen: [u64; 128],
}

const UNUSED: Partial =
    Partial { key: None, since_ns: 0, received: 0, furthest: 0, len: None, seen: [0; 128] };

pub struct Reassembly {
    partials: Vec<Partial>,
    buffers: Vec<u8>,
}

impl Default for Reassembly {
    fn default() -> Self {
        Self {
            partials: vec![UNUSED; PACKETS],
            buffers: vec![0; PACKETS * (HEADROOM + MAX_PAYLOAD)],
        }
    }
}

impl Partial {
    /// Refuses overlaps, which are how fragments smuggle one packet past a check of another.
    fn note(&mut self, fragment: Fragment, end: usize) -> Option<()> {
        if !fragment.more && self.len.replace(end).is_some() {
            return None;
        }
        self.furthest = self.furthest.max(end);
        self.received += end - fragment.offset;
        for block in fragment.offset / 8..end.div_ceil(8) {
            let (word, bit) = (&mut self.seen[block / 64], 1 << (block % 64));
            if *word & bit != 0 {
                return None;
            }
            *word |= bit;
        }
        (self.furthest <= self.len.unwrap_or(usize::MAX)).then_some(())
    }
}

impl Reassembly {
    /// Returns the whole packet, once there is one. An error stands for one packet that was lost.
    pub fn add(
        &mut self,
        ip: &Ip,
        fragment: Fragment,
        vlans: [u16; 2],
        now_ns: u64,
    ) -> Result<Option<&[u8]>, Dropped> {
        let end = fragment.offset + ip.payload.len();
        let limit = if ip.source.is_ipv4() { MAX_PAYLOAD - 20 } else { MAX_PAYLOAD };
        if end > limit || (fragment.more && !end.is_multiple_of(8)) {
            return Err(Dropped::Fragment);
        }
        let key = Some((ip.source, ip.destination, ip.protocol, fragment.id, vlans));
        let is_it = |partial: &Partial| {
            partial.key == key && now_ns.saturating_sub(partial.since_ns) < TIMEOUT_NS
        };
        let mut displaced = false;
        let index = self.partials.iter().position(is_it).unwrap_or_else(|| {
            let age = |&n: &usize| self.partials[n].key.map(|_| self.partials[n].since_ns);
            let index = (0..PACKETS).min_by_key(age).unwrap_or(0);
            displaced = self.partials[index].key.is_some();
            self.partials[index] = Partial { key, since_ns: now_ns, ..UNUSED };
            index
        });
        let partial = &mut self.partials[index];
        if partial.note(fragment, end).is_none() {
            partial.key = None;
            return Err(Dropped::Fragment);
        }
        let buffer =
            &mut self.buffers[index * (HEADROOM + MAX_PAYLOAD)..][..HEADROOM + MAX_PAYLOAD];
        buffer[HEADROOM + fragment.offset..HEADROOM + end].copy_from_slice(ip.payload);
        if partial.len != Some(partial.received) {
            return if displaced { Err(Dropped::Fragment) } else { Ok(None) };
        }
        partial.key = None;
        let packet = &mut buffer[..HEADROOM + partial.received];
        let header =
            Ip { fragment: None, payload: &packet[HEADROOM..], ..*ip }.header(fragment.id as u16);
        let packet = &mut packet[HEADROOM - header.len()..];
        packet[..header.len()].copy_from_slice(&header);
        Ok(Some(packet))
    }
}
