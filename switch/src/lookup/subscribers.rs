//! One chain's subscribers, as workers need them. A clone shares nearly all with its original.

use crate::CowMap;
use ipnet::IpNet;
use std::net::IpAddr;
use std::sync::Arc;

/// Of one chain.
pub const MAX_SUBSCRIBERS: usize = 100_000;

pub struct Subscriber {
    /// Changes with its settings.
    pub revision: u32,
    /// For each of the chain's groups, as `abi.h` describes them.
    pub settings: Vec<Vec<u8>>,
}

/// Which subscriber has each prefix, by its id. An id is never 0, and lasts as long as its name.
#[derive(Clone)]
pub struct Prefixes {
    owners: CowMap<IpNet, u32>,
    /// The lengths in use, the longest first, each with the number of its prefixes.
    lengths: Vec<(u8, usize)>,
}

impl Default for Prefixes {
    fn default() -> Self {
        Self { owners: CowMap::new(MAX_SUBSCRIBERS), lengths: Vec::new() }
    }
}

impl Prefixes {
    fn place_of(&self, prefix: &IpNet) -> Result<usize, usize> {
        self.lengths.binary_search_by(|(len, _)| prefix.prefix_len().cmp(len))
    }

    /// Returns the subscriber that had the prefix.
    pub fn insert(&mut self, prefix: &IpNet, id: u32) -> Option<u32> {
        let before = self.owners.insert(prefix.trunc(), id);
        match self.place_of(prefix) {
            Ok(at) => self.lengths[at].1 += usize::from(before.is_none()),
            Err(at) => self.lengths.insert(at, (prefix.prefix_len(), 1)),
        }
        before
    }

    pub fn remove(&mut self, prefix: &IpNet) {
        if let (Some(_), Ok(at)) = (self.owners.remove(&prefix.trunc()), self.place_of(prefix)) {
            self.lengths[at].1 -= 1;
            self.lengths.retain(|&(_, count)| count > 0);
        }
    }

    /// The subscriber with the longest prefix that holds the address.
    pub fn find(&self, address: IpAddr) -> Option<u32> {
        let with = |&(len, _)| self.owners.get(&IpNet::new(address, len).ok()?.trunc());
        self.lengths.iter().find_map(with).copied()
    }
}

/// For one version of the chain, since settings are encoded for its stages.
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
