//! The system calls that change the address space.

use super::areas::Area;
use super::{BREAK, LOW_MAPPINGS, Memory, OPEN, READ_WRITE, is_in_image};
use crate::fs::{Ino, is_stored};
use crate::host::abi::{PAGE, WINDOW_SIZE};
use crate::kernel::Kernel;
use crate::{Errno, Result, host, require};
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::general::*;

/// A smaller mapping's hint is ignored. V8 gives each a random one, and so would use up the host's
/// windows. Go and Java place their heaps by hints.
const MIN_HINTED_SIZE: usize = 64 << 20;
const ALL_RIGHTS: u32 = PROT_READ | PROT_WRITE | PROT_EXEC;

/// The whole pages from `address`, which must be a page's, that have `len` bytes.
fn pages(address: usize, len: usize) -> Result<Range<usize>> {
    require(address.is_multiple_of(PAGE), Errno::EINVAL)?;
    let end = len.checked_next_multiple_of(PAGE).and_then(|len| address.checked_add(len));
    Ok(address..end.ok_or(Errno::ENOMEM)?)
}

impl Memory {
    /// Chooses the addresses of a new mapping.
    fn place(&self, address: usize, len: usize, flags: u32) -> Result<Range<usize>> {
        if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0 {
            let range = pages(address, len)?;
            let may_replace = flags & MAP_FIXED_NOREPLACE == 0;
            require(may_replace || self.areas.is_free(range.clone()), Errno::EEXIST)?;
            return Ok(range);
        }
        let len = pages(0, len)?.end;
        if let Ok(hinted) = pages(address, len)
            && len >= MIN_HINTED_SIZE
            && Self::is_usable(&hinted)
            && (hinted.end <= OPEN.start || self.is_kept_clean(&hinted))
            && self.areas.is_free(hinted.clone())
        {
            return Ok(hinted);
        }
        let start = if flags & MAP_32BIT != 0 {
            self.areas.find_gap(LOW_MAPPINGS, len, PAGE).ok_or(Errno::ENOMEM)?
        } else {
            // As on Linux, a mapping of whole huge pages is aligned to them.
            self.find_room(len, if len.is_multiple_of(WINDOW_SIZE) { WINDOW_SIZE } else { PAGE })?
        };
        Ok(start..start + len)
    }

    pub fn brk(&mut self, address: usize) -> Result {
        let (old, new) = (self.program_break.end, address);
        if !(self.program_break.start..BREAK.end).contains(&new) {
            return Ok(old);
        }
        let (old_end, new_end) = (old.next_multiple_of(PAGE), new.next_multiple_of(PAGE));
        if new_end > old_end {
            if !self.areas.is_free(old_end..new_end) {
                return Ok(old);
            }
            // These pages were zeroed when the break last left them.
            self.areas.insert(Area::anonymous(old_end..new_end, READ_WRITE));
        } else if new_end < old_end {
            self.unmap(new_end..old_end)?;
        }
        self.program_break.end = new;
        Ok(new)
    }

    /// Every mapped page counts as resident.
    pub fn mincore(&self, address: usize, len: usize, vector: usize) -> Result {
        let range = pages(address, len)?;
        require(self.areas.covers(range.clone(), |_| true), Errno::ENOMEM)?;
        self.bytes_mut(vector, range.len() / PAGE)?.fill(1);
        Ok(0)
    }
}

impl Kernel {
    pub fn mmap(&mut self, [address, len, rights, flags, fd, offset]: [usize; 6]) -> Result {
        let (rights, flags) = (rights as u32 & ALL_RIGHTS, flags as u32);
        let has_sharing = (MAP_SHARED..=MAP_SHARED_VALIDATE).contains(&(flags & MAP_TYPE));
        require(len > 0 && has_sharing && offset.is_multiple_of(PAGE), Errno::EINVAL)?;
        require(flags & MAP_HUGETLB == 0, Errno::ENOMEM)?;
        let range = self.memory.place(address, len, flags)?;
        require(flags & MAP_ANONYMOUS != 0 || offset <= isize::MAX as usize / 2, Errno::EOVERFLOW)?;
        let start = range.start;
        self.write_back(range.clone());
        // glibc gives back a thread's stack whenever the thread ends, and never relies on zeros.
        let keeps_contents = flags & MAP_STACK != 0 || flags & MAP_TYPE != MAP_PRIVATE;
        let area = Area { keeps_contents, ..Area::anonymous(range, rights) };
        if flags & MAP_ANONYMOUS == 0 {
            return self.map_file(area, flags, fd as i32, offset);
        }
        self.memory.map(area, &[]).map(|()| start)
    }

    pub fn munmap(&mut self, address: usize, len: usize) -> Result {
        let range = pages(address, len).map_err(|_| Errno::EINVAL)?;
        require(len > 0, Errno::EINVAL)?;
        self.write_back(range.clone());
        let files = self.memory.areas.overlapping(range.clone()).flat_map(|area| &area.file);
        let stored: Vec<Ino> = files.map(|file| file.ino).filter(|&ino| is_stored(ino)).collect();
        self.memory.unmap(range)?;
        stored.into_iter().for_each(|ino| self.free_if_unused(ino));
        Ok(0)
    }

    pub fn mprotect(&mut self, address: usize, len: usize, rights: u32) -> Result {
        let range = pages(address, len)?;
        require(rights & !(ALL_RIGHTS | PROT_GROWSDOWN) == 0, Errno::EINVAL)?;
        if is_in_image(address) {
            require(rights & !PROT_READ == 0, Errno::EACCES)?;
        } else if len > 0 {
            self.before_protecting(range.clone(), rights & ALL_RIGHTS)?;
            self.memory.protect(range, rights & ALL_RIGHTS)?;
        }
        Ok(0)
    }

    pub fn msync(&mut self, address: usize, len: usize) -> Result {
        let range = pages(address, len)?;
        let is_mapped = self.memory.areas.covers(range.clone(), |_| true);
        require(is_mapped || is_in_image(address), Errno::ENOMEM)?;
        self.write_back(range);
        Ok(0)
    }

    /// A mapping that moves is copied.
    pub fn mremap(&mut self, [address, old_len, new_len, flags, target, _]: [usize; 6]) -> Result {
        let (old, flags) = (pages(address, old_len)?, flags as u32);
        let mut new = pages(address, new_len)?;
        let is_known = flags & !(MREMAP_MAYMOVE | MREMAP_FIXED) == 0 && flags != MREMAP_FIXED;
        require(is_known && old_len > 0 && new_len > 0, Errno::EINVAL)?;
        let area = self.memory.areas.at(address).filter(|area| area.range.end >= old.end);
        let mut area = area.ok_or(Errno::EFAULT)?.clone();
        self.write_back(old.clone());

        if flags & MREMAP_FIXED != 0 {
            new = pages(target, new_len)?;
            require(new.end <= old.start || old.end <= new.start, Errno::EINVAL)?;
        } else if new.end <= old.end {
            return self.memory.unmap(new.end..old.end).map(|()| address);
        } else if !Memory::is_usable(&new) || !self.memory.areas.is_free(old.end..new.end) {
            require(flags & MREMAP_MAYMOVE != 0, Errno::ENOMEM)?;
            new = self.memory.place(0, new_len, 0)?;
        }

        if let Some(file) = &mut area.file {
            file.origin = file.origin.wrapping_add(new.start.wrapping_sub(old.start));
        }
        let kept_end = new.end.min(new.start + old.len());
        if new.start != old.start {
            self.memory.protect(old.clone(), area.rights | PROT_READ)?;
            let contents = self.memory.bytes(old.start, old.len())?;
            self.memory.map(Area { range: new.start..kept_end, ..area.clone() }, contents)?;
            self.memory.unmap(old)?;
        }
        if kept_end < new.end {
            self.map_afresh(Area { range: kept_end..new.end, ..area })?;
        }
        Ok(new.start)
    }

    pub fn madvise(&mut self, address: usize, len: usize, advice: u32) -> Result {
        let range = pages(address, len)?;
        if is_in_image(address) || len == 0 {
            return Ok(0);
        }
        let memory = &mut self.memory;
        require(memory.areas.covers(range.clone(), |_| true), Errno::ENOMEM)?;
        match advice {
            MADV_DONTNEED if memory.areas.covers(range.clone(), |area| area.keeps_contents) => {}
            MADV_DONTNEED if !memory.areas.covers(range.clone(), |area| area.file.is_none()) => {
                self.reload_files(range)?;
            }
            MADV_DONTNEED | MADV_REMOVE => host::sync_memory(range),
            // Zeroing is optional here, and frees nothing in the snapshot's own pages.
            MADV_FREE if memory.is_kept_clean(&range) => host::sync_memory(range),
            MADV_WIPEONFORK | MADV_KEEPONFORK => {
                require(memory.areas.all().len() < super::MAX_AREAS, Errno::ENOMEM)?;
                memory.has_wiped_areas = true;
                let is_wiped = advice == MADV_WIPEONFORK;
                memory.areas.change(range, |area| area.is_wiped_on_start = is_wiped);
            }
            MADV_NORMAL..=MADV_WILLNEED | MADV_FREE..=MADV_POPULATE_WRITE => {}
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }
}
