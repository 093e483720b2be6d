//! Which chain and which of its instances a packet goes to, remembered for its flow.
//!
//! A cache has the verdicts of recent flows, and each new policy empties it. That loses nothing,
//! since a verdict follows from the policy and the plugin's answer, and `Answers` keeps those.

mod answers;
mod policy;
mod rules;
mod subscribers;

pub use crate::client_key::ClientKey;
pub use policy::{Policy, Rules, Sharing};
pub use rules::Match;
pub use subscribers::{MAX_SUBSCRIBERS, Prefixes, Subscriber, Subscribers};

use crate::plugin::{Action, Lookups, View};
use crate::{Arrival, Dropped, FlowKey};
use ahash::RandomState;
use answers::Answers;

use hashbrown::HashTable;

use std::sync::Arc;

/// Verdicts that a worker caches, one for each direction of a flow. The oldest makes room.
const REMEMBERED: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub chain: u32,
    pub slot: u32,
    pub client: ClientKey,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Chain(Target),
    Pass,
    Drop(Dropped),
}

/// A flow, the client's link address and a direction.
type Key = [u8; 48];

pub struct Entry {
    key: Key,
    pub verdict: Verdict,
    pub hint: Hint,
}

/// Where a worker last found the flow. It may be stale.
#[derive(Clone, Copy, Default)]
pub struct Hint {
    pub flow: u32,
    /// Of what a delivery touches, so that all of it can be fetched at once.
    pub addresses: [usize; 5],
}

pub struct Lookup {
    policy: Arc<Policy>,
    entries: Vec<Entry>,
    index: HashTable<u16>,
    oldest: usize,
    hasher: RandomState,
    unremembered: Entry,
    answers: Answers,
}

fn key_of(arrival: &Arrival) -> Key {
    let mut key = [0; 48];
    let protocol = arrival.key.protocol | u16::from(arrival.direction) << 15;
    key[..42].copy_from_slice(bytemuck::bytes_of(&FlowKey { protocol, ..arrival.key }));
    key[42..].copy_from_slice(&arrival.route.macs[0][6..]);
    key
}

impl Default for Lookup {
    fn default() -> Self {
        Self {
            policy: Arc::default(),
            entries: Vec::with_capacity(REMEMBERED),
            // At most half full, it never grows.
            index: HashTable::with_capacity(2 * REMEMBERED + 2),
            oldest: 0,
            hasher: RandomState::new(),
            unremembered: Entry { key: [0; 48], verdict: Verdict::Pass, hint: Hint::default() },
            answers: Answers::default(),
        }
    }
}

impl Lookup {
    /// Leaves the old one in the new one's place, so that this frees nothing.
    pub fn adopt(&mut self, policy: &mut Arc<Policy>) {
        self.empty_cache();
        std::mem::swap(&mut self.policy, policy);
    }

    /// For when anything changes that a verdict depends on. The plugin's answers stay.
    pub fn empty_cache(&mut self) {
        self.entries.clear();
        self.index.clear();
        self.oldest = 0;
    }

    /// Also returns whether the verdict may be cached.
    fn decide(
        &mut self,
        (hash, key): (u64, &Key),
        arrival: &Arrival,
        data: &[u8],
        now_ns: u64,
    ) -> (Verdict, bool) {
        let Self { policy, answers, .. } = self;
        let Some(plugin) = &policy.plugin else { return (policy.by_rules(arrival, None), true) };
        if let Some(answer) = answers.recall(hash, key, plugin) {
            return (policy.by_answer(arrival, &answer), true);
        }
        let mut lookups = Lookups::default();
        let Some(answer) = plugin.run(View::of_arrival(arrival, data), now_ns, &mut lookups) else {
            return (Verdict::Drop(Dropped::PluginFault), false);
        };
        // An accepted socket stays with its instance, and an error is no packet of the flow's own.
        if !answer.every_packet && !matches!(arrival.role, Arrival::ACCEPTED | Arrival::COMPLAINS) {
            answers.keep((hash, key), plugin, answer, lookups);
        }
        // The flow's second packet has to miss the cache too, to establish it among the answers.
        (policy.by_answer(arrival, &answer), false)
    }

    pub fn find(&mut self, arrival: &Arrival, data: &[u8], now_ns: u64) -> &mut Entry {
        let key = key_of(arrival);
        let hash = self.hasher.hash_one(key);
        if let Some(&at) = self.index.find(hash, |&at| self.entries[at as usize].key == key) {
            return &mut self.entries[at as usize];
        }
        let (verdict, may_cache) = self.decide((hash, &key), arrival, data, now_ns);
        let entry = Entry { key, verdict, hint: Hint::default() };
        if !may_cache || arrival.role == Arrival::ACCEPTED {
            self.unremembered = entry;
            return &mut self.unremembered;
        }
        let Self { entries, index, hasher, .. } = self;
        let mut at = entries.len();
        if at < REMEMBERED {
            entries.push(entry);
        } else {
            (at, self.oldest) = (self.oldest, (self.oldest + 1) % REMEMBERED);
            let old = hasher.hash_one(std::mem::replace(&mut entries[at], entry).key);
            let _ = index.find_entry(old, |&other| other as usize == at).map(|old| old.remove());
        }
        index.insert_unique(hash, at as u16, |&at| hasher.hash_one(entries[at as usize].key));
        &mut entries[at]
    }

    pub fn may_want(&self, addresses: &FlowKey) -> bool {
        self.policy.may_want(addresses)
    }

    /// For a frame of no flow, which no chain can take.
    pub fn check(&self, frame: &[&[u8]], direction: u8, now_ns: u64) -> Result<(), Dropped> {
        let Some(plugin) = &self.policy.plugin else { return Ok(()) };
        match plugin
            .run(View::of(frame, direction, None), now_ns, &mut Lookups::default())
            .ok_or(Dropped::PluginFault)?
            .action
        {
            Action::Drop => Err(Dropped::Plugin),
            _ => Ok(()),
        }
    }
}
