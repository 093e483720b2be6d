//! The edgectl host daemon: workers that join the gateway, the pool and the MMA.

pub mod bundle;
pub mod chain;
pub mod control;
mod datapath;
pub mod host;
mod ledger;
pub mod process;
pub mod replay;
pub mod telemetry;
pub mod tenancy;

pub use datapath::worker::Offline;
pub use process::settings::forgo_signal_stacks;
pub use telemetry::log::printable;
