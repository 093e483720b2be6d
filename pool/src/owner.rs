//! The callbacks through which a spawner, the thread that makes a worker's sandboxes, reaches the
//! chain that a warm pool serves.

use crate::error::Error;

/// The user of a warm pool. Its methods are called on the spawner's threads.
pub trait Owner: Send + Sync {
    /// Receives the result of each attempt to make a pipeline (one instance's sandboxes), or to
    /// retake its snapshots.
    fn report(&self, result: Result<(), Error>);
    /// Whether to free the chain's snapshots. Asked only while the warm pool has no sandboxes.
    fn may_release_snapshots(&self) -> bool;
}
