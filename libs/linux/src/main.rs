//! The Linux layer as a sandbox's image: the library, and what Rust expects of a C library.

#![no_std]
#![no_main]

#[global_allocator]
static HEAP: linux::Heap = linux::Heap::new();

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    linux::crash(format_args!("the Linux layer failed: {info}"))
}

/// The prebuilt `alloc` crate refers to this function and the next, though nothing unwinds.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() {}

core::arch::global_asm!(include_str!("strings.s"));
