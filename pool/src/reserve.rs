//! Keeps descriptors and address space back from clients and sandboxes, so that the daemon can
//! always answer its control socket. `headroom` does the same for mappings.
//!
//! **Descriptors** are rationed by number. Linux gives out the lowest free number, so getting a
//! high number means that all the lower ones are in use. Each use has a ceiling. From lowest to
//! highest:
//!
//! - sockets, once the host has many connections;
//! - sandboxes;
//! - sockets, while the host has few connections;
//! - the rest of the daemon, which may use any number.
//!
//! **Address space** is kept back as *ballast*: a mapping that is never used, and is released when
//! an allocation fails. No sandbox is made until the ballast can be mapped again.

use memmap2::{MmapMut, MmapOptions};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, OnceLock, PoisonError};

/// The most descriptors that one sandbox holds.
const DESCRIPTORS_IN_SANDBOX: usize = 4;
const BALLAST_SIZE: usize = 64 << 20;
/// What a new sandbox must leave free beside the ballast, for the daemon's small allocations.
const SLACK: usize = 8 << 20;

static BALLAST: Mutex<Option<MmapMut>> = Mutex::new(None);

/// The soft `RLIMIT_NOFILE`. It is read each time, since an operator can change it with `prlimit`.
fn descriptor_limit() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize)
}

/// The descriptor numbers that new sockets must stay below. Sockets to backends may go higher, so
/// that the clients already admitted can be served.
pub struct SocketCeilings {
    pub clients: usize,
    pub backends: usize,
    /// What `clients` will be with twice as many connections.
    pub clients_later: usize,
}

impl SocketCeilings {
    /// The ceilings for a host that has `connections` open.
    pub fn for_connections(connections: usize) -> Self {
        let limit = descriptor_limit();
        let ceilings = |connections| {
            if connections < limit / 8 {
                // Both ceilings are above the sandboxes', so that sandboxes cannot shut all clients
                // out.
                let backends = control_floor(limit);
                return (backends.midpoint(sandbox_ceiling(limit)), backends);
            }
            let backends = limit - (256 + limit / 8).min(limit / 2);
            (backends - backends / 16, backends)
        };
        let (clients, backends) = ceilings(connections);
        Self { clients, backends, clients_later: ceilings(2 * connections).0 }
    }
}

/// The first of the numbers that are kept for commands and for loading a bundle.
fn control_floor(limit: usize) -> usize {
    limit - (limit / 8).min(64)
}

/// The number that a sandbox's descriptors must stay below.
fn sandbox_ceiling(limit: usize) -> usize {
    control_floor(limit) - limit / 16
}

/// Fails if making one more sandbox would take from the reserve.
pub(crate) fn check_room_for_sandbox() -> io::Result<()> {
    hold_ballast()?;
    // Unmapping memory makes the kernel notify every virtual machine, which is slow. So the trial
    // mapping is made only under a limit, where it can fail.
    if getrlimit(Resource::RLIMIT_AS)?.0 != RLIM_INFINITY {
        check_address_space(0)?;
    }
    // To learn which numbers the sandbox would get, duplicate a descriptor that many times. That is
    // cheaper than opening a file.
    static PROBE_SOURCE: OnceLock<EventFd> = OnceLock::new();
    let source = match PROBE_SOURCE.get() {
        Some(source) => source,
        None => EventFd::from_flags(EfdFlags::EFD_CLOEXEC)
            .map(|new| PROBE_SOURCE.get_or_init(|| new))?,
    };
    let probes = (0..DESCRIPTORS_IN_SANDBOX).map(|_| source.as_fd().try_clone_to_owned());
    let probes = probes.collect::<io::Result<Vec<_>>>()?;
    let ceiling = sandbox_ceiling(descriptor_limit());
    if probes.iter().any(|probe| probe.as_raw_fd() as usize >= ceiling) {
        return Err(Errno::EMFILE.into());
    }
    Ok(())
}

/// Fails unless `size` more bytes could be allocated without the ballast being given up.
pub fn check_address_space(size: usize) -> io::Result<()> {
    hold_ballast()?;
    map_addresses(size.saturating_add(SLACK)).map(drop)
}

/// Maps address space that takes no memory.
fn map_addresses(size: usize) -> io::Result<MmapMut> {
    MmapOptions::new().len(size).no_reserve_swap().map_anon()
}

/// Maps the ballast, unless it is mapped already.
fn hold_ballast() -> io::Result<()> {
    // Nothing may be allocated under this lock, because the allocator takes it in
    // `release_ballast`.
    let mut ballast = BALLAST.lock().unwrap_or_else(PoisonError::into_inner);
    if ballast.is_none() {
        *ballast = Some(map_addresses(BALLAST_SIZE)?);
    }
    Ok(())
}

/// Unmaps the ballast. The allocator calls this after a failure, before it tries again.
pub fn release_ballast() {
    *BALLAST.lock().unwrap_or_else(PoisonError::into_inner) = None;
}
