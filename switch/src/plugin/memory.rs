//! The address space that the interpreter gives a plugin. Every access is checked, and one that is
//! out of bounds gives `None`.
//!
//! An address's top byte chooses a region: the packet, the stack, the context or a map. In a map's
//! region, the next 32 bits are an entry's number, and the low 24 are an offset in that entry's
//! value.

use super::map::Map;
use super::map_reads::MapReads;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The longest key of a map, in bytes.
pub(super) const MAX_KEY_SIZE: usize = 64;
const STACK_SIZE: usize = 512;

const REGION_SHIFT: u32 = 56;
const ENTRY_SHIFT: u32 = 24;
const OFFSET_MASK: u64 = (1 << ENTRY_SHIFT) - 1;

/// The packet has region 0, because its addresses must fit the 32-bit fields of `struct xdp_md`.
const PACKET_REGION: u64 = 0;
const STACK_REGION: u64 = 1;
const CONTEXT_REGION: u64 = 2;
const FIRST_MAP_REGION: u64 = 3;

/// The packet does not start at 0, which is the null pointer.
const PACKET_START: u64 = 0x1000;
const STACK_START: u64 = STACK_REGION << REGION_SHIFT;
pub(super) const STACK_END: u64 = STACK_START + STACK_SIZE as u64;
pub(super) const CONTEXT_START: u64 = CONTEXT_REGION << REGION_SHIFT;

/// `struct xdp_md`, the program's argument.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Context {
    data: u32,
    data_end: u32,
    data_meta: u32,
    /// The numbers of interfaces and of a queue, which are all 0 here.
    unused: [u32; 3],
}

pub(super) struct Memory<'a> {
    packet: &'a mut [u8],
    stack: [u8; STACK_SIZE],
    context: Context,
    maps: &'a [Arc<Map>],
    reads: &'a mut MapReads,
}

/// Bytes that lie within one word of a map's value. Other workers may access that word at any time.
struct SharedBytes<'a> {
    map: &'a Map,
    /// The number of the map's entry.
    entry: usize,
    word: &'a AtomicU64,
    /// The position of the bytes in the word, in bits.
    shift: usize,
    size: usize,
}

impl SharedBytes<'_> {
    fn extract(&self, word: u64) -> u64 {
        (word >> self.shift) & mask(self.size)
    }

    /// Atomically replaces the bytes with `change` of their value, and returns the old value.
    fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        self.map.mark_written(self.entry);
        let old_word = self.word.update(Relaxed, Relaxed, |word| {
            let other_bytes = word & !(mask(self.size) << self.shift);
            let new = change(self.extract(word)) & mask(self.size);
            other_bytes | (new << self.shift)
        });
        self.extract(old_word)
    }
}

/// The address of an offset in the value of a map's entry.
pub(super) fn map_value_address(map: u64, entry: usize, offset: u64) -> u64 {
    let region = FIRST_MAP_REGION.wrapping_add(map);
    (region << REGION_SHIFT) | ((entry as u64) << ENTRY_SHIFT) | offset
}

/// A mask of the low `size` bytes, for a size from 1 to 8.
pub(super) fn mask(size: usize) -> u64 {
    u64::MAX >> (64 - 8 * size)
}

impl<'a> Memory<'a> {
    /// The first `meta_len` bytes of `packet` are its metadata.
    pub(super) fn new(
        packet: &'a mut [u8],
        meta_len: usize,
        maps: &'a [Arc<Map>],
        reads: &'a mut MapReads,
    ) -> Self {
        let start = PACKET_START as u32;
        let context = Context {
            data: start + meta_len as u32,
            data_end: start + packet.len() as u32,
            data_meta: start,
            unused: [0; _],
        };
        Self { packet, stack: [0; _], context, maps, reads }
    }

    /// The bytes at an address in the packet, the stack or the context, which only this run can
    /// see.
    fn private_bytes(&mut self, address: u64, size: usize) -> Option<&mut [u8]> {
        let (region, start): (&mut [u8], _) = match address >> REGION_SHIFT {
            PACKET_REGION => (self.packet, PACKET_START),
            STACK_REGION => (&mut self.stack, STACK_START),
            CONTEXT_REGION => (bytemuck::bytes_of_mut(&mut self.context), CONTEXT_START),
            _ => return None,
        };
        region.get_mut(address.checked_sub(start)? as usize..)?.get_mut(..size)
    }

    /// The bytes at an address in a map's value, unless they straddle two words.
    fn shared_bytes(&self, address: u64, size: usize) -> Option<SharedBytes<'_>> {
        let map_number = (address >> REGION_SHIFT).checked_sub(FIRST_MAP_REGION)?;
        let entry = (address >> ENTRY_SHIFT) as u32 as usize;
        let offset = (address & OFFSET_MASK) as usize;
        let map = self.maps.get(map_number as usize)?;
        let word = map.value(entry)?.get(offset / 8)?;
        (offset % 8 + size <= 8).then_some(SharedBytes {
            map,
            entry,
            word,
            shift: offset % 8 * 8,
            size,
        })
    }

    /// Reads a little-endian value of `size` bytes.
    pub(super) fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        if let Some(bytes) = self.private_bytes(address, size) {
            return Some(bytes.iter().rev().fold(0, |value, &byte| (value << 8) | u64::from(byte)));
        }
        if let Some(shared) = self.shared_bytes(address, size) {
            return Some(shared.extract(shared.word.load(Relaxed)));
        }
        if size == 1 {
            return None;
        }
        // The bytes may straddle two words of a map's value, so they are read in pieces.
        let low = self.load(address, 1)?;
        let high = self.load(address.wrapping_add(1), size - 1)?;
        Some(low | (high << 8))
    }

    /// Replaces a value of `size` bytes with `change` of it, and returns the old value. In a map
    /// this is atomic, unless the bytes straddle two words.
    pub(super) fn update(
        &mut self,
        address: u64,
        size: usize,
        change: impl Fn(u64) -> u64,
    ) -> Option<u64> {
        if let Some(shared) = self.shared_bytes(address, size) {
            return Some(shared.update(change));
        }
        let old = self.load(address, size)?;
        for (at, byte) in (address..).zip(change(old).to_le_bytes()).take(size) {
            if let Some(shared) = self.shared_bytes(at, 1) {
                shared.update(|_| byte.into());
            } else {
                self.private_bytes(at, 1)?[0] = byte;
            }
        }
        Some(old)
    }

    pub(super) fn store(&mut self, address: u64, size: usize, value: u64) -> Option<()> {
        self.update(address, size, |_| value).map(drop)
    }

    /// Does the work of `bpf_map_lookup_elem`, and records the key as read. Returns the address of
    /// the key's value, or 0 if the map has no such key.
    pub(super) fn look_up(&mut self, map_number: u64, key_address: u64) -> Option<u64> {
        let map = self.maps.get(map_number as usize)?;
        let mut buffer = [0; MAX_KEY_SIZE];
        let key = buffer.get_mut(..map.shape.key_size)?;
        for (offset, byte) in (0..).zip(key.iter_mut()) {
            *byte = self.load(key_address.wrapping_add(offset), 1)? as u8;
        }
        self.reads.add(map_number as u8, key);
        Some(map.find(key).map_or(0, |entry| map_value_address(map_number, entry, 0)))
    }
}
