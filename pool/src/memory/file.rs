//! A sandbox's memory file: the sparse file that the guest sees from `abi::STACK` on, wherever no
//! shared snapshot is mapped over it.
//!
//! The kernel adds a page to the file when the page is first touched, and the guest cannot remove
//! one. So the file's own list of pages, which includes those in swap, has every page that the
//! guest has written there.

use super::Page;
use crate::clock;
use crate::fault::Frames;
use crate::headroom::MappingReservation;
use bytemuck::Pod;
use memmap2::{Advice, MmapRaw, UncheckedAdvice};
use mma::Mailbox;
use mma::abi::{self, PAGE};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Whence, lseek};
use std::{fs::File, io, ops::Range, os::fd::AsRawFd, sync::Arc};

/// The unit of `st_blocks`.
const STAT_BLOCK_SIZE: usize = 512;

pub(crate) struct MemoryFile {
    pub file: File,
    /// The host's mapping of the whole file.
    pub map: Arc<MmapRaw>,
    pub mailbox: Mailbox,
    /// The bytes that the guest has addresses for. The file may be longer.
    pub guest_size: usize,
    _reserved: MappingReservation,
}

impl MemoryFile {
    /// Makes a file of zeros, with `extra_size` bytes after the guest's.
    pub fn new(guest_size: usize, extra_size: usize) -> io::Result<Self> {
        let _reserved = MappingReservation::reserve(1)?;
        let file = File::from(memfd_create("edgectl-memory", MFdFlags::MFD_CLOEXEC)?);
        file.set_len((guest_size + extra_size) as u64)?;
        let map = Arc::new(MmapRaw::map_raw(&file)?);
        // Each page of a huge page would have to be reset. A kernel without them refuses this.
        let _ = map.advise(Advice::NoHugePage);
        let mailbox = Mailbox::new(&map);
        Ok(Self { file, map, mailbox, guest_size, _reserved })
    }

    /// The host's pointer to a `T` at a guest's address, if that is in bounds and aligned.
    fn pointer<T>(&self, address: usize) -> Option<*mut T> {
        let offset = address.checked_sub(abi::STACK)?;
        let fits = offset <= self.guest_size - size_of::<T>() && offset % align_of::<T>() == 0;
        fits.then(|| self.map.as_mut_ptr().wrapping_add(offset).cast())
    }

    /// Reads at an address that the guest may have chosen.
    pub fn read<T: Pod>(&self, address: usize) -> Option<T> {
        // SAFETY: `pointer` checked bounds and alignment, and any bytes are a valid `T`.
        self.pointer::<T>(address).map(|from| unsafe { from.read_volatile() })
    }

    /// Writes at a guest's address that the host has chosen.
    pub fn write<T: Pod>(&self, address: usize, value: T) {
        let to = self.pointer::<T>(address);
        debug_assert!(to.is_some());
        if let Some(to) = to {
            // SAFETY: `pointer` checked bounds and alignment.
            unsafe { to.write_volatile(value) };
        }
    }

    /// The file's page with this number. The guest must not be running.
    pub fn page(&mut self, number: usize) -> nix::Result<&mut Page> {
        if number >= self.map.len() / PAGE {
            return Err(Errno::EFAULT);
        }
        // SAFETY: the page is inside the mapping, and nothing else uses it meanwhile.
        Ok(unsafe { &mut *self.map.as_mut_ptr().add(number * PAGE).cast() })
    }

    /// Writes the time, and what to capture, into the guest's control block.
    pub fn prepare_entry(&self) {
        self.write(abi::CONTROL + abi::CLOCK, clock::for_guest(self.mailbox.clock));
        self.write(abi::CONTROL + abi::CAPTURE, self.mailbox.capture);
    }

    /// The stage that the guest says is running.
    pub fn stage(&self) -> u32 {
        self.read(abi::CONTROL + abi::STAGE).unwrap_or(0)
    }

    /// Follows the guest's frame pointers from `frame`. One is subtracted from each return address,
    /// so that it lies within the call instruction.
    pub fn backtrace(&self, instruction: u64, mut frame: u64) -> Frames {
        let mut frames = Frames::default();
        frames[0] = instruction;
        for slot in &mut frames[1..] {
            let Some([caller_frame, return_address]) = self.read::<[u64; 2]>(frame as usize) else {
                break;
            };
            *slot = return_address.saturating_sub(1);
            frame = caller_frame;
        }
        frames
    }

    /// Asks the kernel how many pages the file has.
    pub fn count_pages(&self) -> nix::Result<usize> {
        // SAFETY: the structure is all integers.
        let mut status: libc::stat = unsafe { std::mem::zeroed() };
        // A raw call, because the C library's `fstat` may use a slower one that takes a path.
        // SAFETY: `status` is the structure that the call fills.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_fstat, self.file.as_raw_fd(), &mut status)
        })?;
        Ok(status.st_blocks as usize * STAT_BLOCK_SIZE / PAGE)
    }

    /// The first page, from `from` on and within the guest's part, that the file has. Nothing asks
    /// where a run of pages ends, since that call takes as long as the run is.
    pub fn next_page(&self, from: usize) -> nix::Result<Option<usize>> {
        Ok(self.next_page_anywhere(from)?.filter(|page| page * PAGE < self.guest_size))
    }

    /// Like `next_page`, but also after the guest's part.
    pub fn next_page_anywhere(&self, from: usize) -> nix::Result<Option<usize>> {
        match lseek(&self.file, (from * PAGE) as i64, Whence::SeekData) {
            Ok(offset) => Ok(Some(offset as usize / PAGE)),
            Err(Errno::ENXIO) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Frees the private pages that the host's mapping has in this range, in place of the file's.
    pub fn free_private(&self, pages: Range<usize>) -> nix::Result<()> {
        let (offset, len) = (pages.start * PAGE, pages.len() * PAGE);
        // SAFETY: `page` needs `&mut self`, so nothing refers to these pages.
        unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, len) }
            .map_err(|_| Errno::EFAULT)
    }

    /// Makes KVM drop what it and the processor have cached about these pages. KVM does not see the
    /// host's writes to a guest's page tables, but does follow the host's own protections.
    #[cfg(target_arch = "x86_64")]
    pub fn forget_translations(&self, pages: Range<usize>) -> nix::Result<()> {
        let start = self.map.as_mut_ptr().wrapping_add(pages.start * PAGE).cast();
        for protection in [libc::PROT_NONE, libc::PROT_READ | libc::PROT_WRITE] {
            // SAFETY: `page` needs `&mut self`, so nothing refers to these pages meanwhile. After
            // an error the sandbox is destroyed.
            Errno::result(unsafe { libc::mprotect(start, pages.len() * PAGE, protection) })?;
        }
        Ok(())
    }

    /// Frees pages of the file, which then read as zeros.
    pub fn free(&self, pages: Range<usize>) -> nix::Result<()> {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(&self.file, flags, (pages.start * PAGE) as i64, (pages.len() * PAGE) as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backtrace_survives_any_frame_pointer() {
        const SIZE: usize = abi::DATA - abi::STACK;
        let memory = MemoryFile::new(SIZE, PAGE).unwrap();
        for frame in [0, abi::STACK + 1, abi::STACK + SIZE - 8, abi::STACK + SIZE, usize::MAX] {
            assert_eq!(memory.backtrace(7, frame as u64)[..2], [7, 0]);
        }
    }
}
