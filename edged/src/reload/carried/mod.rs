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

mod bulk;
mod counts;
mod listeners;
mod ports;
mod records;
mod steering;

use crate::control::listeners::Listeners;
use crate::control::mode::Mode;
use crate::control::ports::Ports;
use crate::control::registry::ChainRegistry;
use crate::control::state::Control;
use crate::ledger::handover::{self as ledgers, LedgerUpdate, SavedLedger};
use crate::process::stderr;
use anyhow::{Result, ensure};
use counts::Counts;
use listeners::CarriedSockets;
use mma::Descriptors;
use ports::{Gateways, Links};
use serde::{Deserialize, Serialize};
use std::mem::take;
use std::sync::Arc;
use steering::{Contents, Steering};
use switch::Gateway;
use switch::tap::Taps;

/// The version of all that is carried, including the layouts of its tables and of the ports' rings.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Early {
    format: u32,
    sockets: Vec<CarriedSockets>,
    links: Option<Links>,
    steering: Steering,
    ledgers: Vec<SavedLedger>,
}

impl Early {
    pub(crate) fn collect(
        control: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<Self> {
        let Listeners { mode, ports, sockets, .. } = &registry.listeners;
        Ok(Self {
            format: FORMAT,
            sockets: listeners::collect(sockets, files)?,
            links: Links::collect(mode, ports, control.workers.len(), files)?,
            steering: Steering::collect(control, registry, files)?,
            ledgers: ledgers::save(files)?,
        })
    }

    /// Opens the new daemon's side of the network, while that daemon still has its privileges and
    /// has loaded no chain.
    pub(crate) fn open_network(
        &mut self,
        mode: Mode,
        workers: usize,
        taps: &Arc<Taps>,
        files: &mut Descriptors,
    ) -> Result<(Listeners, Vec<Box<dyn Gateway>>)> {
        let format = self.format;
        ensure!(
            format == FORMAT,
            "the running host hands over format {format}, and this edgectl takes {FORMAT}.\nRestart the host."
        );
        let inherited = Links::unpack(self.links.take(), &mode, workers, files)?;
        let mut ports = Ports::inheriting(inherited);
        let gateways = ports.open_gateways(&mode, workers, taps)?;
        let mut listeners = Listeners::new(mode, ports);
        listeners.is_borrowed = true;
        listeners::restore(take(&mut self.sockets), &mut listeners.sockets, files)?;
        ledgers::inherit(take(&mut self.ledgers), files)?;
        Ok((listeners, gateways))
    }

    /// Comes once the new daemon's workers run commands, and before any version is added.
    pub(crate) fn restore(
        self,
        control: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<()> {
        records::hold(control);
        self.steering.restore(control, registry, files)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Late {
    gateways: Option<Gateways>,
    plugin: Option<Contents>,
    ledgers: Vec<LedgerUpdate>,
    counts: Counts,
    records: records::Promise,
}

impl Late {
    pub(crate) fn collect(
        control: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<Self> {
        Ok(Self {
            gateways: Gateways::collect(registry),
            plugin: Contents::collect_changes(control, registry, files)?,
            ledgers: ledgers::save_updates(),
            counts: Counts::collect(control, registry),
            records: records::Promise::make(control, files)?,
        })
    }

    pub(crate) fn restore(
        self,
        control: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<()> {
        registry.finish_inheriting();
        if let Some(gateways) = self.gateways {
            gateways.restore(registry)?;
        }
        if let Some(changes) = self.plugin {
            changes.restore_changes(control, registry, files)?;
        }
        ledgers::update(self.ledgers)?;
        self.counts.restore(control, registry);
        self.records.accept(files)
    }
}

/// Lets go of what only one daemon may have at a time. The old daemon calls this after the commit,
/// without the registry's lock.
pub(crate) fn release(control: &Control) {
    ledgers::release();
    if let Err(error) = records::release(control) {
        stderr::print(&format!("note: cannot hand over the log: {error}"));
    }
}

/// Takes what the old daemon has released. The new daemon calls this without the registry's lock.
pub(crate) fn acquire(control: &Arc<Control>) -> Result<()> {
    ledgers::acquire();
    records::acquire(control);
    listeners::acquire(control)
}
