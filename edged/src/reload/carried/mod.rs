//! What a daemon hands its successor in a reload, besides chains, instances, streams, stores and
//! peers.
//!
//! | Step | The old daemon | The new daemon |
//! | --- | --- | --- |
//! | `Early` | Still serves, but its versions, listeners and steering no longer change | Has no versions yet |
//! | `Late` | Its workers are frozen, so clients wait | Has every version, and frozen workers |
//! | `release`, `acquire` | Is about to exit | Serves |
//!
//! The reload commits between the last two steps. Until then either daemon may fail, and the old one
//! must be able to go on. So the new one reads nothing from a shared socket or ring, shuts nothing
//! down, and changes nothing in the kernel or on disk that the old one relies on.

mod listeners;

use crate::control::listeners::Listeners;
use crate::control::mode::Mode;
use crate::control::ports::Ports;
use crate::control::registry::ChainRegistry;
use crate::control::state::Control;
use anyhow::{Result, ensure};
use listeners::CarriedSockets;
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use switch::Gateway;
use switch::tap::Taps;

#[derive(Serialize, Deserialize)]
pub(crate) struct Early {
    sockets: Vec<CarriedSockets>,
}

impl Early {
    pub(crate) fn collect(
        _: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<Self> {
        ensure!(registry.listeners.mode.is_sockets(), "a host in packet mode cannot reload");
        Ok(Self { sockets: listeners::collect(&registry.listeners.sockets, files)? })
    }

    /// Opens the new daemon's side of the network, while that daemon still has its privileges.
    pub(crate) fn open_network(
        &mut self,
        mode: Mode,
        workers: usize,
        taps: &Arc<Taps>,
        files: &mut Descriptors,
    ) -> Result<(Listeners, Vec<Box<dyn Gateway>>)> {
        ensure!(mode.is_sockets(), "a reload cannot change from socket mode to packet mode");
        let mut ports = Ports::default();
        let gateways = ports.open_gateways(&mode, workers, taps)?;
        let mut listeners = Listeners::new(mode, ports);
        listeners.is_borrowed = true;
        listeners::restore(std::mem::take(&mut self.sockets), &mut listeners.sockets, files)?;
        Ok((listeners, gateways))
    }

    /// Comes once the new daemon's workers run commands, and before any version is added.
    pub(crate) fn restore(
        self,
        _: &Control,
        _: &mut ChainRegistry,
        _: &mut Descriptors,
    ) -> Result<()> {
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Late {}

impl Late {
    pub(crate) fn collect(_: &Control, _: &mut ChainRegistry, _: &mut Descriptors) -> Result<Self> {
        Ok(Self {})
    }

    pub(crate) fn restore(
        self,
        _: &Control,
        _: &mut ChainRegistry,
        _: &mut Descriptors,
    ) -> Result<()> {
        Ok(())
    }
}

/// Lets go of what only one daemon may have at a time. The old daemon calls this after the commit.
pub(crate) fn release(_: &Control) {}

/// Takes what the old daemon has released.
pub(crate) fn acquire(control: &Control) -> Result<()> {
    listeners::acquire(control)
}
