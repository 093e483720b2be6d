//! Parses the crash report that Unikraft's kernel prints on its console. The text is the guest's,
//! so it may be cut short or hostile.

use crate::fault::{Fault, fault_from_vector, vector};

/// What the console has said of a crash so far.
#[derive(Debug, PartialEq)]
pub(crate) struct ConsoleCrash {
    pub fault: Fault,
    /// The instruction pointer, once the report has got that far.
    pub instruction: Option<u64>,
}

/// Finds a crash report in the console's text.
pub(crate) fn unikraft_crash(console: &[u8]) -> Option<ConsoleCrash> {
    fn after<'a>(text: &'a [u8], words: &str) -> Option<&'a [u8]> {
        let at = text.windows(words.len()).position(|window| window == words.as_bytes())?;
        Some(&text[at + words.len()..])
    }
    // A number counts only once a byte that is not a digit follows it, since more digits may come.
    let number = |text: &[u8], radix| {
        let end = text.iter().position(|&byte| !char::from(byte).is_digit(radix))?;
        u64::from_str_radix(str::from_utf8(&text[..end]).ok()?, radix).ok()
    };
    let report = after(console, "CRIT:")?;
    let address = after(report, "page fault at 0x").and_then(|text| number(text, 16));
    let trap = after(report, "Unhandled Trap ").and_then(|text| number(text, 10));
    let fault = match address {
        Some(address) => Fault::Memory(address),
        None => fault_from_vector(trap.unwrap_or(vector::GENERAL_PROTECTION as u64), 0),
    };
    let instruction = after(report, "RIP: ").and_then(|text| {
        let has_segment = text.get(4) == Some(&b':'); // as in "0008:"
        number(if has_segment { &text[5..] } else { text }, 16)
    });
    Some(ConsoleCrash { fault, instruction })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_is_read_from_any_start_of_unikraft_s_report() {
        let report = b"[0.1] CRIT: Cannot handle write page fault at 0x2a (ec: 0x2)\n\
                       [0.1] CRIT: RIP: 0000000400101234 CS: 0008\n";
        let crash = |fault, instruction| Some(ConsoleCrash { fault, instruction });
        assert_eq!(unikraft_crash(report), crash(Fault::Memory(42), Some(0x4_0010_1234)));
        for end in 0..report.len() {
            let instruction = unikraft_crash(&report[..end]).and_then(|crash| crash.instruction);
            assert!(matches!(instruction, None | Some(0x4_0010_1234)));
        }
        assert_eq!(unikraft_crash(b"CRIT: Unhandled Trap 0 ("), crash(Fault::Arithmetic, None));
        assert_eq!(unikraft_crash(b"Powered by Unikraft"), None);
    }
}
