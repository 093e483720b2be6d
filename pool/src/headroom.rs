//! Keeps sandboxes from using up the daemon's memory mappings, and from getting it killed for
//! memory. `reserve` does the same for descriptors and address space.
//!
//! Failing to make a sandbox is an error that can be retried. But a Rust program aborts if its
//! allocator, or a new thread, cannot map memory. So sandboxes stop short of `vm.max_map_count`.

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs::File, io};

/// Mappings left for the daemon's heap, threads and tables. At most half of the limit is left.
const SPARE_MAPPINGS: usize = 4096;
const DEFAULT_MAX_MAP_COUNT: usize = 65_530;
const MAX_OOM_SCORE_ADJ: &[u8] = b"1000";

/// The sum of all live reservations.
static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// A number of the daemon's mappings, counted against the limit until this is dropped.
pub(crate) struct MappingReservation(usize);

impl MappingReservation {
    /// Reserves `count` mappings for a sandbox, or fails if too few would be left.
    pub fn reserve(count: usize) -> io::Result<Self> {
        let total = RESERVED.fetch_add(count, Relaxed) + count;
        // Made before the check, so that a failure drops it and takes the count back.
        let reserved = Self(count);
        // The limit is read each time, since an operator can change it.
        let limit = max_map_count()?;
        if total <= limit - SPARE_MAPPINGS.min(limit / 2) {
            return Ok(reserved);
        }
        Err(io::Error::other(format!(
            "vm.max_map_count is {limit}, which allows no more sandboxes"
        )))
    }
}

impl Drop for MappingReservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Relaxed);
    }
}

fn max_map_count() -> io::Result<usize> {
    // The file stays open, since opening it costs a few percent of making a sandbox.
    static FILE: OnceLock<File> = OnceLock::new();
    let file = match FILE.get() {
        Some(file) => file,
        None => match File::open("/proc/sys/vm/max_map_count") {
            Ok(file) => FILE.get_or_init(|| file),
            // systemd's `ProcSubset=pid` hides the file.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(DEFAULT_MAX_MAP_COUNT);
            }
            Err(error) => return Err(error),
        },
    };
    let mut text = [0; 32];
    let len = file.read_at(&mut text, 0)?;
    String::from_utf8_lossy(&text[..len]).trim().parse().map_err(io::Error::other)
}

/// Has the kernel kill the calling process ahead of the daemon when memory runs out. The daemon
/// maps every sandbox's memory, so the daemon would otherwise be the largest process. This function
/// allocates nothing.
pub(crate) fn prefer_as_oom_victim() {
    // The sandbox works without this setting, so errors are ignored.
    let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
    if let Ok(file) = open(c"/proc/self/oom_score_adj", flags, Mode::empty()) {
        let _ = nix::unistd::write(file, MAX_OOM_SCORE_ADJ);
    }
}
