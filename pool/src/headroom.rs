//! Keeps sandboxes from taking the daemon's last mappings, and from getting it killed for memory.
//!
//! A sandbox that cannot be made is an error, and is tried again. But a Rust program aborts if its
//! allocator, or a new thread, cannot map memory. So sandboxes stop short of the kernel's limit.

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs::File, io};

/// Left for the daemon's heap, threads and tables; or half of `vm.max_map_count`, if that is less.
const SPARE_MAPPINGS: usize = 4096;
const LINUX_MAX_MAP_COUNT: usize = 65_530;

static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// Some of the daemon's mappings, set aside for one sandbox until this is dropped.
pub(crate) struct MappingReservation(usize);

impl MappingReservation {
    pub fn reserve(count: usize) -> io::Result<Self> {
        let total = RESERVED.fetch_add(count, Relaxed) + count;
        let reserved = Self(count);
        // It is read each time, since an operator can change it.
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
    // It stays open, since opening it costs a few percent of making a sandbox.
    static FILE: OnceLock<File> = OnceLock::new();
    let file = match FILE.get() {
        Some(file) => file,
        None => match File::open("/proc/sys/vm/max_map_count") {
            Ok(file) => FILE.get_or_init(|| file),
            // systemd's `ProcSubset=pid` hides the file.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(LINUX_MAX_MAP_COUNT);
            }
            Err(error) => return Err(error),
        },
    };
    let mut text = [0; 32];
    let len = file.read_at(&mut text, 0)?;
    String::from_utf8_lossy(&text[..len]).trim().parse().map_err(io::Error::other)
}

/// Has the kernel kill the calling process ahead of the daemon when memory runs out. The daemon maps
/// every sandbox's memory, so it would otherwise be the largest. This allocates nothing.
pub(crate) fn prefer_as_oom_victim() {
    // The sandbox works without it, so a failure is no error.
    let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
    if let Ok(file) = open(c"/proc/self/oom_score_adj", flags, Mode::empty()) {
        let _ = nix::unistd::write(file, b"1000");
    }
}
