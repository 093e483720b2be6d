//! What a daemon and its successor say to each other. The two may be of different releases, so a
//! later one must go on reading every earlier `PROTOCOL`.

use super::carried::{Early, Late};
use super::machines::Machines;
use crate::control::registry::SavedState;
use crate::control::source::Source;
use crate::peers::{self, EndName};
use crate::storage::ObjectStoreSettings;
use pool::Isolation;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub(super) const PROTOCOL: u32 = 1;
/// The old daemon's socket, in the runtime folder.
pub(crate) const SOCKET: &str = "reload.sock";

/// The old daemon's first message, which is the same in every protocol.
#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub protocol: u32,
    pub image_format: u32,
}

/// The old daemon's other messages, in order.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FromOld {
    /// Instead of any message: the old daemon gives up, and goes on serving.
    Failed(String),
    Start(Box<Start>),
    /// One for each of `Start::versions`, and after it a `Snapshot` for each of its groups.
    Version(Box<SavedVersion>),
    Snapshot,
    /// From here on the new daemon has said `Go`. The bytes are a batch of images.
    Images,
    /// Asks for `Synced`, and says how many connections are about to come.
    Sync {
        connections: usize,
    },
    /// From here on the old daemon is frozen. For each of its workers and slots, this has the bitmap
    /// of the instances whose images still hold.
    Copied(Vec<Vec<(usize, Vec<u64>)>>),
    /// The bytes are streams, whose sockets are the files.
    Streams,
    /// The bytes are each item's `Arrival`, data and saved pipe.
    Undelivered(Vec<SavedItem>),
    /// Asks for `Ready`. The bytes are the saved pipes of `End::forwarded_pipes`.
    End(Box<End>),
    Commit,
    /// The old daemon has let go of its stores and logs.
    Released,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FromNew {
    Go,
    Synced,
    Ready,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    /// The file of the runtime folder's lock.
    pub lock: usize,
    pub early: Early,
    /// These two are `None` outside a host pool.
    pub peers: Option<peers::Early>,
    pub object_store: Option<ObjectStoreSettings>,
    pub versions: usize,
    /// The names of the tenants, by their indices.
    pub tenants: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedVersion {
    pub slot: usize,
    pub state: SavedState,
    pub revision: u64,
    pub isolation: Isolation,
    pub source: Source<usize>,
    pub snapshots: usize,
    /// As `Version::host_slot`.
    pub host_slot: Option<usize>,
}

/// A packet, datagram, connection or call that no instance has had yet.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedItem {
    pub worker: u32,
    pub data_size: usize,
    /// 0 unless it is a call.
    pub pipe_size: usize,
    pub socket: Option<usize>,
    pub needs_header: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct End {
    pub late: Late,
    pub machines: Machines,
    pub peers: Option<peers::Late>,
    /// The name and the saved size of each pipe's end that `peers` mentions.
    pub forwarded_pipes: Vec<(EndName, usize)>,
    /// By `tenant/name`, how many instances were ended because they would not come to rest.
    pub ended: BTreeMap<String, usize>,
    /// The monotonic time from which no client has been served.
    pub paused_ns: u64,
}
