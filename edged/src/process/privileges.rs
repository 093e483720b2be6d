//! Drops Linux capabilities, which a host no longer needs once its network interfaces are open.

use anyhow::{Context, Result};
use nix::errno::Errno;

// Capabilities, each as its bit in a set.
pub(crate) const CAP_NET_BIND_SERVICE: u64 = 1 << 10;
pub(crate) const CAP_SYS_NICE: u64 = 1 << 23;
pub(crate) const CAP_BPF: u64 = 1 << 39;

const LINUX_CAPABILITY_VERSION_3: u32 = 0x2008_0522;

/// The kernel's `__user_cap_header_struct`.
#[repr(C)]
struct Header {
    version: u32,
    /// 0 is the calling thread.
    pid: libc::c_int,
}

/// The kernel's `__user_cap_data_struct`, which holds 32 bits of each set.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Sets {
    effective: u32,
    permitted: u32,
    inheritable: u32,
}

/// Drops every capability but those in `kept`, for the calling thread and for the threads and
/// processes that it starts later. Threads that are already running keep theirs.
pub(crate) fn keep_only(kept: u64) -> Result<()> {
    // Without this, root would regain the capabilities by executing a program.
    nix::sys::prctl::set_no_new_privs()?;
    let mut header = Header { version: LINUX_CAPABILITY_VERSION_3, pid: 0 };
    // The low 32 bits, and then the high.
    let mut halves = [Sets::default(); 2];
    // SAFETY: the arguments are a header, and the two structures that its version calls for.
    Errno::result(unsafe { libc::syscall(libc::SYS_capget, &mut header, &mut halves) })?;
    for (sets, kept) in halves.iter_mut().zip([kept as u32, (kept >> 32) as u32]) {
        sets.effective &= kept;
        sets.permitted &= kept;
        sets.inheritable = 0;
    }
    // SAFETY: `capset` takes the same header and structures as `capget`.
    let status = unsafe { libc::syscall(libc::SYS_capset, &header, &halves) };
    Errno::result(status).context("cannot give up capabilities")?;
    Ok(())
}
