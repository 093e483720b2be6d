//! Sends requests when they are due, whatever has come back, and times each from that moment.
//!
//! It is a program apart from the daemon, which thus holds no client's code.

pub mod multi_source;
mod pace;
mod plan;
mod reply;
mod sockets;
mod statistics;
mod tls;

pub use pace::Load;
pub use plan::Plan;
pub use statistics::Statistics;

use anyhow::Result;

/// Clients, by number. Each has one request open at most, so a reply can only be to that one.
trait Clients {
    /// Puts a client that the server has never seen in this place. It sends nothing yet.
    fn renew(&mut self, id: usize) -> Result<()>;

    fn ask(&mut self, id: usize) -> Result<()>;

    /// Adds the requests that have ended, without waiting. Returns whether there was anything to do.
    fn poll(&mut self, ended: &mut Vec<(usize, Result<Next>)>) -> Result<bool>;
}

/// What a client that has its reply can do.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Next {
    AskAgain,
    Leave,
}
