//! Copy-on-write for a shared snapshot under `kvm`, done by the kernel.
//!
//! The snapshot is mapped privately over the host's mapping of the memory file, which is also the
//! virtual machine's memory. KVM's dirty log has a bit for each page that the guest has written. A
//! bit stays set until the host frees that copy, so the pages that a sandbox keeps never fault again.

use crate::headroom::MappingReservation;
use crate::memory::PageCopies;
use crate::memory::file::MemoryFile;
use crate::memory::page_set::{PAGES_PER_WORD, PageSet};
use crate::memory::snapshot::Snapshot;
use kvm_bindings::{
    KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE, KVMIO,
    kvm_clear_dirty_log, kvm_dirty_log, kvm_enable_cap,
};
use kvm_ioctls::VmFd;
use mma::abi::PAGE;
use nix::errno::Errno;
use std::{io, ops::Range, os::fd::AsRawFd, sync::Arc};

/// KVM's number for the guest's writable memory.
pub const MEMORY_SLOT: u32 = 1;

// `kvm-ioctls` allocates in the first of these calls, and lacks the second.
nix::ioctl_write_ptr!(get_dirty_log, KVMIO, 0x42, kvm_dirty_log);
nix::ioctl_readwrite!(clear_dirty_log, KVMIO, 0xc0, kvm_clear_dirty_log);

pub struct Copies {
    vm: Arc<VmFd>,
    snapshot: Arc<Snapshot>,
    pages: PageSet,
    /// Room for the dirty log.
    log: Box<[u64]>,
    _reserved: MappingReservation,
}

impl Copies {
    /// Maps a shared snapshot over `file`'s mapping, which the caller must then give to `vm` with
    /// dirty logging on. Returns `None` if the snapshot is not shared.
    pub fn new(
        vm: &Arc<VmFd>,
        snapshot: &Arc<Snapshot>,
        file: &MemoryFile,
    ) -> io::Result<Option<Self>> {
        let Some(shared) = &snapshot.shared else { return Ok(None) };
        let _reserved = MappingReservation::reserve(2 * shared.extents.len())?;
        for extent in &shared.extents {
            // SAFETY: an extent lies inside the file's mapping, whose owner unmaps the whole range.
            // Nothing refers to these pages yet.
            let mapped = unsafe {
                libc::mmap(
                    file.map.as_mut_ptr().add(extent.pages.start * PAGE).cast(),
                    extent.pages.len() * PAGE,
                    libc::PROT_READ | libc::PROT_WRITE,
                    libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE,
                    shared.file.as_raw_fd(),
                    (extent.first_in_file * PAGE) as i64,
                )
            };
            Errno::result(mapped)?;
        }
        // Without this, each reading of the log would clear it.
        let args = [KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE.into(), 0, 0, 0];
        let cap = KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2;
        vm.enable_cap(&kvm_enable_cap { cap, args, ..Default::default() })?;
        let guest_pages = file.guest_size / PAGE;
        Ok(Some(Self {
            vm: vm.clone(),
            snapshot: snapshot.clone(),
            pages: PageSet::new(guest_pages),
            log: vec![0; guest_pages.div_ceil(PAGES_PER_WORD)].into(),
            _reserved,
        }))
    }
}

impl PageCopies for Copies {
    fn first_in(&self, pages: Range<usize>) -> Option<usize> {
        self.pages.first_in(pages)
    }

    fn refresh(&mut self) -> nix::Result<usize> {
        let mut request = kvm_dirty_log { slot: MEMORY_SLOT, ..Default::default() };
        request.__bindgen_anon_1.dirty_bitmap = self.log.as_mut_ptr().cast();
        // SAFETY: `log` has a bit for each page of the slot.
        unsafe { get_dirty_log(self.vm.as_raw_fd(), &request) }?;
        let shared = self.snapshot.shared.as_ref().ok_or(Errno::EFAULT)?;
        self.pages.insert_bitmap(&self.log, &shared.pages);
        Ok(self.pages.len())
    }

    fn place(&self, page: usize) -> Option<usize> {
        self.pages.contains(page).then_some(page)
    }

    fn add(&mut self, _: &MemoryFile, page: usize) -> nix::Result<usize> {
        // The host's own write makes the copy, and is not in the log.
        self.pages.insert(page..page + 1);
        Ok(1)
    }

    fn remove(&mut self, file: &MemoryFile, pages: Range<usize>) -> nix::Result<()> {
        file.free_private(pages.clone())?;

        // A chunk is within one word of the log.
        let first_page = pages.start / PAGES_PER_WORD * PAGES_PER_WORD;
        let mut word: u64 = ((1 << pages.len()) - 1) << (pages.start - first_page);
        let mut request = kvm_clear_dirty_log {
            slot: MEMORY_SLOT,
            first_page: first_page as u64,
            num_pages: PAGES_PER_WORD.min(file.guest_size / PAGE - first_page) as u32,
            ..Default::default()
        };
        request.__bindgen_anon_1.dirty_bitmap = (&raw mut word).cast();
        // SAFETY: `word` has a bit for each page of the request.
        unsafe { clear_dirty_log(self.vm.as_raw_fd(), &mut request) }?;
        self.pages.remove(pages);
        Ok(())
    }
}
