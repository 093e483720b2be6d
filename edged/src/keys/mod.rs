//! The keys that name the instances of a `per-key` chain, and the cookies that stand for the secret
//! ones. Workers run this code, so it neither allocates nor blocks, unless it says so.

mod key;
mod logouts;
mod membership;
mod sessions;
mod space;
mod spaces;

pub use key::{Key, KeyKind, KeyUse, SHOWN_DIGITS};
pub use logouts::{Logout, Logouts};
pub use membership::{HostNumber, MAX_HOSTS, Membership, THIS_HOST};
pub use sessions::{Cookie, Lifetimes, Resumed, SessionSecret, SessionState, Sessions};
pub use space::{
    Definition, KeySpace, Owner, PARTITIONS, Partition, PartitionStore, SavedSpace, Standing,
};
pub use spaces::{KeySpaces, SpacesByChain};

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bytes from the kernel's generator, for a secret. Not for a worker.
pub fn random<const N: usize>() -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    rand::TryRng::try_fill_bytes(&mut rand::rngs::SysRng, &mut bytes)?;
    Ok(bytes)
}

/// The seconds since 1970, in which keys and cookies expire.
pub fn now_s() -> u64 {
    time_s_before(0)
}

/// What `now_s` was this many nanoseconds ago.
pub fn time_s_before(ns: u64) -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    now.saturating_sub(Duration::from_nanos(ns)).as_secs()
}
