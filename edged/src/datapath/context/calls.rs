//! What a worker needs for its instances' calls to other chains: which chains there are, pipes, and
//! the calls that are on their way out.

use super::peer_port::PeerPort;
use crate::chain::Chain;
use crate::keys::KeyUse;
use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mma::Doorbell;
use mma::pipe::{End, Pipes};
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use switch::Arrival;

/// The most open calls that one worker's instances may have made.
const MAX_PIPES: usize = 16_384;
/// The most calls that one turn may open.
const MAX_OUTGOING: usize = 1024;

/// Each chain's newest version, by `tenant/name`.
pub type Directory = HashMap<String, Callee, ahash::RandomState>;

pub struct Callee {
    pub chain: Arc<Chain>,
    /// The index of the version's shard in every worker.
    pub slot: usize,
}

/// The data that comes with the arrival of a call to a `per-key` chain.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct KeyedCall {
    pub key_use: KeyUse,
    /// 1 if the key is a session that was made for this call, and otherwise 0.
    pub is_new_session: u64,
}

/// A call that has yet to be given to its callee.
pub struct Outgoing {
    pub arrival: Arrival,
    pub keyed: Option<KeyedCall>,
    /// The callee's end of the call's pipe.
    pub end: End,
    /// The index of the worker that opened the call, and how many calls it had opened before. A
    /// keyed call does not need it.
    pub serial: [u64; 2],
}

pub struct Calls {
    pub directory: Arc<Directory>,
    pub pipes: Pipes,
    /// The worker empties this after each turn, and after maintenance.
    pub outgoing: VecDeque<Outgoing>,
    pub opened: u64,
    /// In a host pool, the way to the other hosts.
    pub peers: Option<Box<PeerPort>>,
}

impl Calls {
    /// Without `has_streams`, there is the least room, which is for one pipe.
    pub fn new(has_streams: bool, doorbells: Arc<[Doorbell]>) -> Result<Self> {
        Ok(Self {
            directory: Arc::default(),
            pipes: Pipes::new(if has_streams { MAX_PIPES } else { 1 }, doorbells)?,
            outgoing: VecDeque::with_capacity(MAX_OUTGOING),
            peers: None,
            // An instance that has come from another daemon may be known by one of its serials.
            opened: pool::clock::now_ns(),
        })
    }

    pub fn has_room(&self) -> bool {
        self.outgoing.len() < MAX_OUTGOING
    }
}
