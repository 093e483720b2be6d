//! What the daemon keeps back from clients and sandboxes, so that it can always be asked and steered.
//!
//! Descriptors are divided by number. Linux gives out the lowest free number, so a high number means
//! that all below it are in use. A crowd of sockets may have the low numbers, sandboxes those and
//! some more, the host's first sockets some more again, and the rest of the daemon any.
//!
//! Address space is kept back as ballast: a mapping that is only held, and is given up
//! when an allocation fails. No sandbox is made until the ballast can be had again.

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

/// It is read anew each time, since an operator can change it with `prlimit`.
fn descriptor_limit() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize)
}

/// The numbers that new sockets must stay below. Backends may go higher, so that the clients who got
/// in can be served.
pub struct SocketCeilings {
    pub clients: usize,
    pub backends: usize,
}

impl SocketCeilings {
    /// While the host has this many connections.
    pub fn with(connections: usize) -> Self {
        let limit = descriptor_limit();
        if connections < limit / 8 {
            // Sandboxes may have taken all the numbers that they can, which must not shut clients out.
            let backends = control_floor(limit);
            return Self { clients: backends.midpoint(sandbox_ceiling(limit)), backends };
        }
        let backends = limit - (256 + limit / 8).min(limit / 2);
        Self { clients: backends - backends / 16, backends }
    }
}

/// From here up, numbers are for commands and for loading a bundle.
fn control_floor(limit: usize) -> usize {
    limit - (limit / 8).min(64)
}

fn sandbox_ceiling(limit: usize) -> usize {
    control_floor(limit) - limit / 16
}

/// Fails if making one more sandbox would take from the reserve.
pub(crate) fn check_room_for_sandbox() -> io::Result<()> {
    hold_ballast()?;
    // Unmapping the trial calls into every virtual machine, so it is made only where it can fail.
    if getrlimit(Resource::RLIMIT_AS)?.0 != RLIM_INFINITY {
        check_address_space(0)?;
    }
    // Copying a descriptor is cheaper than opening a file.
    static ORIGINAL: OnceLock<EventFd> = OnceLock::new();
    let original = match ORIGINAL.get() {
        Some(original) => original,
        None => {
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map(|new| ORIGINAL.get_or_init(|| new))?
        }
    };
    let trials = (0..DESCRIPTORS_IN_SANDBOX).map(|_| original.as_fd().try_clone_to_owned());
    let trials = trials.collect::<io::Result<Vec<_>>>()?;
    let ceiling = sandbox_ceiling(descriptor_limit());
    if trials.iter().any(|trial| trial.as_raw_fd() as usize >= ceiling) {
        return Err(Errno::EMFILE.into());
    }
    Ok(())
}

/// Fails unless `size` more bytes could be allocated without the ballast being given up.
pub fn check_address_space(size: usize) -> io::Result<()> {
    hold_ballast()?;
    map_addresses(size.saturating_add(SLACK)).map(drop)
}

fn map_addresses(size: usize) -> io::Result<MmapMut> {
    MmapOptions::new().len(size).no_reserve_swap().map_anon()
}

fn hold_ballast() -> io::Result<()> {
    // Nothing is allocated under this lock, which the allocator may take.
    let mut ballast = BALLAST.lock().unwrap_or_else(PoisonError::into_inner);
    if ballast.is_none() {
        *ballast = Some(map_addresses(BALLAST_SIZE)?);
    }
    Ok(())
}

/// For an allocator that has failed, and is about to try again.
pub fn release_ballast() {
    *BALLAST.lock().unwrap_or_else(PoisonError::into_inner) = None;
}
