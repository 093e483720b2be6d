//! The interface between the pacing of requests and the network. `sockets` implements it with a
//! socket for each client, and `multi_source` with one UDP socket for all.

use crate::reply::Next;
use anyhow::Result;

/// The size of a buffer that holds any datagram.
pub const RECEIVE_BUFFER_SIZE: usize = 1 << 16;
/// The most sockets or datagrams that one `Clients::poll` reads.
pub const POLL_BATCH: usize = 16;

/// A fixed number of clients, each known by an id. A client has at most one request open, so a
/// reply can only be to that request.
pub trait Clients {
    /// Puts a client that the server has never seen in this id's place. It sends nothing yet.
    fn renew(&mut self, id: usize) -> Result<()>;

    /// Sends the plan's request from this client.
    fn send_request(&mut self, id: usize) -> Result<()>;

    /// Appends the requests that have ended, without waiting. Returns whether there was anything to
    /// do.
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<bool>;
}

/// The end of a client's request: a correct reply, or an error.
pub struct Completion {
    pub id: usize,
    pub outcome: Result<Next>,
}
