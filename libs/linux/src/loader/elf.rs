//! Reads what the loader needs of an ELF file.

use crate::host::abi::{FILES, PAGE};
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

const MAX_SEGMENTS: usize = 64;

/// A loadable segment, widened to whole pages. Its addresses are those in the file.
pub struct Segment {
    pub pages: Range<usize>,
    /// The part of the file that the pages start with.
    pub offsets: Range<usize>,
    /// `PROT_` bits.
    pub rights: u32,
}

pub struct Elf {
    pub is_position_independent: bool,
    pub entry: usize,
    /// The address of the program headers, and how many there are.
    pub headers: (usize, usize),
    /// There is at least one.
    pub segments: Vec<Segment>,
    pub alignment: usize,
    pub interpreter: Option<Vec<u8>>,
}

impl Elf {
    /// Returns `None` unless the file is a well-formed x86-64 program.
    pub fn parse(file: &[u8]) -> Option<Self> {
        let header = FileHeader64::<LE>::parse(file).ok()?;
        let is_position_independent = header.e_type(LE) == elf::ET_DYN;
        let is_program = is_position_independent || header.e_type(LE) == elf::ET_EXEC;
        let headers = header.program_headers(header.endian().ok()?, file).ok()?;
        let mut elf = Self {
            is_position_independent,
            entry: header.e_entry(LE) as usize,
            headers: (0, headers.len()),
            segments: Vec::new(),
            alignment: PAGE,
            interpreter: None,
        };
        for segment in headers {
            if let Some(path) = segment.interpreter(LE, file).ok()? {
                elf.interpreter = Some(path.into());
            }
            if segment.p_type(LE) == elf::PT_LOAD && segment.p_memsz(LE) > 0 {
                elf.add(segment, file, header.e_phoff(LE) as usize)?;
            }
        }
        let is_usable = header.e_machine(LE) == elf::EM_X86_64 && !elf.segments.is_empty();
        (is_program && is_usable).then_some(elf)
    }

    fn add(
        &mut self,
        header: &elf::ProgramHeader64<LE>,
        file: &[u8],
        headers_offset: usize,
    ) -> Option<()> {
        let [address, offset, size, alignment] =
            [header.p_vaddr(LE), header.p_offset(LE), header.p_memsz(LE), header.p_align(LE)]
                .map(|it| it as usize);
        let (len, lead) = (header.data(LE, file).ok()?.len(), address % PAGE);
        let end = address.checked_add(size).filter(|&end| end <= FILES)?;
        let start_in_file = if len == 0 { 0..0 } else { offset.checked_sub(lead)?..offset + len };
        if len > size || self.segments.len() == MAX_SEGMENTS {
            return None;
        }
        if start_in_file.contains(&headers_offset) {
            self.headers.0 = address - lead + (headers_offset - start_in_file.start);
        }
        if alignment.is_power_of_two() && alignment <= 1 << 30 {
            self.alignment = self.alignment.max(alignment);
        }
        let flags = header.p_flags(LE);
        let rights = [(elf::PF_R, PROT_READ), (elf::PF_W, PROT_WRITE), (elf::PF_X, PROT_EXEC)];
        let rights =
            rights.iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, right)| right).sum();
        let pages = address - lead..end.next_multiple_of(PAGE);
        self.segments.push(Segment { pages, offsets: start_in_file, rights });
        Some(())
    }

    /// From the first page of any segment to the last.
    pub fn span(&self) -> Range<usize> {
        let pages = || self.segments.iter().map(|segment| &segment.pages);
        pages().map(|it| it.start).min().unwrap_or(0)..pages().map(|it| it.end).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_is_accepted_of_a_damaged_program_can_be_loaded() {
        let mut file = std::fs::read("/bin/sh").unwrap();
        assert!(Elf::parse(&file).unwrap().interpreter.unwrap().starts_with(b"/lib"));
        let mut rng = fastrand::Rng::with_seed(1);
        let (headers, mut accepted) = (file[..1024].to_vec(), 0);
        for _ in 0..100_000 {
            file[..headers.len()].copy_from_slice(&headers);
            for _ in 0..rng.usize(1..8) {
                let (at, byte) = (rng.usize(..headers.len() - 8), rng.u8(..));
                file[at..at + rng.choice([1, 1, 8]).unwrap()]
                    .fill(rng.choice([0, 1, 0xff, byte]).unwrap());
            }
            let file = if rng.usize(..10) == 0 { &file[..rng.usize(..2000)] } else { &file };
            let Some(elf) = Elf::parse(file) else { continue };
            accepted += 1;
            assert!(!elf.span().is_empty() && elf.span().end <= FILES);
            for Segment { pages, offsets, .. } in elf.segments {
                assert!(file[offsets].len() <= pages.len() && pages.start % PAGE == 0);
            }
        }
        assert!(accepted > 10_000);
    }
}
