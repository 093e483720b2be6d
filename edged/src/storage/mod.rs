//! The service `storage`: a durable, sorted map for each key of a `per-key` chain. A chain's
//! *store* holds all of its keys' maps and its session secret, and all versions of the chain share
//! it. `docs/storage.md` has the guarantees and the formats.
//!
//! | Module | Job | Runs on |
//! | --- | --- | --- |
//! | `stores` | The host's folder of stores: opens, closes and purges them | control threads |
//! | `host_pool` | Sets, checks and purges a host pool's object store | control threads |
//! | `edits` | Reads and commits on behalf of `manage` | control threads |
//! | `adoption`, `backup_parts` | A host pool's parts of a login, a backup and a restore | control threads |
//! | `manage`, `files` | Listing, deleting, export, import and backup, and their files | control threads |
//! | `port` | A shard's way to its store | workers |
//! | `store`, `threads` | An open store, and the threads that serve it | `storage`, `commit` |
//! | `claims`, `claim` | Gives each key to one instance at a time | `storage` |
//! | `executor`, `gate`, `reading`, `room` | Carries out an instance's calls in order, once their partition is open | `storage` |
//! | `writer`, `edit`, `expiry` | Group commit and a full disk; limits and quotas; deleting unused keys | `commit` |
//! | `pooled`, `journal` | In a host pool, a log for each partition in place of `writer` | `partition`, `tidy`, `compact` |
//! | `objects` | The client of the object store | the same, and control threads |
//! | `database` | The engine. No other module knows that it is SQLite. | all but workers |
//! | `entries`, `records` | The calls' bytes; what is kept about a key and about a store | all but workers |

mod adoption;
pub(crate) mod backup_parts;
mod claim;
mod claims;
mod database;
mod edit;
mod edits;
mod entries;
mod executor;
mod expiry;
mod files;
mod gate;
mod host_pool;
mod journal;
mod manage;
mod objects;
mod pooled;
mod port;
mod reading;
mod records;
mod room;
mod store;
mod stores;
#[cfg(test)]
mod tests;
mod threads;
mod writer;

pub(crate) use adoption::Adoption;
pub use host_pool::try_object_store;
pub(crate) use manage::StoredKey;
pub(crate) use objects::ObjectStoreSettings;
pub(crate) use port::{BUFFERS, PORT_SIZE, StorePort};
pub(crate) use records::{KEY_COST, Partitions};
pub(crate) use store::Store;
pub(crate) use stores::OpenStore;
pub use stores::Stores;

use crate::services::call::Failure;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the call is malformed")]
    Malformed,
    #[error("the key's store would pass the chain's `storage` of {0} bytes")]
    OverLimit(u64),
    #[error("the tenant would pass its quota `storage` of {0} bytes")]
    OverQuota(u64),
    #[error("the disk is full")]
    DiskFull,
    #[error("the tenant has no memory left for the transaction")]
    NoMemory,
    /// Nothing has been done.
    #[error("this host does not own partition {0} of the chain's keys")]
    NotOwned(u8),
    /// Nothing has been done.
    #[error("{0}")]
    Unavailable(String),
    /// The object store has not said whether it took the change.
    #[error("{0}, so the change may or may not have been stored")]
    Uncertain(String),
    #[error("{0:#}")]
    Other(anyhow::Error),
}

// `#[from]` would make the error a source too, and a message with its causes would have it twice.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

impl Error {
    fn closed() -> Self {
        Self::Unavailable("the store is not open".into())
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        match error {
            Error::Malformed => Self::Refused,
            Error::OverLimit(_) | Error::OverQuota(_) | Error::DiskFull => Self::Full,
            _ => Self::Failed,
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
