//! Decides which chain a message goes to, and which client of that chain it belongs to.
//!
//! A `Policy` makes that decision, the verdict, from the chains' rules and from the answer of the
//! plugin, if one is loaded. Each worker has a `Lookup`, which caches the verdicts of recent flows.
//! A new policy empties the cache. That loses nothing, because `Answers` keeps the plugin's answers
//! and a verdict can be derived again.

mod answers;
mod cache_key;
mod policy;
mod rules;
mod saved_answer;
mod subscribers;

pub use crate::client_key::ClientKey;
pub use policy::{Policy, Rules, Sharing, Target, Verdict};
pub use rules::{Fit, Match};
pub use saved_answer::SavedAnswer;
pub use subscribers::{MAX_SUBSCRIBERS, Prefixes, Subscriber, Subscribers};

use crate::plugin::{Action, MapReads, View};
use crate::{Arrival, Dropped, FlowKey};
use ahash::RandomState;
use answers::Answers;
use cache_key::CacheKey;
use hashbrown::HashTable;
use std::sync::Arc;

/// How many verdicts a worker caches. Each direction of a flow has its own. An index into the cache
/// must fit a `u16`.
const CACHE_CAPACITY: usize = 1 << 16;

/// What the lookup knows of one direction of a flow.
pub struct Entry {
    key: CacheKey,
    pub verdict: Verdict,
    /// For the worker to read and write. It starts empty.
    pub hint: Hint,
}

/// Where a worker last found a flow, to make the next delivery quicker. It may be stale.
#[derive(Clone, Copy, Default)]
pub struct Hint {
    /// The flow's id in its chain's `FlowTable`.
    pub flow: u32,
    pub addresses: PrefetchAddresses,
}

/// The memory that a delivery on one flow touches, so that the worker can prefetch it all at once.
/// All are 0 until the worker has delivered on the flow.
#[derive(Clone, Copy, Default)]
pub struct PrefetchAddresses {
    /// The start of the ring that is the guest's inbox.
    pub first_slot: usize,
    /// The host's end of that ring.
    pub inbox: usize,
    /// The worker's records of the group, the instance and the flow.
    pub group: usize,
    pub instance: usize,
    pub flow: usize,
}

/// A verdict that did not come from the cache.
struct Decision {
    verdict: Verdict,
    may_cache: bool,
}

/// One worker's policy, with its cache of verdicts.
pub struct Lookup {
    policy: Arc<Policy>,
    /// The cache. Once it is full, entries are replaced first in, first out.
    entries: Vec<Entry>,
    /// The position of each entry in `entries`, by the hash of its key.
    index: HashTable<u16>,
    /// The position of the entry that is replaced next.
    oldest: usize,
    hasher: RandomState,
    /// Holds the result of `find` when that result must not be cached.
    uncached: Entry,
    answers: Answers,
}

impl Default for Lookup {
    fn default() -> Self {
        Self {
            policy: Arc::default(),
            entries: Vec::with_capacity(CACHE_CAPACITY),
            // A table that is at most half full rehashes in place, and so never allocates. The
            // `+ 2` is for the entry that is being inserted, which counts toward that half.
            index: HashTable::with_capacity(2 * CACHE_CAPACITY + 2),
            oldest: 0,
            hasher: RandomState::new(),
            uncached: Entry { key: [0; _], verdict: Verdict::Pass, hint: Hint::default() },
            answers: Answers::default(),
        }
    }
}

impl Lookup {
    /// Switches to a new policy. The old policy is left in `policy`, for another thread to free.
    pub fn adopt(&mut self, policy: &mut Arc<Policy>) {
        self.empty_cache();
        std::mem::swap(&mut self.policy, policy);
    }

    /// Forgets the cached verdicts, but not the plugin's answers. Call it when anything changes
    /// that a verdict depends on.
    pub fn empty_cache(&mut self) {
        self.entries.clear();
        self.index.clear();
        self.oldest = 0;
    }

    /// Has `save_answers` take every answer again, and not only those that have changed.
    pub fn mark_answers_unsaved(&mut self) {
        self.answers.mark_all_unsaved();
    }

    /// Fills the spare capacity of `page` with the plugin's answers that have changed since they
    /// were last saved. `from` starts at 0. Returns the next call's `from`, if there may be more.
    pub fn save_answers(&mut self, from: usize, page: &mut Vec<SavedAnswer>) -> Option<usize> {
        self.answers.save(from, self.policy.plugin.as_ref()?, page)
    }

    /// Takes answers that another lookup saved while it had the same plugin and maps as this one.
    pub fn restore_answers(&mut self, answers: &[SavedAnswer]) {
        let Some(plugin) = &self.policy.plugin else { return };
        for saved in answers {
            self.answers.restore(self.hasher.hash_one(saved.key), saved, plugin);
        }
    }

    /// Works out a verdict. The plugin runs only if it has no valid answer for the flow yet.
    fn decide(
        &mut self,
        hash: u64,
        key: &CacheKey,
        arrival: &Arrival,
        data: &[u8],
        now_ns: u64,
    ) -> Decision {
        let Self { policy, answers, .. } = self;
        let Some(plugin) = &policy.plugin else {
            return Decision { verdict: policy.by_rules(arrival, None), may_cache: true };
        };
        if let Some(answer) = answers.get(hash, key, plugin) {
            return Decision { verdict: policy.by_answer(arrival, &answer), may_cache: true };
        }
        let mut reads = MapReads::default();
        let Some(answer) = plugin.run(View::of_arrival(arrival, data), now_ns, &mut reads) else {
            return Decision { verdict: Verdict::Drop(Dropped::PluginFault), may_cache: false };
        };
        // An accepted socket stays with its instance, and is never looked up again. A TCP reset or
        // an ICMP error is about the flow, and must not decide for the flow's own packets.
        let is_one_off = matches!(arrival.role, Arrival::ACCEPTED | Arrival::REPORTS_ERROR);
        if !answer.every_packet && !is_one_off {
            answers.insert(hash, key, plugin, answer, reads);
        }
        // This verdict is not cached. The flow's second packet must reach `Answers::get`, which
        // then protects the answer from eviction.
        Decision { verdict: policy.by_answer(arrival, &answer), may_cache: false }
    }

    /// Returns the entry with the verdict for this message. `data` and `now_ns` are for the plugin.
    pub fn find(&mut self, arrival: &Arrival, data: &[u8], now_ns: u64) -> &mut Entry {
        let key = cache_key::of(arrival);
        let hash = self.hasher.hash_one(key);
        if let Some(&at) = self.index.find(hash, |&at| self.entries[at as usize].key == key) {
            return &mut self.entries[at as usize];
        }
        let Decision { verdict, may_cache } = self.decide(hash, &key, arrival, data, now_ns);
        let entry = Entry { key, verdict, hint: Hint::default() };
        if !may_cache || arrival.role == Arrival::ACCEPTED {
            self.uncached = entry;
            return &mut self.uncached;
        }
        self.cache(hash, entry)
    }

    /// Adds an entry to the cache, in place of the oldest if the cache is full.
    fn cache(&mut self, hash: u64, entry: Entry) -> &mut Entry {
        let Self { entries, index, hasher, oldest, .. } = self;
        let at = if entries.len() < CACHE_CAPACITY {
            entries.push(entry);
            entries.len() - 1
        } else {
            let at = *oldest;
            *oldest = (at + 1) % CACHE_CAPACITY;
            let evicted_hash = hasher.hash_one(entries[at].key);
            if let Ok(evicted) = index.find_entry(evicted_hash, |&other| other as usize == at) {
                evicted.remove();
            }
            entries[at] = entry;
            at
        };
        index.insert_unique(hash, at as u16, |&at| hasher.hash_one(entries[at as usize].key));
        &mut entries[at]
    }

    /// The slot of the newest version of the chain with this number.
    pub fn slot_of(&self, chain: u32) -> Option<usize> {
        self.policy.rules.get(&chain).map(|rules| rules.slot as usize)
    }

    /// Whether a middlebox might want a packet between these addresses, whatever its ports.
    pub fn may_want(&self, addresses: &FlowKey) -> bool {
        self.policy.may_want(addresses)
    }

    /// Asks the plugin whether a frame that belongs to no flow, such as ARP, may be forwarded. No
    /// chain can take such a frame. The first part of `frame` is its Ethernet header.
    pub fn check_frame(&self, frame: &[&[u8]], direction: u8, now_ns: u64) -> Result<(), Dropped> {
        let Some(plugin) = &self.policy.plugin else { return Ok(()) };
        let view = View::of_frame(frame, direction, None);
        let answer = plugin.run(view, now_ns, &mut MapReads::default());
        match answer.ok_or(Dropped::PluginFault)?.action {
            Action::Drop => Err(Dropped::Plugin),
            _ => Ok(()),
        }
    }
}
