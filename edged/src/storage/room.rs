//! How far a key's store could grow now, which every answer tells the guest. A program's `write`
//! can then fail with a full quota or disk, although its commit comes later.

use super::edit::Allowance;
use super::records::KEY_COST;
use super::writer::RESERVE_SIZE;
use nix::sys::statvfs::fstatvfs;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

/// A stored byte is in the log and in the database for a while, and pages are not full.
const DISK_BYTES_PER_BYTE: u64 = 3;
/// For the pages that any commit rewrites, and for the reserve. A store that has given its reserve
/// up leaves that much free on the disk, and yet may not grow.
const DISK_MARGIN: u64 = (256 << 10) + RESERVE_SIZE;

pub(super) struct Room {
    allowance: Arc<Allowance>,
    folder: File,
}

impl Room {
    pub(super) fn new(allowance: Arc<Allowance>, store: &Path) -> io::Result<Self> {
        Ok(Self { allowance, folder: File::open(store.parent().unwrap_or(store))? })
    }

    /// The most bytes that a key which has `used` could have. `storage` is the chain's limit.
    pub(super) fn limit(&self, used: u64, storage: u64) -> u64 {
        let charged = self.allowance.used.load(SeqCst) + if used == 0 { KEY_COST } else { 0 };
        let in_quota = self.allowance.limit.saturating_sub(charged);
        // Some file systems give no figures.
        let disk = fstatvfs(&self.folder).ok().filter(|disk| disk.blocks() > 0);
        let free =
            disk.map_or(u64::MAX, |it| it.blocks_available().saturating_mul(it.fragment_size()));
        let on_disk = free.saturating_sub(DISK_MARGIN) / DISK_BYTES_PER_BYTE;
        storage.min(used.saturating_add(in_quota.min(on_disk)))
    }
}
