//! Moves instances to another host of the pool, with their memory: a partition's keys, or a chain's
//! clients. `docs/images.md` has the rules.
//!
//! ```text
//! source (sending)                                target (receiving)
//! serves    ── offer, and any snapshots ──────▶   checks it, and finds or loads each version
//! holds     ── images ────────────────────────▶   imports them, and says that it is ready
//! ends them ── commit, with their streams ────▶   lets them run, and says so
//! ```
//!
//! The source ends its copies before it commits, and the target runs none without the commit. So a
//! failure before that point leaves the instances on the source, and a lost commit ends them.
//!
//! `keys` and `clients` say what the source sends when, and `versions` matches the two hosts' versions.
//! `messages` and `channel` are the protocol.

mod channel;
mod clients;
mod keys;
mod messages;
mod receiving;
mod sending;
mod versions;

pub(crate) use receiving::take_moves;

use crate::control::state::Control;
use anyhow::Result;

/// While this exists, no reload begins and none of the chain's versions is freed.
struct UnderWay<'a> {
    control: &'a Control,
    /// As `Chain::number`.
    number: u32,
    is_sending: bool,
}

impl<'a> UnderWay<'a> {
    fn begin(control: &'a Control, chain: &str, is_sending: bool) -> Result<Self> {
        control.await_release()?;
        let number = control.registry().begin_move(chain, is_sending)?;
        Ok(Self { control, number, is_sending })
    }
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        self.control.registry().end_move(self.number, self.is_sending);
    }
}
