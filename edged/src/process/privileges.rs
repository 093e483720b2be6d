//! Gives up the capabilities that a host no longer needs once its ports are open.

use crate::control::listeners::Listeners;
use crate::control::mode::Mode;
use anyhow::{Context, Result};
use nix::errno::Errno;
use pool::{Isolation, microvm::Tools};

const NET_BIND_SERVICE: u64 = 1 << 10;
const SYS_NICE: u64 = 1 << 23;
const BPF: u64 = 1 << 39;
const VERSION_3: u32 = 0x2008_0522;

/// For the calling thread, and for the threads and processes that it starts later. Returns why it
/// kept them all, if it did.
pub(crate) fn give_up(listeners: &Listeners) -> Result<Option<&'static str>> {
    if nix::unistd::geteuid().is_root() && Tools::find(Isolation::Firecracker).is_ok() {
        return Ok(Some(
            "Firecracker is installed, and root's microVMs and their jailer need them",
        ));
    }
    let kept = match &listeners.mode {
        Mode::Packets { interface, .. } if interface.starts_with("vale") => {
            return Ok(Some("a plugin in a VALE switch needs them"));
        }
        Mode::Packets { .. } if listeners.filter.is_some() => SYS_NICE | BPF,
        Mode::Packets { .. } => SYS_NICE,
        Mode::Sockets(_) => SYS_NICE | NET_BIND_SERVICE,
    };
    // Or root would get them back with the next program.
    nix::sys::prctl::set_no_new_privs()?;
    // For each half of the bits: the effective, the permitted and the inheritable ones.
    let (mut header, mut halves) = ([VERSION_3, 0], [[0_u32; 3]; 2]);
    // SAFETY: these are the header, and the two structures that its version calls for.
    Errno::result(unsafe { libc::syscall(libc::SYS_capget, &mut header, &mut halves) })?;
    for (half, kept) in halves.iter_mut().zip([kept as u32, (kept >> 32) as u32]) {
        *half = [half[0] & kept, half[1] & kept, 0];
    }
    // SAFETY: likewise.
    let set = unsafe { libc::syscall(libc::SYS_capset, &header, &halves) };
    Errno::result(set).map(|_| None).context("cannot give up capabilities")
}
