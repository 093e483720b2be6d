//! The state that a host's control threads share. Those are the threads that change the host or
//! report on it, and carry no packets.

use crate::control::capture::Capture;
use crate::control::loader::Loader;
use crate::control::registry::ChainRegistry;
use crate::control::threads::WorkerHandle;
use crate::datapath::worker::SharedState;
use crate::peers::Peers;
use crate::process::hold::Hold;
use anyhow::{Result, ensure};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

pub(crate) struct Control {
    /// What the workers share, such as their counters.
    pub shared: Arc<SharedState>,
    pub loader: Loader,
    pub peers: Arc<Peers>,
    pub workers: Vec<WorkerHandle>,
    /// The host's chains. This lock also serializes all commands to the workers. Loading a chain is
    /// slow, and is done without the lock.
    pub registry: Mutex<ChainRegistry>,
    /// Whether the parent process (the agent of `edgectl serve`, or `edgectl run --watch`) adds and
    /// removes chains. Otherwise the host was started with all the chains that it will ever have.
    pub is_managed: bool,
    /// Wakes a managed host's `reaper` thread, which frees retired versions of chains. It is paired
    /// with the `registry` mutex.
    pub version_retired: Condvar,
    /// The latest packet capture. A host runs one at a time.
    pub capture: Mutex<Option<Capture>>,
    /// Placed in a reload, until this daemon has the stores, logs and sockets to itself.
    pub unreleased: Hold,
}

impl Control {
    pub(crate) fn registry(&self) -> MutexGuard<'_, ChainRegistry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After a reload, waits a bounded time for the old daemon to let go of the stores, logs and
    /// sockets. The caller must not hold the registry's lock.
    pub(crate) fn await_release(&self) -> Result<()> {
        ensure!(
            self.unreleased.await_lifted(),
            "the last reload has not finished: it is still waiting for the disk.\nTry again."
        );
        Ok(())
    }
}
