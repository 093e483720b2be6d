//! The writable memory of a `process` or `kvm` guest: one sparse memory file, which the guest sees
//! from `abi::STACK` on. This file resets it to the snapshot, and compares it with the snapshot for
//! parking.
//!
//! The kernel adds a page to the file when the page is first touched, and the guest cannot remove
//! one. So the file's own list of pages, which includes those in swap, is all that a reset has to
//! cover, and nothing that the guest says is trusted.
//!
//! An *address* is the guest's. An *offset* is in the file: the address less `abi::STACK`.

use crate::arena::{LINE, LineVisitor};
use crate::clock;
use crate::fault::Frames;
use crate::headroom::MappingReservation;
use crate::snapshot::Snapshot;
use bytemuck::Pod;
use memmap2::MmapRaw;
use mma::Mailbox;
use mma::abi::{self, PAGE};
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Whence, lseek};
use std::{fs::File, io, os::fd::AsRawFd, sync::Arc};

/// A sandbox with more pages is replaced, because resetting it would hold up the worker for longer
/// than reusing the sandbox saves.
const MAX_RESET_PAGES: usize = 256;
/// A sandbox with more pages is not parked.
const MAX_PARKED_PAGES: usize = 1024;
/// The unit of `st_blocks`.
const STAT_BLOCK_SIZE: usize = 512;

/// The pages that every guest touches: the top of the stack, and the first page of each ring. They
/// are faulted in before the first client comes.
pub(crate) const HOT_PAGES: [usize; 3] =
    [abi::CONTROL - PAGE, abi::CONTROL, abi::OUTBOX / PAGE * PAGE];

pub(crate) struct Memory {
    pub file: File,
    pub map: Arc<MmapRaw>,
    pub mailbox: Mailbox,
    snapshot: Arc<Snapshot>,
    /// The bytes in the file's pages, as of the last `measure`.
    pub size: usize,
    /// The offsets of the file's pages, as of the last `list_pages`.
    pages: Vec<u32>,
    _reserved: MappingReservation,
}

impl Memory {
    /// Makes `size` bytes of memory that start as a copy of `snapshot`.
    pub fn new(size: usize, snapshot: Arc<Snapshot>) -> io::Result<Self> {
        let _reserved = MappingReservation::reserve(1)?;
        let file = File::from(memfd_create("edgectl-memory", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(size as u64)?;
        let map = Arc::new(MmapRaw::map_raw(&file)?);
        let mailbox = Mailbox::new(&map);
        let pages = Vec::with_capacity(MAX_RESET_PAGES);
        let mut memory = Self { file, map, mailbox, snapshot, size: 0, pages, _reserved };
        let hot_offsets = HOT_PAGES.into_iter().map(|address| address - abi::STACK);
        for offset in memory.snapshot.offsets().chain(hot_offsets) {
            memory.restore(offset);
        }
        memory.measure()?;
        Ok(memory)
    }

    /// The host's pointer to a `T` at a guest's address, if that is in bounds and aligned.
    fn pointer<T>(&self, address: usize) -> Option<*mut T> {
        let offset = address.checked_sub(abi::STACK)?;
        let fits = offset <= self.map.len() - size_of::<T>() && offset % align_of::<T>() == 0;
        fits.then(|| self.map.as_mut_ptr().wrapping_add(offset).cast())
    }

    /// Reads at an address that the guest may have chosen.
    pub fn read<T: Pod>(&self, address: usize) -> Option<T> {
        // SAFETY: `pointer` checked bounds and alignment, and any bytes are a valid `T`.
        self.pointer::<T>(address).map(|from| unsafe { from.read_volatile() })
    }

    /// Writes the time into the guest's control block.
    pub fn set_clock(&self) {
        if let Some(to) = self.pointer::<abi::Clock>(abi::CONTROL + abi::CLOCK) {
            // SAFETY: `pointer` checked bounds and alignment.
            unsafe { to.write_volatile(clock::for_guest()) };
        }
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

    /// Overwrites one page with the snapshot's, or with zeros.
    fn restore(&self, offset: usize) {
        let Some(to) = self.pointer::<[u8; PAGE]>(abi::STACK + offset) else { return };
        // SAFETY: `pointer` checked that the page is inside the mapping.
        unsafe {
            match self.snapshot.page(offset) {
                Some(page) => to.copy_from_nonoverlapping(page, 1),
                None => to.write_bytes(0, 1),
            }
        }
    }

    /// Calls `visit` with the offset of each page that the file has, until it returns an error.
    fn for_each_page(
        file: &File,
        mut visit: impl FnMut(usize) -> nix::Result<()>,
    ) -> nix::Result<()> {
        let mut end = 0;
        loop {
            let start = match lseek(file, end, Whence::SeekData) {
                Err(Errno::ENXIO) => return Ok(()),
                start => start?,
            };
            end = lseek(file, start, Whence::SeekHole)?;
            (start as usize..end as usize).step_by(PAGE).try_for_each(&mut visit)?;
        }
    }

    /// Asks the kernel how much memory the file has. Updates `size`, and returns it.
    pub fn measure(&mut self) -> nix::Result<usize> {
        // SAFETY: the structure is all integers.
        let mut status: libc::stat = unsafe { std::mem::zeroed() };
        // A raw call, because the C library's `fstat` may use a slower one that takes a path.
        // SAFETY: `status` is the structure that the call fills.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_fstat, self.file.as_raw_fd(), &mut status)
        })?;
        self.size = status.st_blocks as usize * STAT_BLOCK_SIZE;
        Ok(self.size)
    }

    /// Updates `size` and `pages`. Fails if the file has over `MAX_RESET_PAGES` pages.
    fn list_pages(&mut self) -> nix::Result<()> {
        if self.measure()? > MAX_RESET_PAGES * PAGE {
            return Err(Errno::EFBIG);
        }
        // Pages are only ever added, so a list with the right number of pages is still correct.
        if self.size != self.pages.len() * PAGE {
            self.pages.clear();
            Self::for_each_page(&self.file, |offset| {
                if self.pages.len() >= MAX_RESET_PAGES {
                    return Err(Errno::EFBIG);
                }
                self.pages.push(offset as u32);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Passes `visit` each 64-byte line of the globals and the heap that differs from the snapshot.
    /// Fails if `visit` refuses a line, or the file has over `MAX_PARKED_PAGES` pages.
    pub fn visit_changes(&mut self, visit: LineVisitor) -> nix::Result<()> {
        let is_listed = self.list_pages().is_ok();
        if is_listed {
            self.pages
                .iter()
                .try_for_each(|&offset| self.visit_page_changes(offset as usize, visit))
        } else if self.size <= MAX_PARKED_PAGES * PAGE {
            Self::for_each_page(&self.file, |offset| self.visit_page_changes(offset, visit))
        } else {
            Err(Errno::EFBIG)
        }
    }

    fn visit_page_changes(&self, offset: usize, visit: LineVisitor) -> nix::Result<()> {
        // The stack and the rings hold no state once a guest has yielded.
        if offset < abi::DATA - abi::STACK {
            return Ok(());
        }
        let page = self.pointer::<[u8; PAGE]>(abi::STACK + offset).ok_or(Errno::EFAULT)?;
        // SAFETY: `pointer` checked the bounds, and a guest that has yielded writes nothing.
        let page = unsafe { &*page };
        let original = self.snapshot.page(offset).unwrap_or(&[0; PAGE]);
        let (lines, _) = page.as_chunks::<LINE>();
        let (original_lines, _) = original.as_chunks::<LINE>();
        for (n, (line, original_line)) in lines.iter().zip(original_lines).enumerate() {
            if line != original_line && !visit((offset + n * LINE) as u32, line) {
                return Err(Errno::ENOSPC);
            }
        }
        Ok(())
    }

    /// Writes one line from `visit_changes`.
    pub fn patch(&mut self, offset: u32, line: &[u8; LINE]) {
        if let Some(to) = self.pointer::<[u8; LINE]>(abi::STACK + offset as usize) {
            // SAFETY: `pointer` checked the bounds.
            unsafe { to.write(*line) };
        }
    }

    /// Makes the memory equal the snapshot again. After an error, the memory must not be used.
    pub fn reset(&mut self) -> nix::Result<()> {
        self.list_pages()?;
        for &offset in &self.pages {
            self.restore(offset as usize);
        }
        self.mailbox.inbox.rewind();
        self.mailbox.outbox.rewind();
        Ok(())
    }

    /// Copies the memory as it is into a new snapshot.
    pub fn snapshot(&self) -> io::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        Self::for_each_page(&self.file, |offset| {
            snapshot.add(offset, &self.read(abi::STACK + offset).ok_or(Errno::EFAULT)?);
            Ok(())
        })?;
        Ok(snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::FileExt;

    const SIZE: usize = abi::DATA - abi::STACK + 64 * PAGE;

    fn contents(memory: &Memory) -> Vec<u8> {
        let mut bytes = vec![0; SIZE];
        memory.file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    #[test]
    fn a_reset_undoes_writes_anywhere() {
        let mut rng = fastrand::Rng::with_seed(1);
        let globals: Vec<u8> = (0..3 * PAGE + 5).map(|_| rng.u8(..)).collect();
        let mut memory = Memory::new(SIZE, Arc::new(Snapshot::of_globals(&globals))).unwrap();
        let fresh = contents(&memory);
        assert_eq!(&fresh[abi::DATA - abi::STACK..][..globals.len()], globals);
        for _ in 0..60 {
            for _ in 0..rng.usize(..4) {
                memory.file.write_all_at(&[rng.u8(1..)], rng.u64(..SIZE as u64)).unwrap();
            }
            memory.reset().unwrap();
            assert!(contents(&memory) == fresh);
        }
    }

    #[test]
    fn its_changes_make_another_sandbox_equal_to_it() {
        let mut rng = fastrand::Rng::with_seed(2);
        let snapshot = Arc::new(Snapshot::of_globals(&[7; 3 * PAGE]));
        let [mut one, mut other] = [(); 2].map(|()| Memory::new(SIZE, snapshot.clone()).unwrap());
        for round in 0..60 {
            // The last rounds have too many pages for a reset.
            let start = if round < 58 { abi::DATA - abi::STACK } else { 0 };
            for _ in 0..if round < 58 { rng.usize(..4) } else { 2000 } {
                one.file.write_all_at(&[rng.u8(..2)], rng.usize(start..SIZE) as u64).unwrap();
            }
            let mut lines = 0;
            one.visit_changes(&mut |offset, line| {
                other.patch(offset, line);
                lines += 1;
                true
            })
            .unwrap();
            assert!(round >= 58 || lines <= 3 * (round + 1));
            assert!(
                contents(&one)[abi::DATA - abi::STACK..]
                    == contents(&other)[abi::DATA - abi::STACK..]
            );
            other.reset().unwrap();
        }
    }

    #[test]
    fn a_reset_of_many_pages_is_refused() {
        let mut memory = Memory::new(SIZE, Arc::default()).unwrap();
        memory.file.write_all_at(&vec![1; (MAX_RESET_PAGES + 1) * PAGE], 0).unwrap();
        assert_eq!(memory.reset(), Err(Errno::EFBIG));
    }

    #[test]
    fn a_backtrace_survives_any_frame_pointer() {
        let memory = Memory::new(SIZE, Arc::default()).unwrap();
        for frame in [0, abi::STACK + 1, abi::STACK + SIZE - 8, abi::STACK + SIZE, usize::MAX] {
            assert_eq!(memory.backtrace(7, frame as u64)[..2], [7, 0]);
        }
    }
}
