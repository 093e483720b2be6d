//! The callbacks through which a spawner reaches the chain that a warm pool serves.

use crate::error::Error;

/// Whom a pool is for. The spawner's threads call it.
pub trait Owner: Send + Sync {
    /// After each try at an order.
    fn report(&self, result: Result<(), Error>);
    /// Whether the pool's snapshots are to go, once it has no sandboxes.
    fn may_release_snapshots(&self) -> bool;
}
