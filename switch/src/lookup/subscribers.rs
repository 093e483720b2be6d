//! One chain's subscribers, in the form that workers read: the lookup finds a client's subscriber
//! by address, and a new instance gets that subscriber's settings.
//!
//! The tables are copy-on-write, so a clone shares nearly all its memory with the original.

use crate::CowMap;
use ipnet::IpNet;
use std::net::IpAddr;
use std::sync::Arc;

/// The most subscribers that one chain may have.
pub const MAX_SUBSCRIBERS: usize = 100_000;

pub struct Subscriber {
    /// A number that changes whenever the settings do.
    pub revision: u32,
    /// The encoded settings for each of the chain's groups, in the format that `abi.h` describes.
    pub settings: Vec<Vec<u8>>,
}

/// A prefix length that is in use.
#[derive(Clone)]
struct Length {
    bits: u8,
    /// How many prefixes have this length.
    count: usize,
}

/// Maps address prefixes to subscribers' ids, for longest-prefix matching. An id is never 0, and a
/// subscriber keeps its id for as long as it keeps its name.
#[derive(Clone)]
pub struct Prefixes {
    owners: CowMap<IpNet, u32>,
    /// The prefix lengths that are in use, the longest first.
    lengths: Vec<Length>,
}

impl Default for Prefixes {
    fn default() -> Self {
        Self { owners: CowMap::new(MAX_SUBSCRIBERS), lengths: Vec::new() }
    }
}

impl Prefixes {
    /// Searches `lengths` for the prefix's length. The result is as for `binary_search`.
    fn search_lengths(&self, prefix: &IpNet) -> Result<usize, usize> {
        self.lengths.binary_search_by(|length| prefix.prefix_len().cmp(&length.bits))
    }

    /// Gives a prefix to a subscriber. Returns the subscriber that had the prefix before.
    pub fn insert(&mut self, prefix: &IpNet, id: u32) -> Option<u32> {
        let before = self.owners.insert(prefix.trunc(), id);
        if before.is_none() {
            match self.search_lengths(prefix) {
                Ok(at) => self.lengths[at].count += 1,
                Err(at) => self.lengths.insert(at, Length { bits: prefix.prefix_len(), count: 1 }),
            }
        }
        before
    }

    pub fn remove(&mut self, prefix: &IpNet) {
        if self.owners.remove(&prefix.trunc()).is_some()
            && let Ok(at) = self.search_lengths(prefix)
        {
            self.lengths[at].count -= 1;
            self.lengths.retain(|length| length.count > 0);
        }
    }

    /// Returns the subscriber with the longest prefix that contains the address.
    pub fn find(&self, address: IpAddr) -> Option<u32> {
        self.lengths.iter().find_map(|length| {
            let prefix = IpNet::new(address, length.bits).ok()?.trunc();
            self.owners.get(&prefix).copied()
        })
    }
}

/// The subscribers of one version of a chain. Each version has its own, because settings are
/// encoded for that version's stages.
#[derive(Clone)]
pub struct Subscribers {
    pub prefixes: Prefixes,
    pub by_id: CowMap<u32, Arc<Subscriber>>,
}

impl Default for Subscribers {
    fn default() -> Self {
        Self { prefixes: Prefixes::default(), by_id: CowMap::new(MAX_SUBSCRIBERS) }
    }
}

impl Subscribers {
    pub fn get(&self, id: u32) -> Option<&Subscriber> {
        self.by_id.get(&id).map(|subscriber| &**subscriber)
    }
}
