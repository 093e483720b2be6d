//! What a microVM's x86-64 guest says of its crash.

use crate::fault::{Fault, fault_from_vector};

/// What Unikraft's console says of a crash, and the instruction once it has said that too.
pub(crate) fn unikraft_crash(console: &[u8]) -> Option<(Fault, Option<u64>)> {
    fn after<'a>(text: &'a [u8], words: &str) -> Option<&'a [u8]> {
        let at = text.windows(words.len()).position(|window| window == words.as_bytes())?;
        Some(&text[at + words.len()..])
    }
    let number = |text: &[u8], radix| {
        let end = text.iter().position(|&byte| !char::from(byte).is_digit(radix))?;
        u64::from_str_radix(str::from_utf8(&text[..end]).ok()?, radix).ok()
    };
    let report = after(console, "CRIT:")?;
    let address = after(report, "page fault at 0x").and_then(|text| number(text, 16));
    let trap = after(report, "Unhandled Trap ").and_then(|text| number(text, 10));
    let fault = address.map_or(fault_from_vector(trap.unwrap_or(13), 0), Fault::Memory);
    let instruction = after(report, "RIP: ").and_then(|text| {
        let has_segment = text.get(4) == Some(&b':'); // as in "0008:"
        number(if has_segment { &text[5..] } else { text }, 16)
    });
    Some((fault, instruction))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_is_read_from_any_start_of_unikraft_s_report() {
        let report = b"[0.1] CRIT: Cannot handle write page fault at 0x2a (ec: 0x2)\n\
                       [0.1] CRIT: RIP: 0000000400101234 CS: 0008\n";
        assert_eq!(unikraft_crash(report), Some((Fault::Memory(42), Some(0x4_0010_1234))));
        for end in 0..report.len() {
            let instruction = unikraft_crash(&report[..end]).and_then(|(_, it)| it);
            assert!(matches!(instruction, None | Some(0x4_0010_1234)));
        }
        assert_eq!(unikraft_crash(b"CRIT: Unhandled Trap 0 ("), Some((Fault::Arithmetic, None)));
        assert_eq!(unikraft_crash(b"Powered by Unikraft"), None);
    }
}
