//! Turns the `syscall` instructions that a program has used before its snapshot into jumps to the
//! layer. A jump costs a small part of the signal that `syscall` raises.
//!
//! `syscall` has two bytes, and a jump needs five. Only those two are changed, so that every other
//! instruction stays where it was. There are two ways to reach a *stub*, which enters the layer:
//!
//! - Go pads its functions with `int3`. A short jump leads to such padding, and a long one from there.
//! - glibc follows the call with `cmp rax, -4096` or the like, whose first three bytes also serve as
//!   the top of a long jump's distance. That lands about 4 or 20 MiB on, where the stub is then put.
//!
//! A `syscall` that allows neither is left as it is.

use super::areas::{Area, Sharing};
use super::{GIB, MAPPINGS, Memory, READ_WRITE};
use crate::host::abi::PAGE;
use crate::host::cpu;
use crate::{Errno, Result, require};
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::general::{PROT_EXEC, PROT_READ};

const CODE: u32 = PROT_READ | PROT_EXEC;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const RETURN: u8 = 0xc3;
const INT3: u8 = 0xcc;
const SHORT_JUMP: u8 = 0xeb;
const JUMP: u8 = 0xe9;
const JUMP_LEN: usize = 5;
const FUNCTION_ALIGNMENT: usize = 16;
const STUB_LEN: usize = 16;
/// The furthest that glibc's stubs can be from their sites.
const MAX_DISTANCE: usize = 21 << 20;
const MAX_SITES: usize = 256;

/// The stub at `address`. As `syscall` does, it puts `return_to` in rcx, and changes r11.
fn stub(address: usize, return_to: usize) -> [u8; STUB_LEN] {
    let [a, b, c, d] = (return_to.wrapping_sub(address + 7) as u32).to_le_bytes();
    let [e, f, g, h] = (cpu::stub_entry() as u32).to_le_bytes();
    // lea rcx, [rip + ...]; mov r11d, ...; jmp r11
    [0x48, 0x8d, 0x0d, a, b, c, d, 0x41, 0xbb, e, f, g, h, 0x41, 0xff, 0xe3]
}

impl Memory {
    /// Notes the site of a system call that is to return to this address.
    pub fn note_call_site(&mut self, return_to: usize) {
        let site = return_to.wrapping_sub(SYSCALL.len());
        if self.call_sites.len() < MAX_SITES && !self.call_sites.contains(&site) {
            self.call_sites.push(site);
        }
    }

    /// Keeps new mappings out of the way of the stubs of a library that ends at `end`.
    pub(super) fn leave_room_for_stubs(&mut self, end: usize) {
        if MAPPINGS.contains(&end) {
            self.floor = self.floor.max(end + MAX_DISTANCE).min(MAPPINGS.end);
        }
    }

    pub(super) fn patch_call_sites(&mut self) {
        let sites = core::mem::take(&mut self.call_sites);
        let mut patcher = Patcher { memory: self, stub_pages: Vec::new() };
        for site in sites {
            if patcher.file_code(site..site.saturating_add(SYSCALL.len())) == Ok(&SYSCALL) {
                let _ = patcher.through_padding(site).or_else(|_| patcher.through_comparison(site));
            }
        }
    }
}

struct Patcher<'a> {
    memory: &'a mut Memory,
    stub_pages: Vec<usize>,
}

impl Patcher<'_> {
    fn through_padding(&mut self, site: usize) -> Result<()> {
        let after = site + SYSCALL.len();
        let reach = (after - 128 + JUMP_LEN).next_multiple_of(FUNCTION_ALIGNMENT)..after + 128;
        let mut ends = reach.step_by(FUNCTION_ALIGNMENT);
        let end = ends.find(|&end| self.ends_padding(end)).ok_or(Errno::ENOMEM)?;

        let near = site / PAGE * PAGE..site + GIB;
        let old_page = self.stub_pages.iter().copied().rfind(|page| near.contains(page));
        let page = old_page.or_else(|| self.memory.areas.find_gap(near, PAGE, PAGE));
        let page = page.ok_or(Errno::ENOMEM)?;
        let [a, b, c, d] = ((self.add_stub(page..page + PAGE, after)? - end) as u32).to_le_bytes();
        self.write_code(end - JUMP_LEN, &[JUMP, a, b, c, d])?;
        self.write_code(site, &[SHORT_JUMP, (end - JUMP_LEN).wrapping_sub(after) as u8])
    }

    /// Whether a function's last `ret`, and then padding with room for a jump, come before `end`.
    fn ends_padding(&self, end: usize) -> bool {
        let code = self.file_code(end - 2 * FUNCTION_ALIGNMENT..end).unwrap_or_default();
        let padding = code.iter().rev().take_while(|&&byte| byte == INT3).count();
        padding >= JUMP_LEN && code[..code.len() - padding].ends_with(&[RETURN])
    }

    fn through_comparison(&mut self, site: usize) -> Result<()> {
        let after = site + SYSCALL.len();
        let &[0x48, 0x3d, low @ (0 | 1), 0xf0, 0xff, 0xff] = self.file_code(after..after + 6)?
        else {
            return Err(Errno::EINVAL);
        };
        // The distance's lowest byte is the only one that can be chosen.
        let nearest = site + JUMP_LEN + u32::from_le_bytes([0, 0x48, 0x3d, low]) as usize;
        let stub = self.add_stub(nearest..nearest + 256, after)?;
        self.write_code(site, &[JUMP, (stub - nearest) as u8])
    }

    /// The bytes at these addresses, if they are a file's code. A JIT's code may move.
    fn file_code(&self, range: Range<usize>) -> Result<&'static [u8]> {
        let is_file_code = |area: &Area| {
            area.rights == CODE && area.file.is_some() && area.sharing() == Sharing::Private
        };
        require(self.memory.areas.covers(range.clone(), is_file_code), Errno::EINVAL)?;
        self.memory.bytes(range.start, range.len())
    }

    /// Writes a stub that starts at one of `choices`, and returns its address.
    fn add_stub(&mut self, choices: Range<usize>, return_to: usize) -> Result {
        let is_unused = |&address: &usize| {
            !self.memory.is_mapped(address)
                || (self.stub_pages.contains(&(address / PAGE * PAGE))
                    && self.memory.read(address) == Ok([0_u8; STUB_LEN]))
        };
        let mut choices = (choices.start.next_multiple_of(STUB_LEN)..choices.end).step_by(STUB_LEN);
        let address = choices.find(is_unused).ok_or(Errno::ENOMEM)?;
        let page = address / PAGE * PAGE;
        if !self.stub_pages.contains(&page) {
            self.memory.map(Area::anonymous(page..page + PAGE, CODE), &[])?;
            self.stub_pages.push(page);
        }
        self.write_code(address, &stub(address, return_to))?;
        Ok(address)
    }

    fn write_code(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        let pages = address / PAGE * PAGE..(address + bytes.len()).next_multiple_of(PAGE);
        self.memory.protect(pages.clone(), READ_WRITE | CODE)?;
        self.memory.write_some(address, bytes.len(), bytes)?;
        self.memory.protect(pages, CODE)
    }
}
