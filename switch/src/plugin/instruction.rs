//! The encoding of eBPF instructions (RFC 9669), by the RFC's names for the parts of an opcode.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable, Deserialize, Serialize)]
pub struct Instruction {
    pub opcode: u8,
    /// The destination register in the low four bits, and the source in the high four.
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

impl Instruction {
    pub(super) fn destination(&self) -> u8 {
        self.registers & 0xf
    }

    pub(super) fn source(&self) -> u8 {
        self.registers >> 4
    }

    /// Sets the source field, which must be 0.
    pub(super) fn set_source(&mut self, source: u8) {
        self.registers |= source << 4;
    }

    /// One of `class`.
    pub(super) fn class(&self) -> u8 {
        self.opcode & 7
    }

    /// For arithmetic, one of `alu`; for a jump, one of `jump`.
    pub(super) fn operation(&self) -> u8 {
        self.opcode >> 4
    }

    /// For arithmetic or a jump: whether the second operand is the source register, and not the
    /// immediate.
    pub(super) fn has_register_operand(&self) -> bool {
        self.opcode & 8 != 0
    }

    /// For a load or a store: one of `mode`.
    pub(super) fn mode(&self) -> u8 {
        self.opcode >> 5
    }

    /// For a load or a store: how many bytes it accesses.
    pub(super) fn access_size(&self) -> usize {
        [4, 2, 1, 8][usize::from((self.opcode >> 3) & 3)]
    }
}

/// Whole opcodes.
pub(super) mod opcode {
    /// Jumps by the offset.
    pub const JUMP: u8 = 0x05;
    /// Jumps by the immediate.
    pub const LONG_JUMP: u8 = 0x06;
    /// Loads 64 bits, and takes up two instructions. Its source field is one of `wide`.
    pub const LOAD_WIDE: u8 = 0x18;
    pub const CALL: u8 = 0x85;
    pub const EXIT: u8 = 0x95;
    /// In these three, the immediate is the value's width in bits.
    pub const TO_LITTLE_ENDIAN: u8 = 0xd4;
    pub const SWAP_BYTES: u8 = 0xd7;
    pub const TO_BIG_ENDIAN: u8 = 0xdc;
}

/// What `LOAD_WIDE` loads.
pub(super) mod wide {
    /// The two immediates, the low half first.
    pub const CONSTANT: u8 = 0;
    /// The map whose number is the first immediate.
    pub const MAP: u8 = 1;
    /// An address in the first value of that map. The second immediate is the offset.
    pub const MAP_VALUE: u8 = 2;
}

pub(super) mod class {
    pub const LDX: u8 = 1;
    pub const ST: u8 = 2;
    pub const STX: u8 = 3;
    pub const ALU: u8 = 4;
    pub const JMP: u8 = 5;
    pub const JMP32: u8 = 6;
    pub const ALU64: u8 = 7;
}

pub(super) mod mode {
    pub const MEM: u8 = 3;
    /// A load with sign extension.
    pub const MEMSX: u8 = 4;
    pub const ATOMIC: u8 = 6;
}

pub(super) mod alu {
    pub const ADD: u8 = 0x0;
    pub const SUB: u8 = 0x1;
    pub const MUL: u8 = 0x2;
    pub const DIV: u8 = 0x3;
    pub const OR: u8 = 0x4;
    pub const AND: u8 = 0x5;
    pub const LSH: u8 = 0x6;
    pub const RSH: u8 = 0x7;
    pub const NEG: u8 = 0x8;
    pub const MOD: u8 = 0x9;
    pub const XOR: u8 = 0xa;
    pub const MOV: u8 = 0xb;
    pub const ARSH: u8 = 0xc;

    /// The offset that makes `DIV` or `MOD` signed.
    pub const SIGNED: i16 = 1;
}

pub(super) mod jump {
    pub const JEQ: u8 = 0x1;
    pub const JGT: u8 = 0x2;
    pub const JGE: u8 = 0x3;
    pub const JSET: u8 = 0x4;
    pub const JNE: u8 = 0x5;
    pub const JSGT: u8 = 0x6;
    pub const JSGE: u8 = 0x7;
    pub const JLT: u8 = 0xa;
    pub const JLE: u8 = 0xb;
    pub const JSLT: u8 = 0xc;
    pub const JSLE: u8 = 0xd;
}

/// The immediate of an atomic instruction.
pub(super) mod atomic {
    pub const ADD: i32 = 0x00;
    pub const OR: i32 = 0x40;
    pub const AND: i32 = 0x50;
    pub const XOR: i32 = 0xa0;
    pub const XCHG: i32 = 0xe0;
    pub const CMPXCHG: i32 = 0xf0;

    /// A flag: the old value is put in a register.
    pub const FETCH: i32 = 1;
}
