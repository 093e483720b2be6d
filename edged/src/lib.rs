//! The edgectl host daemon. Its workers join the `switch` crate (traffic in and out), the `pool`
//! crate (sandboxes and their scheduler) and the `mma` crate (the rings between the two).
//!
//! A module uses only the modules in later rows of this table.
//!
//! | Module | Job | Runs on a worker |
//! | --- | --- | --- |
//! | `replay` | Runs chains on a capture file | no |
//! | `host` | Starts and stops the daemon | no |
//! | `reload` | Hands a running host to a new daemon | no |
//! | `control` | Changes a running host, and reports on it | no |
//! | `peers` | Carries calls and packets to the other hosts of a host pool | no |
//! | `datapath` | Carries packets to and from instances | yes |
//! | `chain` | A loaded version of a chain, which all workers share | in part |
//! | `image` | A parked instance in a form that another daemon can take | in part |
//! | `storage` | Each key's durable store, which guests reach by host calls too | in part |
//! | `services` | What guests reach by host calls: the ledger, signing and tickets | in part |
//! | `keys` | The keys that name instances, and the cookies of sessions | yes |
//! | `ledger` | Durable counters for the `caplets` stage | in part |
//! | `telemetry` | Counters, the log and flow statistics | in part |
//! | `tenancy` | Quotas and their accounting | in part |
//! | `bundle` | Reads and checks bundles | only to read a manifest |
//! | `process` | The allocator, limits, privileges and runtime folder | only to watch the allocator |
//!
//! Code that runs on a worker may neither allocate nor block, because all of the worker's clients
//! would wait meanwhile.

pub mod bundle;
pub mod chain;
pub mod control;
mod datapath;
pub mod host;
mod image;
pub mod keys;
mod ledger;
pub mod peers;
pub mod process;
mod reload;
pub mod replay;
mod services;
mod storage;
pub mod telemetry;
pub mod tenancy;

pub use datapath::worker::Offline;
pub use process::settings::forgo_signal_stacks;
pub use services::tls::TicketSecret;
pub use storage::try_object_store;
pub use telemetry::log::printable;
