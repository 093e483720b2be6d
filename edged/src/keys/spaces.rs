//! All of a host's key spaces. Not for a worker, which gets a copy of the map.

use super::{KeySpace, Membership, lock};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// By `tenant/name`.
pub type SpacesByChain = HashMap<String, Arc<KeySpace>, ahash::RandomState>;

#[derive(Default)]
pub struct KeySpaces {
    pub membership: Arc<Membership>,
    /// A key space stays here while anything else refers to it, so that a worker never frees one.
    all: Mutex<SpacesByChain>,
}

impl KeySpaces {
    /// The chain's key space, if it is defined.
    pub fn get(&self, chain: &str) -> Option<Arc<KeySpace>> {
        lock(&self.all).get(chain).filter(|space| space.is_defined()).cloned()
    }

    /// The chain's key space, which may have yet to be defined. `None` outside a host pool.
    pub fn get_or_add(&self, chain: &str) -> Option<Arc<KeySpace>> {
        if !self.membership.is_pooled() {
            return None;
        }
        let mut all = lock(&self.all);
        all.retain(|_, space| space.is_defined() || Arc::strong_count(space) > 1);
        let add = || Arc::new(KeySpace::new(chain, self.membership.clone()));
        Some(all.entry(chain.into()).or_insert_with(add).clone())
    }

    /// The key spaces that are defined.
    pub fn defined(&self) -> SpacesByChain {
        let mut all = lock(&self.all).clone();
        all.retain(|_, space| space.is_defined());
        all
    }
}
