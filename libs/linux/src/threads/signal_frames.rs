//! Entering a signal's handler, and returning from it, with the frame that Linux would make.

use super::signals::{self, SignalInfo, SignalSet, SignalStack, UNBLOCKABLE, bit};
use crate::Result;
use crate::host::abi::Trap;
use crate::host::cpu::{self, Registers, VectorRegisters};
use crate::kernel::Kernel;
use crate::process::Ending;
use core::mem::offset_of;
use linux_raw_sys::general::*;

/// The bytes below the stack pointer that a function may use.
const RED_ZONE: usize = 128;
const DIRECTION_FLAG: usize = 1 << 10;
/// The selectors of 64-bit user mode: CS in the lowest 16 bits, and SS in the highest.
const SEGMENTS: usize = 0x2b << 48 | 0x33;
const PAGE_FAULT_VECTOR: usize = 14;

/// Linux's `struct ucontext`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Context {
    flags: usize,
    link: usize,
    stack: SignalStack,
    registers: Registers,
    segments: usize,
    error_code: usize,
    vector: usize,
    old_mask: usize,
    fault_address: usize,
    /// The address of an XSAVE area.
    vectors: usize,
    reserved: [usize; 8],
    blocked: SignalSet,
}

const _: () = assert!(offset_of!(Context, registers) == cpu::CONTEXT_REGISTERS);
const _: () = assert!(offset_of!(Context, vectors) == cpu::CONTEXT_VECTORS);

#[repr(C)]
#[derive(Clone, Copy)]
struct Frame {
    return_address: usize,
    context: Context,
    info: [usize; 16],
}

/// The processor's error code for a page fault in user mode.
fn error_code(trap: &Trap) -> usize {
    const USER: usize = 4;
    match trap.access as u32 {
        PROT_WRITE => USER | 2,
        PROT_EXEC => USER | 16,
        _ => USER,
    }
}

impl Kernel {
    /// Has the running thread carry on in the signal's handler.
    pub(super) fn enter_handler(&mut self, info: SignalInfo, trap: Option<Trap>) {
        let action = self.signals.action(info.signal);
        let thread = self.threads.save();
        let (registers, stack) = (thread.registers, thread.signals.stack);
        let top = if action.has(SA_ONSTACK) && stack.size > 0 && !stack.contains(registers.rsp) {
            stack.start.wrapping_add(stack.size)
        } else {
            registers.rsp.wrapping_sub(RED_ZONE)
        };
        let vectors = top.wrapping_sub(size_of::<VectorRegisters>()) & !63;
        // The stack is aligned as it is after a call.
        let address = (vectors.wrapping_sub(size_of::<Frame>()) & !15).wrapping_sub(8);

        let mut context = Context {
            stack: stack.described(registers.rsp),
            registers,
            segments: SEGMENTS,
            vectors,
            blocked: thread.signals.blocked_before_call.take().unwrap_or(thread.signals.blocked),
            ..Context::default()
        };
        if let Some(trap) = trap.filter(|_| info.signal == SIGSEGV) {
            context.error_code = error_code(&trap);
            context.vector = PAGE_FAULT_VECTOR;
            context.fault_address = trap.address;
        }
        let frame = Frame { return_address: action.restorer, context, info: info.padded() };
        let written = self.memory.write(vectors, thread.vectors);
        if written.and_then(|_| self.memory.write(address, frame)).is_err() {
            let _ = self.exit(trap.map_or(Ending::Signal(SIGSEGV), Ending::Fault));
            return;
        }

        thread.vectors = VectorRegisters::INITIAL;
        thread.registers = Registers {
            rip: action.handler,
            rsp: address,
            rdi: info.signal as usize,
            rsi: address + offset_of!(Frame, info),
            rdx: address + offset_of!(Frame, context),
            rax: 0,
            flags: registers.flags & !DIRECTION_FLAG,
            ..registers
        };
        let itself = if action.has(SA_NODEFER) { 0 } else { bit(info.signal) };
        thread.signals.blocked |= (action.mask | itself) & !UNBLOCKABLE;
        if action.has(SA_RESETHAND) {
            self.signals.actions[info.signal as usize - 1].handler = signals::DEFAULT;
        }
    }

    pub fn sigreturn(&mut self) -> Result {
        let thread = self.threads.save();
        let Ok(context) = self.memory.read::<Context>(thread.registers.rsp) else {
            return self.exit(Ending::Signal(SIGSEGV));
        };
        thread.registers = context.registers;
        thread.signals.blocked = context.blocked & !UNBLOCKABLE;
        match self.memory.bytes(context.vectors, size_of::<VectorRegisters>()) {
            // SAFETY: a whole area is readable there.
            Ok(_) => unsafe { thread.vectors.load(context.vectors) },
            Err(_) => thread.vectors = VectorRegisters::INITIAL,
        }
        Ok(context.registers.rax)
    }
}
