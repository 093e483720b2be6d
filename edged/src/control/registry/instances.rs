//! Lists and ends the instances of a `per-key` chain, on all workers and in all of its versions.

use super::ChainRegistry;
use crate::datapath::shard::{LiveKey, Warning};
use crate::datapath::worker::{CommandQueue, EndInstance, InstancePage, Worker};
use crate::keys::Key;
use std::iter::repeat;

/// How many instances a worker looks at between two batches of packets.
const PAGE_SIZE: usize = 1024;

impl ChainRegistry {
    pub(crate) fn slots_of(&self, number: u32) -> Vec<usize> {
        let versions = self.chains.get(&number).into_iter().flat_map(|entry| &entry.versions);
        versions.map(|version| version.slot).collect()
    }

    /// The keys that have an instance which takes calls, in no order.
    pub(crate) fn live_keys(&mut self, number: u32) -> Vec<LiveKey> {
        let mut keys = Vec::new();
        for slot in self.slots_of(number) {
            let first =
                |_| InstancePage { slot, next: Some(0), keys: Vec::with_capacity(PAGE_SIZE) };
            let mut pages: Vec<_> = self.command_queues.iter().map(first).collect();
            while pages.iter().any(|page| page.next.is_some()) {
                let queues = &mut self.command_queues;
                pages = CommandQueue::run_on_each(queues, pages, Worker::list_instances);
                keys.extend(pages.iter_mut().flat_map(|page| page.keys.drain(..)));
            }
        }
        keys
    }

    /// Has the key's instance end, and returns whether it had one. The key's next call gets a new
    /// instance.
    pub(crate) fn end_instance(&mut self, number: u32, key: &Key, warning: Warning) -> bool {
        let (slots, client) = (self.slots_of(number), key.client_key());
        let request = EndInstance { slots, client, warning, was_found: false };
        CommandQueue::run_on_each(&mut self.command_queues, repeat(request), Worker::end_instance)
            .iter()
            .any(|reply| reply.was_found)
    }
}
