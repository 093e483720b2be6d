//! Hands a running host over to a new daemon, which `edgectl reload` has started beside the old one.
//!
//! ```text
//! old daemon (giving)                             new daemon (taking)
//! serves    ── sockets, versions, snapshots ──▶   loads them, with frozen workers
//! serves    ── images of parked instances ────▶   imports them
//! frozen    ── the other images, and streams ─▶   imports them, and says that it is ready
//! frozen    ── commit ────────────────────────▶   serves
//! exits     ── stores and logs ───────────────▶   opens them
//! ```
//!
//! The old daemon gives up nothing before the commit, so after any failure it simply goes on.
//! `settling` brings it to rest, `machines`, `undelivered` and `carried` take what is not in an image, and
//! `messages` and `channel` are the protocol.

pub(crate) mod carried;
mod channel;
mod giving;
mod machines;
mod messages;
mod settling;
mod taking;
mod undelivered;

pub(crate) use giving::{has_handed_over, serve_successors};
pub(crate) use messages::SOCKET;
pub(crate) use taking::Predecessor;
