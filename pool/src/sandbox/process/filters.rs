//! The two seccomp filters of a `process` sandbox.

use super::lockdown::{Sites, YIELD};
use crate::arch;
use libc::sock_filter;
use std::mem::offset_of;

/// A BPF instruction that loads the 32 bits at `offset` in `seccomp_data`.
const fn load(offset: usize) -> sock_filter {
    sock_filter {
        code: (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16,
        jt: 0,
        jf: 0,
        k: offset as u32,
    }
}

/// A BPF instruction that compares the last load with `value` by `test`, and skips one number of
/// instructions or the other.
const fn branch(test: u32, value: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter {
        code: (libc::BPF_JMP | test | libc::BPF_K) as u16,
        jt: skip_if_true,
        jf: skip_if_false,
        k: value,
    }
}

/// A BPF instruction that ends the filter.
const fn verdict(action: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: action }
}

/// The first of a sandbox's two filters, which turns `YIELD` into a notification to the daemon.
/// `spawn` installs it to get the listener. This filter allows every other call, but
/// `strict_filter` later forbids them, and the stricter verdict wins.
pub const NOTIFY_FILTER: [sock_filter; 5] = [
    // This load is only for speed. Linux emulates each new filter for every system call number, to
    // cache the calls that are always allowed. A load of anything but the number or the
    // architecture ends each emulation at once, and leaves no call to emulate for the strict filter
    // either.
    load(offset_of!(libc::seccomp_data, instruction_pointer)),
    load(offset_of!(libc::seccomp_data, nr)),
    branch(libc::BPF_JEQ, YIELD, 0, 1),
    verdict(libc::SECCOMP_RET_USER_NOTIF),
    verdict(libc::SECCOMP_RET_ALLOW),
];

/// The second filter. In 64-bit mode, and from the trampoline, it allows:
///
/// - `YIELD`, from the two instructions before `sites`;
/// - the four calls that remap a shared snapshot's pages and return from the fault, if their sixth
///   argument is `key`.
///
/// Any other call raises SIGSYS.
pub fn strict_filter(sites: &Sites, key: u64) -> [u64; 22] {
    // The indices of the instructions that others go to.
    const OTHER_CALLS: u8 = 9;
    const KEY_CHECK: u8 = 13;
    const ALLOW: u8 = 20;
    const TRAP: u8 = 21;
    let instruction = offset_of!(libc::seccomp_data, instruction_pointer);
    let sixth_argument = offset_of!(libc::seccomp_data, args) + 5 * size_of::<u64>();
    // The instruction at `index` goes to `yes` if the last load gave `value`, and otherwise to `no`.
    let if_equal = |index: u8, value: u32, yes: u8, no: u8| {
        branch(libc::BPF_JEQ, value, yes - index - 1, no - index - 1)
    };
    [
        load(offset_of!(libc::seccomp_data, arch)),
        if_equal(1, arch::process::AUDIT_ARCH, 2, TRAP),
        load(instruction + 4), // the high half
        if_equal(3, 0, 4, TRAP),
        load(offset_of!(libc::seccomp_data, nr)),
        if_equal(5, YIELD, 6, OTHER_CALLS),
        load(instruction),
        if_equal(7, sites.resume as u32, ALLOW, 8),
        if_equal(8, sites.faulted as u32, ALLOW, TRAP),
        if_equal(OTHER_CALLS, libc::SYS_mremap as u32, KEY_CHECK, 10),
        if_equal(10, libc::SYS_mprotect as u32, KEY_CHECK, 11),
        if_equal(11, libc::SYS_rt_sigprocmask as u32, KEY_CHECK, 12),
        if_equal(12, libc::SYS_rt_sigreturn as u32, KEY_CHECK, TRAP),
        // The address comes first. A program survives its own calls, and so could time this filter.
        load(instruction),
        branch(libc::BPF_JGE, sites.layout.trampoline() as u32, 0, TRAP - 15),
        branch(libc::BPF_JGE, sites.layout.image() as u32, TRAP - 16, 0),
        load(sixth_argument),
        if_equal(17, key as u32, 18, TRAP),
        load(sixth_argument + 4),
        if_equal(19, (key >> 32) as u32, ALLOW, TRAP),
        verdict(libc::SECCOMP_RET_ALLOW),
        verdict(libc::SECCOMP_RET_TRAP),
    ]
    .map(encode)
}

/// A BPF instruction as it lies in memory.
fn encode(sock_filter { code, jt, jf, k }: sock_filter) -> u64 {
    u64::from(code) | u64::from(jt) << 16 | u64::from(jf) << 24 | u64::from(k) << 32
}
