//! Runs a plugin's eBPF (RFC 9669).
//!
//! The interpreter does not rely on the verifier: `Memory` checks every access, and `run` counts
//! every step. So a flaw in the verifier costs a packet, and not the host. Throughout this file,
//! `None` means that the program has faulted.

use super::instruction::{Instruction, alu, atomic, class, jump, mode, opcode, wide};
use super::map::Map;
use super::map_reads::MapReads;
use super::memory::{CONTEXT_START, Memory, STACK_END, map_value_address, mask};
use std::sync::Arc;

/// The kernel's numbers for the only helpers that a plugin may call: `bpf_map_lookup_elem` and
/// `bpf_ktime_get_ns`.
pub(super) const HELPER_LOOKUP: i32 = 1;
pub(super) const HELPER_TIME: i32 = 5;
const MAX_STEPS: usize = 1 << 18;

/// eBPF has 11 registers. With 16, any four-bit field is a valid index.
type Registers = [u64; 16];
/// The registers that have a fixed use.
const RESULT: usize = 0;
const FIRST_ARGUMENT: usize = 1;
const SECOND_ARGUMENT: usize = 2;
const FRAME_POINTER: usize = 10;

/// Reads the low `bits` of a value as a signed number.
fn sign_extend(value: u64, bits: u32) -> i64 {
    ((value << (64 - bits)) as i64) >> (64 - bits)
}

/// The two operands of arithmetic or of a comparison, each truncated to `bits`.
struct Operands {
    left: u64,
    right: u64,
    bits: u32,
}

impl Operands {
    fn of(instruction: &Instruction, registers: &Registers) -> Self {
        let bits = if matches!(instruction.class(), class::ALU | class::JMP32) { 32 } else { 64 };
        let left = registers[usize::from(instruction.destination())];
        let right = if instruction.has_register_operand() {
            registers[usize::from(instruction.source())]
        } else {
            i64::from(instruction.immediate) as u64
        };
        let mask = mask(bits as usize / 8);
        Self { left: left & mask, right: right & mask, bits }
    }
}

/// The result of an arithmetic instruction.
fn compute(instruction: &Instruction, registers: &Registers) -> Option<u64> {
    let Operands { left, right, bits } = Operands::of(instruction, registers);
    let signed = |value| sign_extend(value, bits);
    let shift = right as u32 % bits;
    let result = match (instruction.operation(), instruction.offset) {
        (alu::ADD, 0) => left.wrapping_add(right),
        (alu::SUB, 0) => left.wrapping_sub(right),
        (alu::MUL, 0) => left.wrapping_mul(right),
        (alu::DIV, 0 | alu::SIGNED) if right == 0 => 0,
        (alu::DIV, 0) => left / right,
        (alu::DIV, alu::SIGNED) => signed(left).wrapping_div(signed(right)) as u64,
        (alu::OR, 0) => left | right,
        (alu::AND, 0) => left & right,
        (alu::LSH, 0) => left << shift,
        (alu::RSH, 0) => left >> shift,
        (alu::NEG, 0) => left.wrapping_neg(),
        (alu::MOD, 0 | alu::SIGNED) if right == 0 => left,
        (alu::MOD, 0) => left % right,
        (alu::MOD, alu::SIGNED) => signed(left).wrapping_rem(signed(right)) as u64,
        (alu::XOR, 0) => left ^ right,
        (alu::MOV, 0) => right,
        (alu::MOV, from_bits @ (8 | 16 | 32)) => sign_extend(right, from_bits as u32) as u64,
        (alu::ARSH, 0) => (signed(left) >> shift) as u64,
        _ => return None,
    };
    Some(result & mask(bits as usize / 8))
}

/// Whether a conditional jump is taken.
fn is_taken(instruction: &Instruction, registers: &Registers) -> Option<bool> {
    let Operands { left, right, bits } = Operands::of(instruction, registers);
    let signed = |value| sign_extend(value, bits);
    Some(match instruction.operation() {
        jump::JEQ => left == right,
        jump::JGT => left > right,
        jump::JGE => left >= right,
        jump::JSET => left & right != 0,
        jump::JNE => left != right,
        jump::JSGT => signed(left) > signed(right),
        jump::JSGE => signed(left) >= signed(right),
        jump::JLT => left < right,
        jump::JLE => left <= right,
        jump::JSLT => signed(left) < signed(right),
        jump::JSLE => signed(left) <= signed(right),
        _ => return None,
    })
}

/// Runs a load, a store or an atomic instruction.
fn access(instruction: &Instruction, registers: &mut Registers, memory: &mut Memory) -> Option<()> {
    let destination = usize::from(instruction.destination());
    let source = usize::from(instruction.source());
    let size = instruction.access_size();
    let base = if instruction.class() == class::LDX { source } else { destination };
    let address = registers[base].wrapping_add_signed(instruction.offset.into());
    match (instruction.class(), instruction.mode()) {
        (class::LDX, mode::MEM) => registers[destination] = memory.load(address, size)?,
        (class::LDX, mode::MEMSX) => {
            let value = memory.load(address, size)?;
            registers[destination] = sign_extend(value, 8 * size as u32) as u64;
        }
        (class::ST, mode::MEM) => {
            memory.store(address, size, i64::from(instruction.immediate) as u64)?
        }
        (class::STX, mode::MEM) => memory.store(address, size, registers[source])?,
        (class::STX, mode::ATOMIC) => run_atomic(instruction, address, registers, memory)?,
        _ => return None,
    }
    Some(())
}

fn run_atomic(
    instruction: &Instruction,
    address: u64,
    registers: &mut Registers,
    memory: &mut Memory,
) -> Option<()> {
    use atomic::{ADD, AND, CMPXCHG, FETCH, OR, XCHG, XOR};
    let operation = instruction.immediate & !FETCH;
    if !matches!(operation, ADD | OR | AND | XOR | XCHG | CMPXCHG) {
        return None;
    }
    let source = usize::from(instruction.source());
    let size = instruction.access_size();
    let value = registers[source];
    let expected = registers[RESULT] & mask(size);
    let old = memory.update(address, size, |old| match operation {
        ADD => old.wrapping_add(value),
        OR => old | value,
        AND => old & value,
        XOR => old ^ value,
        CMPXCHG if old != expected => old,
        // `XCHG`, or a `CMPXCHG` that matches.
        _ => value,
    })?;
    if instruction.immediate & FETCH != 0 {
        let target = if operation == CMPXCHG { RESULT } else { source };
        registers[target] = old;
    }
    Some(())
}

/// Runs an XDP program on `packet`, whose first `meta_len` bytes are its metadata. Returns the
/// program's result, or `None` if it faults or takes more than `MAX_STEPS`.
///
/// Each key that the program looks up is added to `reads`.
pub fn run(
    code: &[Instruction],
    maps: &[Arc<Map>],
    packet: &mut [u8],
    meta_len: usize,
    now_ns: u64,
    reads: &mut MapReads,
) -> Option<u64> {
    let mut memory = Memory::new(packet, meta_len, maps, reads);
    let mut registers: Registers = [0; _];
    registers[FIRST_ARGUMENT] = CONTEXT_START;
    registers[FRAME_POINTER] = STACK_END;
    // The program counter. Jumps are relative to the instruction after the jump.
    let mut next = 0usize;
    for _ in 0..MAX_STEPS {
        let instruction = code.get(next)?;
        next += 1;
        let destination = usize::from(instruction.destination());
        let immediate = instruction.immediate;
        match instruction.opcode {
            opcode::EXIT => return Some(registers[RESULT]),
            opcode::CALL => {
                // A source other than 0 would make this a call to a function, and not to a helper.
                registers[RESULT] = match (instruction.source(), immediate) {
                    (0, HELPER_LOOKUP) => {
                        memory.look_up(registers[FIRST_ARGUMENT], registers[SECOND_ARGUMENT])?
                    }
                    (0, HELPER_TIME) => now_ns,
                    _ => return None,
                }
            }
            opcode::LOAD_WIDE => {
                let first = i64::from(immediate) as u64;
                let second = u64::from(code.get(next)?.immediate as u32);
                next += 1;
                registers[destination] = match instruction.source() {
                    wide::CONSTANT => (second << 32) | (first & mask(4)),
                    wide::MAP => first,
                    wide::MAP_VALUE => map_value_address(first, 0, second),
                    _ => return None,
                };
            }
            opcode::JUMP => next = next.wrapping_add_signed(instruction.offset.into()),
            opcode::LONG_JUMP => next = next.wrapping_add_signed(immediate as isize),
            // The host is little-endian, so this conversion only truncates.
            opcode::TO_LITTLE_ENDIAN if matches!(immediate, 16 | 32 | 64) => {
                registers[destination] &= mask(immediate as usize / 8);
            }
            opcode::TO_BIG_ENDIAN | opcode::SWAP_BYTES if matches!(immediate, 16 | 32 | 64) => {
                registers[destination] = registers[destination].swap_bytes() >> (64 - immediate);
            }
            _ => match instruction.class() {
                class::LDX | class::ST | class::STX => {
                    access(instruction, &mut registers, &mut memory)?
                }
                class::ALU | class::ALU64 => {
                    registers[destination] = compute(instruction, &registers)?
                }
                class::JMP | class::JMP32 => {
                    if is_taken(instruction, &registers)? {
                        next = next.wrapping_add_signed(instruction.offset.into());
                    }
                }
                _ => return None,
            },
        }
    }
    None
}
