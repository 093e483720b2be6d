//! What the layer has of its host. `libs/runtime/abi.h` defines all of it.

#[allow(dead_code)]
#[path = "../../../../mma/src/abi.rs"]
pub mod abi;
pub mod clock;
pub mod cpu;
pub mod rings;

use core::arch::asm;
use core::fmt::{self, Write};
use core::ops::Range;

/// Reads a field of the control block, which the host may change whenever it preempts the guest.
fn read_control<T: Copy>(offset: usize) -> T {
    // SAFETY: the control block is always mapped, and each caller names one of its fields.
    unsafe { ((abi::CONTROL + offset) as *const T).read_volatile() }
}

fn write_control<T>(offset: usize, value: T) {
    // SAFETY: as for `read_control`.
    unsafe { ((abi::CONTROL + offset) as *mut T).write_volatile(value) }
}

/// Gives the processor back. The next entry is on an empty stack.
pub fn yield_now() -> ! {
    // SAFETY: the trampoline never returns.
    unsafe { asm!("jmp {}", in(reg) abi::LINUX_YIELD, options(noreturn)) }
}

/// Has the host apply the table of protections, and zero the pages at `addresses`.
pub fn sync_memory(addresses: Range<usize>) {
    write_control(abi::DISCARD, [addresses.start, addresses.end]);
    loop {
        // SAFETY: the function changes no register, and only the memory that it is asked to.
        unsafe { asm!("call {}", in(reg) abi::LINUX_CALL) };
        if read_control::<usize>(abi::DISCARD) >= addresses.end {
            return;
        }
    }
}

/// Logs `cause`, and ends the instance in a way that the host counts as a crash. This needs no heap.
pub fn crash(cause: fmt::Arguments) -> ! {
    struct Line([u8; abi::MAX_LOG], usize);

    impl Write for Line {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let len = text.len().min(abi::MAX_LOG - self.1);
            self.0[self.1..][..len].copy_from_slice(&text.as_bytes()[..len]);
            self.1 += len;
            Ok(())
        }
    }

    let mut line = Line([0; abi::MAX_LOG], 0);
    let _ = line.write_fmt(cause);
    let header = abi::Header { more: 1, ..abi::Header::new(abi::EVENT_LOG, 0) };
    rings::put_urgent(header, &line.0[..line.1]);
    rings::publish();
    // SAFETY: the instruction only faults.
    unsafe { asm!("ud2", options(noreturn)) }
}
