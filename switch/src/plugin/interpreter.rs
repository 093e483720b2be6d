//! Runs eBPF (RFC 9669). It checks every access and counts every step itself, so a flaw in the
//! verifier costs a packet and not the host.

use super::lookups::Lookups;
use super::map::Map;
use super::program::{A_MAP, CALL, IN_A_MAP, Instruction, LOAD_WIDE};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) const HELPER_LOOKUP: i32 = 1;
pub(crate) const HELPER_TIME: i32 = 5;
pub(crate) const MAX_KEY: usize = 64;
const MAX_STEPS: usize = 1 << 18;
const EXIT: u8 = 0x95;

/// An address is a region in its top byte; in a map's region, an entry from bit 24; and an offset.
/// The packet's must fit the 32 bits that `struct xdp_md` has for them.
const PACKET: u64 = 0x1000;
const STACK: u64 = 1 << 56;
const CONTEXT: u64 = 2 << 56;
const FIRST_MAP: u64 = 3;

struct Memory<'a> {
    packet: &'a mut [u8],
    stack: [u8; 512],
    context: [u8; 24],
    maps: &'a [Arc<Map>],
    lookups: &'a mut Lookups,
}

fn in_map(map: u64, entry: usize, offset: u64) -> u64 {
    FIRST_MAP.wrapping_add(map) << 56 | (entry as u64) << 24 | offset
}

fn mask(size: usize) -> u64 {
    u64::MAX >> (64 - 8 * size)
}

impl Memory<'_> {
    fn plain(&mut self, address: u64, size: usize) -> Option<&mut [u8]> {
        let (bytes, start): (&mut [u8], _) = match address & 0xff << 56 {
            0 => (self.packet, PACKET),
            STACK => (&mut self.stack, STACK),
            CONTEXT => (&mut self.context, CONTEXT),
            _ => return None,
        };
        bytes.get_mut(address.checked_sub(start)? as usize..)?.get_mut(..size)
    }

    /// The word of a map's value that holds all of these bytes, and their place in it in bits.
    fn shared(&self, address: u64, size: usize) -> Option<(&AtomicU64, usize)> {
        let map = self.maps.get((address >> 56).checked_sub(FIRST_MAP)? as usize)?;
        let (value, offset) =
            (map.value((address >> 24) as u32 as usize)?, address as usize & 0xff_ffff);
        (offset % 8 + size <= 8).then_some((value.get(offset / 8)?, offset % 8 * 8))
    }

    fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        if let Some(bytes) = self.plain(address, size) {
            return Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)));
        }
        match self.shared(address, size) {
            Some((word, shift)) => Some(word.load(Relaxed) >> shift & mask(size)),
            None if size == 1 => None,
            None => {
                Some(self.load(address, 1)? | self.load(address.wrapping_add(1), size - 1)? << 8)
            }
        }
    }

    /// Returns what was there. It is atomic in a map's value, if aligned.
    fn change(&mut self, address: u64, size: usize, to: impl Fn(u64) -> u64) -> Option<u64> {
        if let Some((word, shift)) = self.shared(address, size) {
            let part = |word: u64| word >> shift & mask(size);
            let changed = |word: u64| {
                Some(word & !(mask(size) << shift) | (to(part(word)) & mask(size)) << shift)
            };
            return word.fetch_update(Relaxed, Relaxed, changed).ok().map(part);
        }
        let old = self.load(address, size)?;
        for (at, byte) in (address..).zip(to(old).to_le_bytes()).take(size) {
            match self.shared(at, 1) {
                Some((word, shift)) => {
                    _ = word.fetch_update(Relaxed, Relaxed, |word| {
                        Some(word & !(0xff << shift) | u64::from(byte) << shift)
                    })
                }
                None => self.plain(at, 1)?[0] = byte,
            }
        }
        Some(old)
    }

    fn look_up(&mut self, number: u64, key_address: u64) -> Option<u64> {
        let (map, mut key) = (self.maps.get(number as usize)?, [0; MAX_KEY]);
        let key = key.get_mut(..map.shape.key_size)?;
        for (n, byte) in (0..).zip(key.iter_mut()) {
            *byte = self.load(key_address.wrapping_add(n), 1)? as u8;
        }
        self.lookups.add(number as u8, key);
        Some(map.find(key).map_or(0, |entry| in_map(number, entry, 0)))
    }
}

fn signed(value: u64, bits: u32) -> i64 {
    (value << (64 - bits)) as i64 >> (64 - bits)
}

/// `a` and `b` are cut to `bits` already, and the result will be.
fn compute(it: &Instruction, a: u64, b: u64, bits: u32) -> Option<u64> {
    let shift = b as u32 % bits;
    Some(match (it.opcode >> 4, it.offset) {
        (0x0, 0) => a.wrapping_add(b),
        (0x1, 0) => a.wrapping_sub(b),
        (0x2, 0) => a.wrapping_mul(b),
        (0x3, 0 | 1) if b == 0 => 0,
        (0x3, 0) => a / b,
        (0x3, 1) => signed(a, bits).wrapping_div(signed(b, bits)) as u64,
        (0x4, 0) => a | b,
        (0x5, 0) => a & b,
        (0x6, 0) => a << shift,
        (0x7, 0) => a >> shift,
        (0x8, 0) => a.wrapping_neg(),
        (0x9, 0 | 1) if b == 0 => a,
        (0x9, 0) => a % b,
        (0x9, 1) => signed(a, bits).wrapping_rem(signed(b, bits)) as u64,
        (0xa, 0) => a ^ b,
        (0xb, 0) => b,
        (0xb, from @ (8 | 16 | 32)) => signed(b, from as u32) as u64,
        (0xc, 0) => (signed(a, bits) >> shift) as u64,
        _ => return None,
    })
}

fn holds(opcode: u8, a: u64, b: u64, bits: u32) -> Option<bool> {
    let (x, y) = (signed(a, bits), signed(b, bits));
    Some(match opcode >> 4 {
        0x1 => a == b,
        0x2 => a > b,
        0x3 => a >= b,
        0x4 => a & b != 0,
        0x5 => a != b,
        0x6 => x > y,
        0x7 => x >= y,
        0xa => a < b,
        0xb => a <= b,
        0xc => x < y,
        0xd => x <= y,
        _ => return None,
    })
}

fn atomic(
    memory: &mut Memory,
    it: &Instruction,
    registers: &mut [u64; 16],
    size: usize,
) -> Option<()> {
    let address = registers[usize::from(it.registers & 15)].wrapping_add_signed(it.offset.into());
    let (source, expected) = (usize::from(it.registers >> 4), registers[0] & mask(size));
    let (value, operation) = (registers[source], it.immediate & !1);
    [0x00, 0x40, 0x50, 0xa0, 0xe0, 0xf0].contains(&operation).then_some(())?;
    let old = memory.change(address, size, |old| match operation {
        0x00 => old.wrapping_add(value),
        0x40 => old | value,
        0x50 => old & value,
        0xa0 => old ^ value,
        0xf0 if old != expected => old,
        _ => value,
    })?;
    if it.immediate & 1 != 0 {
        registers[if operation == 0xf0 { 0 } else { source }] = old;
    }
    Some(())
}

/// Runs an XDP program on `packet`, whose first `meta` bytes are its metadata. None is a fault.
/// Each key that the program looks up is added to `lookups`.
pub fn run(
    code: &[Instruction],
    maps: &[Arc<Map>],
    packet: &mut [u8],
    meta: usize,
    now_ns: u64,
    lookups: &mut Lookups,
) -> Option<u64> {
    let context = [meta, packet.len(), 0, 0, 0, 0].map(|offset| PACKET as u32 + offset as u32);
    let mut memory =
        Memory { packet, stack: [0; _], context: bytemuck::cast(context), maps, lookups };
    memory.context[12..].fill(0);
    let (mut registers, mut next) = ([0u64; 16], 0usize);
    (registers[1], registers[10]) = (CONTEXT, STACK + memory.stack.len() as u64);
    for _ in 0..MAX_STEPS {
        let it = code.get(next)?;
        next += 1;
        let (to, from) = (usize::from(it.registers & 15), usize::from(it.registers >> 4));
        let (class, mode, immediate) =
            (it.opcode & 7, it.opcode >> 5, i64::from(it.immediate) as u64);
        let size = [4, 2, 1, 8][usize::from(it.opcode >> 3 & 3)];
        let at = |base: u64| base.wrapping_add_signed(it.offset.into());
        let bits = if matches!(class, 4 | 6) { 32 } else { 64 };
        let cut = |value: u64| value & mask(bits as usize / 8);
        let (a, b) =
            (cut(registers[to]), cut(if it.opcode & 8 == 0 { immediate } else { registers[from] }));
        match (it.opcode, class, mode) {
            (EXIT, ..) => return Some(registers[0]),
            (CALL, ..) => {
                registers[0] = match (from, it.immediate) {
                    (0, HELPER_LOOKUP) => memory.look_up(registers[1], registers[2])?,
                    (0, HELPER_TIME) => now_ns,
                    _ => return None,
                }
            }
            (LOAD_WIDE, ..) => {
                let high = u64::from(code.get(next)?.immediate as u32);
                next += 1;
                registers[to] = match from as u8 {
                    0 => high << 32 | immediate & mask(4),
                    A_MAP => immediate,
                    IN_A_MAP => in_map(immediate, 0, high),
                    _ => return None,
                };
            }
            (0x05, ..) => next = next.wrapping_add_signed(it.offset.into()),
            (0x06, ..) => next = next.wrapping_add_signed(it.immediate as isize),
            (0xd4, ..) if matches!(immediate, 16 | 32 | 64) => {
                registers[to] &= mask(immediate as usize / 8)
            }
            (0xdc | 0xd7, ..) if matches!(immediate, 16 | 32 | 64) => {
                registers[to] = registers[to].swap_bytes() >> (64 - immediate)
            }
            (_, 1, 3) => registers[to] = memory.load(at(registers[from]), size)?,
            (_, 1, 4) => {
                registers[to] =
                    signed(memory.load(at(registers[from]), size)?, 8 * size as u32) as u64
            }
            (_, 2, 3) => _ = memory.change(at(registers[to]), size, |_| immediate)?,
            (_, 3, 3) => _ = memory.change(at(registers[to]), size, |_| registers[from])?,
            (_, 3, 6) => atomic(&mut memory, it, &mut registers, size)?,
            (_, 4 | 7, _) => registers[to] = cut(compute(it, a, b, bits)?),
            (_, 5 | 6, _) if holds(it.opcode, a, b, bits)? => {
                next = next.wrapping_add_signed(it.offset.into())
            }
            (_, 5 | 6, _) => {}
            _ => return None,
        }
    }
    None
}
