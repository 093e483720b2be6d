//! An idle microVM on its way to the daemon's successor, in a reload.
//!
//! The machine goes on running. It lives as long as some daemon holds its lifeline, so all that
//! passes is descriptors. Nothing is in its rings, and each exchange tells the guest the host's
//! indices, so the successor starts with empty rings of its own.
//!
//! Handing over changes nothing, and the successor touches the machine only when it first runs or
//! ends it. So after a failed reload the old daemon just goes on. After one that has committed, the
//! old daemon must exit without dropping the sandbox, which would kill the machine.

use super::booted::RelayState;
use super::machine::CloneState;
use super::vmm::VmmState;
use serde::{Deserialize, Serialize};
use std::io;

/// Covers this state, and also the channel to a bridge, which stays the old daemon's program.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct RunningVm {
    version: u32,
    vmm: VmmState,
    kind: Kind,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Restored(CloneState),
    Booted(RelayState),
}

impl RunningVm {
    pub(super) fn new(vmm: VmmState, kind: Kind) -> Self {
        Self { version: VERSION, vmm, kind }
    }

    pub(super) fn parts(&self) -> io::Result<(&VmmState, &Kind)> {
        let version = self.version;
        if version > VERSION {
            let cause =
                format!("a microVM's state has version {version}, and this daemon knows {VERSION}");
            return Err(io::Error::other(cause));
        }
        Ok((&self.vmm, &self.kind))
    }
}

pub(super) fn wrong_kind() -> io::Error {
    io::Error::other("a microVM was handed over for a chain of another kind")
}
