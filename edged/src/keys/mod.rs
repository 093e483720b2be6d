//! The keys that name the instances of a `per-key` chain, and the cookies that stand for the secret
//! ones. Workers run this code, so it neither allocates nor blocks, unless it says so.

mod key;
mod sessions;

pub use key::{Key, KeyKind, KeyUse};
pub use sessions::{Cookie, Lifetimes, Resumed, SessionSecret, Sessions};

use std::time::{SystemTime, UNIX_EPOCH};

/// The seconds since 1970, in which keys and cookies expire.
pub fn now_s() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
