//! What the two hosts of a move say to each other. Each checks the other's messages as hostile.

use crate::image::batch::Origin;
use crate::image::processor::Processor;
use crate::keys::Partition;
use crate::peers::StreamTicket;
use pool::Isolation;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The source's messages, in order.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FromSource {
    /// The version of the images, and of all later messages.
    Format(u32),
    Offer(Box<Offer>),
    /// For each version that `FromTarget::Wanted` lists, one for each group. The bytes are the snapshot.
    Snapshot,
    /// From here on the messages repeat, for one set of instances after another. The bytes are a batch.
    Images(BatchHeader),
    /// Asks for `Ready`.
    Prepare,
    /// The source has ended its copies of `instances`. The bytes are their streams' records.
    Commit {
        /// That of the last `Ready`.
        nonce: u64,
        instances: Vec<Origin>,
        streams: Vec<StreamTicket>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FromTarget {
    /// Instead of any message: the target has discarded all that has not been committed.
    Refused(String),
    /// The slots of the versions whose snapshots the target needs.
    Wanted(Vec<u32>),
    /// By slot, why the target takes no instance of a version.
    Accepted {
        refused: BTreeMap<u32, String>,
    },
    Ready {
        refused: Vec<(Origin, String)>,
        /// A random number that is good for one commit. So a move that is sent again makes no second
        /// copy.
        nonce: u64,
    },
    Done,
}

/// What all of a move's images are bound to.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    /// As `tenant/name`.
    pub chain: String,
    pub subject: Subject,
    pub processor: Processor,
    pub versions: Vec<OfferedVersion>,
    /// The other hosts that a flow's route may name, in the order of the source's numbers.
    pub hosts: Vec<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Subject {
    /// `epoch` is the source's.
    Keys {
        partition: Partition,
        epoch: u64,
    },
    Clients {
        is_socket_mode: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct OfferedVersion {
    pub slot: u32,
    /// A digest of the bundle, the operator's groups and the secrets.
    pub revision: String,
    pub isolation: Isolation,
    /// The SHA-256 of each group's snapshot, in hex.
    pub snapshots: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct BatchHeader {
    /// The source's monotonic clock and its wall clock, after the instances' last turns.
    pub now_ns: u64,
    pub wall_ns: u64,
    /// The names of the instances' subscribers, by the source's ids.
    pub subscribers: BTreeMap<u32, String>,
}
