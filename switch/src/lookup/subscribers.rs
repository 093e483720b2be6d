//! One chain's subscribers, as workers need them.

use ahash::HashMap;
use ipnet::IpNet;
use std::net::IpAddr;
use std::sync::Arc;

pub struct Subscriber {
    /// Never 0, and the same for as long as its name is.
    pub id: u32,
    /// Changes with its settings.
    pub revision: u32,
    /// For each of the chain's groups, as `abi.h` describes them.
    pub settings: Vec<Vec<u8>>,
}

#[derive(Default)]
pub struct Subscribers {
    by_id: HashMap<u32, Arc<Subscriber>>,
    by_prefix: HashMap<IpNet, u32>,
    /// Those in use, the longest first.
    lengths: Vec<u8>,
}

impl Subscribers {
    pub fn add(&mut self, subscriber: Arc<Subscriber>, prefixes: &[IpNet]) {
        for prefix in prefixes {
            self.by_prefix.insert(prefix.trunc(), subscriber.id);
            if let Err(at) = self.lengths.binary_search_by(|len| prefix.prefix_len().cmp(len)) {
                self.lengths.insert(at, prefix.prefix_len());
            }
        }
        self.by_id.insert(subscriber.id, subscriber);
    }

    pub fn get(&self, id: u32) -> Option<&Subscriber> {
        self.by_id.get(&id).map(|subscriber| &**subscriber)
    }

    /// The one with the longest prefix that holds the address.
    pub fn find(&self, address: IpAddr) -> Option<u32> {
        let with = |&len| self.by_prefix.get(&IpNet::new(address, len).ok()?.trunc());
        self.lengths.iter().find_map(with).copied()
    }
}
