//! The commands by which a control thread lists and ends the instances of a `per-key` chain.

use super::Worker;
use crate::datapath::shard::{LiveKey, Warning};
use switch::lookup::ClientKey;

/// The argument of `Worker::list_instances`.
pub struct InstancePage {
    pub slot: usize,
    /// The instance id at which to go on, or `None` at the end.
    pub next: Option<u32>,
    /// The worker fills this, within its capacity.
    pub keys: Vec<LiveKey>,
}

/// The argument of `Worker::end_instance`.
#[derive(Clone)]
pub struct EndInstance {
    /// The slots of the chain's versions.
    pub slots: Vec<usize>,
    pub client: ClientKey,
    pub warning: Warning,
    /// Comes back as whether there was such an instance.
    pub was_found: bool,
}

impl Worker {
    pub fn list_instances(&mut self, page: &mut InstancePage) {
        let shard = self.shards.get(page.slot);
        page.next =
            Option::zip(shard, page.next).and_then(|(it, id)| it.list_keys(id, &mut page.keys));
    }

    pub fn end_instance(&mut self, request: &mut EndInstance) {
        for &slot in &request.slots {
            if let Some(shard) = self.shards.activate(slot) {
                request.was_found |=
                    shard.dismiss(&request.client, request.warning, &mut self.context);
            }
        }
    }
}
