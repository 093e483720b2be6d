//! The vDSO: a small shared library in each program, through which it reads the clocks with no
//! system call. Its functions jump to the layer's, which run here on the program's stack and change
//! nothing of the layer's.

use crate::host::clock::{self, SECOND};
use crate::threads::time::{MICROSECONDS, NANOSECONDS, Time, read_clock, to_time};
use alloc::vec::Vec;
use core::arch::asm;
use linux_raw_sys::general::__NR_clock_gettime;

extern "C" fn clock_gettime(id: u32, time: *mut Time) -> isize {
    let Some(ns) = read_clock(id) else {
        let mut result = __NR_clock_gettime as isize;
        // SAFETY: the layer answers this as it does the program's own calls.
        unsafe {
            asm!("syscall", inout("rax") result, in("edi") id, in("rsi") time, out("rcx") _, out("r11") _)
        };
        return result;
    };
    // SAFETY: the program promises a place for the result.
    unsafe { time.write(to_time(ns, NANOSECONDS)) };
    0
}

extern "C" fn gettimeofday(time: Option<&mut Time>, zone: Option<&mut [i32; 2]>) -> isize {
    time.into_iter().for_each(|time| *time = to_time(clock::wall(), MICROSECONDS));
    zone.into_iter().for_each(|zone| *zone = [0; 2]);
    0
}

extern "C" fn time(place: Option<&mut u64>) -> u64 {
    let seconds = clock::wall() / SECOND;
    place.into_iter().for_each(|place| *place = seconds);
    seconds
}

// Where each part of the library starts.
const PROGRAM_HEADERS: u64 = 0x40;
const DYNAMIC: u64 = 0x100;
const VERSIONS: u64 = 0x1a0;
const SYMBOL_VERSIONS: u64 = 0x1e0;
const HASH: u64 = 0x200;
const SYMBOLS: u64 = 0x280;
const STRINGS: u64 = 0x300;
const CODE: u64 = 0x400;
const SIZE: u64 = 0x500;

/// The library's file, which is also how it lies in memory.
pub fn image() -> Vec<u8> {
    let functions: [(&str, *const ()); 3] = [
        ("__vdso_clock_gettime", clock_gettime as _),
        ("__vdso_gettimeofday", gettimeofday as _),
        ("__vdso_time", time as _),
    ];
    let mut image = alloc::vec![0; SIZE as usize];
    let mut put =
        |offset: u64, bytes: &[u8]| image[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    let mut put_words = |offset, words: &[u64]| put(offset, bytemuck::cast_slice(words));

    // The header: 64-bit, little-endian, version 1; ET_DYN, EM_X86_64, version 1; no entry; the
    // program headers; no sections; the sizes of the header and of a program header; two of those.
    let ident = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    put_words(
        0,
        &[ident, 0, 3 | 62 << 16 | 1 << 32, 0, PROGRAM_HEADERS, 0, 64 << 32 | 56 << 48, 2],
    );
    // PT_LOAD, readable and executable; and PT_DYNAMIC, readable.
    put_words(PROGRAM_HEADERS, &[1 | 5 << 32, 0, 0, 0, SIZE, SIZE, 0x1000]);
    put_words(PROGRAM_HEADERS + 56, &[2 | 4 << 32, DYNAMIC, DYNAMIC, DYNAMIC, 0xa0, 0xa0, 8]);
    // DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_SONAME.
    put_words(DYNAMIC, &[4, HASH, 5, STRINGS, 6, SYMBOLS, 10, CODE - STRINGS, 11, 24, 14, 1]);
    // DT_VERSYM, DT_VERDEF and DT_VERDEFNUM.
    put_words(
        DYNAMIC + 0x60,
        &[0x6fff_fff0, SYMBOL_VERSIONS, 0x6fff_fffc, VERSIONS, 0x6fff_fffd, 2],
    );
    // Two versions, the library's own and LINUX_2.6: the flags and index, the name's hash and where
    // its offset is, the next version, and that offset. Every function has the second.
    put_words(VERSIONS, &[1 | 1 << 16 | 1 << 32 | 1 << 48, 0x0dee_bfa1 | 24 << 32, 32, 1]);
    put_words(VERSIONS + 32, &[1 | 2 << 32 | 1 << 48, 0x03ae_75f6 | 24 << 32, 0, 17]);
    put_words(SYMBOL_VERSIONS, &[2 << 16 | 2 << 32 | 2 << 48]);

    let mut strings = b"\0linux-vdso.so.1\0LINUX_2.6\0".to_vec();
    for (index, (name, function)) in (1..).zip(functions) {
        // A global function, in section 1. Its code is `mov eax, ADDRESS; jmp rax`.
        let code = CODE + 16 * index;
        put_words(SYMBOLS + 24 * index, &[strings.len() as u64 | 0x12 << 32 | 1 << 48, code, 7]);
        put_words(code, &[0xb8 | (function.addr() as u64) << 8 | 0xe0ff << 40]);
        strings.extend(name.bytes().chain([0]));
    }
    put(STRINGS, &strings);
    // One bucket and four symbols; the bucket's first symbol; and each symbol's next.
    put(HASH, bytemuck::cast_slice(&[1_u32, 4, 1, 0, 2, 3, 0]));
    image
}
