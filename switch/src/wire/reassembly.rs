//! Reassembles IP fragments for the packet gateway, in a fixed number of buffers. When all the
//! buffers are in use, the oldest unfinished packet is lost.

use super::ip::{Fragment, Ip, MAX_PAYLOAD_LEN};
use super::layout::{FRAGMENT_UNIT, ipv4, ipv6};
use crate::Dropped;
use crate::flow_key::Vlans;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// How many packets can be unfinished at once.
const MAX_PARTIALS: usize = 64;
/// A fragment does not join a packet whose first fragment came longer ago than this.
const TIMEOUT_NS: u64 = 5_000_000_000;
/// Room before the payload in each buffer, for the whole packet's IP header.
const HEADROOM: usize = ipv6::HEADER_LEN;
const BUFFER_SIZE: usize = HEADROOM + MAX_PAYLOAD_LEN;
const BITMAP_WORDS: usize = MAX_PAYLOAD_LEN.div_ceil(FRAGMENT_UNIT * u64::BITS as usize);
const BITMAP_SIZE: usize = BITMAP_WORDS * size_of::<u64>();

/// What the fragments of one packet have in common.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Key {
    source: IpAddr,
    destination: IpAddr,
    protocol: u8,
    id: u32,
    vlans: Vlans,
}

/// An unfinished packet.
#[derive(Clone)]
struct Partial {
    /// `None` if this entry and its buffer are free.
    key: Option<Key>,
    /// When the first fragment came.
    since_ns: u64,
    /// How many bytes of the payload have come.
    received: usize,
    /// The highest offset at which a fragment has ended.
    furthest_end: usize,
    /// The payload's whole length, once the last fragment has come.
    len: Option<usize>,
    /// A bit for each `FRAGMENT_UNIT` of the payload that has come.
    bitmap: [u64; BITMAP_WORDS],
}

const FREE: Partial =
    Partial { key: None, since_ns: 0, received: 0, furthest_end: 0, len: None, bitmap: [0; _] };

pub struct Reassembly {
    partials: Vec<Partial>,
    /// `BUFFER_SIZE` bytes for each of `partials`.
    buffers: Vec<u8>,
}

impl Default for Reassembly {
    fn default() -> Self {
        Self { partials: vec![FREE; MAX_PARTIALS], buffers: vec![0; MAX_PARTIALS * BUFFER_SIZE] }
    }
}

/// A copy of the unfinished packets, for another daemon.
#[derive(Serialize, Deserialize)]
pub(crate) struct Unfinished {
    packets: Vec<SavedPartial>,
    /// For each packet: its bitmap, and then its payload up to `furthest_end`.
    #[serde(with = "hex")]
    bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct SavedPartial {
    key: Key,
    since_ns: u64,
    received: usize,
    furthest_end: usize,
    len: Option<usize>,
}

impl Unfinished {
    pub(crate) fn reserved() -> Self {
        let bytes = Vec::with_capacity(MAX_PARTIALS * (BITMAP_SIZE + MAX_PAYLOAD_LEN));
        Self { packets: Vec::with_capacity(MAX_PARTIALS), bytes }
    }
}

impl Partial {
    /// Records a fragment whose payload ends at offset `end`.
    ///
    /// Fails if the fragment overlaps another, since overlaps let an attacker show one packet to a
    /// filter and another to its receiver. Also fails if the fragments disagree on the packet's
    /// end.
    fn record(&mut self, fragment: Fragment, end: usize) -> Result<(), Dropped> {
        if !fragment.more {
            if self.len.is_some() {
                return Err(Dropped::Fragment);
            }
            self.len = Some(end);
        }
        self.furthest_end = self.furthest_end.max(end);
        self.received += end - fragment.offset;
        for unit in fragment.offset / FRAGMENT_UNIT..end.div_ceil(FRAGMENT_UNIT) {
            let word = &mut self.bitmap[unit / 64];
            let bit = 1 << (unit % 64);
            if *word & bit != 0 {
                return Err(Dropped::Fragment);
            }
            *word |= bit;
        }
        if self.len.is_some_and(|len| self.furthest_end > len) {
            return Err(Dropped::Fragment);
        }
        Ok(())
    }
}

impl Reassembly {
    /// The index of the unfinished packet with this key, unless that has timed out.
    fn find(&self, key: Key, now_ns: u64) -> Option<usize> {
        self.partials.iter().position(|partial| {
            partial.key == Some(key) && now_ns.saturating_sub(partial.since_ns) < TIMEOUT_NS
        })
    }

    /// The index of a free entry, or else that of the oldest unfinished packet.
    fn free_or_oldest(&self) -> usize {
        // A free entry gives `None`, which sorts before any time.
        let since =
            |&index: &usize| self.partials[index].key.map(|_| self.partials[index].since_ns);
        (0..MAX_PARTIALS).min_by_key(since).unwrap_or(0)
    }

    /// Fills in an `Unfinished::reserved`.
    pub(crate) fn save(&self, saved: &mut Unfinished) {
        for (partial, buffer) in self.partials.iter().zip(self.buffers.chunks(BUFFER_SIZE)) {
            let Partial { key: Some(key), since_ns, received, furthest_end, len, .. } = *partial
            else {
                continue;
            };
            saved.packets.push(SavedPartial { key, since_ns, received, furthest_end, len });
            saved.bytes.extend_from_slice(bytemuck::bytes_of(&partial.bitmap));
            saved.bytes.extend_from_slice(&buffer[HEADROOM..][..furthest_end]);
        }
    }

    /// Takes the packets that `save` copied. Returns `None` if they are damaged.
    pub(crate) fn resume(&mut self, saved: &Unfinished) -> Option<()> {
        let mut bytes = &saved.bytes[..];
        let entries = self.partials.iter_mut().zip(self.buffers.chunks_mut(BUFFER_SIZE));
        for (packet, (partial, buffer)) in saved.packets.iter().zip(entries) {
            let SavedPartial { key, since_ns, received, furthest_end, len } = *packet;
            let bitmap = bytemuck::pod_read_unaligned(bytes.split_off(..BITMAP_SIZE)?);
            let payload = bytes.split_off(..furthest_end)?;
            buffer[HEADROOM..].get_mut(..furthest_end)?.copy_from_slice(payload);
            *partial = Partial { key: Some(key), since_ns, received, furthest_end, len, bitmap };
        }
        Some(())
    }

    /// Adds a fragment, and returns the whole packet if that completes it.
    ///
    /// An error means that one packet was lost: either this fragment's, or an older packet whose
    /// buffer this fragment has taken.
    pub fn add(
        &mut self,
        ip: &Ip,
        fragment: Fragment,
        vlans: Vlans,
        now_ns: u64,
    ) -> Result<Option<&[u8]>, Dropped> {
        let end = fragment.offset + ip.payload.len();
        let max_end =
            if ip.source.is_ipv4() { MAX_PAYLOAD_LEN - ipv4::HEADER_LEN } else { MAX_PAYLOAD_LEN };
        if end > max_end || (fragment.more && !end.is_multiple_of(FRAGMENT_UNIT)) {
            return Err(Dropped::Fragment);
        }

        let Ip { source, destination, protocol, .. } = *ip;
        let key = Key { source, destination, protocol, id: fragment.id, vlans };
        let mut has_evicted = false;
        let index = match self.find(key, now_ns) {
            Some(index) => index,
            None => {
                let index = self.free_or_oldest();
                has_evicted = self.partials[index].key.is_some();
                self.partials[index] = Partial { key: Some(key), since_ns: now_ns, ..FREE };
                index
            }
        };
        let partial = &mut self.partials[index];
        if let Err(reason) = partial.record(fragment, end) {
            partial.key = None;
            return Err(reason);
        }
        let buffer = &mut self.buffers[index * BUFFER_SIZE..][..BUFFER_SIZE];
        buffer[HEADROOM + fragment.offset..HEADROOM + end].copy_from_slice(ip.payload);
        if partial.len != Some(partial.received) {
            return if has_evicted { Err(Dropped::Fragment) } else { Ok(None) };
        }

        // The payload is whole, so a header goes just before it.
        partial.key = None;
        let used = &mut buffer[..HEADROOM + partial.received];
        let header =
            Ip { fragment: None, payload: &used[HEADROOM..], ..*ip }.header(fragment.id as u16);
        let packet = &mut used[HEADROOM - header.len()..];
        packet[..header.len()].copy_from_slice(&header);
        Ok(Some(packet))
    }
}
