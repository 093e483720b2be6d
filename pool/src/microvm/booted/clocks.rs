//! Gives a Unikraft kernel the time of day, and the rate at which its clock is to run.
//!
//! As it boots, the kernel reads the PC's real-time clock (RTC), and asks `cpuid` for the frequency
//! of the processor's counter. Firecracker answers neither. So the guest would start in 1999, and
//! would measure the frequency itself, far too high if the host is busy. No parameter or system
//! call sets Unikraft's clock. So in each guest's copy of the kernel, the instructions that ask are
//! replaced by instructions that load the answers.

use crate::clock;
use memchr::memmem;
use object::Endianness;
use object::elf::{FileHeader64, PF_X, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

/// `out 0x70, al` and `in al, 0x71`, which read the RTC's register number `al`.
const READ_REGISTER: [u8; 4] = [0xe6, 0x70, 0xe4, 0x71];
/// `test al, al`, with which the kernel checks the status register.
const TEST_STATUS: [u8; 2] = [0x84, 0xc0];
const MOV_TO_AL: u8 = 0xb0;
const MOV_TO_EAX: u8 = 0xb8;
const CPUID: [u8; 2] = [0x0f, 0xa2];
const NOP: u8 = 0x90;
/// The kernel reads the status, and then the second, minute, hour, day, month and year.
const READS: usize = 7;
/// The `cpuid` leaf that gives the hypervisor's last leaf, and the one that gives the frequency.
const HYPERVISOR_LEAF: u32 = 0x4000_0000;
const FREQUENCY_LEAF: u32 = 0x4000_0010;
/// The kernel works out the frequency in Hz with 32 bits.
const MAX_KHZ: u32 = u32::MAX / 1000;

/// The frequency of the processor's counter, which is the same in a guest.
pub(super) static COUNTER_KHZ: LazyLock<u32> = LazyLock::new(|| {
    let ns_per_tick = clock::measure_ns_per_tick(Duration::from_millis(100));
    ((1_000_000 << 32) / ns_per_tick.max(1)) as u32
});

/// Where the kernel loads a leaf's number, and where it then executes `cpuid`.
struct Query {
    load: usize,
    cpuid: usize,
}

/// Finds the query of `leaf` that comes soon after the offset `from`.
fn find_query(kernel: &[u8], from: usize, leaf: u32) -> Option<Query> {
    let find = |from: usize, within: usize, code: &[u8]| {
        Some(from + memmem::find(kernel.get(from..kernel.len().min(from + within))?, code)?)
    };
    let code = [&[MOV_TO_EAX], &leaf.to_le_bytes()[..]].concat();
    let load = find(from, 256, &code)?;
    Some(Query { load, cpuid: find(load + code.len(), 8, &CPUID)? })
}

/// Answers both queries that come after the offset `from`, or neither.
fn set_frequency(kernel: &mut [u8], from: usize, khz: u32) -> Option<()> {
    let first = find_query(kernel, from, HYPERVISOR_LEAF).filter(|_| khz <= MAX_KHZ)?;
    let second = find_query(kernel, first.cpuid, FREQUENCY_LEAF)?;
    for (query, answer) in [(first, FREQUENCY_LEAF), (second, khz)] {
        kernel[query.load + 1..][..size_of::<u32>()].copy_from_slice(&answer.to_le_bytes());
        kernel[query.cpuid..][..CPUID.len()].fill(NOP);
    }
    Some(())
}

/// Where the kernel's code reads the RTC, if it does so in the way that is known here.
fn find_reads(kernel: &[u8]) -> Option<[usize; READS]> {
    let header = FileHeader64::<Endianness>::parse(kernel).ok()?;
    let endian = header.endian().ok()?;
    let is_code = |segment: &&_| {
        ProgramHeader::p_type(*segment, endian) == PT_LOAD
            && ProgramHeader::p_flags(*segment, endian).contains(PF_X)
    };
    let segment = header.program_headers(endian, kernel).ok()?.iter().find(is_code)?;
    let start = segment.p_offset(endian) as usize;
    let code = segment.data(endian, kernel).ok()?;
    let reads = memmem::find_iter(code, &READ_REGISTER).map(|at| start + at);
    let reads: [usize; READS] = reads.take(READS + 1).collect::<Vec<_>>().try_into().ok()?;
    kernel[reads[0] + READ_REGISTER.len()..].starts_with(&TEST_STATUS).then_some(reads)
}

/// A copy of `kernel` whose clock starts at `now`. `None` if the kernel reads no RTC, or reads it
/// in another way.
pub(super) fn with_time(kernel: &[u8], now: SystemTime, counter_khz: u32) -> Option<Vec<u8>> {
    let reads = find_reads(kernel)?;
    // The RTC has whole seconds, so take the nearest.
    let seconds = now.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64().round() as _;
    // SAFETY: zero is valid for this C structure.
    let mut utc: libc::tm = unsafe { std::mem::zeroed() };
    // SAFETY: both arguments are live values.
    unsafe { libc::gmtime_r(&seconds, &mut utc) };
    let registers =
        [0, utc.tm_sec, utc.tm_min, utc.tm_hour, utc.tm_mday, utc.tm_mon + 1, utc.tm_year % 100];
    let mut timed = kernel.to_vec();
    for (at, value) in reads.into_iter().zip(registers) {
        let binary_coded_decimal = (value / 10 * 16 + value % 10) as u8;
        timed[at..][..READ_REGISTER.len()].copy_from_slice(&[
            MOV_TO_AL,
            binary_coded_decimal,
            NOP,
            NOP,
        ]);
    }
    // Without this, the kernel measures the frequency.
    set_frequency(&mut timed, reads[READS - 1], counter_khz);
    Some(timed)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An ELF file with one segment of code, which reads the RTC `count` times and then `cpuid`.
    fn kernel(count: usize) -> Vec<u8> {
        let mut code = [&READ_REGISTER[..], &TEST_STATUS].concat().repeat(count);
        code.extend(b"\xb8\0\0\0\x40\x0f\xa2..\xb8\x10\0\0\x40..\x0f\xa2");
        let mut file = vec![0; 120];
        file[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
        let header = [(32, 64), (54, 56), (56, 1)];
        let segment = [(64, 1), (68, 5), (72, 120), (96, code.len() as u8)];
        for (offset, byte) in header.into_iter().chain(segment) {
            file[offset] = byte;
        }
        [file, code].concat()
    }

    #[test]
    fn each_question_becomes_its_answer() {
        // 2028-02-29 13:45:58.6 UTC
        let now = SystemTime::UNIX_EPOCH + Duration::from_millis(1_835_444_758_600);
        let timed = with_time(&kernel(READS), now, 0x2a_0001).unwrap();
        let loaded: Vec<_> = timed[120..].chunks(6).take(READS).map(|code| code[1]).collect();
        assert_eq!(loaded, [0, 0x59, 0x45, 0x13, 0x29, 0x02, 0x28]);
        assert!(timed.ends_with(b"\xb8\x10\0\0\x40\x90\x90..\xb8\x01\0\x2a\0..\x90\x90"));
    }

    #[test]
    fn any_other_kernel_is_left_alone() {
        let now = SystemTime::now();
        assert!(with_time(&kernel(READS - 1), now, 1).is_none());
        assert!(with_time(&kernel(READS + 1), now, 1).is_none());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut damaged = kernel(READS);
            let at = random.usize(..damaged.len());
            damaged[at] = random.u8(..);
            damaged.truncate(random.usize(100..400));
            assert!(with_time(&damaged, now, 1).is_none_or(|timed| timed.len() == damaged.len()));
        }
    }
}
