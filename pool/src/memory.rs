//! All that a guest can write: one memory file, which it sees from `abi::STACK` on.
//!
//! The kernel gives the file a page when one is first touched, and the guest cannot give any back.
//! So the file's own account of its pages, which counts those in swap too, says what a reset has to
//! cover, whatever the guest claims.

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

/// Past this, a reset would hold up the worker for longer than it saves, so the sandbox is replaced.
const MAX_RESET_PAGES: usize = 256;
/// And past this, its instance is not parked.
const MAX_PARKED_PAGES: usize = 1024;

/// Every guest touches these, so they are there before the first client: the top of the stack, and
/// the first page of each ring.
pub(crate) const HOT_PAGES: [usize; 3] =
    [abi::CONTROL - PAGE, abi::CONTROL, abi::OUTBOX / PAGE * PAGE];

pub(crate) struct Memory {
    pub file: File,
    pub map: Arc<MmapRaw>,
    pub mailbox: Mailbox,
    snapshot: Arc<Snapshot>,
    /// Of the file's pages, when they were last counted.
    pub size: usize,
    /// Their offsets, if there are as many of these.
    pages: Vec<u32>,
    _reserved: MappingReservation,
}

impl Memory {
    pub fn new(size: usize, snapshot: Arc<Snapshot>) -> io::Result<Self> {
        let _reserved = MappingReservation::reserve(1)?;
        let file = File::from(memfd_create("edgectl-memory", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(size as u64)?;
        let map = Arc::new(MmapRaw::map_raw(&file)?);
        let mailbox = Mailbox::new(&map);
        let pages = Vec::with_capacity(MAX_RESET_PAGES);
        let mut memory = Self { file, map, mailbox, snapshot, size: 0, pages, _reserved };
        let hot = HOT_PAGES.into_iter().map(|address| address - abi::STACK);
        memory.snapshot.offsets().chain(hot).for_each(|offset| memory.restore(offset));
        memory.measure()?;
        Ok(memory)
    }

    fn at<T>(&self, address: usize) -> Option<*mut T> {
        let offset = address.checked_sub(abi::STACK)?;
        let fits = offset <= self.map.len() - size_of::<T>() && offset % align_of::<T>() == 0;
        fits.then(|| self.map.as_mut_ptr().wrapping_add(offset).cast())
    }

    /// Reads at an address that the guest may have chosen.
    pub fn read<T: Pod>(&self, address: usize) -> Option<T> {
        // SAFETY: `at` checked bounds and alignment, and any bytes are a valid `T`.
        self.at::<T>(address).map(|at| unsafe { at.read_volatile() })
    }

    pub fn set_clock(&self) {
        if let Some(at) = self.at::<abi::Clock>(abi::CONTROL + abi::CLOCK) {
            // SAFETY: `at` checked bounds and alignment.
            unsafe { at.write_volatile(clock::for_guest()) };
        }
    }

    /// The stage that the guest says is running.
    pub fn stage(&self) -> u32 {
        self.read(abi::CONTROL + abi::STAGE).unwrap_or(0)
    }

    /// Follows frame pointers. Each address after the first is moved back into its call.
    pub fn backtrace(&self, instruction: u64, mut frame: u64) -> Frames {
        let mut frames = Frames::default();
        frames[0] = instruction;
        for slot in &mut frames[1..] {
            let Some([caller_frame, returns_to]) = self.read::<[u64; 2]>(frame as usize) else {
                break;
            };
            (*slot, frame) = (returns_to.saturating_sub(1), caller_frame);
        }
        frames
    }

    fn restore(&self, offset: usize) {
        let Some(to) = self.at::<[u8; PAGE]>(abi::STACK + offset) else { return };
        // SAFETY: `at` checked that the page is inside the mapping.
        unsafe {
            match self.snapshot.page(offset) {
                Some(page) => to.copy_from_nonoverlapping(page, 1),
                None => to.write_bytes(0, 1),
            }
        }
    }

    /// Calls `visit` with the offset of each page that the file has, until it returns an error.
    fn each_page(file: &File, mut visit: impl FnMut(usize) -> nix::Result<()>) -> nix::Result<()> {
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

    pub fn measure(&mut self) -> nix::Result<usize> {
        // SAFETY: the structure is all integers.
        let mut status: libc::stat = unsafe { std::mem::zeroed() };
        // SAFETY: the call fills it. The C library's `fstat` may be a slower one, which takes a path.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_fstat, self.file.as_raw_fd(), &mut status)
        })?;
        self.size = status.st_blocks as usize * 512;
        Ok(self.size)
    }

    /// Fails if there are too many to reset.
    fn list_pages(&mut self) -> nix::Result<()> {
        if self.measure()? > MAX_RESET_PAGES * PAGE {
            return Err(Errno::EFBIG);
        }
        if self.size != self.pages.len() * PAGE {
            self.pages.clear();
            Self::each_page(&self.file, |offset| {
                let room = self.pages.len() < MAX_RESET_PAGES;
                room.then(|| self.pages.push(offset as u32)).ok_or(Errno::EFBIG)
            })?;
        }
        Ok(())
    }

    /// The stack and the rings are left out: nothing lives in those after a yield.
    pub fn changes(&mut self, keep: LineVisitor) -> nix::Result<()> {
        let is_listed = self.list_pages().is_ok();
        let mut compare = |offset: usize| {
            if offset < abi::DATA - abi::STACK {
                return Ok(());
            }
            let page = self.at::<[u8; PAGE]>(abi::STACK + offset).ok_or(Errno::EFAULT)?;
            // SAFETY: `at` checked the bounds, and a guest that has yielded writes nothing.
            let (page, before) =
                (unsafe { &*page }, self.snapshot.page(offset).unwrap_or(&[0; PAGE]));
            let lines =
                (offset as u32..).step_by(LINE).zip(page.as_chunks().0).zip(before.as_chunks().0);
            let mut changed = lines.filter(|((_, now), before)| now != before);
            changed.all(|((at, line), _)| keep(at, line)).then_some(()).ok_or(Errno::ENOSPC)
        };
        match is_listed {
            true => self.pages.iter().try_for_each(|&offset| compare(offset as usize)),
            false if self.size <= MAX_PARKED_PAGES * PAGE => Self::each_page(&self.file, compare),
            false => Err(Errno::EFBIG),
        }
    }

    pub fn patch(&mut self, offset: u32, line: &[u8; LINE]) {
        if let Some(at) = self.at::<[u8; LINE]>(abi::STACK + offset as usize) {
            // SAFETY: `at` checked the bounds.
            unsafe { at.write(*line) };
        }
    }

    /// Makes the memory equal the snapshot again. After an error it must not be used.
    pub fn reset(&mut self) -> nix::Result<()> {
        self.list_pages()?;
        self.pages.iter().for_each(|&offset| self.restore(offset as usize));
        self.mailbox.inbox.rewind();
        self.mailbox.outbox.rewind();
        Ok(())
    }

    pub fn snapshot(&self) -> io::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        Self::each_page(&self.file, |offset| {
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
            one.changes(&mut |offset, line| {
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
