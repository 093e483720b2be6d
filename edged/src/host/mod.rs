//! Starts a host, runs it and stops it, on the main thread.
//!
//! A `Host` says what to run. `assembly` builds the workers and the control state from it. Then
//! either `serve` runs them as the daemon, or `offline` runs them on network ports that are
//! simulated in memory, for a replay or a benchmark.

mod agent_link;
mod assembly;
mod offline;
mod serve;
mod signals;

pub use crate::control::mode::Mode;
pub use offline::PortPair;

use crate::bundle::settings::Secrets;
use crate::control::steering::Change;
use crate::tenancy::quota::Quotas;
use pool::Isolation;
use std::path::PathBuf;
use std::time::Duration;

/// What a host starts with.
#[derive(Default)]
pub struct Host {
    /// The chains to serve, which are numbered in this order. With none, the host is *managed*: its
    /// parent (the agent of `edgectl serve`, or `edgectl run --watch`) adds and removes chains
    /// through the control socket.
    pub bundles: Vec<PathBuf>,
    /// The secrets of each of `bundles`, in the same order.
    pub secrets: Vec<Secrets>,
    /// The operator's bundles, whose groups go before and after those of every chain.
    pub before: Option<PathBuf>,
    pub after: Option<PathBuf>,
    /// The plugin, its maps and the subscribers to start with.
    pub changes: Vec<Change>,
    pub quotas: Quotas,
    /// The isolation that `auto` stands for, if the operator chose one.
    pub isolation: Option<Isolation>,
    /// The folder for microVMs' snapshots.
    pub cache: PathBuf,
    /// The folder for ledgers.
    pub ledgers: Option<PathBuf>,
    /// The folder for the stores of `per-key` chains.
    pub storage: Option<PathBuf>,
    /// The folder for access logs.
    pub access_logs: Option<PathBuf>,
    /// The folder for executables with symbols. With it, the host's user can debug every sandbox.
    pub debug_folder: Option<PathBuf>,
    /// Whether this daemon replaces the one that has the runtime folder.
    pub takes_over: bool,
    /// How long requests in flight may take after a signal, unless the host is managed.
    pub stop_timeout: Duration,
}

impl Host {
    fn is_managed(&self) -> bool {
        self.bundles.is_empty()
    }
}
